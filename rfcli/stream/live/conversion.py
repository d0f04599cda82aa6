"""Turns the records of a model at several lengths into a graph."""

from collections.abc import Sequence
from typing import Any

import torch

from rfcli.errors import CannotStream
from rfcli.gate.runs import LOG
from rfcli.model.places import first_line
from rfcli.stream.live.loops import rolled_up
from rfcli.stream.live.model_record import FILLS, Record
from rfcli.stream.live.nodes import Graph, Input, Node, Read, Stored
from rfcli.stream.live.operation import Growing, Operation, refusal, type_of
from rfcli.stream.live.record import Call, Origin, Value, instances, replaced
from rfcli.stream.live.rules import node_for
from rfcli.stream.live.rules.positions import from_values
from rfcli.stream.live.rules.relative import relative_scores

_OTHER_WORK = "runs at one length of the input and not at another, and a stream cannot know how long it will be"


class _Values(tuple[Value, ...]):
    """One tensor, in each of the records."""


def graph_of(records: Sequence[Record], periods: Sequence[int]) -> Graph:
    """`periods` are the lengths of the records' inputs. Raises `CannotStream` for the first operator that cannot."""
    return _Conversion(records, tuple(periods)).graph()


class _Conversion:
    def __init__(self, records: Sequence[Record], periods: tuple[int, ...]) -> None:
        self._records, self._periods = records, periods
        given = [_Values(values) for values in zip(*(record.inputs for record in records))]
        self._inputs = tuple(Input(type_of(values, periods, Origin("input")), Origin("input")) for values in given)
        self._converted: dict[_Values, Node | torch.Tensor | CannotStream] = dict(zip(given, self._inputs))
        """A failure counts only if an output needs that tensor, and no rule gets around it."""
        self._readers: dict[_Values, Origin] = {}
        self._nodes: dict[Value, Node] = {values[0]: node for values, node in zip(given, self._inputs)}

    def graph(self) -> Graph:
        names = list(self._records[0].outputs)
        if not names or any(list(record.outputs) != names for record in self._records):
            raise CannotStream("its outputs are not the same tensors at every length of the input")
        ends = {name: _Values(record.outputs[name] for record in self._records) for name in names}
        pending = self._calls_before(list(ends.values()))
        for values in sorted(pending, key=lambda values: pending[values][0][0].order):
            self._convert(values, *pending[values])
        outputs = {name: self._output(name, values) for name, values in ends.items()}
        return Graph(_in_order([*self._inputs, *outputs.values()]), self._inputs, outputs)

    def _calls_before(self, ends: list[_Values]) -> dict[_Values, tuple[tuple[Call, ...], dict[str, Any]]]:
        """Walks all the records back from their outputs at once. Returns each tensor's calls and their arguments."""
        found = {}
        while ends:
            values = ends.pop()
            if values in self._converted or values in found:
                continue
            try:
                if not values[0].is_variable and all(value.shape == values[0].shape for value in values):
                    self._converted[values] = _constant(values)
                    continue
                calls = rolled_up(_calls_of(values), self._records)
                ignored = {"self", "size", "stride"} if calls[0].name in FILLS else set()
                names = (name for name in calls[0].args if name not in ignored)
                args = {name: _paired([call.args[name] for call in calls], calls[0].origin) for name in names}
            except CannotStream as error:
                self._fail(values, error)
                continue
            found[values] = calls, args
            self._readers |= dict.fromkeys(instances(args, _Values), calls[0].origin)
            ends += instances(args, _Values)
        return found

    def _convert(self, values: _Values, calls: tuple[Call, ...], args: dict[str, Any]) -> None:
        args = replaced(args, _Values, self._converted.__getitem__)
        try:
            node = node_for(Operation(calls, tuple(values), args, self._periods, self._nodes))
        except CannotStream as error:
            self._fail(values, error)
        except Exception as error:
            LOG.debug("an error in rfcli", exc_info=True)
            self._fail(values, refusal(calls[0].origin, f"has a form that rfcli fails on, with {first_line(error)}"))
        else:
            self._converted[values] = self._nodes[values[0]] = node

    def _fail(self, values: _Values, error: CannotStream) -> None:
        """Notes a failure, unless the records show in another way how the tensor goes on."""
        if not values[0].call and (reader := self._readers.get(values)):
            error = CannotStream(f"at {reader.layer}, {error.message}", reader.place)
        if values[0].is_variable:
            node = relative_scores(values, self._periods, self._nodes)
        else:
            node = from_values(values, self._periods, _origin_of(values[0]))
        self._converted[values] = node or error

    def _output(self, name: str, values: _Values) -> Node:
        node, origin = self._converted[values], _origin_of(values[0])
        times = type_of(values, self._periods, origin).times
        if len(times) != 1 or (isinstance(node, Node) and node.type.time.outer > 1):
            problem = f"makes {name}, which has no dimension for time alone, so it cannot come in pieces"
            raise refusal(origin, f"{problem}. --pick chooses a part of the result")
        if isinstance(node, CannotStream):
            raise node
        assert isinstance(node, Node)
        return Stored(node.type, origin, (Read(node),))


def _origin_of(value: Value) -> Origin:
    return value.call.origin if value.call else Origin("a tensor from outside PyTorch")


def _constant(values: _Values) -> torch.Tensor:
    first = values[0].tensor
    for other in (value.tensor for value in values if value.tensor is not first):
        if other.dtype != first.dtype or not ((other == first) | (other.isnan() & first.isnan())).all():
            raise refusal(_origin_of(values[0]), "depends on the length of the input, which a stream cannot know")
    return first


def _calls_of(values: _Values) -> tuple[Call, ...]:
    calls = tuple(value.call for value in values if value.call)
    if not calls:
        raise refusal(_origin_of(values[0]), "grows with the input, in no pattern that a stream could continue")
    if len(calls) < len(values) or len({(call.func, value.index) for call, value in zip(calls, values)}) > 1:
        latest = max(calls, key=lambda call: call.order)
        raise refusal(latest.origin, _OTHER_WORK)
    return calls


def _paired(arguments: list[Any], origin: Origin) -> Any:
    """Merges the values that one argument has in the records."""
    first = arguments[0]
    if all(isinstance(argument, Value) for argument in arguments):
        return _Values(arguments)
    if all(isinstance(argument, list) and len(argument) == len(first) for argument in arguments):
        return [_paired(list(parts), origin) for parts in zip(*arguments)]
    if instances(arguments, Value):
        raise refusal(origin, "takes other tensors at another length of the input, which a stream cannot know")
    is_same = all(argument == first or repr(argument) == repr(first) for argument in arguments)
    return first if is_same else Growing(tuple(arguments))


def _in_order(ends: list[Node]) -> tuple[Node, ...]:
    """Returns these nodes and all that they read, each after its sources."""
    done: dict[Node, None] = {}
    pending = ends[::-1]
    while pending:
        missing = [read.source for read in pending[-1].reads if read.source not in done]
        if missing:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return tuple(done)
