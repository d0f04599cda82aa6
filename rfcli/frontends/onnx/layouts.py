"""Finds which dimensions of a graph's input are its axes, by what the graph does along them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rfcli.frontends.onnx.lowered_model import Node
from rfcli.frontends.onnx.model import GraphCall

_SLIDING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_RECURRENT = ("LSTM", "GRU", "RNN")
_MOST_SITES = 24
"""The first layers show the axes. Later ones would only cost time."""
_CONFINED = 0.7
"""Of the positions that the whole input moves. A recurrence carries a change in the middle over half of them."""


@dataclass(frozen=True)
class SlidOperand:
    """An operand along some of whose dimensions a node slides, scans or attends, or puts a state in front."""

    operand: Tensor
    dims: Sequence[int]
    joins_a_state: bool = False


@dataclass(frozen=True)
class AxisEvidence:
    slid: list[list[int]]
    """For each site in turn, the input's dimensions that lie along its own."""
    continued: set[int]
    """The input's dimensions that a state continues."""


class _Enough(Exception):
    pass


def evidence_for(
    call: GraphCall, tensors: Sequence[Tensor], signal: int, of_states: set[str], of_caches: set[str]
) -> AxisEvidence:
    """Changes one slice along each dimension, and sees at each site along which dimension the change is confined.

    `of_states` names the values that states have gone into, but not the signal; `of_caches` those of caches.
    """
    before, x = _sites(call, tensors, of_states, of_caches), tensors[signal]

    def moved_lines(dim: int, span: slice) -> list[list[int]]:
        """Counts, by site and by each of its dimensions, the positions that move."""
        changed = x.clone()
        part = changed.movedim(dim, 0)[span]
        part.copy_(3 * part + 1 if x.is_floating_point() else 1 - part.long().clamp(0, 1))
        after = _sites(
            call, [changed if index == signal else tensor for index, tensor in enumerate(tensors)], of_states, of_caches
        )
        return [[_moved(old.operand, new.operand, dim) for dim in old.dims] for old, new in zip(before, after)]

    slid: list[list[int]] = [[] for _ in before]
    continued, by_all = set(), moved_lines(0, slice(None))
    for dim, size in ((dim, size) for dim, size in enumerate(x.shape) if size > 1):
        for found, site, counts, most in zip(slid, before, moved_lines(dim, slice(size // 2, size // 2 + 1)), by_all):
            if any(0 < count <= _CONFINED * limit for count, limit in zip(counts, most)):
                continued.add(dim) if site.joins_a_state else found.append(dim)
    return AxisEvidence([found for found in slid if found], continued)


def _moved(old: Tensor, new: Tensor, dim: int) -> int:
    if old.shape != new.shape:
        return 0
    return int(((old != new) & ~old.isnan()).movedim(dim, 0).unsqueeze(-1).flatten(1).any(1).sum())


def _sites(call: GraphCall, tensors: Sequence[Tensor], of_states: set[str], of_caches: set[str]) -> list[SlidOperand]:
    found: list[SlidOperand] = []

    def watch(node: Node, values: Mapping[str, Any]) -> None:
        found.extend(_sites_at(node, values, of_states, of_caches))
        if len(found) >= _MOST_SITES:
            raise _Enough

    with suppress(_Enough), torch.no_grad():
        call.lowered(tensors, watch)
    return found


def _sites_at(node: Node, values: Mapping[str, Any], of_states: set[str], of_caches: set[str]) -> Iterator[SlidOperand]:
    operands, kind = node.operands(values), node.operator
    if kind in _SLIDING:
        yield SlidOperand(operands[0], range(2, operands[0].dim()))
    elif kind in _RECURRENT:
        yield SlidOperand(operands[0], [node.attributes.get("layout", 0)])
        if not of_states.isdisjoint(node.inputs):
            yield SlidOperand(operands[0], [node.attributes.get("layout", 0)], joins_a_state=True)
    elif kind in ("CumSum", "STFT"):
        yield SlidOperand(operands[0], [int(operands[1]) if kind == "CumSum" else 1])
    elif kind in ("Attention", "MatMul") and operands[0].dim() > 1 and node.constant(0) is node.constant(1) is None:
        yield SlidOperand(operands[0], [-2])
    elif kind == "Concat" and not of_caches.isdisjoint(node.inputs):
        fresh = (operand for operand, name in zip(operands, node.inputs) if name not in of_states)
        yield from (SlidOperand(operand, [node.attributes.get("axis", 0)], joins_a_state=True) for operand in fresh)


def whole_layout(shape: Sequence[int], open_dims: Sequence[int], evidence: AxisEvidence) -> str | None:
    """Gives the layout of a graph that takes a whole signal; None where that is not evident."""
    rank, first = len(shape), evidence.slid[0] if evidence.slid else []
    stretchy, long = [dim for dim in open_dims if dim], [dim for dim in range(1, rank) if shape[dim] > 1]
    if rank == 1:
        return "T"
    if rank <= 3:
        signs = [dims for dims in (first, stretchy if len(stretchy) == 1 else []) if dims] or [long]
        time = signs[0][0] if len(signs[0]) == 1 and all(dims == signs[0] for dims in signs) else None
        if time == 0 and rank == 3 and shape[1] == 1:
            return "TNC"
        return lettered(rank, {time: "T"}) if time and not any(0 in dims for dims in evidence.slid) else None
    axes = sorted({dim for found in evidence.slid for dim in found})
    if len(stretchy) == 1 and stretchy[0] in axes and len(axes) <= 2 and rank == 4:
        return lettered(rank, dict.fromkeys(axes, "F") | {stretchy[0]: "T"})
    return (
        lettered(rank, dict(zip(axes, "DHW"[-len(axes) :]))) if len(axes) == rank - 2 <= 3 and 0 not in axes else None
    )


def step_layout(shape: Sequence[int], open_dims: Sequence[int], evidence: AxisEvidence) -> str | None:
    """Gives the layout of a step's chunk. It has no T if the chunk is one frame; None where that is not evident."""
    rank, slid = len(shape), {dim for found in evidence.slid for dim in found}
    stretchy, single = [dim for dim in open_dims if dim], [dim for dim in range(1, rank) if shape[dim] == 1]
    for times in (stretchy, slid & evidence.continued, evidence.continued, slid if rank <= 3 else (), single[-1:]):
        if len(times) == 1:
            return lettered(rank, dict.fromkeys(times, "T"))
    return lettered(rank, {}) if rank <= 2 else None


def lettered(rank: int, letters: Mapping[int, str]) -> str:
    return "".join(letters.get(dim, "C" if dim or rank == 1 else "N") for dim in range(rank))
