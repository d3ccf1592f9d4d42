"""This module lists and reads the files of a streamed source, whose first rows may be held out."""

import hashlib
import itertools
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from app.config import DatasetConfig
from app.data.sources.card import NO_CARD, CardOptions
from app.data.sources.files import FilePosition, Unreadable, read_from
from app.data.sources.locate import Indices, list_files
from app.data.sources.rows import Row
from app.messages import UserError, warn

SKIP_FIX = "To go on without it, add dataset.skip_missing_shards=true."
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)(\D*)")
_SAMPLED_BYTES = 2**16
# A failed read waits this many seconds before each retry.
LOCAL_WAITS, REMOTE_WAITS = (0.1, 0.4, 1.5), (1, 2, 4, 8, 15, 30)


@dataclass(frozen=True)
class Shard:
    location: str
    """The location is a local path, or the URL of a file on the hub."""
    name: str
    """The name is the location relative to the folder that all of the source's shards share."""
    id: str
    """A shard's id stays the same when the source moves, and when another shard is lost."""
    card: CardOptions = NO_CARD

    def rows(self, config: DatasetConfig, start: FilePosition | None = None) -> Iterator[tuple[Row, FilePosition]]:
        """Yield each row with the position after it. After a read error, retry from the last row a few times."""
        position, failures = start or FilePosition(), 0
        waits = REMOTE_WAITS if "://" in self.location else LOCAL_WAITS
        while True:
            try:
                for row, after in read_from(self.location, self.location, config.delimiter, position, self.card):
                    position, failures = after, 0
                    yield row, after
                return
            except Unreadable as error:
                if failures == len(waits):
                    raise
                if not failures:
                    warn(f"{str(error).rstrip('.')}. Trying again, for up to {sum(waits):g} seconds.")
                time.sleep(waits[failures])
                failures += 1


def list_shards(config: DatasetConfig, split: str) -> list[Shard]:
    locations, card = list_files(config, split)
    _require_numbered(locations, config.skip_missing_shards)
    folder = os.path.commonprefix([location.rpartition("/")[0] + "/" for location in locations]).rpartition("/")[0]
    shards, seen = [], Counter[str]()
    for location in locations:
        shard_id = location if "://" in location else _identify(Path(location))
        shards.append(Shard(location, location.removeprefix(folder), shard_id + "'" * seen[shard_id], card))
        seen[shard_id] += 1
    return shards


def _identify(path: Path) -> str:
    """Identify a file by name, size and first bytes. Hashing a whole corpus would take as long as reading an epoch."""
    try:
        with path.open("rb") as file:
            opening = hashlib.sha256(file.read(_SAMPLED_BYTES)).hexdigest()[:8]
        return f"{path.name} ({path.stat().st_size} bytes, {opening})"
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None


def _require_numbered(locations: Sequence[str], skip: bool) -> None:
    """Check for missing shards by names such as train-00003-of-00010. A source of a single file is not checked."""
    sets = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, locations)):
        sets[match[1], match[3], match[4]].add(int(match[2]))
    for (before, count, after), numbers in sets.items():
        if len(numbers) < int(count) and len(locations) > 1:
            first = next(n for n in itertools.count(int(int(count) in numbers)) if n not in numbers)
            example = f"{before}{first:0{len(count)}}-of-{count}{after}"
            problem = f"{int(count) - len(numbers)} shard(s) are missing, such as {example}."
            if not skip:
                raise UserError(f"{problem} {SKIP_FIX}")
            warn(problem)


@dataclass(frozen=True)
class FirstRows:
    """This source holds only the first `limit` rows of some shards, and reads no further."""

    shards: Sequence[Shard]
    config: DatasetConfig
    limit: int | None

    @property
    def names(self) -> list[str]:
        return [shard.location for shard in self.shards]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, row in self.rows():
            digest.update(ascii(row.payload).encode())
        return digest.hexdigest()

    def count(self) -> int:
        return sum(1 for _ in self.rows())

    def rows(self, indices: Indices | None = None) -> Iterator[tuple[int, Row]]:
        rows = ((index, row) for index, shard in enumerate(self.shards) for row, _ in shard.rows(self.config))
        wanted = None if indices is None else set(indices.tolist())
        numbered = enumerate(itertools.islice(rows, self.limit))
        return (row for index, row in numbered if wanted is None or index in wanted)
