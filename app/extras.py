"""The optional packages that some settings need."""

import importlib.util
import logging

from app.messages import UserError


def require_extra(package: str, extra: str, setting: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{setting} needs {package}, which is not installed. Run `pip install 'spanloom[{extra}]'`.")


def quiet_torchao_import() -> None:
    """transformers imports torchao wherever it is installed, which then warns of kernels that Spanloom never uses."""
    logging.getLogger("torchao").addFilter(lambda record: not record.getMessage().startswith("Failed to load"))
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())
