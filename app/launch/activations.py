"""What a forward and backward pass hold beside the weights. benchmarks/budgets.py compares it with a live count."""

from transformers import PreTrainedModel

from app.config import Head
from app.config.execution import MemorySettings
from app.config.resolved import ModelSpec
from app.config.routes import PLAIN, Routes
from app.model.head import chunk_logits
from app.model.layers import TILE_TOKENS
from app.model.traits import Architecture, ModelTraits

# For each output of a recurrent mixer's projections. A scan in plain torch keeps fp32 chunks and states, which took
# 33 to 44 bytes on Qwen3.5's and Nemotron-H's shapes. The convolution's figure is measured, and the kernel's a guess.
_TORCH_SCAN_BYTES, _FUSED_SCAN_VALUES, _CONVOLUTION_VALUES = 38, 6, 3


class Activations:
    """In bytes, for pre-norm layers with a gated MLP. The model may be on the meta device."""

    def __init__(self, model: PreTrainedModel, spec: ModelSpec, device: str, routes: Routes) -> None:
        traits, sizes = ModelTraits(model), Architecture(model.config).sizes
        self._sizes, self._device, self._stock_head = sizes, device, spec.base.head is Head.stock
        self._bytes = value = 2 if spec.bf16 else 4
        self._trains_head, self._can_tile = traits.trains_head, bool(traits.tokenwise_modules)

        # What autograd keeps for each token.
        norm = value if routes.norm != PLAIN.norm else 4 + (value if spec.lora is None else 0)
        attention = (sizes.queries + sizes.keys) * 2 * value
        scan = _FUSED_SCAN_VALUES * value if routes.scan == "fla" else _TORCH_SCAN_BYTES
        mixers = [own.width * (scan if own.scans else _CONVOLUTION_VALUES * value) for own in traits.recurrent_layers]
        self._mixers = mixers + [attention] * max(sizes.layers - len(mixers), 0)
        normed = 2 * sizes.hidden + (sizes.queries + sizes.keys if traits.has_qk_norm else 0)
        gated = 4 if routes.activation == PLAIN.activation or sizes.experts else 3
        mlp = value * (gated * sizes.inner + 2 * sizes.hidden * sizes.experts)
        self._inside_tiles, self._inputs_of_tiles = normed * norm + mlp, normed * value
        self._normalized = 2 * sizes.hidden * value
        self._attention_outputs = (len(self._mixers) - len(mixers)) * sizes.queries * value
        self._fused_head = routes.head != PLAIN.head

    def on_device(self, tokens: int, targets: int, keys: int, settings: MemorySettings) -> dict[str, float]:
        """For a micro-batch of these tokens, of which some are targets, and for which attention gathers these keys."""
        sizes = self._sizes
        tiled = settings.tiled and self._can_tile and tokens > TILE_TOKENS
        beside_mixer = self._normalized + (self._inputs_of_tiles if tiled else self._inside_tiles)
        layer = tokens * (max(self._mixers) + beside_mixer) + (TILE_TOKENS * self._inside_tiles if tiled else 0)
        # The backward pass of one layer has its own results, and the gathered keys with their gradients.
        working = layer / 2 + keys * sizes.keys * (4 * self._bytes + 8)
        head = self._head(tokens, targets, settings.tiled)
        share = settings.recomputed_share(sizes.layers)
        kept = (1 - share) * tokens * (sum(self._mixers) + sizes.layers * beside_mixer)
        inputs = tokens * sizes.hidden * self._bytes * (2 if settings.offload else share * sizes.layers)
        inputs += share * tokens * self._attention_outputs if settings.keeps_attention else 0
        if share < 1:  # the last layers have freed their activations before any layer is recomputed
            return {"activations": inputs + kept + working, "loss head": head}
        # The head is done before the first layer is recomputed, so only what it needs beyond that counts.
        # On a CPU, the heap keeps what the head has freed.
        return {
            "activations": inputs + layer + working,
            "loss head": head if self._device == "cpu" else max(head - layer - working, 0),
        }

    def offloaded(self, tokens: int) -> float:
        """torch rounds each pinned tensor up to a power of two."""
        return self._sizes.layers * 2 ** (tokens * self._sizes.hidden * self._bytes - 1).bit_length()

    def _head(self, tokens: int, targets: int, tiled: bool) -> float:
        sizes = self._sizes
        matrix = sizes.vocabulary * sizes.hidden if self._trains_head else 0
        if self._stock_head:
            return sizes.vocabulary * (2 * self._bytes * tokens + 8 * targets) + 4 * matrix
        logits = min(targets * sizes.vocabulary, chunk_logits(self._device, self._fused_head, tiled))
        if self._fused_head:
            return self._bytes * logits + 4 * matrix + 8 * targets * sizes.hidden
        return 8 * logits + (4 + self._bytes) * matrix + 8 * targets * sizes.hidden
