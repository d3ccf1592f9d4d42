"""python -m benchmarks.families: every causal and image-text model type of transformers, in full and with LoRA.

Each is shrunk, saved in its vendor's class, and taken through one step at the default settings and through the export.
It must match the stock model's gradient or be refused with a reason. Anything else makes the command fail.
Two counts say nothing about a family: those that could not be shrunk, and those whose own forward pass fails on text
alone, either because they need an image or because of the shrinking.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from app.batching.sampler import epoch_steps
from app.checkpoint.export import Exporter
from app.checkpoint.values import LiveValues
from app.config import CollatorConfig, Config, DatasetConfig, LoraConfig, ModelConfig
from app.config.resolved import resolve
from app.data.corpus import Corpus
from app.launch.job import prepare_job
from app.messages import UserError, first_line
from app.parallel.mesh import Mesh
from app.planning.decision import plan_execution
from app.planning.devices import find_device
from app.training.build import build_engine
from app.training.checks import check_start
from benchmarks.models import word_tokenizer
from benchmarks.tiny import tiny_model
from benchmarks.workloads import chat, words

TOLERANCE = 1e-4
GOOD = ("matches", "refused", "no pass on text", "not built")


def try_type(model_type: str) -> tuple[str, list[tuple[str, str]]]:
    """The verdict and its reason, in full and with LoRA."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        folder = Path(name)
        try:
            model = tiny_model(model_type)
            model.save_pretrained(folder / "base")
        except Exception as error:
            return model_type, [("not built", f"{type(error).__name__}: {first_line(error)}")] * 2
        word_tokenizer().save_pretrained(folder / "base")
        rng = random.Random(0)
        system = words(rng, 20, 0)
        records = [chat(words(rng, 6), words(rng, 9), words(rng, 4), words(rng, 9), system=system) for _ in range(2)]
        (folder / "data.jsonl").write_text(
            "".join(json.dumps(record) + "\n" for record in [*records, chat("of", "to")])
        )
        return model_type, [_verdict(folder, type(model), rank) for rank in (None, 4)]


def _verdict(folder: Path, kind: type[PreTrainedModel], rank: int | None) -> tuple[str, str]:
    try:
        return _compare(folder, kind, rank)
    except UserError as refusal:
        verdict = "no pass on text" if "own forward pass fails" in str(refusal) else "refused"
        return verdict, str(refusal).replace(str(folder / "base"), "It")
    except Exception:
        return "TRACEBACK", traceback.format_exc(limit=-3)


def _compare(folder: Path, kind: type[PreTrainedModel], rank: int | None) -> tuple[str, str]:
    base, out = folder / "base", folder / f"out-{rank}"
    dataset = DatasetConfig(path=str(folder / "data.jsonl"), cache_dir=str(folder), workers=1)
    given = Config(
        model=ModelConfig(str(base)), lora=LoraConfig(rank), dataset=dataset, collator=CollatorConfig(fallback=True)
    )
    job = prepare_job(resolve(given))
    job = replace(job, execution=plan_execution(job, find_device(given.train, 1), job.config.batches, 1))
    engine, corpus = build_engine(job, Mesh(torch.device("cpu")), job.data.pad_id), job.data.inspected
    with torch.no_grad():
        for name, parameter in engine.model.named_parameters():
            if ".lora_B." in name:
                parameter.normal_(std=0.05)
    check_start(engine, job.data)
    if failed := [line for line in engine.execution.problems if "failed its start-up proof" in line]:
        return "WRONG", " ".join(failed)
    [step] = engine.prefetched(epoch_steps(corpus, job.config.batches, 1))
    engine.model.eval()  # some families have dropout under names of their own
    engine.backward(step)
    found = {name: p.grad for name, p in engine.model.named_parameters() if p.grad is not None}

    exporter = Exporter(LiveValues(engine.model), job.model, 0, job.tokenizer, [], job.tokens)
    out.mkdir()
    exporter.whole(out) if rank is None else exporter.adapter(out)
    stock = kind.from_pretrained(base, attn_implementation="eager")
    if rank is not None:
        stock = peft.PeftModel.from_pretrained(stock, out, is_trainable=True).base_model.model
    elif not _same_tensors(base, out):
        return "WRONG", "the export's tensors are not the base's"
    wanted = _stock_gradients(stock.eval(), corpus)
    if missing := [name for name in wanted if name not in found and wanted[name].any()]:
        return "WRONG", f"{missing[0]} has no gradient"
    ours, theirs = (torch.cat([each[name].flatten() for name in wanted if name in found]) for each in (found, wanted))
    gap = float((ours - theirs).norm() / theirs.norm())
    head = "" if engine.loss_model.options.chunked_head else ", stock head"
    return ("matches", f"{engine.batcher.config.layout}{head}") if gap < TOLERANCE else ("WRONG", f"a gap of {gap:.1e}")


def _same_tensors(base: Path, export: Path) -> bool:
    one, other = (load_file(folder / "model.safetensors") for folder in (base, export))
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def _stock_gradients(model: PreTrainedModel, corpus: Corpus) -> dict[str, Tensor]:
    for sample in map(corpus.sample, range(len(corpus.lengths))):
        logits = model(input_ids=torch.tensor([sample.input_ids.tolist()]), use_cache=False).logits[0, :-1]
        loss = F.cross_entropy(logits, torch.tensor(sample.labels[1:].tolist()), reduction="sum")
        (loss / corpus.supervised.sum()).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def main() -> None:
    mappings = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(set().union(*mappings)))
    totals = [Counter[str](), Counter[str]()]
    # A process for each type, so that none can disturb the next.
    with multiprocessing.get_context("fork").Pool(os.cpu_count(), maxtasksperchild=1) as pool:
        for model_type, verdicts in pool.imap(try_type, parser.parse_args().types):
            texts = dict.fromkeys(f"{verdict}: {reason}" for verdict, reason in verdicts)
            print(f"{model_type:28}{' | with LoRA: '.join(texts)}", flush=True)
            for total, (verdict, _) in zip(totals, verdicts, strict=True):
                total[verdict] += 1
    for title, total in zip(("In full", "With LoRA"), totals, strict=True):
        print(f"{title}: {', '.join(f'{count} {verdict}' for verdict, count in total.most_common())}.")
    sys.exit(any(verdict not in GOOD for total in totals for verdict in total))


if __name__ == "__main__":
    main()
