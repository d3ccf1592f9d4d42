"""Each objective's step is its formula's on the stock model, in any layout, on text and on images."""

import functools

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoProcessor, AutoTokenizer

from tests.helpers import chat, resolved, save_tiny, stock_model, write_lines
from tests.objectives import formulas
from tests.objectives.objective_rank import objective_step
from tests.processes import Ranks
from tests.training.references import round_to_nf4
from tests.vision import picture, save_tiny_vision, stock_example

SYSTEM = "Zq" * 20
# The answers differ in length, and two records have the same prompt.
RECORDS = [
    {"question": "a", "good": "1x soup", "bad": "Zw" * 30, "desirable": True, "class": "shop", "margin": 0.5},
    {"question": "a", "good": "Qj" * 25, "bad": "No", "desirable": False, "class": "cafe"},
    {"question": "J" * 70, "good": "2x tea", "bad": "2x te", "desirable": True, "class": "zoo", "margin": 2.0},
    {"question": "Two lattes", "good": "Yes", "bad": "3x bagel", "desirable": False, "class": "shop"},
    {"question": "Hi", "good": "k", "bad": "j", "desirable": True, "class": "shop"},
]
for at, record in enumerate(RECORDS):
    record |= {"sample_weight": 0.5 + at / 2, "picture": [1, 1, 2, None, 1][at]}
KINDS = {"distill": "chat", "kto": "feedback", "classify": "labelled"}
TEACHERS = {"gemma2": {"vocab_size": 576}, "llama": {"hidden_size": 96}}
# Each case has a family, an objective, its settings, and any other overrides.
CASES = {
    "distill": ("qwen3", "distill", {}),
    "distill-reverse": ("gemma2", "distill", {"divergence": "reverse", "temperature": 2, "sft_weight": 0.3}),
    "distill-jsd": ("qwen3", "distill", {"divergence": "jsd", "beta": 0.3}, "model.head=stock"),
    "distill-nf4": ("gemma2", "distill", {}, "objective.teacher_quantize=nf4"),
    "kto": ("qwen3", "kto", {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7}),
    "simpo": ("llama", "simpo", {}),
    "orpo": ("qwen3", "orpo", {"beta": 0.5}),
    "ipo": ("gemma2", "ipo", {}),
    "reward": ("qwen3", "reward", {"center_weight": 0.1}),
    "reward-moe": ("qwen3_moe", "reward", {"margin": None}),
    "classify": ("gemma2", "classify", {}),
    "classify-hybrid": ("qwen3_5", "classify", {}),
}
for objective in ("distill", "kto", "simpo", "reward", "classify"):
    CASES[f"{objective}-images"] = ("qwen3_5/vision", objective, {}, "model.train_vision=all")
CASES["classify-gemma-images"] = ("gemma3/vision", "classify", {}, "model.train_vision=all")
MAIN = ["distill", "kto", "simpo", "orpo", "ipo", "reward", "classify"]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHARDED = "parallel.cp=2 parallel.shard=true"
LAYOUTS = {
    "thd": ("collator.max_tokens=200", list(CASES)),
    "bshd": ("collator=bshd", [*MAIN, "reward-images"]),
    # One of KTO's mismatched samples is longer than a row.
    "packed": ("collator=packed collator.max_tokens=160", ["kto", "reward", "classify"]),
    "dp2": ("parallel.dp=2 collator.max_tokens=8", MAIN),  # each record is a micro-batch
    "dp2-bshd": ("parallel.dp=2 collator=bshd", MAIN),
    "cp2-fsdp": (SHARDED, list(CASES)),
    "cp2-fsdp-bshd": (f"{SHARDED} collator=bshd", MAIN),
}


def turns(record, answer, image=None):
    if image is None:
        return chat(record["question"], answer, system=SYSTEM)["messages"]
    parts = [image(record["picture"])] * bool(record["picture"]) + [{"type": "text", "text": record["question"]}]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]


def rows(kind, image):
    for record in RECORDS:
        *prompt, good = turns(record, record["good"], image)
        row = {"messages": [*prompt, good]}
        if kind == "preference":
            row = {"prompt": prompt, "chosen": [good], "rejected": turns(record, record["bad"], image)[-1:]}
            row |= {"margin": record["margin"]} if "margin" in record else {}
        labels = {"feedback": {"label": record["desirable"]}, "labelled": {"label": record["class"]}}
        yield row | labels.get(kind, {}) | {"sample_weight": record["sample_weight"]}


def text_example(tokenizer, record, answer):
    messages = turns(record, answer)
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    prompt = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    labels = [-100] * prompt + ids[prompt:-1] + [-100]  # the line break after the stop token is not trained
    return {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}


def image_example(processor, record, answer):
    images = [picture(record["picture"], 24, 40)] if record["picture"] else []
    return stock_example(processor, turns(record, answer, lambda _: {"type": "image"}), images)


class Workshop:
    def __init__(self, folder):
        self.folder, self.ranks = folder, None
        self.base, self.reference = functools.cache(self._base), functools.cache(self._reference)
        for seed in (1, 2):
            picture(seed, 24, 40).save(folder / f"{seed}.png")

    def _base(self, family, **changes):
        place = self.folder / "-".join([family.replace("/", "-"), *map(str, changes.values())])
        if family.endswith("/vision"):
            return save_tiny_vision(place, family.partition("/")[0], **changes)
        return save_tiny(place, family, chat="appending", **changes)

    def teacher(self, family):
        """A text model's teacher is of another family, and one of the two has a padded vocabulary."""
        if family.endswith("/vision"):
            return self.base(family, intermediate_size=80)
        other = "llama" if family == "gemma2" else "gemma2"
        return self.base(other, **TEACHERS[other])

    def student(self, family, objective):
        return self.base(family, vocab_size=544) if (family, objective) == ("gemma2", "distill") else self.base(family)

    def _reference(self, case):
        """Return the weights that the step is taken at, each record's loss, the step's loss and its gradients."""
        family, objective, settings, *_ = CASES[case]
        base, has_images = self.student(family, objective), family.endswith("/vision")
        torch.manual_seed(0)
        model = stock_model(base)
        if objective in ("reward", "classify"):
            options = {"num_labels": 1 if objective == "reward" else 3, "attn_implementation": "eager"}
            model = AutoModelForSequenceClassification.from_pretrained(base, dtype=torch.float32, **options)
        for name, parameter in model.named_parameters():
            # A flatter distribution makes other records' answers more likely, so that KTO's baseline is positive.
            parameter.data *= 0.8 if "embed_tokens" in name or "lm_head" in name else 1
            parameter.data += 0.002 * torch.randn_like(parameter)
        teacher = stock_model(self.teacher(family)).requires_grad_(False) if objective == "distill" else None
        if "nf4" in case:
            round_to_nf4(teacher)
        reader = (AutoProcessor if has_images else AutoTokenizer).from_pretrained(base)
        example = functools.partial(image_example if has_images else text_example, reader)
        given = formulas.Given(model, stock_model(base).requires_grad_(False), teacher, RECORDS, example)
        losses, weights = getattr(formulas, objective)(given, **settings)
        loss = losses @ weights / weights.sum()
        loss.backward()
        parameters = dict(model.named_parameters())
        gradients = {name: own.grad for name, own in parameters.items() if own.grad is not None}
        return {name: own.detach() for name, own in parameters.items()}, losses.tolist(), loss.item(), gradients

    def step(self, case, layout, **options):
        family, objective, settings, *others = CASES[case]
        kind = KINDS.get(objective, "preference")
        image = (lambda seed: {"type": "image", "path": f"{seed}.png"}) if family.endswith("/vision") else None
        path = write_lines(self.folder / f"{case}.jsonl", rows(kind, image))
        config = resolved(
            *f"model.name_or_path={self.student(family, objective)} objective={objective} dataset={kind}".split(),
            *f"dataset.path={path} dataset.eval_path={path} train.shuffle=false {layout}".split(),
            *(f"objective.{key}={'null' if value is None else value}" for key, value in settings.items()),
            *[f"objective.teacher={self.teacher(family)}"] * (objective == "distill"),
            f"dataset.cache_dir={self.folder / str(hash(layout))}",  # so that each layout computes its own reference
            *others,
        )
        step = functools.partial(objective_step, weights=self.reference(case)[0], **options)
        if config.topology.world_size == 1:
            return [step(config)]
        if self.ranks is None or not self.ranks[1].are_running or self.ranks[0] != config.topology:
            self.end()
            self.ranks = config.topology, Ranks(2, preloaded=True)
        return self.ranks[1].call(step, config)

    def end(self):
        if self.ranks is not None:
            self.ranks[1].end()


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    found = Workshop(tmp_path_factory.mktemp("objectives"))
    yield found
    found.end()


def assert_matches(results, reference, loss_tolerance=1e-5, tolerance=1e-5):
    _, losses, loss, expected = reference
    # A gradient that is zero but for rounding, such as a key bias's, is measured against a typical one.
    floor = 0.01 * torch.stack([own.norm() for own in expected.values()]).median()
    for metrics, evaluation, gradients in results:
        assert (metrics["loss"], evaluation.metrics["eval_loss"]) == pytest.approx((loss, loss), rel=loss_tolerance)
        assert [own["loss"] for own in evaluation.records.values()] == pytest.approx(losses, rel=10 * loss_tolerance)
        assert gradients.keys() == expected.keys()
        errors = {
            name: float((gradients[name] - own).norm() / max(own.norm(), floor)) for name, own in expected.items()
        }
        assert not {name: error for name, error in errors.items() if not error < tolerance}


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        pytest.param(layout, case, marks=[] if layout == "thd" and case in MAIN else pytest.mark.long)
        for layout, (_, cases) in LAYOUTS.items()
        for case in cases
    ],
)
@pytest.mark.quick_every(2)
def test_the_step_is_the_formulas(workshop, layout, case):
    assert_matches(workshop.step(case, LAYOUTS[layout][0]), workshop.reference(case))


@pytest.mark.long
@pytest.mark.parametrize("place", ["evaluation", "backward"])
@pytest.mark.parametrize("case", ["distill", "kto", "reward", "classify"])
def test_the_step_is_the_same_after_a_rank_runs_out_of_memory(workshop, case, place):
    assert_matches(workshop.step(case, SHARDED, fails_in=place), workshop.reference(case))


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "device"), [("", "cpu"), (SHARDED, "cpu"), pytest.param("", "cuda", marks=NEEDS_GPU)]
)
@pytest.mark.parametrize("case", ["distill", "kto", "reward", "classify"])
def test_bf16_is_close(workshop, case, layout, device):
    """As for cross-entropy, a fault costs a tensor 50% or more. `make gpu-check` can run the CUDA cases."""
    results = workshop.step(case, f"{layout} train.precision=bf16 train.activation_checkpointing=true", device=device)
    assert_matches(results, workshop.reference(case), loss_tolerance=0.02, tolerance=0.2)
