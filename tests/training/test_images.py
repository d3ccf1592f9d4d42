"""A step on records with images has the gradient of the stock processor and model, one sample at a time."""

import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText, AutoProcessor

from app.messages import UserError
from tests.helpers import resolved, write_lines
from tests.processes import Ranks
from tests.training.image_rank import image_step
from tests.training.references import adapter_values, round_to_nf4
from tests.vision import VISION_FAMILIES, picture, reference_gradients, save_tiny_vision, stock_example

PICTURES = {"a": (1, 24, 40), "b": (2, 24, 40), "c": (3, 64, 48)}
# The first two share an image, the third has another of the same size, and the fourth has the first one later on.
QUESTIONS = [
    (["a", "What does the gauge read?"], "It reads 42."),
    (["a", "What colour is its needle?"], "Red"),
    (["b", "What does the gauge read?"], "It reads 7."),
    (["Compare", "c", "with", "a", "please."], "The first is higher."),
    (["Is there a picture here?"], "No"),
]
LAYOUTS = {
    "one": "",
    "bshd": "collator=bshd",
    "left": "collator=bshd collator.padding_side=left",
    "packed": "collator=packed collator.max_tokens=400",
    "cp2-fsdp": "parallel.cp=2 parallel.shard=true",
    "cp2-bshd": "parallel.cp=2 collator=bshd",
    # Each sample is a micro-batch, so that some pass has an image on one rank only.
    "dp2": "parallel.dp=2 collator.max_tokens=8",
    "dp2-fsdp": "parallel.dp=2 parallel.shard=true collator.max_tokens=8",
}
# Where the last layers reuse earlier keys, what a full layer makes of an image's tokens reaches no answer.
VARIANTS = {"gemma4-unshared": {"num_kv_shared_layers": 0}}
ALL = "model.train_vision=all"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
long = functools.partial(pytest.param, marks=pytest.mark.long)


def turns(parts, answer, image):
    content = [image(part) if part in PICTURES else {"type": "text", "text": part} for part in parts]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]


class Gallery:
    def __init__(self, folder):
        self.folder, self.ranks = folder, None
        for name, arguments in PICTURES.items():
            picture(*arguments).save(folder / f"{name}.png")
        records = [turns(*own, lambda name: {"type": "image", "path": f"{name}.png"}) for own in QUESTIONS]
        write_lines(folder / "chats.jsonl", [{"messages": own} for own in records])
        rejected = [{"role": "assistant", "content": "I cannot see."}]
        write_lines(folder / "pairs.jsonl", [{"prompt": [q], "chosen": [a], "rejected": rejected} for q, a in records])
        self.base = functools.cache(
            lambda name: save_tiny_vision(folder / name, name.partition("-")[0], **VARIANTS.get(name, {}))
        )
        self.reference = functools.cache(lambda family: reference_gradients(self.base(family), self.examples(family)))

    def examples(self, family, answer=None):
        processor = AutoProcessor.from_pretrained(self.base(family))
        return [
            stock_example(
                processor,
                turns(parts, answer or own, lambda _: {"type": "image"}),
                [picture(*PICTURES[part]) for part in parts if part in PICTURES],
            )
            for parts, own in QUESTIONS
        ]

    def model(self, family):
        return AutoModelForImageTextToText.from_pretrained(self.base(family), dtype=torch.float32)

    def step(self, family, layout, overrides=ALL, **options):
        data = f"dataset=chat dataset.path={self.folder}/chats.jsonl" if "dataset=" not in overrides else ""
        config = resolved(*f"model.name_or_path={self.base(family)} {data} {LAYOUTS[layout]} {overrides}".split())
        if config.topology.world_size == 1:
            return [image_step(config, **options)]
        if self.ranks is None or not self.ranks[1].are_running or self.ranks[0] != config.topology:
            self.end()
            self.ranks = config.topology, Ranks(2, preloaded=True)
        return self.ranks[1].call(functools.partial(image_step, **options), config)

    def end(self):
        if self.ranks is not None:
            self.ranks[1].end()


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    found = Gallery(tmp_path_factory.mktemp("images"))
    yield found
    found.end()


def worst_error(gradients, expected):
    """A gradient that is zero but for rounding, such as a key bias's, is measured against a typical one."""
    floor = 0.01 * torch.stack([own.norm() for own in expected.values()]).median()
    assert gradients.keys() <= expected.keys()
    return max(
        (float((gradients.get(name, 0) - wanted).norm() / max(wanted.norm(), floor)), name)
        for name, wanted in expected.items()
    )


def assert_matches(results, loss, expected, tolerance=1e-5, loss_tolerance=1e-5):
    for metrics, eval_loss, gradients, _ in results:
        assert (metrics["loss"], eval_loss) == pytest.approx((loss, loss), rel=loss_tolerance)
        error, name = worst_error(gradients, expected)
        assert error < tolerance, name


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        (pytest.param if (layout, family) == ("one", "qwen3_vl") else long)(layout, family)
        for layout in LAYOUTS
        for family in (
            [*VISION_FAMILIES, *VARIANTS] if layout in ("one", "bshd", "cp2-fsdp") else ("qwen3_vl", "gemma4")
        )
    ],
)
def test_the_gradient_is_the_stock_models(gallery, layout, family):
    assert_matches(gallery.step(family, layout), *gallery.reference(family))


@pytest.mark.long
@pytest.mark.parametrize(
    ("omission", "family"),
    [
        ("sharing by ids", "llava"),
        ("ordinary positions", "qwen3_5"),
        ("no DeepStack", "qwen3_vl"),
        ("causal images", "gemma3"),
        ("spans in all layers", "gemma4-unshared"),
    ],
)
def test_each_omission_shows_in_the_gradient_and_a_familys_own_is_refused_at_the_start(gallery, omission, family):
    [(_, _, gradients, _)] = gallery.step(family, "one", omission=omission, checked=False)
    assert worst_error(gradients, gallery.reference(family)[1])[0] > 0.01
    if omission != "sharing by ids":
        with pytest.raises(UserError, match="start-up check failed .* on an image"):
            gallery.step(family, "one", omission=omission)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["one", "bshd", "cp2-fsdp"])
def test_each_distinct_image_is_encoded_once_and_cp_ranks_divide_them(gallery, layout):
    values = [result[-1] for result in gallery.step("llava", layout, "collator.max_tokens=4096")]
    assert sum(values) == len(PICTURES) * gallery.examples("llava")[0]["pixel_values"].numel() and all(values)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "overrides", "trained"),
    [
        ("qwen3_vl", "", ()),
        ("qwen3_vl", "model.train_vision=projector", ("merger",)),
        ("gemma4", "model.train_vision=projector model.head=stock", ("embed_vision",)),
        ("idefics3", "model.train_vision=projector", ("connector",)),
        ("qwen3_vl", f"{ALL} train.activation_checkpointing=true", ("visual",)),
    ],
)
def test_train_vision_chooses_what_trains(gallery, family, overrides, trained):
    loss, every = gallery.reference(family)
    expected = {
        n: g for n, g in every.items() if any(p in n for p in (*trained, "language_model", "text_model", "lm_head"))
    }
    results = gallery.step(family, "dp2-fsdp", overrides)
    assert_matches(results, loss, expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "family", "overrides"),
    [
        ("one", "gemma3", "model.quantize=nf4"),
        ("one", "qwen3_vl", f"{ALL} train.compile=true"),
        ("cp2-fsdp", "qwen3_vl", "model.train_vision=projector"),
        ("cp2-fsdp", "gemma4", ALL),
    ],
)
def test_an_adapter_has_pefts_gradient(gallery, layout, family, overrides):
    results = gallery.step(family, layout, f"lora.rank=4 lora.train_tokens=false {overrides}")
    trained, model = results[0][2], gallery.model(family)
    if "nf4" in overrides:
        round_to_nf4(torch.nn.ModuleDict({"model": model.model.language_model}))
    layers = [name.partition(".lora_A")[0] for name in trained if ".lora_A" in name]
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=layers)).base_model.model
    model.load_state_dict(dict(adapter_values(model)), strict=False)
    whole = [name for name in trained if ".lora_" not in name]
    for name in whole:
        model.get_parameter(name).requires_grad_(True)
    assert bool(whole) == ("train_vision" in overrides)
    assert any("language_model" not in name for name in layers) == (ALL in overrides)
    assert_matches(results, *reference_gradients(model, gallery.examples(family)))


@pytest.mark.long
@pytest.mark.parametrize(("layout", "family"), [("bshd", "qwen3_vl"), ("cp2-fsdp", "qwen3_vl"), ("cp2-fsdp", "gemma3")])
def test_dpo_has_the_formulas_gradient(gallery, layout, family):
    model = gallery.model(family)

    def reward(example):
        labels = example.pop("labels")[0, 1:]
        log_probability = -F.cross_entropy(model(**example).logits[0, :-1], labels, reduction="sum")
        return 0.1 * (log_probability + 6.6 * (labels != -100).sum())

    sides = zip(gallery.examples(family), gallery.examples(family, "I cannot see."), strict=True)
    loss = torch.stack([F.softplus(reward(rejected) - reward(chosen)) for chosen, rejected in sides]).mean()
    names, parameters = zip(*model.named_parameters(), strict=True)
    expected = dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))
    data = f"dataset=preference objective=dpo dataset.path={gallery.folder}/pairs.jsonl {ALL}"
    assert_matches(gallery.step(family, layout, data), loss.item(), expected)


@pytest.mark.long
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_after_a_rank_runs_out_of_memory_the_images_exchange_still_matches(gallery, family, place):
    assert_matches(gallery.step(family, "cp2-fsdp", fails_in=place), *gallery.reference(family))


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_bf16_is_close(gallery, family, device):
    """As for text, a fault costs a tensor 50% or more. `make gpu-check` runs the CUDA cases."""
    loss, every = gallery.reference(family)
    layout = "cp2-fsdp" if (family, device) == ("qwen3_vl", "cpu") else "one"
    results = gallery.step(family, layout, "train.precision=bf16 model.train_vision=projector", device=device)
    assert_matches(results, loss, {name: every[name] for name in results[0][2]}, tolerance=0.2, loss_tolerance=0.005)
