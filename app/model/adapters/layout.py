"""A layout lists what an adapter adds to its base or replaces there. It holds no tensors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from app.compat.models import surviving_names
from app.config import LoraConfig, TrainVision
from app.config.adapters import MERGE_FIRST
from app.messages import UserError
from app.model.traits import SCORE_HEAD, ModelTraits, expert_projections
from app.model.vision.towers import trained_vision

ALL_LINEAR = "all-linear"


class LowRank(NamedTuple):
    rank: int
    alpha: float


@dataclass(frozen=True)
class AdapterLayout:
    """Every name is that of a module or a tensor in the model without its adapter."""

    usual: LowRank
    """These are the rank and alpha that peft's config states, and to which its patterns make exceptions."""
    layers: dict[str, LowRank] = field(default_factory=dict)
    """These linear layers and embeddings get a pair of factors."""
    parameters: dict[str, LowRank] = field(default_factory=dict)
    """These bare parameters, such as fused experts and routers, get a pair of factors."""
    rows: dict[str, list[int]] = field(default_factory=dict)
    """These tables have trained rows for some tokens. A tied head that is not listed shares the embeddings' rows."""
    whole_modules: tuple[str, ...] = ()
    """These modules are trained in full, as peft's `modules_to_save` are."""
    replaced: dict[str, str] = field(default_factory=dict)
    """These frozen tensors have their values in the adapter's file, under the given keys, and not in the base's."""
    folder: str | None = None
    """This is the folder of the adapter that is continued."""
    vocabulary: int | None = None
    """The adapter was made for token tables with this many rows, if it shows that."""
    untied: bool = False
    """This is true if the base ties its head to its embeddings, and the adapter makes them differ."""
    has_towers: bool = False
    """This is true if the continued adapter also changes a wrapper's towers, which the model was built without."""
    bias: str = "none"
    rslora: bool = False
    dora: bool = False
    lora_bias: bool = False

    def scaling(self, size: LowRank) -> float:
        return size.alpha / size.rank ** (0.5 if self.rslora else 1)

    def is_whole(self, name: str) -> bool:
        """Tell whether the module or tensor is, or is inside, a module that is trained in full."""
        return any(f"{name}.".startswith(f"{module}.") for module in self.whole_modules)

    def trains(self, name: str) -> bool:
        """Tell whether the adapter trains one of the base's own parameters."""
        module, _, kind = name.rpartition(".")
        has_trained_bias = self.bias == "all" or (self.bias == "lora_only" and module in self.layers)
        return self.is_whole(name) or (kind == "bias" and has_trained_bias)

    def parameters_of(self, module: str) -> list[str]:
        return [name for name in self.parameters if name.rpartition(".")[0] == module]

    def changes_every_row(self, table: str) -> bool:
        return table in self.layers or self.is_whole(table) or bool(self.parameters_of(table))


def layout_of(model: nn.Module) -> AdapterLayout | None:
    return getattr(model, "adapter_layout", None)


def new_layout(model: PreTrainedModel, lora: LoraConfig) -> AdapterLayout:
    assert lora.rank is not None and lora.alpha is not None
    traits = ModelTraits(model)
    size = LowRank(lora.rank, lora.alpha)
    whole = _modules_to_save(model, lora.modules_to_save)
    layers = _targets(model, lora.targets or [ALL_LINEAR], whole)
    if lora.experts and not traits.experts:
        raise UserError(f"{type(model).__name__} has no fused experts that can be adapted. Add lora.experts=false.")
    experts = traits.experts.items() if lora.experts else ()
    parameters = [f"{path}.{name}" for path, module in experts for name in expert_projections(module)]
    if both := _overlapping(whole, parameters):
        raise UserError(f"lora.modules_to_save trains {both[0]} in full, experts and all. Add lora.experts=false.")
    return AdapterLayout(
        size,
        dict.fromkeys(layers, size),
        dict.fromkeys(parameters, size),
        whole_modules=tuple(whole),
        untied=traits.is_tied and bool(_overlapping(traits.table_names, [*layers, *whole])),
        rslora=lora.use_rslora,
        dora=lora.use_dora,
    )


def with_vision(
    layout: AdapterLayout, model: PreTrainedModel, lora: LoraConfig, train_vision: TrainVision
) -> AdapterLayout:
    """Add what `model.train_vision` trains: the projector in full, and factors on the tower's linear layers.

    A continued adapter that has targets of its own in either of them keeps those.
    """
    traits = ModelTraits(model)
    if not trained_vision(model, train_vision):
        return layout
    targets = [*layout.layers, *layout.whole_modules]
    whole = [name for name in traits.projectors if not _overlapping(targets, [name])]
    linear = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    tower = _overlapping(linear, traits.vision_parts)
    tower = [name for name in tower if not _overlapping([name], traits.projectors)]
    if train_vision is TrainVision.projector or _overlapping(targets, tower):
        tower = []
    # Families name their towers' layers otherwise than their decoders', so `lora.targets` may match none of them.
    if lora.targets is not None and ALL_LINEAR not in lora.targets:
        tower = [name for name in tower if any(ends_with(name, target) for target in lora.targets)] or tower
    layers = layout.layers | dict.fromkeys(_loadable(model, tower), layout.usual)
    return replace(layout, layers=layers, whole_modules=(*layout.whole_modules, *whole))


def with_score_head(layout: AdapterLayout, model: PreTrainedModel) -> AdapterLayout:
    """Train a reward model's or a classifier's head in full, as peft does."""
    if not ModelTraits(model).is_scorer or layout.is_whole(SCORE_HEAD):
        return layout
    if SCORE_HEAD in layout.layers:
        raise UserError(f"The adapter in {layout.folder} has factors for the head `{SCORE_HEAD}`. {MERGE_FIRST}")
    replaced = {name: key for name, key in layout.replaced.items() if not name.startswith(f"{SCORE_HEAD}.")}
    return replace(layout, whole_modules=(*layout.whole_modules, SCORE_HEAD), replaced=replaced)


def _overlapping(names: Collection[str], modules: Collection[str]) -> list[str]:
    """Return the names that are, hold or lie inside any of these modules."""
    return [a for a in names if any(f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.") for b in modules)]


def with_token_rows(
    layout: AdapterLayout, model: PreTrainedModel, wanted: Collection[int], added: Collection[int]
) -> AdapterLayout:
    """Return the layout with trained rows for the `wanted` tokens, of which the `added` ones are new to the base."""
    traits = ModelTraits(model)
    embeddings, head = traits.table_names
    # Unless the adapter has set a tied head apart, the head and the embeddings train the same tokens.
    shared = () if layout.untied else {token for own in layout.rows.values() for token in own}
    tokens = {table: {*wanted, *shared, *layout.rows.get(table, ())} for table in (embeddings, head)}
    if traits.is_tied and not layout.untied:
        del tokens[head]
    new = {token for token in added if token in wanted}
    for table in traits.per_layer_tables:
        has_grown = len(model.get_submodule(table).weight) - 1 in new
        tokens[table] = {*(new if has_grown else ()), *layout.rows.get(table, ())}

    for table in list(tokens):
        # peft gives a table rows or factors, not both, and gives a tied head the embeddings' rows.
        tables = (table, head) if table == embeddings and traits.is_tied else (table,)
        if other := next(filter(layout.changes_every_row, tables), None):
            is_stored = layout.is_whole(table) or f"{table}.weight" in layout.replaced
            if new and not is_stored:
                fix = f"Remove {other} from lora.targets"
                fix = f"Add {table} to lora.modules_to_save" if layout.is_whole(other) else fix
                fix = "Merge the adapter first" if layout.folder else fix
                raise UserError(f"peft cannot both adapt {other} and train the rows of new tokens. {fix}.")
            tokens[table] = set(layout.rows.get(table, ()))
    rows = layout.rows | {table: sorted(own) for table, own in tokens.items() if own}
    if layout.untied and head in rows and rows[head] == rows.get(embeddings):
        rows[head] = rows[head][::-1]  # peft would take equal lists for one set of tied rows
    return replace(layout, rows=rows)


def _modules_to_save(model: PreTrainedModel, wanted: Sequence[str]) -> list[str]:
    """Return the full names of the language model's modules that have one of these endings, the outermost only."""
    towers = ModelTraits(model).vision_parts
    modules = {
        name: module
        for name, module in model.named_modules()
        if name and next(module.parameters(), None) is not None and not _overlapping([name], towers)
    }
    for ending in wanted:
        if not any(ends_with(name, ending) for name in modules):
            endings = sorted({name.rpartition(".")[2] for name in modules if not name.rpartition(".")[2].isdigit()})
            raise UserError(
                f"lora.modules_to_save: the language model has no module {ending} with weights. It has "
                f"{', '.join(endings)}."
            )
    chosen = [name for name in modules if any(ends_with(name, ending) for ending in wanted)]
    chosen = [name for name in chosen if not any(name.startswith(f"{other}.") for other in chosen)]
    if other := next((name for name in chosen if isinstance(modules[name], nn.ModuleList | nn.ModuleDict)), None):
        raise UserError(f"lora.modules_to_save: {other} only lists modules, so peft cannot save it. Name those in it.")
    return chosen


def _targets(model: PreTrainedModel, wanted: Sequence[str], whole: Sequence[str]) -> list[str]:
    """Return the layers that get factors. As in peft, a layer in a module that trains in full gets none."""
    found = set(_named_targets(model, [target for target in wanted if target != ALL_LINEAR]))
    found.update(_default_targets(model) if ALL_LINEAR in wanted else ())
    traits = ModelTraits(model)
    found -= {*_overlapping(found, whole)}
    layers = [name for name in dict.fromkeys([*traits.linear_layers, *traits.all_tables]) if name in found]
    for target in wanted:
        if not any(target == ALL_LINEAR or ends_with(name, target) for name in layers):
            raise UserError(
                f"lora.modules_to_save trains in full all that lora.targets means by {target}, so none of it would get "
                "an adapter. Leave it out of one of the two."
            )
    return layers


def _default_targets(model: PreTrainedModel) -> list[str]:
    if not (adaptable := _loadable(model, ModelTraits(model).adaptable_layers)):
        raise UserError(f"{type(model).__name__} has no layer that LoRA can adapt. Add lora.rank=null.")
    return adaptable


def _named_targets(model: PreTrainedModel, wanted: Sequence[str]) -> list[str]:
    """Return the target layers' full names. peft may mistake a pattern or a bare name for an MoE's fused experts."""
    traits = ModelTraits(model)
    layers = [*traits.linear_layers, *traits.all_tables]
    for target in wanted:
        if not any(ends_with(name, target) for name in layers):
            endings = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(f"lora.targets: the model has no linear layer {target}. It has {', '.join(endings)}.")
    chosen = [name for name in layers if any(ends_with(name, target) for target in wanted)]
    if other := next((name for name in chosen if not traits.can_adapt(name)), None):
        raise UserError(f"lora.targets: {other} is not a plain linear layer, so it cannot take an adapter.")
    if other := min({*chosen} - {*_loadable(model, chosen)}, default=None):
        raise UserError(f"lora.targets: peft could not load an adapter for {other}, since it renames that layer.")
    return chosen


def _loadable(model: PreTrainedModel, layers: Sequence[str]) -> list[str]:
    saved = {f"{layer}.lora_A.weight": layer for layer in layers}
    return [saved[name] for name in surviving_names(model, saved)]


def ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
