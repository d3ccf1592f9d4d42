"""This module writes the data out: as a dump of every sample, as the preview's page, or as indexed tokens."""

import itertools
import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.sources.token_files import write_indexed
from app.data.tokenize.documents import Ids
from app.messages import UserError, say, warn


def write_dump(data: Data, name: str) -> None:
    with _writing(name, "preview.dump", data) as file:
        for corpus, record in data.records():
            source = corpus.locate(record)[0].name
            origin = {"record": corpus.source_index(record)} | ({"source": source} if source else {})
            for sample in map(corpus.sample, corpus.samples_of(record)):
                tokens = {"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()}
                if sample.weights is not None:
                    tokens["weights"] = (sample.weights * sample.supervised).tolist()
                others = {name: value for name in ("spans", "fields") if (value := getattr(sample, name))}
                if sample.images:
                    others["images"] = [asdict(own.ref) | {"start": own.start, "end": own.end} for own in sample.images]
                file.write(json.dumps(origin | tokens | others) + "\n")


def write_preview_page(page: str, data: Data, name: str) -> None:
    with _writing(name, "preview.html", data) as file:
        file.write(page)


def write_tokens(data: Data, name: str, vocabulary: int) -> None:
    """Write the training split in Megatron's format, with each held-out set and weighted source beside it."""
    prefix = Path(name.removesuffix(".bin").removesuffix(".idx")).expanduser()
    if data.inspected.group_size > 1 or data.inspected.spec.fields:
        raise UserError("The indexed format has no pairs and no columns. Add prepare.indexed=null.")
    if data.processor is not None:
        raise UserError("The records have images, which the indexed format cannot hold. Add prepare.indexed=null.")
    sets = {prefix: data.records()}
    for title, held in data.held_out.items():
        stem = Path(f"{prefix}-eval-{title}" if title else f"{prefix}-eval")
        sets[stem] = zip(itertools.repeat(held), range(len(held)))
    weighted = {Path(f"{prefix}-{name}"): (name, weight) for name, weight in data.blend_weights.items()}
    sets |= {stem: data.records(name) for stem, (name, _) in weighted.items()}
    files = [Path(f"{stem}.{suffix}") for stem in sets for suffix in ("bin", "idx")]
    if existing := next(filter(Path.exists, files), None):
        raise UserError(f"prepare.indexed would overwrite {existing}. Delete it, or choose another prefix.")
    masked = False

    def sequences(records: Iterable[tuple[Corpus, int]]) -> Iterator[tuple[Ids, bool]]:
        nonlocal masked
        before = None
        for corpus, record in records:
            part, at = corpus.locate(record)
            place = [part.store.arrays[name][at] for name in ("files", "source_indices", "transform_indices")]
            origin = (part.name, *place)
            for index in corpus.samples_of(record):
                masked |= corpus.supervised[index] < corpus.lengths[index] - 1
                yield corpus.sample(index).input_ids, origin != before
                before = None if len(corpus.samples_of(record)) > 1 else origin

    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        for stem, records in sets.items():
            write_indexed(stem, sequences(records), vocabulary)
            say(f"Wrote {stem}.bin and {stem}.idx")
    except BaseException as error:
        for file in filter(Path.exists, files):
            file.unlink()
        if isinstance(error, OSError):
            raise UserError(f"prepare.indexed: cannot write {name}: {error.strerror}.") from None
        raise
    if weighted:
        blend = [
            shlex.quote(f"+dataset.blend.{name}.{setting}")
            for stem, (name, weight) in weighted.items()
            for setting in (f"path={stem}", f"weight={weight}")
        ]
        warn(
            f"{prefix}.bin holds each record once, since the format has no weights. For the same mix, train on the "
            f"sources' own files: dataset=indexed dataset.path=null {' '.join(blend)}"
        )
    if any(part.store.is_weighted for part in data.inspected_parts):
        warn("Megatron's format has no weights, so those of the records and messages are lost.")
    if masked:
        warn("Megatron's format has no loss masks. When it is read, dataset=indexed trains every assistant turn.")


@contextmanager
def _writing(name: str, key: str, data: Data) -> Iterator[TextIO]:
    path = Path(name).expanduser()
    if path.resolve() in {Path(file).expanduser().resolve() for part in data.inspected_parts for file in part.files}:
        raise UserError(f"{key} would overwrite the data in {name}. Choose another file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise UserError(f"{key}: cannot write {name}: {error.strerror}.") from None
    say(f"Wrote {name}")
