"""A tiny model of any family in transformers: its default config with every size shrunk, in the vendor's class."""

import dataclasses
import re
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

VOCABULARY = 512
_MOST_PARAMETERS = 20_000_000

_SIZES: dict[Any, str] = {
    64: """hidden_size d_model n_embd n_embed embed_dim dim emb_dim embedding_size embedding_dim word_embed_proj_dim
        out_hidden_size projection_dim text_hidden_size mm_hidden_size lru_width mamba_d_ssm vision_output_dim
        projector_input_dim projector_output_dim output_proj_dims
        attention_hidden_size codebook_dim adapter_in_dim""",
    96: """intermediate_size ffn_dim n_inner dff d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff d_inner
        intermediate_size_mlp block_ff_dim dense_intermediate_size prefix_dense_intermediate_size mlp_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size q_lora_rank global_head_dim o_lora_rank""",
    16: """head_dim kv_channels kv_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim
        mamba_d_head hidden_size_per_layer_input index_head_dim indexer_head_dim dim_head
        swa_head_dim chunk_size mamba_chunk_size""",
    8: """qk_rope_head_dim qk_nope_head_dim v_head_dim ssm_state_size mamba_d_state state_size rotary_dim laurel_rank
        mamba_num_heads mamba_n_heads n_mamba_heads""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts
        swa_num_attention_heads index_n_heads indexer_n_heads""",
    2: """num_key_value_heads num_global_key_value_heads swa_num_key_value_heads linear_num_key_heads n_groups
        mamba_n_groups num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts decoder_layers
        encoder_layers depth n_layer n_layers num_layers zero_expert_num""",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers",
    9: "sliding_window",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = "experts|^head_dim|^num_key_value_heads"
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_MAMBA = {"mamba_d_ssm": 128, "num_hidden_layers": 2}
# What a family's default config lacks of its vendor's checkpoints. None leaves a setting to be derived.
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1], "num_hidden_layers": 2},
    "falcon_h1": _MAMBA,
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "final_logit_softcapping": 30.0,
    },
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "llama4_text": {"floor_scale": 16, "attn_scale": 0.5, "no_rope_layers": [1, 0], "num_hidden_layers": 2},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "zaya": {"num_experts_per_tok": 1},
    "dots1": {"n_shared_experts": 1},
    "step3p5": {"sliding_window": 9},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "glm4v_moe_text": {"rope_parameters": _THREE_AXES | {"partial_rotary_factor": 1.0}},
}


def tiny_config(model_type: str, **changes: Any) -> PreTrainedConfig:
    """`changes` are for the language model."""
    kind = CONFIG_MAPPING[model_type]
    settings = _shrunk(kind())
    (settings.get("text_config") or settings).update(changes)
    return kind(**settings)


def vendor_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class with all of the model's towers."""
    for mapping in ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING")):
            return classes[type(config)]
    raise ValueError(f"{config.model_type} is no language model")


def tiny_model(model_type: str, **changes: Any) -> PreTrainedModel:
    config = tiny_config(model_type, **changes)
    with init_empty_weights():
        size = sum(parameter.numel() for parameter in vendor_class(config)(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = vendor_class(config)(config)
    # As initialised, a scan forgets within a token or two, which would hide a wrong state. The gradient of so steep
    # a decay is also mostly rounding, in the stock model too.
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(0.01, 0.2).log_()
    return model


def _shrunk(config: PreTrainedConfig) -> dict[str, Any]:
    """The arguments of a smaller config. What is derived from the sizes is left out, to be derived again."""
    values, own = vars(config), _OWN.get(config.model_type, {})
    settings: dict[str, Any] = {}
    for name, default in ((field.name, field.default) for field in dataclasses.fields(config)):
        value = values.get(name, default)
        if isinstance(value, PreTrainedConfig) or (name in own and name in config.sub_configs):
            inner = config.sub_configs[name]() if value is None else value
            kept = {key: item for key, item in inner.to_dict().items() if key in ("model_type", "is_decoder")}
            settings[name] = kept | _shrunk(inner)
        elif name in SIZES and (type(value) is int or (value is None and re.search(_NEEDED, name))):
            settings[name] = SIZES[name] if value != 0 else 0
        elif name in SIZES and isinstance(value, list):
            settings[name] = [SIZES[name]] * len(value)
        elif name.endswith(("token_id", "token_index")) and (isinstance(value, list) or (value or 0) >= VOCABULARY):
            settings[name] = VOCABULARY - 1 - len(settings) % 8
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
        elif name == "initializer_range":
            settings[name] = 0.05
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    rope = values.get("rope_parameters") or {}
    if "mrope_section" in rope or config.model_type.endswith(
        ("vl_text", "vl_moe_text", "omni_text", "glm4v_text", "glm_ocr_text")
    ):
        settings["rope_parameters"] = dict(_THREE_AXES)
    layers = _fewer_layers(config, settings)
    if "num_hidden_layers" in own:
        layers = {
            key: value[:1] * own["num_hidden_layers"] for key, value in layers.items() if key == "mlp_layer_types"
        }
    return settings | layers | {key: value for key, value in own.items() if key not in config.sub_configs}


def _fewer_layers(config: PreTrainedConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """One layer of each kind, and at least two."""
    count = getattr(config, "num_hidden_layers", None)
    if not isinstance(count, int) or count < 2:
        return {}
    values = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)} | settings
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == count}
    kinds = [str([own[at] for own in lists.values()]) for at in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:6]
    kept = kept if len(kept) > 1 else [0, 1]
    fewer: dict[str, Any] = {name: [own[at] for at in kept] for name, own in lists.items()}
    return fewer | ({"num_hidden_layers": len(kept)} if "num_hidden_layers" in values else {})
