"""A vendor's quantized checkpoint gives its true values or a refusal, and never its raw codes."""

import json

import pytest
import torch
from safetensors.torch import save_file

from app.config import ModelConfig
from app.messages import UserError
from app.model.description import ModelDescription
from app.model.weights.reading import read_weights
from app.model.weights.stored import quantization, weight_files
from tests.checkpoint.test_export import edit, export, tensors
from tests.helpers import save_tiny

E4M3 = torch.float8_e4m3fn


def quantized(base, files, quantize):
    """Rewrite the base, and return its true tensors. `quantize` gives a tensor's stored parts and its true values."""
    torch.manual_seed(0)
    stored, true = {}, {}
    for name, tensor in tensors(base).items():
        parts, true[name] = quantize(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    save_file(stored, base / "model.safetensors")
    edit(base / "config.json", **files.get("config.json", {}))
    if "hf_quant_config.json" in files:
        (base / "hf_quant_config.json").write_text(json.dumps(files["hf_quant_config.json"]))
    return true


def fp8(scaled="tensor", suffix="_scale", dtype=E4M3, **others):
    """Quantize the projections. Blocks of 32 do not divide the hidden size of 48. `others` are stored beside each."""

    def quantize(name, tensor):
        if not name.endswith("_proj.weight"):
            return None
        rows, columns = tensor.shape
        height, width = {"tensor": (rows, columns), "row": (1, columns), "block": (32, 32), "4d": (128, 128)}[scaled]
        values, scales = (tensor * 100).to(dtype), torch.rand(-(-rows // height), -(-columns // width)) / 50
        true = values.float() * torch.kron(scales, torch.ones(height, width))[:rows, :columns]
        scales = {"tensor": scales[0, 0], "4d": scales[:, None, :, None]}.get(scaled, scales)
        beside = {name.removesuffix("weight") + key: value.clone() for key, value in others.items()}
        return {name: values} | ({name + suffix: scales} if suffix else {}) | beside, true

    return quantize


def mxfp4(name, tensor):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    groups = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
    blocks, scales = torch.randint(256, (*groups, 16)).byte(), torch.randint(119, 123, groups).byte()
    true = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, true


def declared(key="quantization_config", **settings):
    return {"config.json": {key: settings}}


def compressed(key, form="float-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 8, "type": "float"} | weights}}
    return declared(key, quant_method="compressed-tensors", format=form, config_groups=groups)


def old_modelopt(algorithm):
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}}


ONE = torch.ones(())


def read(base):
    settings = ModelConfig(str(base))
    return dict(read_weights(ModelDescription(settings), weight_files(settings)))


@pytest.mark.parametrize(
    ("files", "quantize"),
    [
        (old_modelopt("FP8"), fp8(input_scale=ONE, k_scale=ONE)),
        (declared(quant_method="modelopt", quant_algo="FP8"), fp8(input_scale=ONE)),
        (declared(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN"), fp8("row")),
        (declared(quant_method="modelopt", quant_algo="fp8_pb_wo"), fp8("4d")),
        (compressed("quantization_config", block_structure=[32, 32]), fp8("block")),
        (compressed("quantization_config", "naive-quantized"), fp8("row", dtype=torch.float8_e5m2)),
        (compressed("compression_config", block_structure="32x32"), fp8("block")),
        (compressed("compression_config", "naive-quantized"), fp8(weight_zero_point=torch.zeros(1).to(E4M3))),
        (declared(quant_method="fp8"), fp8(dtype=torch.float8_e4m3fnuz)),
    ],
)
def test_each_makers_fp8_gives_its_true_values(tmp_path, files, quantize):
    true = quantized(save_tiny(tmp_path, "llama", intermediate_size=160), files, quantize)
    assert quantization(ModelConfig(str(tmp_path))).name == "FP8"
    torch.testing.assert_close(read(tmp_path), true, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("files", "quantize", "cause"),
    [
        ({}, fp8(), "is in FP8 .* says how"),
        ({}, fp8(suffix=None, dtype=torch.float8_e5m2fnuz), "is in FP8 .* says how"),
        ({}, fp8(dtype=torch.int8), "is in int8. Neither"),
        (declared(quant_method="fp8"), fp8(suffix="_factor"), "has no scales"),
        (declared(quant_method="fp8"), fp8(dtype=torch.int8), "said to be in FP8, but .* int8"),
        (declared(quant_method="fp8"), fp8(suffix=None, weight_scale=torch.ones(5, 5)), r"scales are \[5, 5\]"),
        (declared(quant_method="fp8"), fp8(weight_zero_point=ONE), "zero points"),
        (declared(quant_method="quark"), fp8(), "quantized with quark"),
        (declared(quant_method="awq"), fp8(dtype=torch.int32), "quantized with awq"),
        (declared(load_in_4bit=True), fp8(dtype=torch.uint8), "quantized with bitsandbytes"),
        (old_modelopt("NVFP4"), fp8(dtype=torch.uint8), "ModelOpt's NVFP4"),
        (compressed("compression_config", "naive-quantized", type="int"), fp8(dtype=torch.int8), "int8"),
    ],
)
def test_any_other_quantized_tensor_is_refused(tmp_path, files, quantize, cause):
    quantized(save_tiny(tmp_path, "llama"), files, quantize)
    with pytest.raises(UserError, match=f"{cause}.*unquantized checkpoint"):
        read(tmp_path)


def test_full_fine_tuning_refuses_undeclared_fp8_in_a_pickled_file_too(tmp_path):
    quantized(base := save_tiny(tmp_path / "base"), {}, fp8())
    torch.save(tensors(base), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    with pytest.raises(UserError, match="is in FP8"):
        export(base)


@pytest.mark.parametrize(
    ("family", "changes", "files", "quantize"),
    [
        ("qwen3_moe", {}, declared(quant_method="fp8", weight_block_size=[32, 32]), fp8("block", "_scale_inv")),
        ("gpt_oss", {"hidden_size": 64}, declared(quant_method="mxfp4"), mxfp4),
        ("llama", {"dtype": "bfloat16"}, old_modelopt("FP8"), fp8(input_scale=ONE, v_scale=ONE)),
        ("llama", {}, compressed("compression_config"), fp8()),
    ],
)
@pytest.mark.quick_every(2)
def test_the_export_of_a_quantized_base_is_unquantized(tmp_path, capsys, family, changes, files, quantize):
    base = save_tiny(tmp_path / "base", family, **changes)
    true = quantized(base, files, quantize)
    out = export(base, "optimizer.lr=0")
    assert "It is dequantized as it is read" in capsys.readouterr().out
    dtype = getattr(torch, changes.get("dtype", "float32"))
    torch.testing.assert_close(tensors(out), {name: tensor.to(dtype) for name, tensor in true.items()}, rtol=0, atol=0)
    assert not json.loads((out / "config.json").read_text()).keys() & {"quantization_config", "compression_config"}
    assert not (out / "hf_quant_config.json").exists()
