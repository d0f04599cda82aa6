"""Applies an operator's rule to the shadows of its arguments, and keeps what it gives."""

from collections.abc import Sequence

import torch

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.flow.drafts import Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.layering import LayerMaker
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.storage import Reinterpreted, Shadows
from rfcli.frontends.pytorch.trace.ops import Call, OperatorRule, Unmodelled
from rfcli.frontends.pytorch.trace.ops.unmodelled import why_no_rule
from rfcli.model.operators import tags_of, tensors_in
from rfcli.network import SAME, Edge


class RuleCrashed(BaseException):
    """A bug in rfcli. Not an `Exception`, so that neither the model nor its error report takes it for its own."""


class as_a_bug:
    """Turns an error into `RuleCrashed`. A class, since a generator would cost a twentieth of a trace."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, RfcliError):
            raise RuleCrashed from error


def apply(call: Call, rule: OperatorRule | None) -> None:
    """Gives the call's results their shadows. What the rule cannot model is unknown."""
    layers = call.maker.drafts.layers
    made_before = len(layers)
    try:
        shadows = by_rule(call, rule)
    except (Unmodelled, Reinterpreted) as problem:
        for draft in (layer for layer in layers[made_before:] if layer.operation is call.operation):
            draft.successor = len(layers)
        shadows = _unknown(call, str(problem))
    keep(call, shadows)


def keep(call: Call, shadows: Sequence[Shadow]) -> None:
    for tensor, shadow in zip(call.results, shadows):
        if any(tensor is target for target in call.written):
            call.shadows.write(tensor, shadow, call.operation)
        else:
            call.shadows.note(tensor, shadow)


def by_rule(call: Call, rule: OperatorRule | None) -> Sequence[Shadow]:
    if rule is None:
        raise Unmodelled(why_no_rule(call.func))
    if not call.results[0].numel():
        return [Shadow(tuple(result.shape)) for result in call.results]
    call.operation.type = rule.type or call.operation.type
    answer = rule.handler(call)
    if problem := call.overlooked(rule):
        raise Unmodelled(problem)
    return [answer] * len(call.results) if isinstance(answer, Shadow) else answer


def shadow_or_unknown(tensor: torch.Tensor, shadows: Shadows, maker: LayerMaker, operation: Operation) -> Shadow:
    try:
        return shadows.get(tensor)
    except Reinterpreted as problem:
        return maker.unknown(shadows.anywhere_in(tensor), tuple(tensor.shape), operation, str(problem))


def _unknown(call: Call, reason: str) -> list[Shadow]:
    drafts = call.maker.drafts
    shadows = [shadow_or_unknown(tensor, call.shadows, call.maker, call.operation) for tensor in call.traced]
    sources = dict.fromkeys(term.layer for shadow in shadows for term in shadow.terms)
    if not sources:
        return [Shadow(tuple(result.shape)) for result in call.results]
    size = drafts.layers[next(iter(sources))].size
    sizes_vary = call.func is not None and "dynamic_output_shape" in tags_of(call.func) and _sizes_vary(call)
    if sizes_vary or any(length for source in sources for length in drafts.layers[source].size):
        layer = call.maker.unknown(shadows, (), call.operation, reason).terms[0].layer
    else:
        # What reads every position already cannot read more, whatever it does.
        edges = [Edge(source, (SAME,) * len(size)) for source in sources]
        layer = drafts.add(edges, size, call.operation, uncounted(s for sh in shadows for s in sh.trail))
    if sizes_vary:
        drafts.escape = layer
    return [call.maker.spread(layer, tuple(result.shape)) for result in call.results]


def _sizes_vary(call: Call) -> bool:
    """Whether a result's size depends on values. Indexing is tagged so, but is so only with a boolean mask."""
    if "minlength" in call:
        return bool(call["minlength"] < len(call.results[0]))
    return "indices" not in call or any(t.dtype == torch.bool for t in tensors_in(call["indices"]))
