"""This module estimates the memory of a pass's activations. benchmarks/budgets.py compares it with a live count."""

from app.config.execution import PLAIN, MemorySettings, Routes
from app.model.adapters.dora import dora_sizes
from app.model.heads import chunk_logits, mapped_logits
from app.model.layers import TILE_TOKENS
from app.model.traits import Architecture, ModelTraits
from app.model.vision.embedding import VALUES_IN_A_CALL
from app.training.job import Job, Setup, sample_images

# These sizes are per output of a recurrent mixer's projections. A plain torch scan keeps fp32 chunks and states: 33 to
# 44 bytes on Qwen3.5's and Nemotron-H's shapes. The convolution's figure is measured, and the fused scan's is a guess.
_TORCH_SCAN_BYTES, _FUSED_SCAN_VALUES, _CONVOLUTION_VALUES = 38, 6, 3


class Activations:
    """The estimates are in bytes, and assume pre-norm layers with a gated MLP. The model may be on the meta device."""

    def __init__(self, setup: Setup, device: str, routes: Routes) -> None:
        spec, traits, sizes = setup.config.model, ModelTraits(setup.shape), Architecture(setup.shape.config).sizes
        self._sizes, self._device, self._stock_head = sizes, device, not setup.execution.chunked_head
        # An objective's own head has each frozen model's hidden states, and a chunk of its logits.
        self._logit_copies = setup.objective.logit_copies + len(setup.frozen_models)
        self._frozen_width = sum(own.architecture.sizes.hidden for own in setup.frozen_models.values())
        self._is_scorer = traits.is_scorer
        self._bytes = value = 2 if spec.bf16 else 4
        self._trains_head, self._can_tile = traits.trains_head, bool(traits.tokenwise_modules)

        # Autograd keeps this many bytes for each token.
        norm = value if routes.norm != PLAIN.norm else 4 + (value if spec.lora is None else 0)
        attention = (sizes.queries + sizes.keys) * 2 * value
        scan = _FUSED_SCAN_VALUES * value if routes.scan == "fla" else _TORCH_SCAN_BYTES
        mixers = [own.width * (scan if own.scans else _CONVOLUTION_VALUES * value) for own in traits.recurrent_layers]
        self._mixers = mixers + [attention] * max(sizes.layers - len(mixers), 0)
        normed = 2 * sizes.hidden + (sizes.queries + sizes.keys if traits.has_qk_norm else 0)
        gated = 4 if routes.activation == PLAIN.activation or sizes.experts else 3
        mlp = value * (gated * sizes.inner + 2 * sizes.hidden * sizes.experts)
        self._inside_tiles, self._inputs_of_tiles = normed * norm + mlp, normed * value
        dora = dora_sizes(setup.shape)
        self._dora_matrix = dora.largest_matrix * (value + 4)
        self._normalized = (2 * sizes.hidden + dora.outputs / sizes.layers) * value
        self._attention_outputs = (len(self._mixers) - len(mixers)) * sizes.queries * value
        self._fused_head = routes.head != PLAIN.head

    def on_device(self, tokens: int, targets: int, keys: int, settings: MemorySettings) -> dict[str, float]:
        """Return the device memory, by use, of a micro-batch with this many tokens, targets and gathered keys."""
        sizes = self._sizes
        tiled = settings.tiled and self._can_tile and tokens > TILE_TOKENS
        beside_mixer = self._normalized + (self._inputs_of_tiles if tiled else self._inside_tiles)
        layer = tokens * (max(self._mixers) + beside_mixer) + (TILE_TOKENS * self._inside_tiles if tiled else 0)
        # The backward pass of one layer has its own results, and the gathered keys with their gradients.
        working = layer / 2 + keys * sizes.keys * (4 * self._bytes + 8) + self._dora_matrix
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
        """Return the pinned host memory of the layers' offloaded inputs. torch rounds each up to a power of two."""
        return self._sizes.layers * 2 ** (tokens * self._sizes.hidden * self._bytes - 1).bit_length()

    def _head(self, tokens: int, targets: int, tiled: bool) -> float:
        if self._is_scorer:
            return 0
        sizes = self._sizes
        matrix = sizes.vocabulary * sizes.hidden if self._trains_head else 0
        mapped = targets * sizes.vocabulary
        mapped = mapped if self._stock_head else min(mapped, mapped_logits(self._device))
        own = 4 * self._logit_copies * mapped + self._bytes * targets * self._frozen_width
        if self._stock_head:
            return sizes.vocabulary * (2 * self._bytes * tokens + 8 * targets) + 4 * matrix + own
        logits = min(targets * sizes.vocabulary, chunk_logits(self._device, self._fused_head, tiled))
        if self._fused_head:
            return self._bytes * logits + 4 * matrix + 8 * targets * sizes.hidden + own
        return 8 * logits + (4 + self._bytes) * matrix + 8 * targets * sizes.hidden + own


class ImageActivations:
    """This estimates the bytes of a pass's pixels and of the vision tower's activations, from some of the images."""

    def __init__(self, job: Job) -> None:
        images, tower = sample_images(job.data), ModelTraits(job.shape).tower_sizes
        assert tower is not None
        self._values_per_token = max((ref.values / ref.tokens for ref in images), default=0)
        self._largest = max((ref.values for ref in images), default=0)
        self._trains = tower.trains
        # A block has about 12 times the square of its width in parameters, and makes 16 times its width for a patch.
        self._in_one_block = 16 * tower.hidden * (2 if job.config.model.bf16 else 4) / tower.patch_values
        self._blocks = tower.parameters / (12 * tower.hidden**2)

    def memory(self, tokens: int, settings: MemorySettings) -> float:
        """Return the bytes for a pass in which every token belongs to an image."""
        values = max(tokens * self._values_per_token, self._largest)
        in_a_call = min(values, max(VALUES_IN_A_CALL, self._largest))
        kept = (in_a_call if settings.activation_checkpointing else values) if self._trains else 0
        return 4 * values + self._in_one_block * (in_a_call + self._blocks * kept)
