"""Turns the pending layers of a finished trace into named layers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from inspect import getattr_static
from itertools import accumulate
from math import prod

from torch import nn

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.flow.pending_layers import ModuleCall, Operation, PendingLayer
from rfcli.frontends.pytorch.trace.ops.call import OPERATOR_RULES
from rfcli.model.foreign import Foreign, Labelled
from rfcli.model.places import BUILT_AT, is_installed
from rfcli.network import INPUT, Layer

_ASSEMBLIES = (nn.Sequential, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def named_layers(
    pending_layers: list[PendingLayer],
    ends: Iterable[int],
    input_shape: tuple[int, ...],
    batch: int | None,
    taken: Iterable[str] = (),
) -> dict[int, Layer]:
    """Names the layers, by pending layer index. Edges point to positions in the returned order.

    No layer gets one of the names that are `taken`.
    """
    kept = _worth_keeping(pending_layers, ends)
    renumbered = {old: new for new, old in enumerate(kept)}
    principals = _principals(pending_layers, kept)
    work: dict[int, list[PendingLayer]] = {index: [] for index in kept}
    for index, pending_layer in enumerate(pending_layers):
        heir = index if index in work else kept[min(bisect_left(kept, pending_layer.successor or index), len(kept) - 1)]
        work[heir].append(pending_layer)
    uses: Counter[str] = Counter(dict.fromkeys(("input", *taken), 1))
    uses_by_first_path = uses.copy()
    layers = {INPUT: Layer("input", "input", (), pending_layers[INPUT].size, input_shape, elements=prod(input_shape))}
    names: dict[Operation, str] = {}
    for index in kept[1:]:
        pending_layer = pending_layers[index]
        operation = pending_layer.operation or _nearest_operation(pending_layers, index)
        is_module = principals.get(operation.caller) == index
        helper, call = pending_layer.operation is None, operation.caller
        first_name = _unique(_name(operation, call, is_module, helper), uses_by_first_path)
        layers[index] = Layer(
            name=_unique(_name(operation, call.named, is_module, helper), uses),
            aliases=_aliases(call, first_name),
            type=operation.type,
            edges=tuple(replace(edge, source=renumbered[edge.source]) for edge in pending_layer.edges),
            size=pending_layer.size,
            shape=_without_batch(pending_layer.shape, batch),
            params=sum(done.params for done in work[index]),
            macs=sum(done.macs for done in work[index]),
            groups=_groups(call.named),
            place=_place(operation, is_module),
            adaptive=operation.adaptive,
            sized=pending_layer.operation is not None and operation.sized,
            is_body=pending_layer.has_body,
            is_fitted=pending_layer.is_fitted,
            measured_length_fns=pending_layer.length_fns,
            part_of=None if pending_layer.operation else names.get(operation),
            masks_by_channel=operation.masks_by_channel,
            dims=pending_layer.dims,
            elements=prod(pending_layer.shape) // (batch or 1) if pending_layer.shape else None,
            held=pending_layer.held // (batch or 1) or None,
        )
        names.setdefault(operation, layers[index].name)
    return layers


def layer_for(operation: Operation, use: int = 1) -> Layer:
    """Makes a layer that only names an operation, for a finding about one that the layer list does not have.

    `use` says which call of this operator in its module it is.
    """
    call, module = operation.caller, operation.caller.module
    is_module = bool(call.path) and _is_stock(module) and not list(module.children())
    is_module |= isinstance(module, Labelled)
    suffix, place = f"_{use}" if use > 1 and not is_module else "", _place(operation, is_module)
    name, first_name = (_name(operation, each, is_module, helper=False) + suffix for each in (call.named, call))
    aliases = _aliases(call, first_name)
    return Layer(name, operation.type, (), (), groups=_groups(call.named), place=place, aliases=aliases)


def layer_at(module: nn.Module, path: str, turn: int, name: str, place: Place | None) -> Layer:
    """Makes a layer that only names an operator, which this call of a module has run."""
    rule = next((rule for key, rule in OPERATOR_RULES.items() if key.partition(".")[0] == name), None)
    return layer_for(Operation(name, (rule and rule.type) or name, ModuleCall(module, path, turn), place, 0))


def _aliases(call: ModuleCall, first_name: str) -> tuple[str, ...]:
    return (first_name, *_groups(call)) if call.alias else ()


def _groups(call: ModuleCall) -> tuple[str, ...]:
    if isinstance(module := call.module, Labelled):
        return (*module.label.groups, module.label.name)
    return tuple(accumulate(filter(None, call.path.split(".")), "{}.{}".format))


def _worth_keeping(pending_layers: list[PendingLayer], ends: Iterable[int]) -> list[int]:
    kept = {INPUT, *ends}
    for index in reversed(range(len(pending_layers))):
        pending_layer = pending_layers[index]
        # A statistic that no output reads was for a check or a count.
        is_telling = any(pending_layer.size) or pending_layer.params or pending_layer.unknown
        if index in kept or (pending_layer.operation and pending_layer.successor is None and is_telling):
            kept.add(index)
            kept.update(edge.source for edge in pending_layers[index].edges)
    return sorted(kept)


def _nearest_operation(pending_layers: list[PendingLayer], index: int) -> Operation:
    """Finds the operation behind a helper layer, which repeats an earlier layer's work for some channels."""
    return next(
        pending_layer.operation for pending_layer in reversed(pending_layers[:index]) if pending_layer.operation
    )


def _principals(pending_layers: list[PendingLayer], kept: list[int]) -> dict[ModuleCall, int]:
    """Finds, for each call of a stock layer or of a subclass of one, the pending layer that is that layer."""
    by_call: dict[ModuleCall, list[int]] = {}
    for index in kept:
        if (operation := pending_layers[index].operation) and operation.caller.path and operation.name != "last_state":
            by_call.setdefault(operation.caller, []).append(index)
    principals = {}
    for call, indices in by_call.items():
        operations = {index: operation for index in indices if (operation := pending_layers[index].operation)}
        weighted = [index for index, operation in operations.items() if operation.weighted]
        if any(operation.whole_module for operation in operations.values()):
            principals[call] = indices[-1]
        elif isinstance(call.module, Labelled) or (
            _is_stock(call.module) and (weighted or not list(call.module.children()))
        ):
            principals[call] = (weighted or indices)[-1]
    return principals


def _is_stock(module: nn.Module) -> bool:
    layer_kinds = (kind for kind in type(module).__mro__[:-2] if "forward" in vars(kind))
    return not isinstance(module, _ASSEMBLIES) and any(k.__module__.startswith("torch.nn.") for k in layer_kinds)


def _name(operation: Operation, call: ModuleCall, is_module: bool, helper: bool) -> str:
    path = call.module.label.name if isinstance(call.module, Labelled) else call.path
    if is_module:
        return path if call.turn == 1 else f"{path}.call_{call.turn}"
    return ".".join(filter(None, [path, operation.name + "_part" * helper]))


def _unique(name: str, uses: Counter[str]) -> str:
    candidate = name
    while uses[candidate]:
        uses[name] += 1
        candidate = f"{name}_{uses[name]}"
    uses[candidate] = max(uses[candidate], 1)
    return candidate


def _place(operation: Operation, is_module: bool) -> Place | None:
    module = operation.caller.module
    if isinstance(module, Labelled):
        return module.label.place
    built = BUILT_AT.get(module) if type(module).__hash__ is object.__hash__ else None
    runs_in_torch = str(getattr_static(type(module), "forward").__module__).startswith("torch.")
    places = (built, operation.place) if is_module or runs_in_torch else (operation.place, built)
    return min(filter(None, places), key=lambda place: is_installed(place.file), default=None)


def _without_batch(shape: tuple[int, ...], batch: int | None) -> tuple[int, ...] | None:
    if batch in shape[:2]:
        dim = shape.index(batch)
        shape = shape[:dim] + shape[dim + 1 :]
    return shape or None


def group_outputs(model: nn.Module, outputs: Mapping[str, int]) -> dict[str, int]:
    """Returns the layer that each module returns, by the module's name. Of a file's nodes, the last ends its groups."""
    if not isinstance(model, Foreign):
        return dict(outputs)
    nodes = ((model.get_submodule(path), layer) for path, layer in outputs.items())
    labelled = ((node.label, layer) for node, layer in nodes if isinstance(node, Labelled))
    return {name: layer for label, layer in labelled for name in (*label.groups, label.name)}


def exits_of_groups(layers: Sequence[Layer], outputs: Iterable[int]) -> dict[str, tuple[int | None, ...]]:
    """Finds the groups of a file's nodes that hand on several layers, as a module does that was called twice."""
    exits: dict[str, set[int]] = {}
    readers = [
        *((edge.source, layer.groups) for layer in layers for edge in layer.edges),
        *((end, ()) for end in outputs),
    ]
    for source, groups in readers:
        for group in set(layers[source].groups) - set(groups):
            exits.setdefault(group, set()).add(source)
    return {group: tuple(sorted(found)) for group, found in exits.items() if len(found) > 1}
