"""The rules for operators that move steps along time: padding, slices, concatenation and writes into a slice."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, lcm
from typing import Any

import torch
from torch import Tensor

from rfcli.errors import CannotStream
from rfcli.stream.live.nodes import Blockwise, Constant, Copies, Fill, FirstSteps, Node, Pad, Positions, Read
from rfcli.stream.live.operation import Growing, Operation, UnevenLengths
from rfcli.stream.live.record import Value, instances
from rfcli.stream.live.rules.building import (
    NO_RULE,
    copied,
    mapped,
    ones_like,
    padded,
    plain_time,
    stored,
    windowed,
    with_item,
)
from rfcli.stream.live.rules.copies import copies_in
from rfcli.stream.live.rules.table import rule
from rfcli.stream.live.spans import Blocks, Span

_MODES = {"reflection": "reflect", "replication": "replicate", "constant": "constant"}


@rule("pad", "constant_pad_nd", *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in "123"))
def pad(operation: Operation) -> Node | None:
    if not (time := operation.time_of("self")):
        return None
    args, source, name = operation.args, operation.args["self"], "pad" if "pad" in operation.args else "padding"
    if instances(args[name], Growing):
        problem = "pads by an amount that depends on the length of the input, which a stream cannot know"
        multiple = gcd(*(result.shape[time.dim] for result in operation.results))
        raise UnevenLengths(operation.origin, problem, lcm(multiple, time.rate) // time.rate)
    amounts, at = args[name], 2 * (len(source.type.shape) - 1 - time.dim)
    mode = args.get("mode") or _MODES[operation.name.partition("_")[0]]
    if not any(amounts[at : at + 2]):
        return source if not any(amounts) else None
    plain_time(operation, source)
    if any(others := [*amounts[:at], 0, 0, *amounts[at + 2 :]]):
        type = replace(operation.type, times=source.type.times)
        source = Blockwise(type, operation.origin, (Read(source),), function=operation.function(**{name: others}))
    if mode == "circular":
        raise operation.refusal("copies one end of the input to the other")
    if mode != "constant":
        return copied(source, amounts[at], operation.type.time.offset, mode)
    value = operation.fixed(args["value"]) or 0
    return padded(source, amounts[at], operation.type.time.offset, (value, value))


def _starts(operation: Operation, name: str = "start") -> list[int]:
    """Returns where a slice of the argument `self` starts in each record, counted from 0."""
    starts = [(call.args[name] or 0, call.args["self"].shape[call.args["dim"]]) for call in operation.calls]
    return [max(0, start + length) if start < 0 else start for start, length in starts]


@rule("slice")
def sliced(operation: Operation) -> Node | None:
    source, step = operation.args["self"], operation.fixed(operation.args["step"])
    dim = operation.args["dim"] % len(operation.type.shape)
    if all(time.dim != dim for time in operation.type.times):
        return first_steps(operation)
    start, *others = set(_starts(operation))
    if others:
        raise operation.refusal("starts at a place that depends on the length of the input, which a stream cannot know")
    if not operation.runs_along("self", dim):
        return _looked_up(operation, dim, start, step)
    if step > 1:
        return windowed(operation, "self", Blocks(inputs=step, before=-start), start=0, end=None)
    if plain_time(operation, source).rate != operation.type.time.rate:
        raise operation.refusal("takes a share of the input's length, which a stream cannot know")
    return padded(source, -start, operation.type.time.offset)


@rule("select")
def first_steps(operation: Operation) -> Node | None:
    """Takes a fixed number of steps, which must be counted from the start."""
    args, is_slice = operation.args, operation.name == "slice"
    if not operation.runs_along("self", args["dim"]):
        return None
    source, time = stored(args["self"]), plain_time(operation, args["self"])
    start, *others = set(_starts(operation, "start" if is_slice else "index"))
    if others:
        raise operation.refusal("takes the last steps of the input, and a stream cannot know which those are")
    count = (operation.type.shape[time.dim] - 1) * args["step"] + 1 if is_slice else 1
    if count < 1:
        raise operation.refusal(NO_RULE)
    type = replace(source.type, shape=tuple(source.type.sized(count)), times=())
    held = FirstSteps(type, operation.origin, (Read(source),), span=Span(start, start + count))
    function = operation.function(start=0, end=None, index=0)
    return Blockwise(operation.type, operation.origin, (Read(held),), function=function)


def _looked_up(operation: Operation, dim: int, start: int, step: int) -> Node:
    """Returns as much of a table as the input is long."""
    times, table = operation.type.times, operation.node(operation.args["self"])
    index = next(index for index, time in enumerate(times) if time.dim == dim)
    positions = Positions.of(times[index], table.type.device, operation.origin)
    if len(times) > 2:
        raise operation.refusal(NO_RULE)

    def function(steps: Sequence[int], rows: Tensor, positions: Tensor) -> Tensor:
        return rows.index_select(dim, positions if (start, step) == (0, 1) else positions * step + start)

    reads = Read(table, along=(1 - index,)), Read(positions, along=(index,))
    return Blockwise(operation.type, operation.origin, reads, function=function)


@rule("roll")
def roll(operation: Operation) -> Node | None:
    """The steps that come round are taken for zeros. The gate has shown that no output reads them."""
    shifts, dims = operation.fixed([operation.args["shifts"], operation.args["dims"]])
    if len(dims) != 1 or not operation.runs_along("self", dims[0]):
        return None
    return padded(operation.args["self"], shifts[0], plain_time(operation, operation.args["self"]).offset)


@rule("cat")
def concatenation(operation: Operation) -> Node | None:
    dim = operation.args["dim"] % len(operation.type.shape)
    if all(time.dim != dim for time in operation.type.times):
        return None
    given = zip(operation.args["tensors"], zip(*(call.args["tensors"] for call in operation.calls)))
    parts = [(part, each, each[0].shape != each[-1].shape) for part, each in given if 0 not in each[0].shape]
    growing = [index for index, (_, _, grows) in enumerate(parts) if grows]
    if len(growing) > 1:
        raise operation.refusal("puts one whole signal after another")
    (middle,) = growing
    node = operation.node(parts[middle][0])
    plain_time(operation, node)
    if node.type.dtype != operation.type.dtype:
        dtype = operation.type.dtype
        node = mapped(replace(node.type, dtype=dtype), lambda steps: steps.to(dtype), node)
    for part, values, _ in reversed(parts[:middle]):
        node = _with_start(operation, node, part, values)
    for part, values, _ in parts[middle + 1 :]:
        node = _with_end(operation, node, part, values)
    return node


def _count(value: Value, source: Node) -> int:
    """Returns the steps in a part. A single one may have lost its time dimension."""
    return value.shape[source.type.time.dim] if len(value.shape) == len(source.type.shape) else 1


def _with_start(operation: Operation, source: Node, part: Any, values: Sequence[Value]) -> Node:
    """Puts a few steps in front of a source. `values` are the part in each record."""
    count = _count(values[0], source)
    offset = source.type.time.offset + count
    # Copies need not be held for ever, so the stream forgets them as the model does.
    other, positions = copies_in(operation, values, source, from_the_end=False)
    if other is None:
        return padded(source, count, offset, (fill_of(operation, source, part), 0))
    uncropped = source
    while isinstance(uncropped, Pad) and not uncropped.left:
        uncropped = uncropped.source
    if other is uncropped:
        return padded(source, count, offset, (Copies(positions), 0))
    is_in_order = positions == tuple(range(count))
    return _overlaid(padded(other, 0 if is_in_order else count, offset, (Copies(positions), 0)), source, count)


def _with_end(operation: Operation, source: Node, part: Any, values: Sequence[Value]) -> Node:
    time = source.type.time
    offset = time.offset + _count(values[0], source)
    other, positions = copies_in(operation, values, source, from_the_end=True)
    if other is None:
        return padded(source, 0, offset, (0, fill_of(operation, source, part)))
    extended = padded(other, time.offset - other.type.time.offset, offset, (0, Copies(positions)))
    return extended if other is source else _overlaid(extended, source, 0)


def fill_of(operation: Operation, source: Node, part: Node | Tensor | CannotStream) -> Fill:
    """Returns a few steps, or one without its time dimension, as padding for the source."""
    if isinstance(part, Tensor) and (part == part.flatten()[0]).all():
        number: float = part.flatten()[0].item()
        return number
    node, type = operation.node(part), source.type
    shape = with_item(type.shape, type.time.dim, -1)
    return mapped(replace(node.type, dtype=type.dtype), lambda steps: steps.reshape(shape).to(type.dtype), node)


def _overlaid(base: Node, source: Node, start: int, step: int = 1) -> Node:
    """Returns `base` with the steps of `source` in place of its own, from `start` on, `step` apart."""
    offset = base.type.time.offset
    placed, flags = (padded(_spread(node, step), start, offset) for node in (source, ones_like(source, torch.bool)))
    if isinstance(base, Constant) and not base.value.any():
        return placed
    return mapped(base.type, torch.where, flags, placed, base)


def _spread(source: Node, step: int) -> Node:
    """Puts `step - 1` zeros after each step."""
    if step == 1:
        return source
    time = source.type.time

    def function(steps: Sequence[int], tensor: Tensor) -> Tensor:
        return torch.stack([tensor, *[torch.zeros_like(tensor)] * (step - 1)], time.dim + 1).flatten(
            time.dim, time.dim + 1
        )

    type = source.type.with_time(rate=time.rate * step, offset=time.offset * step)
    return Blockwise(type, source.origin, (Read(source, Blocks(step)),), function=function, block=step)


@rule("slice_scatter", "select_scatter")
def write(operation: Operation) -> Node | None:
    args = operation.args
    if isinstance(args["self"], CannotStream) or not operation.runs_along("self", args["dim"]):
        return None
    base, time, step = args["self"], plain_time(operation, args["self"]), operation.fixed(args.get("step", 1))
    starts, written = (
        _starts(operation, "start" if "start" in args else "index"),
        [call.args["src"] for call in operation.calls],
    )
    if written[0].shape != written[-1].shape:
        source = operation.node(args["src"])
        if len(set(starts)) > 1 or plain_time(operation, source).rate * step != time.rate:
            raise operation.refusal(NO_RULE)
        return _overlaid(base, source, starts[0], step)
    count = _count(written[0], base)
    if step == 1 and not any(starts):
        return _with_start(operation, padded(base, -count, time.offset - count), args["src"], written)
    if step == 1 and starts == [time.length(periods) - count for periods in operation.periods]:
        return _with_end(operation, padded(base, 0, time.offset - count), args["src"], written)
    raise operation.refusal("writes to a few steps that lie at neither end of the signal")
