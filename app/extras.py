"""This module checks for the optional packages that some settings need, and quiets their imports."""

import importlib.util

from app.messages import UserError, drop_from_log


def require_extra(package: str, extra: str, setting: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{setting} needs {package}, which is not installed. Run `pip install 'spanloom[{extra}]'`.")


def quiet_optional_imports() -> None:
    """Drop warnings about unused kernels from packages that transformers and peft import if they are installed."""
    drop_from_log("bitsandbytes.backends.cpu.ops", "gemm_4bit_forward")
    drop_from_log("kernels._internals.hf_hub", "kernels-community/quantization-bitsandbytes")
    drop_from_log("torchao", "Failed to load")
    drop_from_log("torchao.kernel.intmm", "Detected no triton")
    drop_from_log("torch.utils._pytree", "Enum subclass")
