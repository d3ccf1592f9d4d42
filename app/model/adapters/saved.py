"""This module reads the peft adapter of `lora.start_from`, as a layout and its tensors under the model's own names."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from app.compat.models import renamed_on_loading
from app.config.adapters import KNOWN_SETTINGS, MERGE_FIRST, adapter_settings
from app.messages import UserError, first_line
from app.model.adapters.dora import MAGNITUDE, magnitude_parameter
from app.model.adapters.layout import AdapterLayout, LowRank, ends_with
from app.model.adapters.parameters import from_peft
from app.model.kernels.linear import ADAPTER_NAME
from app.model.score_head import AS_SCORER
from app.model.traits import ModelTraits, expert_projections
from app.model.vision.towers import Absent

PREFIX = "base_model.model."
_ROWS = "token_adapter.trainable_tokens_delta"
# A key is a module's name, any of peft's wrappers around that module, and the name of a tensor there.
_KEY = re.compile(
    r"(?P<module>.+?)\.(?P<wrappers>(?:base_layer\.|token_adapter\.base_layer\.)*)"
    rf"(?P<tensor>lora_[AB]\.\w+|{_ROWS}|\w+)"
)
_ONE_EXPERT = re.compile(r"(?P<experts>.+)\.(?P<number>\d+)\.(?P<projection>gate_proj|up_proj|down_proj|w[123])")
# peft saves a module of `modules_to_save` up to three times. Only the copy under its plain name is ever used.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.")

Pair = tuple[Tensor, Tensor]


def adapter_file(folder: str) -> Path:
    files = (Path(folder).expanduser() / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
    if (found := next(filter(Path.is_file, files), None)) is None:
        raise UserError(f"{folder} has no adapter_model.safetensors.")
    return found


def stored_tensors(folder: str) -> dict[str, Tensor]:
    path = adapter_file(folder)
    try:
        return torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}") from None


def trained_tokens(folder: str) -> set[int]:
    listed = adapter_settings(folder).get("trainable_token_indices") or []
    return {token for own in (listed.values() if isinstance(listed, dict) else [listed]) for token in own}


class SavedAdapter:
    """The model must not have an adapter yet. What the file has for a tower that the model lacks is passed over."""

    def __init__(self, folder: str, model: PreTrainedModel) -> None:
        self._folder = folder
        self._model = model
        self._traits = ModelTraits(model)
        self._settings = settings = adapter_settings(folder)
        self._require_known_settings()
        if settings.get("task_type") == "SEQ_CLS" and not self._traits.is_scorer:
            raise UserError(f"The adapter in {folder} has task_type=SEQ_CLS, so it is no language model's. {AS_SCORER}")
        # An adapter for a wrapper may have been trained on its text model alone.
        self._modules = {_in_text_model(name): name for name, _ in model.named_modules()}
        self._is_of_text_model = False
        self.factors: dict[str, Tensor] = {}
        """These are the values of the factors and magnitudes, under the names that the adapted model has."""
        self.rows: dict[str, Tensor] = {}
        """These are the values of the rows in `layout.rows`."""
        self.values: dict[str, Tensor] = {}
        """These tensors take the place of the base's own."""
        self.layout = AdapterLayout(
            LowRank(settings["r"], settings.get("lora_alpha", 8)),
            folder=folder,
            bias=settings.get("bias", "none"),
            rslora=bool(settings.get("use_rslora")),
            dora=bool(settings.get("use_dora")),
            lora_bias=bool(settings.get("lora_bias")),
        )
        self._read(stored_tensors(folder))

    def _require_known_settings(self) -> None:
        import peft

        defaults = {field.name: field.default for field in dataclasses.fields(peft.LoraConfig)}
        for key, value in self._settings.items():
            if value and key not in KNOWN_SETTINGS and value != defaults.get(key):
                raise UserError(
                    f"The adapter in {self._folder} has {key}={value}, which Spanloom does not know. If that does not "
                    f"change what the adapter computes, remove it from adapter_config.json. {MERGE_FIRST}"
                )

    def _read(self, stored: dict[str, Tensor]) -> None:
        factors: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        keys: dict[str, str] = {}
        state = self._model.state_dict()
        for key, tensor in stored.items():
            if _SPARE_COPY.search(key) or (place := self._place(key.removeprefix(PREFIX))) is None:
                continue
            module, depth, kind = place
            if kind == _ROWS:
                self.rows[module] = tensor
            elif kind.startswith("lora_"):
                factors[module][depth][kind] = tensor
            elif (name := f"{module}.{kind}") in state:
                self.values[name] = tensor
                keys[name] = key
            else:
                self._refuse(key)

        listed = self._settings.get("modules_to_save") or ()
        whole = [name for name in self._modules.values() if self._is_listed(name, listed)]
        self.layout = dataclasses.replace(self.layout, whole_modules=tuple(whole))
        self._read_factors(factors)
        self._read_rows()
        self._read_ties(keys)
        self.layout = dataclasses.replace(
            self.layout,
            replaced={name: key for name, key in keys.items() if not self.layout.trains(name)},
            vocabulary=self._vocabulary(),
        )
        self._require_values(state)

    def _place(self, key: str) -> tuple[str, int, str] | None:
        """Return a tensor's module, how many wrappers deep it lies, and its own name. A tower's tensor gets None."""
        choices = [key, renamed_on_loading(self._model, key)]
        for parts in filter(None, map(_KEY.fullmatch, choices)):
            module, suffix = parts["module"], ""
            if _in_text_model(module) not in self._modules and (expert := _ONE_EXPERT.fullmatch(module)):
                module, suffix = expert["experts"], module.removeprefix(expert["experts"])
            if found := self._modules.get(_in_text_model(module)):
                self._is_of_text_model |= "language_model." in found and "language_model." not in module
                return found + suffix, parts["wrappers"].count("base_layer"), parts["tensor"]
        towers = [name.rpartition(".")[2] for name, own in self._model.named_modules() if isinstance(own, Absent)]
        if not any(tower in choice.split(".") for tower in towers for choice in choices):
            self._refuse(key)
        self.layout = dataclasses.replace(self.layout, has_towers=True)
        return None

    def _read_factors(self, stored: dict[str, dict[int, dict[str, Tensor]]]) -> None:
        single_experts: dict[str, dict[str, dict[int, Pair]]] = defaultdict(lambda: defaultdict(dict))
        for name, wrappers in stored.items():
            if _in_text_model(name) not in self._modules:
                parts = _ONE_EXPERT.fullmatch(name)
                assert parts is not None
                pair = self._pair(name, wrappers[0])
                single_experts[parts["experts"]][parts["projection"]][int(parts["number"])] = pair
            elif self._is_layer(name, wrappers[0]):
                self._add_layer(name, wrappers[0])
            else:  # peft wraps a module once for each of its parameters, the first innermost
                depths = sorted((depth for depth in wrappers if wrappers[depth]), reverse=True)
                self._add_parameters(name, [self._pair(name, wrappers[depth]) for depth in depths])
        for name, projections in single_experts.items():
            self._add_single_experts(name, projections)

    def _is_layer(self, name: str, tensors: dict[str, Tensor]) -> bool:
        module = self._model.get_submodule(name)
        is_linear = isinstance(module, nn.Linear | Conv1D) and self._traits.can_adapt(name)
        return is_linear or (isinstance(module, nn.Embedding) and "lora_embedding_A" in tensors)

    def _pair(self, name: str, tensors: dict[str, Tensor]) -> Pair:
        kinds = [f"lora_embedding_{f}" if "lora_embedding_A" in tensors else f"lora_{f}.weight" for f in "AB"]
        expected = {*kinds, *(["lora_B.bias"] if self.layout.lora_bias else [])}
        expected |= {MAGNITUDE} if self.layout.dora else set()
        if extra := min(tensors.keys() - expected, default=None):
            self._refuse(f"{name}.{extra}")
        if missing := min(expected - tensors.keys(), default=None):
            raise UserError(f"The adapter in {self._folder} has no {name}.{missing}. Copy or download it again.")
        if any(tensors[kind].ndim != 2 for kind in kinds):
            self._refuse(f"factors for the convolution {name}")
        return tensors[kinds[0]], tensors[kinds[1]]

    def _add_layer(self, name: str, tensors: dict[str, Tensor]) -> None:
        a, _ = self._pair(name, tensors)
        is_parameter = self._is_listed(f"{name}.weight", self._settings.get("target_parameters") or ())
        if not is_parameter:
            self._require_targeted(name)
        self.layout.layers[name] = self._size(f"{name}.weight" if is_parameter else name, len(a))
        for kind, tensor in tensors.items():
            factor, dot, own = kind.partition(".")
            key = magnitude_parameter(name) if kind == MAGNITUDE else f"{name}.{factor}.{ADAPTER_NAME}{dot}{own}"
            self.factors[key] = tensor

    def _add_parameters(self, path: str, pairs: list[Pair]) -> None:
        """The file does not name the parameters, so take those that the factors fit, and that the config lists."""
        module = self._model.get_submodule(path)
        dimensions = (3,) if path in self._traits.experts else (2, 3)
        names = [name for name, own in module.named_parameters(recurse=False) if own.ndim in dimensions]
        fitting = [
            choice
            for choice in itertools.combinations(names, len(pairs))
            if all(from_peft(module, name, *pair) for name, pair in zip(choice, pairs, strict=True))
        ]
        if not fitting:
            raise UserError(f"The adapter in {self._folder} has factors for {path} that fit none of its weights.")
        listed = self._settings.get("target_parameters") or ()
        best = max(fitting, key=lambda choice: sum(self._is_listed(f"{path}.{name}", listed) for name in choice))
        for name, pair in zip(best, pairs, strict=True):
            factors = from_peft(module, name, *pair)
            assert factors is not None
            self._add_parameter(f"{path}.{name}", self._size(f"{path}.{name}", factors[0].shape[-2]), factors)

    def _add_parameter(self, name: str, size: LowRank, factors: Pair) -> None:
        self.layout.parameters[name] = size
        self.factors[f"{name}_lora_A"], self.factors[f"{name}_lora_B"] = factors

    def _add_single_experts(self, path: str, stored: dict[str, dict[int, Pair]]) -> None:
        """Fuse the factors of an adapter that was made while each expert was a module of its own.

        A fused gate and up projection gets both their ranks, with B block-diagonal. What is absent becomes zeros.
        """
        if (experts := self._traits.experts.get(path)) is None:
            self._refuse(f"factors for the single experts of {path}")
        first, second = expert_projections(experts)
        gate, up, down = (
            ("w1", "w3", "w2") if stored.keys() & {"w1", "w2", "w3"} else ("gate_proj", "up_proj", "down_proj")
        )
        for fused, parts in ((first, [gate, up] if experts.has_gate else [up]), (second, [down])):
            found = [(part, number, pair) for part in parts for number, pair in stored[part].items()]
            if not found:
                continue
            weight = experts.get_parameter(fused)
            count, outputs, inputs = (weight.mT if experts.is_transposed else weight).shape
            sizes = [self._size(f"{path}.{number}.{part}", len(pair[0])) for part, number, pair in found]
            rank, alpha = max(sizes)
            size = LowRank(rank * len(parts), alpha * len(parts))
            a = torch.zeros(count, len(parts), rank, inputs)
            b = torch.zeros(count, len(parts), outputs // len(parts), len(parts), rank)
            for (part, number, (own_a, own_b)), own in zip(found, sizes, strict=True):
                if number >= count or (own_a.shape[1], *own_b.shape) != (inputs, outputs // len(parts), own.rank):
                    raise UserError(f"The adapter in {self._folder} does not fit {path}.{number}.{part} of its base.")
                at = parts.index(part)
                relative = self.layout.scaling(own) / self.layout.scaling(LowRank(rank, alpha))
                a[number, at, : own.rank] = own_a
                b[number, at, :, at, : own.rank] = own_b.float() * relative
            self._add_parameter(f"{path}.{fused}", size, (a.flatten(1, 2), b.flatten(3).flatten(1, 2)))

    def _size(self, name: str, rank: int) -> LowRank:
        """Return the alpha that peft gives a layer or a parameter, with the rank that its stored factors have."""
        stated = self._by_pattern("rank_pattern", name, self.layout.usual.rank)
        # Where the config names the gate and up projections apart, peft doubles both numbers for the fused tensor.
        parts = 2 if name.endswith(".gate_up_proj") and rank == 2 * stated else 1
        if rank != parts * stated:
            raise UserError(f"The adapter in {self._folder} has rank {rank} for {name}, but its config says {stated}.")
        return LowRank(rank, self._by_pattern("alpha_pattern", name, parts * self.layout.usual.alpha))

    def _by_pattern(self, setting: str, name: str, otherwise: Any) -> Any:
        for pattern, value in (self._settings.get(setting) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", own) for own in self._names_in_peft(name)):
                return value
        return otherwise

    def _names_in_peft(self, name: str) -> list[str]:
        """Return the names that the config may have for something in the model."""
        return [_in_text_model(name), name] if self._is_of_text_model else [name]

    def _is_listed(self, name: str, endings: Iterable[str]) -> bool:
        return any(ends_with(own, ending) for ending in endings for own in self._names_in_peft(name))

    def _require_targeted(self, name: str) -> None:
        """peft passes over a layer's factors unless the config selects the layer, so such a file has two readings."""
        from peft.tuners.tuners_utils import check_target_module_exists

        settings = self._settings
        is_tied_target = settings.get("ensure_weight_tying") and name in self._traits.table_names
        if settings.get("target_modules") in (None, "all-linear") or is_tied_target:
            return
        config = SimpleNamespace(**{"target_parameters": None} | settings)
        if not any(check_target_module_exists(config, own) for own in self._names_in_peft(name)):
            raise UserError(
                f"The adapter in {self._folder} has factors for {name}, which its config does not select, so peft "
                "would leave them out. Mend target_modules in adapter_config.json, or remove those tensors."
            )

    def _read_rows(self) -> None:
        embeddings, head = self._traits.table_names
        listed = self._settings.get("trainable_token_indices") or {}
        listed = listed if isinstance(listed, dict) else {embeddings: listed}
        rows = {name: tokens for key, tokens in listed.items() for name in self._named(key)}
        if self._traits.is_tied and embeddings in rows and rows.get(head, rows[embeddings]) == rows[embeddings]:
            rows.pop(head, None)
            self.rows.pop(head, None)
        for name in rows.keys() | self.rows.keys():
            if name not in rows or len(self.rows.get(name, ())) != len(rows[name]):
                raise UserError(f"The token rows of {name} in {self._folder} differ from its trainable_token_indices.")
        self.layout.rows.update(rows)

    def _named(self, ending: str) -> Iterator[str]:
        return (name for name in self._modules.values() if self._is_listed(name, [ending]))

    def _read_ties(self, keys: dict[str, str]) -> None:
        """Settle whether a tied head stays tied, and give a frozen value that the file has for one half to both."""
        if not self._traits.is_tied:
            return
        tables = self._traits.table_names
        layout = self.layout
        if self._settings.get("ensure_weight_tying") and any(map(layout.is_whole, tables)):
            self.layout = dataclasses.replace(layout, whole_modules=tuple({*layout.whole_modules, *tables}))
            return
        untied = tables[1] in layout.rows or any(map(layout.changes_every_row, tables))
        self.layout = dataclasses.replace(layout, untied=untied)
        frozen = [f"{table}.weight" for table in tables if not layout.is_whole(table)]
        if stored := [name for name in frozen if name in self.values]:
            self.values |= dict.fromkeys(frozen, self.values[stored[-1]])
            keys |= dict.fromkeys(frozen, keys[stored[-1]])

    def _vocabulary(self) -> int | None:
        embeddings, head = self._traits.table_names
        sizes = [len(tensor) for name, tensor in self.values.items() if name.rpartition(".")[0] in (embeddings, head)]
        for name, axis in (
            (f"{embeddings}.lora_embedding_A.{ADAPTER_NAME}", 1),
            (f"{head}.lora_B.{ADAPTER_NAME}.weight", 0),
        ):
            sizes += [self.factors[name].shape[axis]] if name in self.factors else []
        return max(sizes, default=None)

    def _require_values(self, state: dict[str, Tensor]) -> None:
        tables = self._traits.all_tables
        for name, like in state.items():
            value = self.values.get(name)
            start = int(name.rpartition(".")[0] in tables)  # a table may have another number of rows
            if self.layout.is_whole(name) if value is None else value.shape[start:] != like.shape[start:]:
                raise UserError(f"The adapter in {self._folder} has no {name} of the shape that its base needs.")

    def _refuse(self, what: str) -> NoReturn:
        raise UserError(
            f"The adapter in {self._folder} has {what}, for which its base has no place that Spanloom can train. Check "
            f"that this is its base. {MERGE_FIRST}"
        )


def _in_text_model(name: str) -> str:
    return name.replace("language_model.", "", 1)
