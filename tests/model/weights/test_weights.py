"""Weights that are read a layer at a time."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from app.config import ModelConfig
from app.messages import UserError
from app.model.description import ModelDescription
from app.model.weights.reading import read_weights
from app.model.weights.stored import weight_files
from tests.helpers import tiny_model


def read(folder, **changes):
    settings = ModelConfig(str(folder), config=changes)
    return dict(read_weights(ModelDescription(settings), weight_files(settings)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_in_several_files_are_fused_as_transformers_fuses_them(tmp_path, dtype):
    model = tiny_model("qwen3_moe", num_experts=12, num_hidden_layers=11).to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(weight_files(ModelConfig(str(tmp_path)))) > 11
    torch.testing.assert_close(read(tmp_path), dict(model.state_dict()), rtol=0, atol=0)


def test_weights_that_are_absent_or_of_another_shape_are_refused(qwen):
    for change in ({"num_hidden_layers": 3}, {"intermediate_size": 32}, {"tie_word_embeddings": False}):
        with pytest.raises(UserError, match="no weights of the right shape"):
            read(qwen, **change)


def test_tied_weights_that_differ_in_the_file_are_not_silently_one(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    saved = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(saved | {"lm_head.weight": saved["model.embed_tokens.weight"] + 1}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="tie_word_embeddings=false"):
        read(tmp_path)
