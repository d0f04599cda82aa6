"""The rules for operators in which each step adds to several outputs: transposed convolutions, overlap-add, resizing.

Each is run the other way round: a block of outputs reads the few steps that reach it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.network import ceil_div
from rfcli.stream.live.nodes import Blockwise, Constant, Node, Read
from rfcli.stream.live.operation import Operation
from rfcli.stream.live.rules.building import (
    NO_RULE,
    mapped,
    padded,
    per_axis,
    plain_time,
    reads_of,
    window_of,
    with_item,
)
from rfcli.stream.live.rules.table import rule
from rfcli.stream.live.spans import Blocks, TensorType, Time


def _reaching(stride: int, span: int, inputs: int = 1) -> Blocks:
    """Returns what `stride` outputs read, if each `inputs` steps add to `span` outputs, `stride` after those before."""
    count = ceil_div(span, stride)
    return Blocks(stride, inputs, count * inputs, (count - 1) * inputs)


def _uncropped(type: TensorType, crop: int, stride: int) -> TensorType:
    """Returns the type before its first steps are cropped, in whole blocks."""
    return type.with_time(offset=ceil_div(type.time.offset + crop, stride) * stride)


def _cropped(
    operation: Operation, type: TensorType, reads: Sequence[Read], function: Callable[..., Tensor], crop: int
) -> Node:
    block = next(read.blocks.outputs for read in reads if read.source.type.times)
    whole = Blockwise(type, operation.origin, tuple(reads), function=function, block=block)
    return padded(whole, -crop, operation.type.time.offset)


def transposed_convolution(operation: Operation, axis: int, kernel: Blocks, padding: list[int]) -> Node:
    """`kernel` is the pattern that the convolution would read if it were not transposed."""
    source, stride, crop = operation.args["input"], kernel.inputs, kernel.before
    plain_time(operation, source)
    blocks, type = _reaching(stride, kernel.width), _uncropped(operation.type, crop, stride)
    extra = operation.fixed(per_axis(operation.args["output_padding"], len(padding)))
    function = operation.function(
        padding=with_item(padding, axis, blocks.before * stride),
        output_padding=with_item(extra, axis, blocks.width * stride - kernel.width),
    )
    reads = reads_of(operation, {source: window_of(source, type.time, blocks)})
    return _cropped(operation, type, reads, function, crop)


@rule("col2im")
def fold(operation: Operation) -> Node | None:
    if not operation.runs_along("self", -1):
        return None
    source, dim = operation.args["self"], operation.type.time.dim
    axis, names = dim + 2 - len(operation.type.shape), ("kernel_size", "stride", "dilation", "padding")
    kernel, stride, dilation, padding = (per_axis(operation.fixed(operation.args[name]), 2) for name in names)
    span, hop, crop = (kernel[axis] - 1) * dilation[axis] + 1, stride[axis], padding[axis]
    across = source.type.time.rate * hop // operation.type.time.rate
    if (across if axis else source.type.time.outer) != 1:
        raise operation.refusal(NO_RULE)
    blocks, type = _reaching(hop, span, across), _uncropped(operation.type, crop, hop)
    folded = operation.function(padding=with_item(padding, axis, 0))
    earlier = blocks.before // across * hop

    def function(steps: Sequence[int], patches: Tensor) -> Tensor:
        length = earlier + steps[0] - hop + span
        return folded([max(length, earlier + steps[0])], patches).narrow(dim, earlier, steps[0])

    return _cropped(operation, type, [window_of(source, type.time, blocks)], function, crop)


def overlap_added(frames: Tensor, hop: int) -> Tensor:
    """Adds up frames along the last two dimensions. Returns only the samples to which no other frame would add."""
    count = ceil_div(frames.shape[-1], hop)
    frames, whole = F.pad(frames, (0, count * hop - frames.shape[-1])), frames.shape[-2] - count + 1
    parts = (frames.narrow(-2, count - 1 - n, whole).narrow(-1, n * hop, hop) for n in range(count))
    return sum(parts, next(parts)).flatten(-2)


@rule("overlap_add")
def added_in_a_loop(operation: Operation) -> Node:
    args, out = operation.args, operation.type
    frames, (dim, start, hop) = (
        operation.node(args["frames"]),
        operation.fixed([args["dim"], args["start"], args["hop"]]),
    )
    if plain_time(operation, frames).dim or frames.type.time.rate * hop != out.time.rate:
        raise operation.refusal(NO_RULE)
    shape = with_item(frames.type.shape[1:], len(frames.type.shape) - 1 + dim, 1)
    type = replace(out, shape=(*[1] * (len(out.shape) - len(shape)), *shape))
    type, blocks = _uncropped(type, -start, hop), _reaching(hop, frames.type.shape[dim])

    def function(steps: Sequence[int], window: Tensor) -> Tensor:
        sums = overlap_added(window.movedim(dim, -1).movedim(0, -2), hop).movedim(-1, dim)
        return sums.reshape(type.sized(steps[0])).to(type.dtype)

    sums = Blockwise(type, operation.origin, (window_of(frames, type.time, blocks),), function=function, block=hop)
    return mapped(out, torch.add, padded(sums, start, out.time.offset), operation.node(args["self"]))


def frames_type(type: TensorType, rate: int, offset: int, size: int) -> TensorType:
    """Returns the type of frames of this size, which add up to a signal with time last."""
    return replace(type, shape=(*type.shape, size), times=(Time(len(type.shape) - 1, rate, offset),))


@rule("istft")
def inverse_stft(operation: Operation) -> Node | None:
    args, source = operation.args, operation.args["self"]
    if not operation.runs_along("self", -1) or args["return_complex"] or isinstance(args["window"], Node):
        return None
    size, time, out = operation.fixed(args["n_fft"]), plain_time(operation, source), operation.type
    hop, norm = operation.fixed(args["hop_length"]) or size // 4, "ortho" if args["normalized"] else None
    window = torch.ones(args["win_length"] or size) if args["window"] is None else args["window"]
    before = (size - len(window)) // 2
    window = F.pad(window, (before, size - len(window) - before)).to(out.device, out.dtype)

    def frames_of(spectrum: Tensor) -> Tensor:
        frames: Tensor = torch.fft.irfft(spectrum.narrow(-2, 0, size // 2 + 1).transpose(-1, -2), size, norm=norm)
        return frames * window

    type = frames_type(out, time.rate, time.offset, size)
    weights = Constant(replace(type, shape=(*[1] * len(out.shape), size)), operation.origin, value=window**2)
    blocks, length = _reaching(hop, size), (time.offset - 1) * hop + size
    whole = _uncropped(out.with_time(offset=length), 0, hop)
    reads = tuple(window_of(node, whole.time, blocks) for node in (mapped(type, frames_of, source), weights))

    def function(steps: Sequence[int], frames: Tensor, squares: Tensor) -> Tensor:
        return overlap_added(frames, hop) / overlap_added(squares, hop)

    signal = padded(Blockwise(whole, operation.origin, reads, function=function, block=hop), 0, length)
    return padded(signal, -(size // 2) * args["center"], out.time.offset)


@rule(*(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")))
def interpolation(operation: Operation) -> Node | None:
    source, time = operation.args["input" if "input" in operation.args else "self"], operation.type.times
    if len(time) != 1 or time[0].dim < 2 or time[0].rate <= plain_time(operation, source).rate:
        return None
    factor, rest = divmod(time[0].rate, source.type.time.rate)
    if rest or operation.args["align_corners"] or time[0].offset != factor * source.type.time.offset:
        raise operation.refusal(NO_RULE)
    # A block holds the outputs that lie between two inputs.
    around = 2 if "cubic" in operation.name else 1
    blocks, first = Blocks(factor, 1, 2 * around, 2 * around - 1), (around - 1) * factor + (factor + 1) // 2
    crop, dim, resized = blocks.before * factor - first, time[0].dim, operation.function()
    type = _uncropped(operation.type, crop, factor)

    def function(steps: Sequence[int], window: Tensor) -> Tensor:
        return resized([window.shape[dim] * factor], window).narrow(dim, first, steps[0])

    return _cropped(operation, type, [window_of(source, type.time, blocks, "replicate")], function, crop)
