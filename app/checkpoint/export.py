"""The trained model as a folder that `from_pretrained` loads, written a layer at a time."""

import json
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from app.compat.models import as_stored, mark_as_own_file
from app.config import ModelConfig
from app.messages import warn
from app.model.forward import ModelWithLoss
from app.model.loading import as_ids, empty_model
from app.model.lora import merged, plain_tensors, save_adapter
from app.model.traits import by_layer
from app.parallel.mesh import Mesh

# The bytes after which a file is closed. A file's tensors are all in host memory at once.
_FILE_BYTES, _SHARDED_FILE_BYTES = 2**33, 2**28


class Exporter:
    """Every rank makes the same calls. Only the main rank gives a folder."""

    def __init__(
        self,
        loss_model: ModelWithLoss,
        mesh: Mesh,
        base: ModelConfig,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Sequence[int],
    ) -> None:
        self._model, self._base, self._tokenizer = loss_model.model, base, tokenizer
        self._sharded = mesh.topology.sharded
        with loss_model.own_attention():
            self._plain = empty_model(base, self._model.config)  # as the export's reader will build it
        self._plain.generation_config = _generation(self._model, stop_ids, speak=mesh.is_main)

    def adapter(self, folder: Path | None) -> None:
        save_adapter(self._model, self._base, folder)
        if folder is not None:
            self._plain.generation_config.save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)

    def whole(self, folder: Path | None) -> None:
        """fp32 weights, with any adapter merged into them."""
        if folder is None and not self._sharded:
            return
        if folder is None:
            for _ in self._layers():
                pass
            return
        self._plain.save_pretrained(folder, state_dict={})  # the configs, and any code of the model's own
        self._tokenizer.save_pretrained(folder)
        _write_weights(self._layers(), self._plain, folder, _SHARDED_FILE_BYTES if self._sharded else _FILE_BYTES)

    def _layers(self) -> Iterator[dict[str, Tensor]]:
        tensors, plain = plain_tensors(self._model), self._plain.state_dict(keep_vars=True)
        copies = set(self._plain.all_tied_weights_keys)
        for names in by_layer(name for name in plain if name not in copies):
            yield {name: merged(self._model, tensors, name).cpu() for name in names}


def _write_weights(layers: Iterator[dict[str, Tensor]], plain: PreTrainedModel, folder: Path, limit: int) -> None:
    files: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def close() -> None:
        save_file(pending, folder / f"{len(files)}.part", {"format": "pt"})
        files.append(list(pending))
        pending.clear()

    for layer in layers:
        # Under the names and shapes that the model's own files have, which inference engines expect.
        pending |= {name: tensor.contiguous() for name, tensor in as_stored(plain, layer).items()}
        total += sum(tensor.nbytes for tensor in layer.values())
        del layer
        if sum(tensor.nbytes for tensor in pending.values()) >= limit:
            close()
    if pending:
        close()

    homes: dict[str, str] = {}
    for number, names in enumerate(files):
        name = f"model-{number + 1:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / f"{number}.part").rename(folder / name)
        homes |= dict.fromkeys(names, name)
    if len(files) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _generation(model: PreTrainedModel, stop_ids: Sequence[int], speak: bool) -> GenerationConfig:
    generation = deepcopy(model.generation_config)
    generation.eos_token_id = list(dict.fromkeys([*stop_ids, *as_ids(generation.eos_token_id)])) or None
    mark_as_own_file(generation)
    try:
        generation.validate(strict=True)
    except ValueError:  # transformers loads such a config, and then refuses to save it
        if speak:
            warn("The base model's generation settings contradict each other. The export keeps only its token ids.")
        ids = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        return GenerationConfig(**{name: value for name, value in ids.items() if value != -1})
    return generation
