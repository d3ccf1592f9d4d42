"""Each private name that app/compat uses, against the public behaviour that it stands for.

tests/model/mixers covers attention's, tests/parallel DTensor's, and tests/training/test_fallback.py recovery's.
"""

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from app.compat import models
from app.config import ModelConfig
from app.model.weights.loading import empty_model
from tests.helpers import tiny_model


def test_a_model_names_its_layers_and_its_attention():
    model = tiny_model("qwen3")
    assert type(model.model.layers[0]).__name__ in models.decoder_layer_classes(model)
    model.set_attn_implementation("sdpa")
    assert models.attention_implementation(model) == "sdpa"


def test_tensors_are_converted_as_transformers_loads_and_saves_them(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    path = models.find_file(str(tmp_path), "model.safetensors", None, required=True)
    assert models.find_file(str(tmp_path), "absent.bin", None, required=False) is None
    empty = empty_model(ModelConfig(str(tmp_path)), model.config)
    torch.testing.assert_close(models.as_stored(empty, dict(model.state_dict())), load_file(path))
    with safe_open(path, "pt") as file:
        models.load_stored(empty, {name: file.get_slice(name) for name in load_file(path)}, torch.float32)
    torch.testing.assert_close(empty.state_dict(), model.state_dict())


def test_each_stored_name_has_its_tensor_in_the_model():
    expert = "model.layers.1.block_sparse_moe.experts.{}.w2.weight"
    found = models.stored_names(tiny_model("mixtral"), [*map(expert.format, (10, 2)), "norm.weight", "mtp.weight"])
    assert {name: (home.target, home.number) for name, home in found.items()} == {
        expert.format(2): ("model.layers.1.mlp.experts.down_proj", 0),
        expert.format(10): ("model.layers.1.mlp.experts.down_proj", 1),
        "norm.weight": ("model.norm.weight", 0),
    }
    assert models.can_replace_attention(tiny_model("llama")) and not models.can_replace_attention(tiny_model("bloom"))
