"""Cases that run a real command and look at what it leaves."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu.bench import Bench, Run, Skipped, require_package
from benchmarks.runs import run_process
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS

# Relative, between two bf16 runs of the same steps. They are those of tests/training/test_bf16.py.
_TOLERANCES = {"loss": 0.005, "grad_norm": 0.05}
_ONE_GPU = "parallel.dp=1"
_QUIET = "train.show_answers=0"
_AGENT = GPU_WORKLOADS["agent"]


def defaults(bench: Bench) -> str:
    """The real command at its defaults: a Qwen3-0.6B shape on agent trajectories."""
    run = bench.train(*bench.settings("Qwen3-0.6B", _AGENT, bench.steps + 1))
    _require_fast_path(run)
    assert any(run.folder.glob("model/*.safetensors")), "There is no export."
    return f"{run.line('Chose')}\n{run.line('The start-up check')}\n{_peak(run)}".strip()


def gradients(bench: Bench) -> str:
    """Raw bf16 gradients against the stock model's in fp32, with hybrids, soft caps, sinks and other kinds of head."""
    return _bf16_tests(bench, "cuda-one" if torch.cuda.is_available() else "cpu-dp2")


def gradients_under_cp(bench: Bench) -> str:
    """The same on two CP ranks that share the card."""
    return _bf16_tests(bench, "cuda-cp2" if torch.cuda.is_available() else "cpu-cp2")


def images(bench: Bench) -> str:
    """Raw bf16 gradients on records with images, the projector's included, for each image-text family."""
    require_package("torchvision")
    cases = "cuda" if torch.cuda.is_available() else "cpu and llava"
    # SmolVLM2's processor needs a package that a GPU host may lack. Idefics3 has the same layers.
    return _bf16_tests(bench, f"bf16 and {cases} and not smolvlm", "training/test_images.py")


def objectives(bench: Bench) -> str:
    """Raw bf16 gradients of distillation, KTO, a reward model and a classifier."""
    cases = "cuda" if torch.cuda.is_available() else "cpu and kto"
    return _bf16_tests(bench, f"bf16 and {cases}", "objectives/test_formulas.py")


def _bf16_tests(bench: Bench, selection: str, file: str = "training/test_bf16.py") -> str:
    require_package("pytest")
    tests = str(Path(__file__).parents[2] / "tests" / file)
    log = bench.folder / "pytest/log"
    options = ["-q", "--tb=short", "--show-capture=no", f"--basetemp={bench.folder}/tests", "-k", selection]
    run_process(["pytest", tests, *options], log, {"SPANLOOM_TEST_GPU": "1"})
    return log.read_text().splitlines()[-1]


def two_gpus(bench: Bench) -> str:
    """DP, CP and FSDP2 over NCCL, against one GPU."""
    if torch.cuda.device_count() == 1:  # a rehearsal with none takes two CPU ranks
        raise Skipped("It needs two GPUs.")
    settings = [*bench.settings("small", _AGENT, 3), _QUIET]
    one = bench.train(*settings, _ONE_GPU)
    layouts = ["parallel.dp=2", "parallel.dp=1 parallel.cp=2 parallel.shard=true"]
    return "\n".join(f"{layout}: {agree(bench.train(*settings, *layout.split()), one)}" for layout in layouts)


def resume(bench: Bench) -> str:
    """A checkpoint written in the background, and a run that resumes from it."""
    settings = [*bench.settings("small", _AGENT, 4), _ONE_GPU, _QUIET, "checkpoint.every=2", "optimizer.lr=1e-3"]
    unbroken, folder = bench.train(*settings), bench.folder / "resumed"
    shutil.copytree(unbroken.folder, folder, ignore=shutil.ignore_patterns("model", "step-00000004"))
    resumed = bench.train(*settings, folder=folder)
    return f"{resumed.line('Resuming')}\n{agree(resumed, unbroken)}"


def compiled(bench: Bench) -> str:
    """Compiled and checkpointed layers against the plain routes. This also warms the caches for the timed cases."""
    settings = [*bench.settings("1.7B-layers", replace(_AGENT, records=2), 4), _ONE_GPU, _QUIET]
    run = bench.train(*settings, "train.compile=true", "train.activation_checkpointing=true")
    _require_fast_path(run)
    seconds = ", ".join(f"{value:.2f}" for value in run.series("seconds"))
    return f"{agree(run, bench.train(*settings, 'train.kernels=false'))} The compiled steps took {seconds} s."


def experts(bench: Bench) -> str:
    """A mixture of experts in bf16, against fp32."""
    settings = [*bench.settings("small-moe", GPU_WORKLOADS["chat"], 3), _ONE_GPU, _QUIET]
    run = bench.train(*settings)
    _require_fast_path(run)
    return agree(run, bench.train(*settings, "train.precision=fp32"))


def dpo(bench: Bench) -> str:
    """DPO with LoRA. Until the first update the policy is the reference, so the first loss is ln 2."""
    settings = [*bench.settings("Qwen3-0.6B", WORKLOADS["dpo"], 3), _ONE_GPU, _QUIET]
    run = bench.train(*settings, "objective=dpo", "lora.rank=16")
    _require_fast_path(run)
    first = run.series("loss")[0]
    assert math.isclose(first, math.log(2), rel_tol=0.05), f"The first loss is {first}."
    return f"The first loss is {first:.4f}. {_peak(run)}"


def generation(bench: Bench) -> str:
    """Generated answers, from a model that has learnt two records by heart."""
    records = bench.folder / "answers.jsonl"
    turns = [("the of and", "to in is that"), ("for it with", "as was on are")]
    chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": answer}] for ask, answer in turns]
    records.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    settings = [*bench.settings("small", GPU_WORKLOADS["chat"], 1), f"dataset.path={records}", _ONE_GPU]
    run = bench.train(*settings, "train.epochs=200", "optimizer.lr=3e-3", "train.show_answers=2")
    answers = json.loads((run.folder / "answers.json").read_text())
    assert len(answers) == 2 and all(a["before"] != a["after"] == a["expected"] for a in answers), answers
    return "Both answers are right after training."


def out_of_memory(bench: Bench) -> str:
    """A budget that was chosen for a far larger card runs out of memory, and the run goes on with a smaller one."""
    if bench.rehearsal:
        raise Skipped("A tiny model does not run out of memory.")
    settings = [*bench.settings("Qwen3-0.6B", GPU_WORKLOADS["rows"], 2), _ONE_GPU, _QUIET, "checkpoint.every=null"]
    bench.wait_for_card()
    run = bench.train(*settings, "train.device_memory=1000", "train.batch_size=32")
    usual = bench.train(*settings, "train.batch_size=32")
    return f"{run.line('A rank ran out of memory')}\n{agree(run, usual)}"


def _require_fast_path(run: Run) -> None:
    assert not run.routes["problems"], "\n".join(run.routes["problems"])
    for warning in ("No fused kernel takes", "Retrying the step"):
        assert warning not in run.log, run.line(warning)


def agree(run: Run, other: Run) -> str:
    gaps = {}
    for name, tolerance in _TOLERANCES.items():
        found, wanted = run.series(name), other.series(name)
        gaps[name] = max(abs(a / b - 1) for a, b in zip(found, wanted, strict=True))
        assert gaps[name] <= tolerance, f"{name} differs: {found} against {wanted}"
    return f"The losses agree to {gaps['loss']:.0e}, and the gradient norms to {gaps['grad_norm']:.0e}."


def _peak(run: Run) -> str:
    peak = run.steps[-1].get("peak_gpu_bytes")
    return "" if peak is None else f"The peak is {peak / 2**30:.1f} GiB."
