"""Operations that move elements and compute nothing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.flow.arrays import compact, varying
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, concatenated
from rfcli.frontends.pytorch.trace.flow.layer_plan import Urgency
from rfcli.frontends.pytorch.trace.flow.output_layers import unspread
from rfcli.frontends.pytorch.trace.flow.terms import tidied
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.model.operators import call_by_name, out_of_place
from rfcli.network import Window


@rule(
    "view reshape _unsafe_view _reshape_alias squeeze unsqueeze flatten unflatten",
    harmless="size sizes shape stride dim start_dim end_dim",
)
def reshape(call: OperatorCall) -> DependencyMap:
    if call.first.dtype != call.results[0].dtype:
        raise Unmodelled("it reads the bytes as another type")
    dep_map = call.viewed(call.first).reshaped(call.shape)
    folded = unspread(dep_map, call.builder.pending)
    return call.layer(folded, Urgency.ON_A_GRID) if folded else call.view(dep_map)


@rule("permute transpose t")
def permute(call: OperatorCall) -> DependencyMap:
    order = list(call.get("dims") or range(len(call.shape)))
    if "dims" not in call and order:
        first, second = call.get("dim0", 0), call.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return call.view(call.viewed(call.first).permuted([dim % len(order) for dim in order]))


@rule("expand", harmless="size implicit")
def expand(call: OperatorCall) -> DependencyMap:
    return call.viewed(call.first).broadcast(call.shape)


def _sliced(
    call: OperatorCall, dep_map: DependencyMap, dim: int, taken: range, shape: tuple[int, ...]
) -> DependencyMap:
    length = dep_map.shape[dim]
    if len(taken) == length or not taken:
        return dep_map if taken else DependencyMap(shape)
    axes = (
        set(range(len(dep_map.terms[0].codes))) - call.builder.pending.fitting.waits if dep_map.is_layer_output else ()
    )
    is_axis = any(dep_map.terms[0].grid_dim(axis) == dim for axis in axes)
    if is_axis and 2 * (taken.stop - taken.start) >= length and len(taken) > 1:
        crop = Window(stride=taken.step, before=-taken.start, after=taken.stop - length)
        return call.along(dep_map, {dim: crop}, shape)
    index = (*(slice(None),) * dim, slice(taken.start, taken.stop, taken.step))
    return call.view(dep_map.moved(shape, lambda array: array[index]))


@rule("slice", type="crop")
def slice_(call: OperatorCall) -> DependencyMap:
    dep_map, dim = call.viewed(call.first), call["dim"] % call.first.dim()
    taken = range(dep_map.shape[dim])[call["start"] : call["end"]]
    return _sliced(call, dep_map, dim, range(taken.start, taken.stop, call["step"]), call.shape)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes", type="crop", harmless="split_size split_sizes")
def split(call: OperatorCall) -> Sequence[DependencyMap]:
    dep_map, dim = call.viewed(call.first), call["dim"] % call.first.dim()
    starts = accumulate((piece.shape[dim] for piece in call.results), initial=0)
    return [
        _sliced(call.forked(piece), dep_map, dim, range(start, start + piece.shape[dim]), tuple(piece.shape))
        for piece, start in zip(call.results, starts)
    ]


def _picked(call: OperatorCall, dep_map: DependencyMap, dim: int, index: int) -> DependencyMap:
    def picked(array: Any) -> Any:
        return array[(*(slice(None),) * dim, index if array.shape[dim] > 1 else 0, ...)]

    return call.view(dep_map.mapped(call.shape, lambda term: tidied(term.mapped(picked))))


@rule("select")
def select(call: OperatorCall) -> DependencyMap:
    return _picked(call, call.viewed(call.first), call["dim"] % call.first.dim(), call["index"])


@rule("unbind")
def unbind(call: OperatorCall) -> Sequence[DependencyMap]:
    dep_map, dim = call.viewed(call.first), call["dim"] % call.first.dim()
    return [_picked(call.forked(piece), dep_map, dim, index) for index, piece in enumerate(call.results)]


def rerun(call: OperatorCall, dep_map: DependencyMap, name: str, **others: Any) -> DependencyMap:
    """Moves the dependency map with the very operator that moved the data. `others` replace further arguments."""
    plain, given = out_of_place(call.func), call.leading()
    if plain is None:
        raise Unmodelled(f"it has no rule for {call.func}")

    def move(array: Any) -> Any:
        # Every operator takes doubles, and they hold any position exactly.
        moved = torch.from_numpy(compact(array).astype(np.float64)).expand(array.shape)
        args = {key: _on_cpu(value) for key, value in (given | others | {name: moved}).items()}
        return compact(call_by_name(plain, args).numpy()).astype(array.dtype)

    return dep_map.moved(call.shape, move)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def regridded(call: OperatorCall, dep_map: DependencyMap) -> DependencyMap:
    """Makes a layer of a move that changed an axis, so that it gets the blame for what it does."""
    if dep_map.is_layer_output and dep_map.terms[0].on_grid:
        return call.view(dep_map)
    return call.layer(dep_map, Urgency.ON_A_GRID) if dep_map.terms else dep_map


@rule("unfold diagonal diag_embed pixel_unshuffle")
def regroup(call: OperatorCall) -> DependencyMap:
    return call.view(rerun(call, call.dep_map(call.first), "self"))


@rule("im2col")
def patches(call: OperatorCall) -> DependencyMap:
    """Follows the padding as a step of its own, since a patch that lies wholly in it shows no position."""
    dep_map, (down, across) = call.dep_map(call.first), (list(call["padding"]) * 2)[:2]
    if down or across:
        shape = (*dep_map.shape[:-2], dep_map.shape[-2] + 2 * down, dep_map.shape[-1] + 2 * across)
        dep_map = call.forked(call.results[0], type="pad", shape=shape).along(
            dep_map, {-2: Window(before=down, after=down), -1: Window(before=across, after=across)}, shape
        )
    return call.view(rerun(call, dep_map, "self", padding=[0, 0]))


@rule("roll flip rot90 tril triu pixel_shuffle channel_shuffle native_channel_shuffle repeat_interleave.self_int")
def reorder(call: OperatorCall) -> DependencyMap:
    return regridded(call, rerun(call, call.dep_map(call.first), "self"))


@rule("repeat")
def tile(call: OperatorCall) -> DependencyMap:
    """Follows copies of a whole tensor. Along an axis they are mostly a batch, which a reshape will part again."""
    tiled = rerun(call, call.dep_map(call.first), "self")
    return call.pending(tiled) if tiled.is_layer_output and not tiled.terms[0].on_grid else regridded(call, tiled)


@rule("cat stack", type="concat")
def join(call: OperatorCall) -> DependencyMap:
    dim = call["dim"] % len(call.shape)
    dep_maps = [call.dep_map(tensor) for tensor in call["tensors"] if tensor.numel()]
    if call.func.overloadpacket.__name__ == "stack":
        dep_maps = [dep_map.unsqueezed(dim) for dep_map in dep_maps]
    joined = concatenated(_as_one_loop(call, dep_maps), dim, call.shape)
    if call.func.overloadpacket.__name__ == "stack" and _interleaves(joined, dim):
        return call.pending(joined)
    return call.layer(joined, Urgency.ON_A_GRID if joined.varies_along(dim) else Urgency.ANY_ARRANGEMENT)


def _interleaves(joined: DependencyMap, dim: int) -> bool:
    """Whether the pieces are stacked right behind an axis. Flattening interleaves those, so they stay apart."""
    return any(dim - 1 in varying(codes) for term in joined.terms for codes in term.codes) and dim == joined.rank - 1


def _as_one_loop(call: OperatorCall, dep_maps: list[DependencyMap]) -> list[DependencyMap]:
    """Joins results for different pieces of the signal as the iterations of one loop, not as channels."""
    layers = call.builder.pending.layers
    collapsed = {
        layers[term.layer].piece_of
        for dep_map in dep_maps
        for term in dep_map.terms
        if layers[term.layer].piece_of and any(codes.size == 1 for codes in term.codes)
    }
    if len(collapsed) < 2:
        return dep_maps
    call.operation.slides = True
    return [replace(dep_map, terms=call.builder.without_pieces(dep_map.terms), parts=None) for dep_map in dep_maps]
