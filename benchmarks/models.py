"""Models of a real shape with random weights, and a tokenizer for the generated data. They need no network."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from benchmarks.workloads import REASONING_TEMPLATE, WORDS

Shape = dict[str, Any]

_QWEN3 = {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936}
_LARGE = {"num_attention_heads": 32, "tie_word_embeddings": False}
SHAPES: dict[str, Shape] = {
    "Qwen3-0.6B": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "Qwen3-1.7B": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    "Qwen3-8B": _QWEN3 | _LARGE | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288},
    "Qwen3-30B-A3B": _QWEN3
    | _LARGE
    | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_key_value_heads": 4, "hidden_size": 2048}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Llama-3-8B": _LARGE
    | {"model_type": "llama", "num_hidden_layers": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    | {"hidden_size": 4096, "intermediate_size": 14336},
}


def config_of(shape: Shape) -> PreTrainedConfig:
    usual = {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True, "max_position_embeddings": 2**17}
    return AutoConfig.for_model(**usual | shape)


def word_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = ["<unk>", "<|im_start|>", "<|im_end|>", "system", "user", "assistant", *WORDS]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(vocabulary)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(vocabulary[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<unk>", chat_template=REASONING_TEMPLATE
    )


def random_model(shape: Shape, device: torch.device) -> PreTrainedModel:
    """Return a bf16 model, whose weights are the same at every call."""
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16)


def save_model(folder: Path, shape: Shape) -> None:
    word_tokenizer().save_pretrained(folder)
    random_model(shape, torch.device("cuda" if torch.cuda.is_available() else "cpu")).save_pretrained(folder)
    torch.cuda.empty_cache()


def save_hybrid(folder: Path, tokenizer_of: str) -> str:
    """One period of Qwen3.5's layers, three of Gated DeltaNet and one of attention, with another model's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    attention = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = config_of({"model_type": "qwen3_5_text"} | attention | linear | sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_student(folder: Path, teacher: str) -> str:
    """Save a student that has every third layer of the teacher."""
    model = AutoModelForCausalLM.from_pretrained(teacher)
    model.model.layers = model.model.layers[::3]
    model.config.num_hidden_layers = len(model.model.layers)
    if getattr(model.config, "layer_types", None):
        model.config.layer_types = model.config.layer_types[::3]
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(teacher).save_pretrained(folder)
    return str(folder)


def save_reward_model(folder: Path, base: str) -> str:
    """Save the base with a new head for one score, so that two trainers can start from the same head."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
