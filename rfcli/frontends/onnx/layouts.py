"""Infers the layout of a graph's input from the dimensions along which its nodes convolve, scan or attend."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rfcli.frontends.onnx.lowered_model import Node
from rfcli.frontends.onnx.model import GraphCall
from rfcli.frontends.onnx.ports import trial_inputs, with_batch_dims
from rfcli.model.isolation import borrowed
from rfcli.model.weights import randomise_zero_weights

_SLIDING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_RECURRENT = ("LSTM", "GRU", "RNN")
_MOST_OPERANDS = 24
"""The most operands to examine. The first layers show the axes, and later ones would only cost time."""
_LOCAL_SHARE = 0.7
"""A change is local if it reaches at most this share of the positions that a change to the whole input reaches.

The share is above a half, since a recurrence carries a change in the middle over half of them.
"""


@dataclass(frozen=True)
class SlidOperand:
    """An operand, with the dimensions along which a node slides, scans, attends, or prepends a state."""

    operand: Tensor
    dims: Sequence[int]
    joins_a_state: bool = False


@dataclass(frozen=True)
class AxisEvidence:
    """What perturbing the input has shown about which of its dimensions are axes."""

    slid: list[list[int]]
    """For each `SlidOperand` in graph order that has any, the input's dimensions that map onto its `dims`."""
    continued: set[int]
    """The input's dimensions along which a state carries on from the previous call."""


class _Enough(Exception):
    """Ends the run once enough operands have been collected."""

    pass


def evidence_for(
    call: GraphCall, tensors: Sequence[Tensor], signal: int, of_states: set[str], of_caches: set[str]
) -> AxisEvidence:
    """Perturbs one slice along each input dimension, and sees at which `SlidOperand` the change stays local.

    `of_states` names the values that depend on a state and on no other input. `of_caches` names those among them that
    depend on a cache.
    """
    before, x = _slid_operands(call, tensors, of_states, of_caches), tensors[signal]

    def changed_counts(dim: int, span: slice) -> list[list[int]]:
        """Perturbs a span of the input, and counts the changed positions along each dimension of each operand."""
        changed = x.clone()
        part = changed.movedim(dim, 0)[span]
        part.copy_(3 * part + 1 if x.is_floating_point() else 1 - part.long().clamp(0, 1))
        after = _slid_operands(
            call, [changed if index == signal else tensor for index, tensor in enumerate(tensors)], of_states, of_caches
        )
        return [[_count_changed(old.operand, new.operand, dim) for dim in old.dims] for old, new in zip(before, after)]

    slid: list[list[int]] = [[] for _ in before]
    continued, full_counts = set(), changed_counts(0, slice(None))
    for dim, size in ((dim, size) for dim, size in enumerate(x.shape) if size > 1):
        for dims, operand, counts, limits in zip(
            slid, before, changed_counts(dim, slice(size // 2, size // 2 + 1)), full_counts
        ):
            if any(0 < count <= _LOCAL_SHARE * limit for count, limit in zip(counts, limits)):
                continued.add(dim) if operand.joins_a_state else dims.append(dim)
    return AxisEvidence([dims for dims in slid if dims], continued)


def _count_changed(old: Tensor, new: Tensor, dim: int) -> int:
    """Counts the positions along `dim` at which the two tensors differ; 0 if their shapes do."""
    if old.shape != new.shape:
        return 0
    return int(((old != new) & ~old.isnan()).movedim(dim, 0).unsqueeze(-1).flatten(1).any(1).sum())


def _slid_operands(
    call: GraphCall, tensors: Sequence[Tensor], of_states: set[str], of_caches: set[str]
) -> list[SlidOperand]:
    operands: list[SlidOperand] = []

    def watch(node: Node, values: Mapping[str, Any]) -> None:
        operands.extend(_slid_operands_of(node, values, of_states, of_caches))
        if len(operands) >= _MOST_OPERANDS:
            raise _Enough

    with suppress(_Enough), torch.no_grad():
        call.lowered(tensors, watch)
    return operands


def _slid_operands_of(
    node: Node, values: Mapping[str, Any], of_states: set[str], of_caches: set[str]
) -> Iterator[SlidOperand]:
    operands, kind = node.operands(values), node.kind
    if kind in _SLIDING:
        first = 1 if node.attributes.get("channels_last") or node.operator.startswith("Nhwc") else 2
        yield SlidOperand(operands[0], range(first, first + operands[0].dim() - 2))
    elif kind in _RECURRENT:
        yield SlidOperand(operands[0], [node.attributes.get("layout", 0)])
        if not of_states.isdisjoint(node.inputs):
            yield SlidOperand(operands[0], [node.attributes.get("layout", 0)], joins_a_state=True)
    elif kind in ("CumSum", "STFT"):
        yield SlidOperand(operands[0], [int(operands[1]) if kind == "CumSum" else 1])
    elif kind in ("Attention", "MatMul") and operands[0].dim() > 1 and _attends(node):
        yield SlidOperand(operands[0], [-2])
    elif kind == "Concat" and not of_caches.isdisjoint(node.inputs):
        fresh = (operand for operand, name in zip(operands, node.inputs) if name not in of_states)
        yield from (SlidOperand(operand, [node.attributes.get("axis", 0)], joins_a_state=True) for operand in fresh)


def _attends(node: Node) -> bool:
    """Whether the node is attention over the signal, or a product of two values that both come from it."""
    second = 3 if node.operator == "QLinearMatMul" else 1
    return node.constant(0) is None and (node.kind == "Attention" or node.constant(second) is None)


def time_first_layout(call: GraphCall, signal: int, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """Returns TNC, or TN for tokens, if the graph has an RNN and works along the signal's first dimension alone.

    That is an RNN's default layout. It is tried before the others, since they make a dynamic first dimension 1 long.
    The declared shape must agree, since an RNN that lacks `batch_first` by mistake also runs along that dimension.
    """
    port = call.ports[signal]
    layout = {(3, True): "TNC", (2, False): "TN"}.get((len(port.dims or ()), port.dtype.is_floating_point))
    has_an_rnn = any(node.kind in _RECURRENT for node in call.graph.each_node())
    if not (layout and has_an_rnn and port.shows_time_first):
        return None
    ports = with_batch_dims(call.ports, signal, {port.name: layout})
    for tensors in trial_inputs(ports, signal, shapes, call.runtime().file):
        if len(tensors[signal]) == 1:
            break
        # A graph with the batch first may not run on these shapes.
        with suppress(RuntimeError, ValueError, IndexError), borrowed(call):
            randomise_zero_weights(call, biases=False)
            slid = evidence_for(call, tensors, signal, set(), set()).slid
            return layout if slid and all(dims == [0] for dims in slid) else None
    return None


def whole_layout(shape: Sequence[int], open_dims: Sequence[int], evidence: AxisEvidence) -> str | None:
    """Returns the input layout of a graph that takes a whole signal; None if the evidence is unclear."""
    rank, first = len(shape), evidence.slid[0] if evidence.slid else []
    dynamic_dims, long = [dim for dim in open_dims if dim], [dim for dim in range(1, rank) if shape[dim] > 1]
    if rank == 1:
        return "T"
    if rank <= 3:
        candidates = [dims for dims in (first, dynamic_dims if len(dynamic_dims) == 1 else []) if dims] or [long]
        time = (
            candidates[0][0] if len(candidates[0]) == 1 and all(dims == candidates[0] for dims in candidates) else None
        )
        if time == 0 and rank == 3 and shape[1] == 1:
            return "TNC"
        return lettered(rank, {time: "T"}) if time and not any(0 in dims for dims in evidence.slid) else None
    axes = sorted({dim for slid_dims in evidence.slid for dim in slid_dims})
    if len(dynamic_dims) == 1 and dynamic_dims[0] in axes and len(axes) <= 2 and rank == 4:
        return lettered(rank, dict.fromkeys(axes, "F") | {dynamic_dims[0]: "T"})
    return (
        lettered(rank, dict(zip(axes, "DHW"[-len(axes) :]))) if len(axes) == rank - 2 <= 3 and 0 not in axes else None
    )


def step_layout(shape: Sequence[int], open_dims: Sequence[int], evidence: AxisEvidence) -> str | None:
    """Returns the layout of a step graph's chunk, without a T if it is one frame; None if the evidence is unclear."""
    rank, slid = len(shape), {dim for dims in evidence.slid for dim in dims}
    dynamic_dims, single = [dim for dim in open_dims if dim], [dim for dim in range(1, rank) if shape[dim] == 1]
    for times in (dynamic_dims, slid & evidence.continued, evidence.continued, slid if rank <= 3 else (), single[-1:]):
        if len(times) == 1:
            return lettered(rank, dict.fromkeys(times, "T"))
    return lettered(rank, {}) if rank <= 2 else None


def lettered(rank: int, letters: Mapping[int, str]) -> str:
    """Returns a layout with these letters at these dimensions, N for the batch, and C elsewhere."""
    return "".join(letters.get(dim, "C" if dim or rank == 1 else "N") for dim in range(rank))
