"""The rules for operators that move steps along time: padding, slices, concatenation and writes into a slice."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, lcm
from typing import Any

import torch
from torch import Tensor

from rfcli.errors import CannotStream
from rfcli.stream.live.nodes import Blocks, Blockwise, Constant, Copies, Fill, FirstSteps, Node, Positions, Read, Span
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
from rfcli.stream.live.rules.table import rule

_MODES = {"reflection": "reflect", "replication": "replicate", "constant": "constant"}


@rule("pad", "constant_pad_nd", *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in "123"))
def pad(operation: Operation) -> Node | None:
    if not (time := operation.time_of("self")):
        return None
    args, source, name = operation.args, operation.args["self"], "pad" if "pad" in operation.args else "padding"
    if instances(args[name], Growing):
        problem = "pads by an amount that depends on the length of the input, which a stream cannot know"
        error = UnevenLengths(f"{operation.origin.layer} {problem}", operation.origin.place)
        error.periods = lcm(gcd(*(result.shape[time.dim] for result in operation.results)), time.rate) // time.rate
        raise error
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
    given = zip(operation.args["tensors"], operation.calls[0].args["tensors"], operation.calls[-1].args["tensors"])
    parts = [(part, value, longer.shape != value.shape) for part, value, longer in given if 0 not in value.shape]
    growing = [index for index, (_, _, grows) in enumerate(parts) if grows]
    if len(growing) > 1:
        raise operation.refusal("puts one whole signal after another")
    (middle,) = growing
    node = operation.node(parts[middle][0])
    plain_time(operation, node)
    if node.type.dtype != operation.type.dtype:
        dtype = operation.type.dtype
        node = mapped(replace(node.type, dtype=dtype), lambda steps: steps.to(dtype), node)
    recorded = parts[middle][1].tensor
    for part, value, _ in reversed(parts[:middle]):
        node = _with_start(operation, node, part, value, recorded)
        recorded = torch.cat([value.tensor, recorded], dim)
    for part, value, _ in parts[middle + 1 :]:
        node = _with_end(operation, node, part, value.tensor, recorded)
        recorded = torch.cat([recorded, value.tensor], dim)
    return node


def _with_start(operation: Operation, source: Node, part: Any, value: Value, recorded: Tensor) -> Node:
    """Puts a few steps in front of a source. `value` is the part in the first record, and `recorded` the source."""
    time, dim = source.type.time, source.type.time.dim
    steps = value.tensor if len(value.shape) == recorded.dim() else value.tensor.unsqueeze(dim)
    count = steps.shape[dim]
    # Copies need not be held for ever, so the stream forgets them as the model does.
    if value.is_variable and (positions := _positions_of(steps, recorded, dim)):
        return padded(source, count, time.offset + count, (Copies(positions), 0))
    for earlier in _timed_ancestors(operation, value):
        other = operation.nodes[earlier]
        if other.type.times[0].rate == time.rate and (positions := _positions_of(steps, earlier.tensor, dim)):
            is_in_order = positions == tuple(range(count))
            first = padded(other, 0 if is_in_order else count, time.offset + count, (Copies(positions), 0))
            return _overlaid(first, source, count)
    return padded(source, count, time.offset + count, (fill_of(operation, source, part), 0))


def _with_end(operation: Operation, source: Node, part: Any, steps: Tensor, recorded: Tensor) -> Node:
    time = source.type.time
    steps = steps if steps.dim() == recorded.dim() else steps.unsqueeze(time.dim)
    if not isinstance(part, CannotStream):
        fill = fill_of(operation, source, part)
    elif positions := _positions_of(steps, recorded.flip(time.dim), time.dim):
        fill = Copies(tuple(-1 - position for position in positions))
    else:
        raise part
    return padded(source, 0, time.offset + steps.shape[time.dim], (0, fill))


def fill_of(operation: Operation, source: Node, part: Node | Tensor | CannotStream) -> Fill:
    """Returns a few steps, or one without its time dimension, as padding for the source."""
    if isinstance(part, Tensor) and (part == part.flatten()[0]).all():
        number: float = part.flatten()[0].item()
        return number
    node, type = operation.node(part), source.type
    shape = with_item(type.shape, type.time.dim, -1)
    return mapped(replace(node.type, dtype=type.dtype), lambda steps: steps.reshape(shape).to(type.dtype), node)


def _positions_of(steps: Tensor, source: Tensor, dim: int) -> tuple[int, ...] | None:
    """Finds the first position at which the source holds each of these steps. It was recorded on noise."""
    if steps.dim() != source.dim() or steps.select(dim, 0).shape != source.select(dim, 0).shape:
        return None
    near = source.narrow(dim, 0, min(source.shape[dim], 2 * steps.shape[dim] + 1)).movedim(dim, 0)
    matches = [(near == step).reshape(len(near), -1).all(1).nonzero() for step in steps.movedim(dim, 0)]
    return tuple(int(match[0]) for match in matches) if all(map(len, matches)) else None


def _timed_ancestors(operation: Operation, value: Value) -> list[Value]:
    """Returns the nearest tensors along time from which one without time was made."""
    if value in operation.nodes and operation.nodes[value].type.times:
        return [value] * (len(operation.nodes[value].type.times) == 1)
    operands = instances(value.call.args, Value) if value.call and value.is_variable else []
    variable = [operand for operand in operands if operand.is_variable]
    return _timed_ancestors(operation, variable[0]) if len(set(variable)) == 1 else []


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
    args, recorded = operation.args, operation.calls[0].args
    if isinstance(args["self"], CannotStream) or not operation.runs_along("self", args["dim"]):
        return None
    base, time, step = args["self"], plain_time(operation, args["self"]), operation.fixed(args.get("step", 1))
    starts, written = _starts(operation, "start" if "start" in args else "index"), recorded["src"]
    if written.shape != operation.calls[-1].args["src"].shape:
        source = operation.node(args["src"])
        if len(set(starts)) > 1 or plain_time(operation, source).rate * step != time.rate:
            raise operation.refusal(NO_RULE)
        return _overlaid(base, source, starts[0], step)
    count = written.shape[time.dim] if "start" in args else 1
    whole = operation.results[0].tensor
    if step == 1 and not any(starts):
        rest = whole.narrow(time.dim, count, whole.shape[time.dim] - count)
        return _with_start(operation, padded(base, -count, time.offset - count), args["src"], written, rest)
    if step == 1 and starts == [time.length(periods) - count for periods in operation.periods]:
        rest = whole.narrow(time.dim, 0, starts[0])
        return _with_end(operation, padded(base, 0, time.offset - count), args["src"], written.tensor, rest)
    raise operation.refusal("writes to a few steps that lie at neither end of the signal")
