"""Operations that slide along the last dimensions: convolution, pooling, padding, STFT."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.flow.pending_layers import UNREADABLE
from rfcli.frontends.pytorch.trace.flow.stencils import rows_of
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.movement import regridded
from rfcli.network import SAME, Gather, Global, PaddingMode, Resample, Step, Transposed, Window

_WIDEST_ORDINARY_POOL = 3
"""A wider pool that covers its whole input is a global pool with its size written out."""


def _each(value: Any, count: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * count if len(values) == 1 else values


def on_last_dims(steps: Sequence[Step]) -> dict[int, Step]:
    return dict(zip(range(-len(steps), 0), steps))


def rank_in_name(call: OperatorCall) -> int:
    name = call.func.overloadpacket.__name__
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in name)


def _convolved(call: OperatorCall, steps: Sequence[Step]) -> DependencyMap:
    dep_map = call.dep_map(call.first)
    channel = dep_map.rank - len(steps) - 1
    return call.along(dep_map.reduced_in_groups(channel, call["groups"], call.shape[channel]), on_last_dims(steps))


@rule(
    "conv{n}d convolution _convolution",
    type="conv",
    harmless="bias output_padding benchmark deterministic cudnn_enabled allow_tf32",
)
def conv(call: OperatorCall) -> DependencyMap:
    if call.get("transposed"):
        return conv_transpose(call)
    kernels = call["weight"].shape[2:]
    strides, dilations = _each(call["stride"], len(kernels)), _each(call["dilation"], len(kernels))
    reaches = [(k - 1) * d for k, d in zip(kernels, dilations)]
    if call["padding"] == "same":
        sides = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        sides = [(p, p) for p in _each(0 if call["padding"] == "valid" else call["padding"], len(kernels))]
    windows = [Window(k, s, d, *pair) for k, s, d, pair in zip(kernels, strides, dilations, sides)]
    return _convolved(call, _masked(call, windows))


def _masked(call: OperatorCall, steps: Sequence[Window | Transposed]) -> list[Step]:
    """Returns the steps with only the taps that a constant mask on the weight leaves.

    A constant kernel's own zeros mask too, unless it is a single line. Those of a window function are values.
    """
    weight = call["weight"]
    origin = call.constants.origin(weight)
    if origin.variable and origin.unreadable:
        raise Unmodelled(UNREADABLE)
    part = (
        call.constants.constant_part(weight) if origin.variable or sum(step.kernel > 1 for step in steps) > 1 else None
    )
    kernels = (~part.constant_where(torch.logical_not)).expand(weight.shape).flatten(0, 1).numpy() if part else None
    if kernels is None or not (kept := np.asarray(kernels.any(0))).any():
        return [_unmasked(step, list(range(step.kernel))) for step in steps]
    call.operation.masks_by_channel = not np.isin(kernels.reshape(len(kernels), -1).sum(1), (0, kept.sum())).all()
    by_axis = [np.unique(taps).tolist() for taps in kept.nonzero()]
    if kept.sum() < prod(map(len, by_axis)):
        call.operation.boxes = tuple(on_last_dims(list(map(_unmasked, steps, row))) for row in rows_of(kept))
    return [_unmasked(step, taps) for step, taps in zip(steps, by_axis)]


def _unmasked(step: Window | Transposed, kept: list[int]) -> Step:
    """Returns the step with only these taps."""
    if kept[-1] - kept[0] + 1 == len(kept):
        before, after = step.before - kept[0] * step.dilation, step.after - (step.kernel - 1 - kept[-1]) * step.dilation
        return (
            SAME if (fewer := replace(step, kernel=len(kept), before=before, after=after)) == Transposed(1) else fewer
        )
    if isinstance(step, Window):
        return Gather((tuple(step.sources(0)[tap] for tap in kept),), step.stride, (1, step.needs(1)))
    places = [[n + step.before - tap * step.dilation for tap in reversed(kept)] for n in range(step.stride)]
    phases = tuple(tuple(place // step.stride for place in phase if place % step.stride == 0) for phase in places)
    return Gather(phases, 1, (step.length(1), 1))


@rule("conv_transpose{n}d", type="conv_transpose", harmless="bias")
def conv_transpose(call: OperatorCall) -> DependencyMap:
    kernels = call["weight"].shape[2:]
    columns = (_each(call[name], len(kernels)) for name in ("stride", "dilation", "padding", "output_padding"))
    steps = [Transposed(k, s, d, p, p, extra) for k, s, d, p, extra in zip(kernels, *columns)]
    return _convolved(call, _masked(call, steps))


@dataclass(frozen=True)
class _Pooled:
    """What is known of the indices that a max-pool gives: each points into its own window."""

    size: tuple[int, ...]
    windows: Sequence[Step]


@rule("max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d", type="pool", harmless="count_include_pad divisor_override")
def pool(call: OperatorCall) -> DependencyMap:
    rank = rank_in_name(call)
    given = (call["kernel_size"], call["stride"] or call["kernel_size"], call.get("dilation", 1), call["padding"])
    ceil_mode = call["ceil_mode"]
    steps: list[Step] = []
    for length, k, s, d, p in zip(call.first.shape[-rank:], *(_each(value, rank) for value in given)):
        if k == length > _WIDEST_ORDINARY_POOL and not p:
            steps.append(Global(keeps_positions=False))
        else:
            steps.append(Window(k, s, d, p, p, ceil_mode=ceil_mode and s > 1))
    for indices in call.results[1:]:
        call.note(indices, _Pooled(tuple(call.first.shape[-rank:]), steps))
    return call.along(call.dep_map(call.first), on_last_dims(steps))


@rule("max_unpool2d max_unpool3d", type="unpool", harmless="output_size stride padding")
def unpool(call: OperatorCall) -> DependencyMap:
    values, indices = call["self"], call["indices"]
    pooled = call.constants.fact(indices, _Pooled)
    is_whole = indices.is_contiguous() and indices.untyped_storage().nbytes() == indices.nbytes
    if pooled is None or not is_whole:
        raise Unmodelled("its indices are not those of a max-pool, so they may point anywhere")
    # The form for one axis adds a last dimension of 1.
    dims = range(-rank_in_name(call), len(pooled.size) - rank_in_name(call))
    if [call.shape[dim] for dim in dims[1:]] != list(pooled.size[1:]):
        raise Unmodelled("its indices are for a map of another size")
    steps: dict[int, Step] = {}
    for dim, window in zip(dims, pooled.windows):
        steps[dim] = window
        if isinstance(window, Window):
            back = Transposed(window.kernel, window.stride, window.dilation, window.before, window.after)
            steps[dim] = replace(back, extra=call.shape[dim] - back.length(values.shape[dim]))
    both = combined([call.dep_map(values), call.dep_map(indices)], values.shape)
    return call.along(both if both.is_layer_output else call.forked(values).layer(both), steps)


@rule(
    "adaptive_avg_pool{n}d adaptive_max_pool{n}d _adaptive_avg_pool2d _adaptive_avg_pool3d",
    type="pool",
    harmless="output_size",
)
def adaptive_pool(call: OperatorCall) -> DependencyMap:
    def step(length: int, outputs: int) -> Step:
        if outputs == 1:
            return Global(keeps_positions=False)
        share, rest = divmod(length, outputs)
        return Resample(Fraction(outputs, length), "area") if rest else Window(share, share)

    rank = rank_in_name(call)
    return call.along(
        call.dep_map(call.first), on_last_dims(list(map(step, call.first.shape[-rank:], call.shape[-rank:])))
    )


_PADDING_MODES: dict[str, PaddingMode] = {
    "constant": "zeros",
    "reflect": "reflect",
    "reflection": "reflect",
    "replicate": "replicate",
    "replication": "replicate",
    "circular": "circular",
}


@rule("pad constant_pad_nd reflection_pad{n}d replication_pad{n}d", type="pad", harmless="value")
def pad(call: OperatorCall) -> DependencyMap:
    amounts = call["pad"] if "pad" in call else call["padding"]
    mode = _PADDING_MODES[call.get("mode") or call.func.overloadpacket.__name__.split("_")[0]]
    pairs = list(zip(amounts[::2], amounts[1::2]))[::-1]
    steps = [Window(before=before, after=after, mode=mode) if before or after else SAME for before, after in pairs]
    dep_map = call.dep_map(call.first)
    return call.along(dep_map, on_last_dims(steps)) if any(amounts) else dep_map


def _frame(call: OperatorCall) -> tuple[int, int, int, int]:
    """Returns the window's length, the hop, and the unused samples of a frame before and after the window."""
    size, width = call["n_fft"], call["win_length"] or call["n_fft"]
    return width, call["hop_length"] or size // 4, (size - width) // 2, size - width - (size - width) // 2


@rule("stft.default", harmless="window normalized onesided return_complex")
def stft(call: OperatorCall) -> DependencyMap:
    width, hop, before, after = _frame(call)
    signal = call.dep_map(call.first)
    frames = call.shape[signal.rank]
    framed = call.along(signal, {-1: Window(width, hop, 1, -before, -after)}, (*signal.shape[:-1], frames))
    spectra = framed.unsqueezed(-2)
    return (spectra if call.results[0].is_complex() else spectra.unsqueezed(-1)).broadcast(call.shape)


@rule("istft", harmless="window normalized onesided length return_complex")
def istft(call: OperatorCall) -> DependencyMap:
    width, hop, before, _ = _frame(call)
    spectra = call.dep_map(call.first)
    frames = spectra.reduced([-2]).reshaped((*spectra.shape[:-2], spectra.shape[-1]))
    start = (call["n_fft"] // 2 if call["center"] else 0) - before
    end = (spectra.shape[-1] - 1) * hop + width - start - call.shape[-1]
    return call.along(frames, {-1: Transposed(width, hop, 1, start, end)})


@rule("col2im", harmless="output_size")
def fold(call: OperatorCall) -> DependencyMap:
    blocks = call.dep_map(call.first)
    columns = [_each(call[name], 2) for name in ("kernel_size", "stride", "dilation", "padding")]
    if blocks.varies_along(-2):
        patch_elements = blocks.reshaped((*call.shape[:-2], prod(columns[0]) * blocks.shape[-1]))
        added = patch_elements.gathered(patch_elements.rank - 1, _overlapping(call.shape[-2:], *columns))
        return regridded(call, added.reshaped(call.shape))
    counts = [Window(k, s, d, p, p).length(n) for n, k, s, d, p in zip(call.shape[-2:], *columns)]
    steps = [Transposed(k, s, d, p, p) for k, s, d, p in zip(*columns)]
    steps = [replace(step, extra=n - step.length(count)) for step, n, count in zip(steps, call.shape[-2:], counts)]
    grid = blocks.reduced([-2]).reshaped((*blocks.shape[:-2], 1, *counts)).broadcast((*call.shape[:-2], *counts))
    return call.along(grid, on_last_dims([SAME if step == Transposed(1) else step for step in steps]))


def _overlapping(
    size: Sequence[int], kernel: list[int], stride: list[int], dilation: list[int], padding: list[int]
) -> NDArray[np.int64]:
    """Lists, for each pixel that `fold` makes, the elements of the flattened patches that land on it."""
    numbered = torch.arange(1, prod(size) + 1, dtype=torch.float64, device="cpu").reshape(1, *size)
    pixels = F.unfold(numbered, *map(tuple, (kernel, dilation, padding, stride))).long().numpy().ravel() - 1
    elements = np.flatnonzero(pixels >= 0)
    elements = elements[np.argsort(pixels[elements], kind="stable")]
    counts = np.bincount(pixels[elements], minlength=prod(size))
    table = np.full((len(counts), max(counts.max(), 1)), -1)
    table[np.arange(table.shape[1]) < counts[:, None]] = elements
    return table
