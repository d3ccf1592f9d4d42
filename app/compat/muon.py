"""torch's Muon takes only whole matrices, so sharded and stacked ones need its orthogonalization by itself."""

from torch import Tensor
from torch.optim import _muon


def orthogonalized(matrix: Tensor) -> Tensor:
    """Run torch's Newton-Schulz iteration, in bf16 and with its defaults. A bf16 input is overwritten."""
    coefficients = _muon.DEFAULT_A, _muon.DEFAULT_B, _muon.DEFAULT_C
    return _muon._zeropower_via_newtonschulz(matrix, coefficients, _muon.DEFAULT_NS_STEPS, _muon.EPS)
