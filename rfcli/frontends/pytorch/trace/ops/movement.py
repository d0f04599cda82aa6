"""Operations that move elements and compute nothing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.flow.arrays import compact, varying
from rfcli.frontends.pytorch.trace.flow.finishing import unspread
from rfcli.frontends.pytorch.trace.flow.planning import Urge
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, concatenated
from rfcli.frontends.pytorch.trace.flow.terms import tidied
from rfcli.frontends.pytorch.trace.ops.call import Call, Unmodelled, rule
from rfcli.model.operators import call_by_name, out_of_place
from rfcli.network import Window


@rule(
    "view reshape _unsafe_view _reshape_alias squeeze unsqueeze flatten unflatten",
    harmless="size sizes shape stride dim start_dim end_dim",
)
def reshape(call: Call) -> Shadow:
    if call.first.dtype != call.results[0].dtype:
        raise Unmodelled("it reads the bytes as another type")
    shadow = call.viewed(call.first).reshaped(call.shape)
    folded = unspread(shadow, call.maker.drafts)
    return call.layer(folded, Urge.ON_A_GRID) if folded else call.view(shadow)


@rule("permute transpose t")
def permute(call: Call) -> Shadow:
    order = list(call.get("dims") or range(len(call.shape)))
    if "dims" not in call and order:
        first, second = call.get("dim0", 0), call.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return call.view(call.viewed(call.first).permuted([dim % len(order) for dim in order]))


@rule("expand", harmless="size implicit")
def expand(call: Call) -> Shadow:
    return call.viewed(call.first).broadcast(call.shape)


def _sliced(call: Call, shadow: Shadow, dim: int, taken: range, shape: tuple[int, ...]) -> Shadow:
    length = shadow.shape[dim]
    if len(taken) == length or not taken:
        return shadow if taken else Shadow(shape)
    axes = set(range(len(shadow.terms[0].codes))) - call.maker.drafts.fitting.waits if shadow.is_placed else ()
    is_axis = any(shadow.terms[0].grid_dim(axis) == dim for axis in axes)
    if is_axis and 2 * (taken.stop - taken.start) >= length and len(taken) > 1:
        crop = Window(stride=taken.step, before=-taken.start, after=taken.stop - length)
        return call.along(shadow, {dim: crop}, shape)
    index = (*(slice(None),) * dim, slice(taken.start, taken.stop, taken.step))
    return call.view(shadow.moved(shape, lambda array: array[index]))


@rule("slice", type="crop")
def slice_(call: Call) -> Shadow:
    shadow, dim = call.viewed(call.first), call["dim"] % call.first.dim()
    taken = range(shadow.shape[dim])[call["start"] : call["end"]]
    return _sliced(call, shadow, dim, range(taken.start, taken.stop, call["step"]), call.shape)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes", type="crop", harmless="split_size split_sizes")
def split(call: Call) -> Sequence[Shadow]:
    shadow, dim = call.viewed(call.first), call["dim"] % call.first.dim()
    starts = accumulate((piece.shape[dim] for piece in call.results), initial=0)
    return [
        _sliced(call.forked(piece), shadow, dim, range(start, start + piece.shape[dim]), tuple(piece.shape))
        for piece, start in zip(call.results, starts)
    ]


def _picked(call: Call, shadow: Shadow, dim: int, index: int) -> Shadow:
    def picked(array: Any) -> Any:
        return array[(*(slice(None),) * dim, index if array.shape[dim] > 1 else 0, ...)]

    return call.view(shadow.mapped(call.shape, lambda term: tidied(term.mapped(picked))))


@rule("select")
def select(call: Call) -> Shadow:
    return _picked(call, call.viewed(call.first), call["dim"] % call.first.dim(), call["index"])


@rule("unbind")
def unbind(call: Call) -> Sequence[Shadow]:
    shadow, dim = call.viewed(call.first), call["dim"] % call.first.dim()
    return [_picked(call.forked(piece), shadow, dim, index) for index, piece in enumerate(call.results)]


def rerun(call: Call, shadow: Shadow, name: str, **others: Any) -> Shadow:
    """Moves the shadow with the very operator that moved the data. `others` replace further arguments."""
    plain, given = out_of_place(call.func), call.leading()
    if plain is None:
        raise Unmodelled(f"it has no rule for {call.func}")

    def move(array: Any) -> Any:
        # Every operator takes doubles, and they hold any position exactly.
        moved = torch.from_numpy(compact(array).astype(np.float64)).expand(array.shape)
        args = {key: _on_cpu(value) for key, value in (given | others | {name: moved}).items()}
        return compact(call_by_name(plain, args).numpy()).astype(array.dtype)

    return shadow.moved(call.shape, move)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def regridded(call: Call, shadow: Shadow) -> Shadow:
    """Makes a layer of a move that changed an axis, so that it gets the blame for what it does."""
    if shadow.is_placed and shadow.terms[0].on_grid:
        return call.view(shadow)
    return call.layer(shadow, Urge.ON_A_GRID) if shadow.terms else shadow


@rule("unfold diagonal diag_embed pixel_unshuffle")
def regroup(call: Call) -> Shadow:
    return call.view(rerun(call, call.shadow(call.first), "self"))


@rule("im2col")
def patches(call: Call) -> Shadow:
    """Follows the padding as a step of its own, since a patch that lies wholly in it shows no position."""
    shadow, (down, across) = call.shadow(call.first), (list(call["padding"]) * 2)[:2]
    if down or across:
        shape = (*shadow.shape[:-2], shadow.shape[-2] + 2 * down, shadow.shape[-1] + 2 * across)
        call.operation.type, call.operation.shape = "pad", shape
        shadow = call.along(
            shadow, {-2: Window(before=down, after=down), -1: Window(before=across, after=across)}, shape
        )
    return call.view(rerun(call, shadow, "self", padding=[0, 0]))


@rule("roll flip rot90 tril triu pixel_shuffle channel_shuffle native_channel_shuffle repeat_interleave.self_int")
def reorder(call: Call) -> Shadow:
    return regridded(call, rerun(call, call.shadow(call.first), "self"))


@rule("repeat")
def tile(call: Call) -> Shadow:
    """Follows copies of a whole tensor. Along an axis they are mostly a batch, which a reshape will part again."""
    tiled = rerun(call, call.shadow(call.first), "self")
    return call.pending(tiled) if tiled.is_placed and not tiled.terms[0].on_grid else regridded(call, tiled)


@rule("cat stack", type="concat")
def join(call: Call) -> Shadow:
    dim = call["dim"] % len(call.shape)
    shadows = [call.shadow(tensor) for tensor in call["tensors"] if tensor.numel()]
    if call.func.overloadpacket.__name__ == "stack":
        shadows = [shadow.unsqueezed(dim) for shadow in shadows]
    joined = concatenated(_as_one_loop(call, shadows), dim, call.shape)
    if call.func.overloadpacket.__name__ == "stack" and _interleaves(joined, dim):
        return call.pending(joined)
    return call.layer(joined, Urge.ON_A_GRID if joined.varies_along(dim) else Urge.ANY_ARRANGEMENT)


def _interleaves(joined: Shadow, dim: int) -> bool:
    """Whether the pieces are stacked right behind an axis. Flattening interleaves those, so they stay apart."""
    return any(dim - 1 in varying(codes) for term in joined.terms for codes in term.codes) and dim == joined.rank - 1


def _as_one_loop(call: Call, shadows: list[Shadow]) -> list[Shadow]:
    """Joins results for different pieces of the signal as the turns of one loop, not as channels."""
    layers = call.maker.drafts.layers
    collapsed = {
        layers[term.layer].piece_of
        for shadow in shadows
        for term in shadow.terms
        if layers[term.layer].piece_of and any(codes.size == 1 for codes in term.codes)
    }
    if len(collapsed) < 2:
        return shadows
    call.operation.slides = True
    return [replace(shadow, terms=call.maker.without_pieces(shadow.terms), parts=None) for shadow in shadows]
