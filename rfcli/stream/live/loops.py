"""Finds a Python loop over time in a record, and rolls it up into one call with a body."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest
from math import inf, isclose
from typing import Any, NamedTuple

import torch

from rfcli.errors import CannotStream
from rfcli.model.operators import call_by_name
from rfcli.stream.live.model_record import Record, aten
from rfcli.stream.live.operation import refusal
from rfcli.stream.live.program import Program
from rfcli.stream.live.record import Call, Origin, Value, instances, replaced

_FEWEST_TURNS = 7
_MOST_OPENING_TURNS = 2
_ARITHMETIC = ("add", "sub", "mul", "div")
_WRITES = ("select_scatter", "slice_scatter")


class Item(NamedTuple):
    """What a turn takes of a sequence: `width` steps from `start + turn * stride`. A width of 0 drops the dimension."""

    dim: int
    start: int
    stride: int
    width: int


@dataclass(eq=False, kw_only=True)
class Loop(Call):
    """A loop as one call.

    Its arguments are `sequences`, `invariants`, the `initial` state, and the results of the `opening` turns, which are
    unlike the others and so are no part of it.
    """

    body: Program
    """Takes the items, the invariants and the state. Returns the turn's result and the next state."""
    items: list[Item]
    state: list[Value]
    """Examples of the state."""
    dim: int
    width: int
    """The steps that each turn adds to the result; 0 if they are stacked."""
    counts_turns: bool

    @property
    def name(self) -> str:
        return "loop"


class OverlapAdd(Call):
    """A loop that adds `frames`, which are stacked in a first dimension, to `self`, from `start` on and `hop` apart."""

    @property
    def name(self) -> str:
        return "overlap_add"


def rolled_up(calls: tuple[Call, ...], records: Sequence[Record]) -> tuple[Call, ...]:
    """Returns one call of each record, as a `Loop` if it collects the results of a loop over time."""
    turns = [_collected(call) for call in calls]
    if len(turns[0]) == len(turns[-1]):
        return calls
    if min(map(len, turns)) < _FEWEST_TURNS:
        raise refusal(calls[0].origin, "collects a loop that has too few turns on this input. Give a longer --shape")
    return tuple(_loop(call, results, record.calls) for call, results, record in zip(calls, turns, records))


def _collected(call: Call) -> list[Value]:
    """Returns the tensors that a call joins, or that were written one after the other into its result."""
    if call.name in ("stack", "cat"):
        parts = list(call.args["tensors"])
        while call.name == "cat" and (earlier := parts[0].call) and earlier.origin == call.origin and call.origin.site:
            parts[:1] = earlier.args["tensors"]  # Each turn has joined its result to those before.
        return [part for part in parts if 0 not in part.shape]
    written = {_position(write): write.args["src"] for write in reversed(_writes(call))}
    return [written[position] for position in sorted(written)]


def _writes(call: Call) -> list[Call]:
    """Returns the writes along one dimension that end in this call, the last first."""
    writes: list[Call] = []
    write: Call | None = call
    while write and write.name in _WRITES and write.args["dim"] == call.args["dim"]:
        writes.append(write)
        write = write.args["self"].call
    return writes


def _position(call: Call) -> int:
    position: int = call.args["index"] if "index" in call.args else call.args["start"] or 0
    return position


def _made(func: Any, args: dict[str, Any], after: Value) -> Value:
    """Returns the result of a call that the model has not made, as if it had right after making a tensor."""
    order, origin = (after.call.order + 0.5, after.call.origin) if after.call else (-1, Origin("input"))
    call, tensor = (
        Call(func, args, order, origin),
        call_by_name(func, replaced(args, Value, lambda value: value.tensor)),
    )
    is_variable = any(value.is_variable for value in instances(args, Value))
    call.results = [Value(tensor, tuple(tensor.shape), is_variable, call)]
    return call.results[0]


def _overlap_add(call: Call, sums: list[Value]) -> OverlapAdd:
    """Reads a loop in which each turn adds a frame to a slice of the result."""
    writes, frames = _writes(call), []
    starts, base = sorted(set(map(_position, writes))), writes[-1].args["self"]
    versions = {base, *(write.results[0] for write in writes)}
    for total in sums:
        terms = instances(total.call.args, Value) if total.call and total.call.name == "add" else []
        new = [term for term in terms if not (term.call and term.call.args.get("self") in versions)]
        if (len(terms), len(new)) != (2, 1) or total.shape != sums[0].shape:
            raise refusal(call.origin, "collects a loop whose turns overlap, and do not just add to the result")
        frames += new
    dim = call.args["dim"] - len(base.shape) if call.args["dim"] >= 0 else call.args["dim"]
    if len(set(frames)) == 1:
        size = [len(frames), *frames[0].shape]
        stacked = _made(aten.expand.default, {"self": frames[0], "size": size, "implicit": False}, sums[-1])
    else:
        stacked = _made(aten.stack.default, {"tensors": frames, "dim": 0}, sums[-1])
    args = {"self": base, "frames": stacked, "dim": dim, "start": starts[0], "hop": starts[1] - starts[0]}
    return OverlapAdd(call.func, args, call.order, call.origin, call.results)


def _loop(call: Call, results: list[Value], calls: list[Call]) -> Call:
    dim = call.args["dim"] % len(call.results[0].shape)
    width = results[0].shape[dim] if call.name in ("cat", "slice_scatter") else 0
    if call.name == "slice_scatter" and _position(call) < (len(results) - 1) * width:
        return _overlap_add(call, results)
    if call.name == "select_scatter":  # A loop in place may leave the first steps as they are.
        base, kept = _writes(call)[-1].args["self"], min(_MOST_OPENING_TURNS, call.results[0].shape[dim] - len(results))
        steps = (_made(aten.select.int, {"self": base, "dim": dim, "index": n}, base) for n in range(kept))
        results = [*steps, *results]
    # The last turn may be cut short, and only shows what the one before it hands on.
    if len(results) * max(width, 1) != call.results[0].shape[dim] or not all(result.call for result in results[-2:]):
        raise refusal(call.origin, "collects a loop whose turns do not each give the same number of steps")
    body = _regular_body(call, results, calls)
    for counting, (first, rise) in body.counts.items():  # The number becomes one more state.
        count = Value(torch.zeros(1, dtype=torch.float64, device=call.results[0].tensor.device), (1,))
        body.state[count] = first
        body.handed_on.append(_made(aten.add.Tensor, {"self": count, "other": rise, "alpha": 1}, count))
        counting.func = getattr(aten, counting.name).Tensor
        counting.args["other"] = _made(aten.select.int, {"self": count, "dim": 0, "index": 0}, count)
    args = {
        "sequences": [sequence for sequence, _ in body.items.values()],
        "invariants": list(body.invariants.values()),
        "initial": list(body.state.values()),
        "opening": results[: body.first],
    }
    return Loop(
        *(call.func, args, call.order, call.origin, call.results),
        body=Program.between([*body.items, *body.invariants, *body.state], [results[-2], *body.handed_on]),
        items=[item for _, item in body.items.values()],
        state=list(body.state),
        dim=dim,
        width=width,
        counts_turns=bool(body.counts),
    )


def _regular_body(call: Call, results: list[Value], calls: list[Call]) -> "_Body":
    """Returns the body from the first turn on that is like all later ones."""
    later = _Body(call, results, calls, first=_MOST_OPENING_TURNS)
    for first in reversed(range(_MOST_OPENING_TURNS)):
        with suppress(CannotStream):
            body = _Body(call, results, calls, first)
            is_alike = (body.items.keys(), body.state.keys()) == (later.items.keys(), later.state.keys())
            starts_blank = not any(value.is_variable for value in instances(list(body.state.values()), Value))
            later = body if is_alike or (starts_blank and results[-2] not in body.state) else later
    return later


@dataclass
class _Body:
    """Sorts the tensors that a late turn reads, by holding it against the turn `first`."""

    collector: Call
    results: list[Value]
    calls: list[Call]
    first: int
    items: dict[Value, tuple[Value, Item]] = field(default_factory=dict)
    """The tensors that are taken from a sequence, each with that sequence."""
    invariants: dict[Value, Value] = field(default_factory=dict)
    state: dict[Value, Any] = field(default_factory=dict)
    """The tensors that an earlier turn made, each with what the turn `first` has in its place."""
    handed_on: list[Value] = field(default_factory=list)
    counts: dict[Call, tuple[float, float]] = field(default_factory=dict)
    """The calls that take a number which counts the turns, each with its first value and its rise."""

    def __post_init__(self) -> None:
        late, last = self.results[-2:]
        assert late.call and last.call
        self._calls_per_turn, self._turns = last.call.order - late.call.order, len(self.results) - 2 - self.first
        opening = (result.call for result in self.results[: self.first])
        self._end_of_the_opening = max((call.order for call in opening if call), default=-1)
        self._is_invariant = cache(self._is_made_alike)
        pending, seen = [(late, self.results[self.first])], set()
        while pending:
            value, early = pending.pop()
            if value not in seen:
                seen.add(value)
                further = self._sorted(value, early)
                # What is handed on may be a state itself, which must first be met as that.
                pending = [*further, *pending] if value in self.state else [*pending, *further]

    def _sorted(self, value: Value, early: Any) -> list[tuple[Value, Any]]:
        """Notes what kind of tensor this is, and returns those that it leads to."""
        if self._is_invariant(value, early):
            self.invariants[value] = early
            return []
        call, early_call = value.call, early.call if isinstance(early, Value) else None
        if call is None:
            raise refusal(self.collector.origin, "collects a loop whose turns each read another tensor")
        is_alike = early_call and (call.func, call.origin.site) == (early_call.func, early_call.origin.site)
        if early_call and is_alike and call.name in ("select", "slice") and _position(call) != _position(early_call):
            self.items[value] = early_call.args["self"], self._item(call, early_call)
            return []
        if not early_call or not is_alike or early_call.order <= self._end_of_the_opening:
            self.state[value] = early
            self.handed_on.append(self._turns_later(value, 1))
            if self.handed_on[-1].shape != value.shape:
                raise refusal(call.origin, "is in a loop, and makes a larger tensor in each turn")
            return [(self.handed_on[-1], self._turns_later(value, 1 - self._turns))]
        pairs = _argument_pairs(call, early_call)
        if call.name in _ARITHMETIC and _is_a_number(call.args["other"]) and _is_a_number(early_call.args["other"]):
            self._note_count(value, early_call.args["other"])
            pairs = pairs[:1]
        if any(late != other for late, other in pairs if not isinstance(late, Value)):
            raise refusal(call.origin, "is in a loop, and has an argument that changes from turn to turn")
        return [(late, other) for late, other in pairs if isinstance(late, Value)]

    def _note_count(self, result: Value, early: float) -> None:
        """Notes a number that rises evenly from turn to turn, as the `t + 1` of a running mean does."""
        call, following = result.call, self._turns_later(result, 1).call
        assert call and following
        rise = following.args.get("other", inf) - call.args["other"]
        if not isclose(call.args["other"], early + rise * self._turns):
            raise refusal(call.origin, "is in a loop, and has a number that changes unevenly from turn to turn")
        if rise:
            self.counts[call] = early, rise

    def _is_made_alike(self, value: Any, early: Any) -> bool:
        if not isinstance(value, Value) or not isinstance(early, Value) or value is early:
            return bool(value == early)
        if not value.call or not early.call:
            return _are_equal_constants(value, early)
        pairs = _argument_pairs(value.call, early.call) if value.call.func == early.call.func else None
        return pairs is not None and all(self._is_invariant(*pair) for pair in pairs)

    def _turns_later(self, value: Value, turns: int) -> Value:
        assert value.call
        order = int(value.call.order + turns * self._calls_per_turn)
        if not 0 <= order < len(self.calls) or value.index >= len(self.calls[order].results):
            raise refusal(value.call.origin, "is in a loop whose turns do not all do the same")
        return self.calls[order].results[value.index]

    def _item(self, call: Call, early: Call) -> Item:
        dim = call.args["dim"] % len(call.args["self"].shape)
        stride, rest = divmod(_position(call) - _position(early), self._turns)
        is_regular = stride > 0 and not rest and call.results[0].shape == early.results[0].shape
        if (
            not is_regular
            or call.args.get("step", 1) > 1
            or not self._is_invariant(call.args["self"], early.args["self"])
        ):
            raise refusal(call.origin, "is in a loop, and does not take the next steps of one tensor in each turn")
        width = call.results[0].shape[dim] if call.name == "slice" else 0
        return Item(dim, _position(early), stride, width)


def _is_a_number(argument: object) -> bool:
    return isinstance(argument, int | float)


def _argument_pairs(call: Call, other: Call) -> list[tuple[Any, Any]]:
    """Pairs the tensors and the numbers that two calls of an operator take."""
    return list(zip_longest(instances(call.args, (Value, int, float)), instances(other.args, (Value, int, float))))


def _are_equal_constants(value: Value, other: Value) -> bool:
    is_constant = not (value.is_variable or other.is_variable)
    return is_constant and value.shape == other.shape and value.tensor.equal(other.tensor)
