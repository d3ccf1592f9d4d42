"""Tiny image-text models with their real processors, and the stock references. Nothing here imports the product."""

import copy
import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, GenerationConfig, PreTrainedTokenizerFast

TEMPLATES = Path(__file__).parent / "templates" / "vision"
_VOCABULARY = 512
_HIDDEN = 32
_PATCH = 4
_TILE = 16
_STD = 0.1

# Runs of newlines merge, so the blank lines around Gemma 3's images join the text's own.
_CORPUS = [
    "system\nuser\nassistant\nmodel\ntool\nUser: Assistant: USER: ASSISTANT:",
    "What is in this picture? Describe the image. Which one is larger? How many are there? What colour is it?",
    "It is a red square and a blue circle. The first, the second. Yes. No. Hello, and thank you.",
    "a\n\n",
    "a\n\n\n",
    "a\n\n\n\n",
]
_DECODER = {
    "vocab_size": _VOCABULARY,
    "hidden_size": _HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "initializer_range": _STD,
}
_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": _PATCH,
    "initializer_range": _STD,
}
_WINDOWED = ["sliding_attention", "full_attention"]
_TILE_SIZE = {"height": _TILE, "width": _TILE}


@dataclasses.dataclass(frozen=True)
class _Family:
    """`parts` takes the tokenizer, and returns the config's settings and the processor."""

    parts: Callable
    template: str
    named_tokens: dict
    other_tokens: str = ""
    end_of_turn: str | None = None
    adds_bos: bool = False


def _qwen(tokenizer, text, tower):
    token_id = tokenizer.convert_tokens_to_ids
    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": _PATCH}
    sizes |= {"out_hidden_size": _HIDDEN, "num_position_embeddings": 16, "initializer_range": _STD}
    settings = {
        "text_config": text,
        "vision_config": sizes | tower,
        "image_token_id": token_id("<|image_pad|>"),
        "video_token_id": token_id("<|video_pad|>"),
        "vision_start_token_id": token_id("<|vision_start|>"),
        "vision_end_token_id": token_id("<|vision_end|>"),
    }
    token_pixels = (2 * _PATCH) ** 2
    size = {"shortest_edge": 4 * token_pixels, "longest_edge": 30 * token_pixels}
    return settings, transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size, patch_size=_PATCH),
        video_processor=transformers.Qwen3VLVideoProcessor(patch_size=_PATCH),
        tokenizer=tokenizer,
    )


def _mrope(section):
    """The base is small, so that every axis turns appreciably across a small grid."""
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section, "mrope_interleaved": True}


def _qwen3_vl(tokenizer):
    text = {"num_hidden_layers": 3, "rope_parameters": _mrope([4, 2, 2])}
    return _qwen(tokenizer, text, {"depth": 3, "deepstack_visual_indexes": [0, 1]})


def _qwen3_5(tokenizer):
    text = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": _mrope([2, 1, 1]) | {"partial_rotary_factor": 0.5},
    }
    return _qwen(tokenizer, text, {})


def _gemma3(tokenizer):
    settings = {
        "text_config": {"layer_types": _WINDOWED, "sliding_window": 12, "query_pre_attn_scalar": 16},
        "vision_config": _TOWER | {"image_size": 24, "vision_use_head": False},
        "mm_tokens_per_image": 9,
        "boi_token_index": tokenizer.boi_token_id,
        "eoi_token_index": tokenizer.eoi_token_id,
        "image_token_index": tokenizer.image_token_id,
    }
    images = transformers.Gemma3ImageProcessor(size={"height": 24, "width": 24})
    return settings, transformers.Gemma3Processor(image_processor=images, tokenizer=tokenizer, image_seq_length=9)


def _gemma4(tokenizer):
    """The processor takes no budget below 70 tokens. An image fits in the window, as at the vendor's defaults."""
    text = {
        "num_hidden_layers": 4,
        "layer_types": _WINDOWED * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 72,
        "global_head_dim": 32,
        "use_bidirectional_attention": "vision",
        "vocab_size_per_layer_input": _VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0,
    }
    tower = {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 160}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    settings = {
        "text_config": text,
        "vision_config": _TOWER | tower,
        "audio_config": audio | {"subsampling_conv_channels": [8, 4]},
        "video_token_id": tokenizer.convert_tokens_to_ids("<|video|>"),
        "eoa_token_index": tokenizer.eoa_token_id,
    }
    for name in ("boi", "eoi", "image", "boa", "audio"):
        settings[f"{name}_token_id"] = getattr(tokenizer, f"{name}_token_id")
    patches = {"patch_size": _PATCH, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return settings, transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(**patches),
        video_processor=transformers.Gemma4VideoProcessor(**patches),
        tokenizer=tokenizer,
        image_seq_length=70,
    )


_SMOL_TILES = {"size": {"longest_edge": 2 * _TILE}, "max_image_size": {"longest_edge": _TILE}}


def _smol_settings(tokenizer):
    return {
        "text_config": {"model_type": "llama"},
        "vision_config": _TOWER | {"image_size": _TILE},
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
    }


def _idefics3(tokenizer):
    return _smol_settings(tokenizer), transformers.Idefics3Processor(
        image_processor=transformers.Idefics3ImageProcessor(**_SMOL_TILES), tokenizer=tokenizer, image_seq_len=4
    )


def _smolvlm(tokenizer):
    return _smol_settings(tokenizer), transformers.SmolVLMProcessor(
        image_processor=transformers.SmolVLMImageProcessor(**_SMOL_TILES),
        video_processor=transformers.SmolVLMVideoProcessor(**_SMOL_TILES),
        tokenizer=tokenizer,
        image_seq_len=4,
    )


def _mistral3(tokenizer):
    settings = {
        "text_config": {"model_type": "mistral", "sliding_window": None},
        "vision_config": _TOWER | {"model_type": "pixtral", "hidden_size": 32, "head_dim": 16, "image_size": 40},
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "tie_word_embeddings": False,
    }
    images = transformers.PixtralImageProcessor(size={"longest_edge": 40}, patch_size=_PATCH)
    return settings, transformers.PixtralProcessor(
        image_processor=images, tokenizer=tokenizer, patch_size=_PATCH, spatial_merge_size=2
    )


def _llava(tokenizer):
    """The features are those before the tower's last layer, so that layer has no gradient."""
    settings = {
        "text_config": {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model", "image_size": _TILE},
        "image_token_index": tokenizer.image_token_id,
        "image_seq_length": 16,
    }
    return settings, transformers.LlavaProcessor(
        image_processor=transformers.CLIPImageProcessor(size={"shortest_edge": _TILE}, crop_size=_TILE_SIZE),
        tokenizer=tokenizer,
        patch_size=_PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def _internvl(tokenizer):
    tower = {"image_size": [_TILE, _TILE], "patch_size": [_PATCH, _PATCH], "layer_scale_init_value": 1.0}
    settings = {
        "text_config": {"model_type": "qwen2"},
        "vision_config": _TOWER | tower,
        "image_token_id": tokenizer.context_image_token_id,
        "image_seq_length": 4,
        "tie_word_embeddings": False,
    }
    return settings, transformers.InternVLProcessor(
        image_processor=transformers.GotOcr2ImageProcessor(size=_TILE_SIZE, max_patches=4),
        video_processor=transformers.InternVLVideoProcessor(size=_TILE_SIZE),
        tokenizer=tokenizer,
        image_seq_length=4,
    )


_CHATML = {"eos": "<|im_end|>", "pad": "<|endoftext|>"}
_QWEN = ("qwen", _CHATML, "<|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>")
_GEMMA = {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>"}
_GEMMA3 = _GEMMA | {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
_GEMMA4 = _GEMMA | {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
_GEMMA4 |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
_SMOL = (
    "smolvlm",
    {"bos": "<|im_start|>", "eos": "<end_of_utterance>", "pad": "<|im_end|>"},
    "<fake_token_around_image> <image> <global-img> "
    + " ".join(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
)
_LLAMA = {"bos": "<s>", "eos": "</s>", "pad": "<pad>"}
_MISTRAL = "[IMG] [IMG_BREAK] [IMG_END] [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_RESULTS] [/TOOL_RESULTS]"
_INTERNVL = _CHATML | {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>"}

VISION_FAMILIES = {
    "qwen3_vl": _Family(_qwen3_vl, *_QWEN),
    "qwen3_5": _Family(_qwen3_5, *_QWEN),
    "gemma3": _Family(_gemma3, "gemma3", _GEMMA3, "<start_of_turn> <end_of_turn>", "<end_of_turn>", adds_bos=True),
    "gemma4": _Family(_gemma4, "gemma4", _GEMMA4, "<|turn> <turn|> <|video|>", "<turn|>"),
    "idefics3": _Family(_idefics3, *_SMOL),
    "smolvlm": _Family(_smolvlm, *_SMOL),
    "mistral3": _Family(_mistral3, "mistral3", _LLAMA, _MISTRAL, adds_bos=True),
    "llava": _Family(_llava, "llava", _LLAMA | {"image": "<image>"}, adds_bos=True),
    "internvl": _Family(_internvl, "internvl", _INTERNVL | {"video": "<video>"}, "<|im_start|>"),
}


@functools.cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=_VOCABULARY - 64, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    return backend.to_str()


def _tokenizer(family):
    backend = Tokenizer.from_str(_trained())
    backend.add_special_tokens([*family.named_tokens.values(), *family.other_tokens.split()])
    if family.adds_bos:
        bos = family.named_tokens["bos"]
        ids = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=ids)
    named = {f"{name}_token": token for name, token in family.named_tokens.items()}
    usual = {name: named.pop(name) for name in ("bos_token", "eos_token", "pad_token") if name in named}
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **usual)


@torch.no_grad()
def _make_every_weight_matter(model):
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # As initialised, a scan forgets within a token or two, which would hide a wrong state.
            parameter.uniform_(0.01, 0.2).log_()
        elif parameter.min() == parameter.max():
            # Norms, biases and layer scales start constant, as do Gemma 3's projector and Gemma 4's positions.
            if parameter.ndim > 1:
                parameter.zero_()
            parameter.add_(_STD * torch.randn_like(parameter))
        if model.config.model_type == "gemma4" and name.endswith("q_norm.weight"):
            # Gemma 4 leaves its scores unscaled, and so sharp a softmax would magnify rounding.
            parameter.mul_(0.5 * parameter.numel() ** -0.5)


def _use_separate_files(folder):
    """Vendors before Gemma 4 keep the image and video processors' settings in files of their own."""
    path = folder / "processor_config.json"
    settings = json.loads(path.read_text())
    for key, name in (("image_processor", "preprocessor"), ("video_processor", "video_preprocessor")):
        if key in settings:
            own = settings.pop(key) | {"processor_class": settings["processor_class"]}
            (folder / f"{name}_config.json").write_text(json.dumps(own, indent=2))
    path.write_text(json.dumps(settings, indent=2))


def save_tiny_vision(folder, family, **changes):
    """Saves a seeded fp32 model and its processor, and returns `folder`.

    `changes` are for the language model's config, except `vision_config`, a dict of changes for the tower's.
    """
    path = Path(folder)
    spec = VISION_FAMILIES[family]
    tokenizer = _tokenizer(spec)
    settings, processor = spec.parts(tokenizer)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    settings["vision_config"] |= changes.pop("vision_config", {})
    settings["text_config"] = _DECODER | ids | settings["text_config"] | changes
    if "tie_word_embeddings" in changes:
        settings["tie_word_embeddings"] = changes["tie_word_embeddings"]
    config = AutoConfig.for_model(family, initializer_range=_STD, **copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        _make_every_weight_matter(model)
    if spec.end_of_turn:
        ids["eos_token_id"] = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(spec.end_of_turn)]
    model.generation_config = GenerationConfig(**ids)
    model.save_pretrained(path)

    processor.save_pretrained(path)
    if family != "gemma4":
        _use_separate_files(path)
    template = (TEMPLATES / f"{spec.template}.jinja").read_text()
    if spec.template in ("smolvlm", "llava"):
        # Only the processor reads this file, so the tokenizer has no template.
        (path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    else:
        (path / "chat_template.jinja").write_text(template)
    return folder


def picture(seed, width, height):
    """Returns seeded RGB noise, at a fine and a coarse scale, so that pictures still differ once they are shrunk."""
    random = np.random.default_rng(seed)
    fine = Image.fromarray(random.integers(0, 256, (height, width, 3), dtype=np.uint8))
    coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), dtype=np.uint8))
    return Image.blend(fine, coarse.resize((width, height), Image.Resampling.NEAREST), 0.5)


def stock_example(processor, messages, images, **template_options):
    """Returns the processor's tensors, as a batch of one, with unshifted `labels` for the last answer.

    Content is a string or parts, and each `{"type": "image"}` part takes the next of `images`.
    """
    assert messages[-1]["role"] == "assistant"
    messages = [
        turn | {"content": [{"type": "text", "text": turn["content"]}]}
        if isinstance(turn.get("content"), str)
        else turn
        for turn in messages
    ]

    def encode(turns, is_prompt):
        text = processor.apply_chat_template(turns, add_generation_prompt=is_prompt, **template_options)
        # This is the processor's own rule when it tokenizes a chat: BOS is not added twice.
        bos = processor.tokenizer.bos_token
        has_bos = bos is not None and text.startswith(bos)
        nested = [list(images)] if images else None
        return dict(processor(text=[text], images=nested, add_special_tokens=not has_bos, return_tensors="pt"))

    example = encode(messages, is_prompt=False)
    ids = example["input_ids"][0].tolist()
    prompt = encode(messages[:-1], is_prompt=True)["input_ids"][0].tolist()
    assert ids[: len(prompt)] == prompt
    special = {index for index, token in processor.tokenizer.added_tokens_decoder.items() if token.special}
    end = 1 + max(at for at in range(len(prompt), len(ids)) if ids[at] in special)
    labels = [token if len(prompt) <= at < end else -100 for at, token in enumerate(ids)]
    return example | {"labels": torch.tensor([labels])}


def reference_gradients(folder_or_model, examples):
    """Returns the mean loss over all labelled tokens, as a float, and each trainable parameter's gradient.

    The stock model takes one example at a time. An unused parameter's gradient is zero. A given model is left as it is.
    """
    if isinstance(folder_or_model, str | os.PathLike):
        model = AutoModelForImageTextToText.from_pretrained(folder_or_model, dtype=torch.float32)
    else:
        model = copy.deepcopy(folder_or_model)
    model.set_attn_implementation("eager")
    total = 0.0
    count = 0
    for example in examples:
        inputs = dict(example)
        targets = inputs.pop("labels")[0, 1:]
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        total = total + F.cross_entropy(logits, targets, reduction="sum")
        count += int((targets != -100).sum())
    loss = total / count
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return loss.item(), dict(zip(trained, gradients, strict=True))
