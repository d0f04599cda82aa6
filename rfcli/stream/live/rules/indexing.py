"""The rules for indices along time that repeat in a pattern: framing by index, and overlap-add by `index_add`."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from rfcli.errors import CannotStream
from rfcli.network import ceil_div
from rfcli.stream.live.nodes import Blockwise, Constant, Node
from rfcli.stream.live.operation import Operation, type_of
from rfcli.stream.live.record import Value, instances, replaced
from rfcli.stream.live.rules.building import NO_RULE, mapped, padded, plain_time, window_of
from rfcli.stream.live.rules.overlaps import overlap_added
from rfcli.stream.live.rules.table import rule
from rfcli.stream.live.spans import Blocks, Time


def _repeated(first: Tensor, advance: int, count: int) -> Tensor:
    """Continues a block of indices along its first dimension, each block `advance` further on, to `count` rows."""
    rows = torch.arange(count, device=first.device)
    return first[rows % len(first)] + (rows // len(first) * advance).reshape(-1, *[1] * (first.dim() - 1))


def _pattern(operation: Operation, index: Node, indices: Tensor, indexed: Time) -> tuple[Tensor, int]:
    """Returns the first block of some indices, with time first, and the advance. They may be clamped at the ends."""
    if index.is_variable or len(index.type.times) != 1:
        raise operation.refusal(NO_RULE)
    time, last = plain_time(operation, index), indexed.length(operation.periods[-1]) - 1
    indices = indices.movedim(time.dim, 0)
    for blocks in (gcd(time.rate, indexed.rate), 1):
        size, advance = time.rate // blocks, indexed.rate // blocks
        middle = len(indices) // size // 2
        first = indices[middle * size : (middle + 1) * size] - middle * advance
        if _repeated(first, advance, len(indices)).clamp(0, last).equal(indices):
            return first, advance
    raise operation.refusal("takes steps by indices that do not repeat in a pattern")


def _with_stand_in(operation: Operation, failed: CannotStream) -> Operation:
    """Puts zeros in place of indices without a node, such as those clamped to the length. Only their record counts."""
    tensors = instances(operation.args, (Node, Tensor, CannotStream))
    position = next(position for position, tensor in enumerate(tensors) if tensor is failed)
    values = [instances(call.args, Value)[position] for call in operation.calls]
    type = type_of(values, operation.periods, operation.origin)
    zeros = Constant(type, operation.origin, value=torch.zeros((), dtype=type.dtype, device=type.device))
    return replace(operation, args=replaced(operation.args, CannotStream, lambda _: zeros))


@rule("index_select", "gather", "index")
def taken(operation: Operation) -> Node | None:
    args, recorded, time = operation.args, operation.calls[-1].args, operation.time_of("self")
    if time is None:
        return None
    if "indices" in args:
        index, value = ([*given["indices"], *[None] * (time.dim + 1)][time.dim] for given in (args, recorded))
    else:
        index, value = (args["index"], recorded["index"]) if operation.runs_along("self", args["dim"]) else (None, None)
    if isinstance(index, CannotStream) and value is not None and not value.is_variable:
        return taken(_with_stand_in(operation, index))
    if not isinstance(index, Node) or value is None or len(operation.type.times) != 1:
        return None
    source, dim = args["self"], index.type.times[0].dim if index.type.times else 0
    first, advance = _pattern(operation, index, value.tensor, plain_time(operation, source))
    if operation.operands != [source, index]:
        raise operation.refusal(NO_RULE)
    lowest, take = int(first.min()), operation.function()
    blocks = Blocks(len(first), advance, int(first.max()) - lowest + 1, -lowest)

    def function(steps: Sequence[int], window: Tensor) -> Tensor:
        return take(steps, window, _repeated(first - lowest, advance, steps[0]).movedim(0, dim))

    reads = (window_of(source, operation.type.time, blocks, "replicate"),)
    return Blockwise(operation.type, operation.origin, reads, function=function, block=blocks.outputs)


@rule("index_add")
def added_at(operation: Operation) -> Node | None:
    args, out = operation.args, operation.type
    if not operation.runs_along("self", args["dim"]):
        return None
    source, time = operation.node(args["source"]), plain_time(operation, args["self"])
    first, hop = _pattern(operation, operation.node(args["index"]), operation.calls[-1].args["index"].tensor, time)
    if first.min() < 0:
        raise operation.refusal(NO_RULE)
    count = ceil_div(int(first.max()) + 1, hop)
    placing = torch.nn.functional.one_hot(first.long(), count * hop).to(out.dtype) * operation.fixed(args["alpha"])

    def function(steps: Sequence[int], window: Tensor) -> Tensor:
        frames = window.movedim(time.dim, -1).unflatten(-1, (-1, len(first))) @ placing
        return overlap_added(frames, hop).movedim(-1, time.dim)

    blocks = Blocks(hop, len(first), count * len(first), (count - 1) * len(first))
    whole = out.with_time(offset=ceil_div(time.offset, hop) * hop)
    sums = Blockwise(whole, operation.origin, (window_of(source, whole.time, blocks),), function=function, block=hop)
    return mapped(out, torch.add, padded(sums, 0, time.offset), args["self"])
