"""Applies an operator's rule to the dependency maps of its arguments, and keeps what it gives."""

from collections.abc import Sequence

import torch

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore, Reinterpreted
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, uncounted
from rfcli.frontends.pytorch.trace.ops import OperatorCall, OperatorRule, Unmodelled
from rfcli.frontends.pytorch.trace.ops.call import why_no_rule
from rfcli.frontends.pytorch.trace.ops.descriptions import description_of
from rfcli.model.operators import tags_of, tensors_in
from rfcli.network import SAME, Edge, Unknown


class RuleCrashed(BaseException):
    """A bug in rfcli. Not an `Exception`, so that neither the model nor its error report takes it for its own."""


class as_a_bug:
    """Turns an error into `RuleCrashed`. A class, since a generator would cost a twentieth of a trace."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, RfcliError):
            raise RuleCrashed from error


def apply(call: OperatorCall, rule: OperatorRule | None) -> None:
    """Gives the call's results their dependency maps. What the rule cannot model is unknown."""
    layers = call.builder.pending.layers
    made_before = len(layers)
    try:
        dep_maps = by_rule(call, rule)
    except (Unmodelled, Reinterpreted) as problem:
        for pending_layer in (layer for layer in layers[made_before:] if layer.operation is call.operation):
            pending_layer.successor = len(layers)
        dep_maps = _unknown(call, str(problem))
    keep(call, dep_maps)


def keep(call: OperatorCall, dep_maps: Sequence[DependencyMap]) -> None:
    """Stores the dependency map of each result."""
    for tensor, dep_map in zip(call.results, dep_maps):
        if any(tensor is target for target in call.written):
            call.dep_maps.write(tensor, dep_map, call.operation)
        else:
            call.dep_maps.note(tensor, dep_map)


def by_rule(call: OperatorCall, rule: OperatorRule | None) -> Sequence[DependencyMap]:
    """Returns the dependency map of each result, or raises `Unmodelled`."""
    if rule is None:
        raise Unmodelled(why_no_rule(call.func))
    if not call.results[0].numel():
        return [DependencyMap(tuple(result.shape)) for result in call.results]
    _describe(call, rule)
    answer = rule.handler(call)
    if problem := call.overlooked(rule):
        raise Unmodelled(problem)
    return [answer] * len(call.results) if isinstance(answer, DependencyMap) else answer


def _describe(call: OperatorCall, rule: OperatorRule) -> None:
    operation, description = call.operation, description_of(call)
    operation.type = description.type or rule.type or operation.type
    operation.macs, operation.held = description.macs, description.held
    operation.learned, operation.is_body = description.learned, description.is_body
    operation.adaptive, operation.sized = description.adaptive, description.sized
    operation.pads_with_zeros = description.pads_with_zeros


def dep_map_or_unknown(
    tensor: torch.Tensor, dep_maps: DependencyStore, builder: LayerBuilder, operation: Operation
) -> DependencyMap:
    try:
        return dep_maps.get(tensor)
    except Reinterpreted as problem:
        return builder.unknown(dep_maps.anywhere_in(tensor), tuple(tensor.shape), operation, Unknown(str(problem)))


def _unknown(call: OperatorCall, reason: str) -> list[DependencyMap]:
    pending = call.builder.pending
    dep_maps = [dep_map_or_unknown(tensor, call.dep_maps, call.builder, call.operation) for tensor in call.traced]
    sources = dict.fromkeys(term.layer for dep_map in dep_maps for term in dep_map.terms)
    if not sources:
        return [DependencyMap(tuple(result.shape)) for result in call.results]
    size = pending.layers[next(iter(sources))].size
    sizes_vary = call.func is not None and "dynamic_output_shape" in tags_of(call.func) and _sizes_vary(call)
    if sizes_vary or any(length for source in sources for length in pending.layers[source].size):
        layer = call.builder.unknown(dep_maps, (), call.operation, Unknown(reason)).terms[0].layer
    else:
        # What reads every position already cannot read more, whatever it does.
        edges = [Edge(source, (SAME,) * len(size)) for source in sources]
        layer = pending.add(edges, size, call.operation, uncounted(s for sh in dep_maps for s in sh.trail))
    if sizes_vary:
        pending.graph_break = layer
    return [call.builder.spread(layer, tuple(result.shape)) for result in call.results]


def _sizes_vary(call: OperatorCall) -> bool:
    """Whether a result's size depends on values. Indexing is tagged so, but is so only with a boolean mask."""
    if "minlength" in call:
        return bool(call["minlength"] < len(call.results[0]))
    return "indices" not in call or any(t.dtype == torch.bool for t in tensors_in(call["indices"]))
