"""Builds the nodes that several rules need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import lcm
from typing import Any

import torch
from torch import Tensor

from rfcli.network import ceil_div
from rfcli.stream.live.nodes import Blockwise, Constant, Copies, Fill, Node, Pad, Read, Stored
from rfcli.stream.live.operation import Operation, UnevenLengths
from rfcli.stream.live.spans import Blocks, TensorType, Time

NO_RULE = "acts along time, in a way for which there is no streaming rule"


def plain_time(operation: Operation, node: Node) -> Time:
    """Returns the time of a node that an operator acts along, and refuses it if that dimension holds more than time."""
    if len(node.type.times) > 1 or node.type.time.outer > 1:
        raise operation.refusal(NO_RULE)
    return node.type.time


def padded(source: Node, left: int, offset: int, fills: tuple[Fill, Fill] = (0, 0)) -> Node:
    """Pads or crops the start by `left`, and the end so that the length has this offset."""
    if not left and offset == source.type.time.offset:
        return source
    reads = (Read(source, Blocks(before=left)), *(Read(fill) for fill in fills if isinstance(fill, Node)))
    return Pad(source.type.with_time(offset=offset), source.origin, reads, left=left, fills=fills)


def copied(source: Node, left: int, offset: int, mode: str) -> Node:
    """Pads with the copies that the mode `reflect` or `replicate` asks for."""
    right = offset - source.type.time.offset - left
    if mode == "reflect":
        start, end = tuple(range(left, 0, -1)), tuple(range(-2, -2 - right, -1))
    else:
        start, end = (0,) * left, (-1,) * right
    return padded(source, left, offset, (Copies(start) if start else 0, Copies(end) if end else 0))


def stored(source: Node) -> Node:
    return Stored(source.type, source.origin, (Read(source),))


def mapped(type: TensorType, function: Callable[..., Tensor], *sources: Node) -> Node:
    """Applies a function to the sources step by step."""
    reads = tuple(map(Read, sources))
    return Blockwise(type, sources[0].origin, reads, function=lambda steps, *tensors: function(*tensors))


def ones_like(source: Node, dtype: torch.dtype) -> Node:
    """Returns ones along the time of the source, which broadcast against it."""
    type = replace(source.type, shape=(1,) * len(source.type.shape), dtype=dtype)
    return Constant(type, source.origin, value=torch.ones((), dtype=dtype, device=type.device))


def reads_of(operation: Operation, windows: Mapping[Node, Read]) -> tuple[Read, ...]:
    """Returns the reads for the operator's own function. Only the operands in `windows` may run along time."""
    if any(operand.type.times for operand in operation.operands if operand not in windows):
        raise operation.refusal(NO_RULE)
    return tuple(windows.get(operand, Read(operand)) for operand in operation.operands)


def window_of(source: Node, out: Time, blocks: Blocks, fill: float | str = 0) -> Read:
    """Pads a source as far as the pattern reads beyond it, and returns the read of that. A text is a padding mode."""
    offset = (ceil_div(out.offset, blocks.outputs) - 1) * blocks.inputs + blocks.width
    if isinstance(fill, str):
        source = copied(source, blocks.before, offset, fill)
    else:
        source = padded(source, blocks.before, offset, (fill, fill))
    return Read(source, replace(blocks, before=0))


def windowed(operation: Operation, name: str, blocks: Blocks, fill: float = 0, **changes: Any) -> Node:
    """Runs the operator, with `changes` that take its padding away, on windows of the argument `name`."""
    source = operation.args[name]
    rate = plain_time(operation, source).rate
    if rate % blocks.inputs:
        raise UnevenLengths(
            operation.origin, "has a stride that the hop does not fit", lcm(rate, blocks.inputs) // rate
        )
    if rate * blocks.outputs != operation.type.time.rate * blocks.inputs:
        raise operation.refusal(NO_RULE)
    reads = reads_of(operation, {source: window_of(source, operation.type.time, blocks, fill)})
    return Blockwise(operation.type, operation.origin, reads, function=operation.function(**changes))


def with_item(values: Sequence[int], index: int, value: int) -> list[int]:
    return [value if number == index else item for number, item in enumerate(values)]


def per_axis(values: Sequence[int], axes: int) -> list[int]:
    """Returns one value for each axis. An operator may be given one for all."""
    return list(values) * axes if len(values) == 1 else list(values)
