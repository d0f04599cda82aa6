"""The rules for operators that slide a window along time: convolutions, pools, framing and the STFT."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from rfcli.stream.live.nodes import Blockwise, Copies, Node, Pad, Read
from rfcli.stream.live.operation import Growing, Operation
from rfcli.stream.live.record import instances
from rfcli.stream.live.rules.building import ones_like, padded, per_axis, plain_time, window_of, windowed, with_item
from rfcli.stream.live.rules.overlaps import transposed_convolution
from rfcli.stream.live.rules.table import rule
from rfcli.stream.live.spans import Blocks


def _time_axis(operation: Operation, name: str, axes: int) -> int | None:
    """Returns which of an argument's last `axes` dimensions is time; None if none is."""
    time = operation.time_of(name)
    axis = time.dim + axes - len(operation.args[name].type.shape) if time else -1
    return axis if axis >= 0 else None


def _blocks(axis: int, *per_axis_values: Sequence[int]) -> Blocks:
    kernel, stride, dilation, padding = (values[axis] for values in per_axis_values)
    return Blocks(inputs=stride, width=(kernel - 1) * dilation + 1, before=padding)


@rule("convolution", "_convolution")
def convolution(operation: Operation) -> Node | None:
    kernel = operation.calls[0].args["weight"].shape[2:]
    if (axis := _time_axis(operation, "input", len(kernel))) is None:
        return None
    names = ("stride", "dilation", "padding")
    stride, dilation, padding = (per_axis(operation.fixed(operation.args[name]), len(kernel)) for name in names)
    blocks = _blocks(axis, kernel, stride, dilation, padding)
    if operation.args["transposed"]:
        return transposed_convolution(operation, axis, blocks, padding)
    return windowed(operation, "input", blocks, padding=with_item(padding, axis, 0))


@rule(
    *(
        f"{kind}_pool{axes}d{more}"
        for kind, more in (("avg", ""), ("max", ""), ("max", "_with_indices"))
        for axes in "123"
    )
)
def pool(operation: Operation) -> Node | None:
    args, axes = operation.args, int(operation.name[len("max_pool")])
    if (axis := _time_axis(operation, "self", axes)) is None or operation.results[0].index:
        return None
    given = args["kernel_size"], args["stride"] or args["kernel_size"], args.get("dilation", [1]), args["padding"]
    kernel, stride, dilation, padding = (per_axis(operation.fixed(values), axes) for values in given)
    blocks, fill = _blocks(axis, kernel, stride, dilation, padding), -inf if "max" in operation.name else 0
    node = windowed(operation, "self", blocks, fill, padding=with_item(padding, axis, 0))
    return node if fill or args.get("divisor_override") else _without_uncounted_padding(operation, node, blocks)


def _without_uncounted_padding(operation: Operation, means: Node, blocks: Blocks) -> Node:
    """Corrects the means of the windows that hang over a border, where the pool does not count all that lies beyond."""
    assert isinstance(means, Blockwise)
    counted = ones_like(operation.args["self"], means.type.dtype)
    if operation.args["count_include_pad"]:
        counted = padded(counted, blocks.before, counted.type.time.offset + 2 * blocks.before, (1, 1))
        blocks = replace(blocks, before=0)
    window = window_of(counted, means.type.time, blocks)
    if not blocks.before and window.source.type.time.offset <= counted.type.time.offset:
        return means
    dim, pooled = means.type.time.dim, means.function

    def function(steps: Sequence[int], source: Tensor, flags: Tensor) -> Tensor:
        shares = torch.avg_pool1d(flags.reshape(1, 1, -1), blocks.width, blocks.inputs)
        return pooled(steps, source) / shares.reshape(with_item([1] * source.dim(), dim, -1))

    return Blockwise(means.type, means.origin, (*means.reads, window), function=function)


@rule("unfold")
def unfold(operation: Operation) -> Node | None:
    dim, size, step = (operation.fixed(operation.args[name]) for name in ("dimension", "size", "step"))
    return windowed(operation, "self", Blocks(inputs=step, width=size)) if operation.runs_along("self", dim) else None


@rule("stft")
def stft(operation: Operation) -> Node | None:
    if not operation.runs_along("self", -1) or operation.args.get("center"):  # `torch.stft` has padded already.
        return None
    size, hop = operation.fixed([operation.args["n_fft"], operation.args["hop_length"]])
    source, window = operation.args["self"], operation.args["window"]
    copies = source.fills[0] if isinstance(source, Pad) else None
    if isinstance(copies, Copies) and isinstance(window, Tensor) and window[0] == 0:
        # The farthest reflected sample meets only the window's zero. Waiting for it would cost a step a whole hop.
        nearer = Copies((0, *copies.positions[1:]))
        source = padded(source.source, source.left, source.type.time.offset, (nearer, source.fills[1]))
        operation = replace(operation, args=operation.args | {"self": source})
    return windowed(operation, "self", Blocks(inputs=hop or size // 4, width=size))


@rule("im2col")
def patches(operation: Operation) -> Node | None:
    if (axis := _time_axis(operation, "self", 2)) is None or instances(operation.args["kernel_size"], Growing):
        return None
    source, names = operation.args["self"], ("kernel_size", "stride", "dilation", "padding")
    values = [per_axis(operation.fixed(operation.args[name]), 2) for name in names]
    blocks = _blocks(axis, *values)
    across = operation.type.time.rate * blocks.inputs // plain_time(operation, source).rate
    # The patches of all rows lie in one dimension, row by row.
    if axis:
        operation = operation.folded(across)
    else:
        blocks = replace(blocks, outputs=across)
    reads: tuple[Read, ...] = (window_of(source, operation.type.time, blocks),)
    function = operation.function(padding=with_item(values[3], axis, 0))
    return Blockwise(operation.type, operation.origin, reads, function=function, block=blocks.outputs)
