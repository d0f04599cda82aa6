"""One operator of a model as a rule sees it: the same call in the records of several lengths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from rfcli.errors import CannotStream, listing
from rfcli.model.operators import arguments_of
from rfcli.stream.live.nodes import Constant, Node
from rfcli.stream.live.record import Call, Origin, Value, instances, replaced
from rfcli.stream.live.spans import TensorType, Time


class Growing(NamedTuple):
    """A plain argument that differs between the records."""

    values: tuple[Any, ...]


class Size(NamedTuple):
    """An argument that is in proportion to the steps along one of the result's time dimensions."""

    time: int
    per_step: Fraction


class _Operand(NamedTuple):
    number: int


class UnevenLengths(CannotStream):
    """The lengths of a tensor in the records do not lie on a line."""

    def __init__(self, origin: Origin, reason: str, periods: int | None = None) -> None:
        """`periods` is the number after which the lengths seem to repeat, if that shows."""
        super().__init__(f"{origin.layer} {reason}", origin.place)
        self.periods = periods


def refusal(origin: Origin, reason: str) -> CannotStream:
    return CannotStream(f"{origin.layer} {reason}", origin.place)


def type_of(values: Sequence[Value], periods: Sequence[int], origin: Origin) -> TensorType:
    """Returns the type of one tensor of several records. Each dimension that grows runs along time."""
    first, times = values[0], []
    if any((len(value.shape), value.tensor.dtype) != (len(first.shape), first.tensor.dtype) for value in values):
        raise refusal(origin, "gives another kind of result at another length of the input")
    for dim, sizes in enumerate(zip(*(value.shape for value in values))):
        rate = (sizes[1] - sizes[0]) // (periods[1] - periods[0])
        time = Time(dim, rate, sizes[0] - rate * periods[0])
        if rate < 0 or tuple(map(time.length, periods)) != sizes:
            problem = f"has the lengths {listing(sizes)}, which do not grow evenly with the input's"
            raise UnevenLengths(origin, problem)
        times += [time] * bool(rate)
    return TensorType(first.shape, first.tensor.dtype, first.tensor.device, tuple(times))


@dataclass(frozen=True)
class Operation:
    calls: tuple[Call, ...]
    results: tuple[Value, ...]
    """The result that is asked for, in each record."""
    args: dict[str, Any]
    """Has a `Node` in place of each tensor that is no constant, and a `CannotStream` for one that has no node."""
    periods: tuple[int, ...]
    """The length of each record's input."""
    nodes: Mapping[Value, Node]
    """The nodes so far, by their value in the first record."""
    outer: int = 1
    """The number of sequences in the result's time dimension."""

    @property
    def name(self) -> str:
        return self.calls[0].name

    @property
    def origin(self) -> Origin:
        return self.calls[0].origin

    @cached_property
    def type(self) -> TensorType:
        type = type_of(self.results, self.periods, self.origin)
        if self.outer == 1:
            return type
        return type.with_time(
            rate=type.time.rate // self.outer, offset=type.time.offset // self.outer, outer=self.outer
        )

    def folded(self, outer: int) -> "Operation":
        return replace(self, outer=outer)

    @property
    def sizes(self) -> list[int | Growing]:
        """The result's shape, as an argument."""
        per_dim = zip(*(result.shape for result in self.results))
        return [sizes[0] if len(set(sizes)) == 1 else Growing(sizes) for sizes in per_dim]

    @cached_property
    def operands(self) -> list[Node]:
        return list(dict.fromkeys(instances(self.args, Node)))

    def refusal(self, reason: str) -> CannotStream:
        return refusal(self.origin, reason)

    def node(self, argument: Node | Tensor | CannotStream) -> Node:
        """Returns a tensor argument as a node, also if it is a constant."""
        if isinstance(argument, CannotStream):
            raise argument
        if isinstance(argument, Node):
            return argument
        return Constant(TensorType(tuple(argument.shape), argument.dtype, argument.device), self.origin, value=argument)

    def time_of(self, name: str) -> Time | None:
        """Returns an argument's time dimension, if it has exactly one."""
        argument = self.args[name]
        return argument.type.time if isinstance(argument, Node) and len(argument.type.times) == 1 else None

    def runs_along(self, name: str, dim: int) -> bool:
        """Whether this dimension of an argument is a time dimension."""
        argument = self.args[name]
        times = argument.type.times if isinstance(argument, Node) else ()
        return any(time.dim == dim % len(argument.type.shape) for time in times)

    def fixed(self, argument: Any) -> Any:
        """Returns a plain argument, which must be the same at every length."""
        if instances(argument, Growing):
            raise self.refusal("has an argument that depends on the length of the input, which a stream cannot know")
        return argument

    def function(self, **changes: Any) -> Callable[..., Tensor]:
        """Returns the operator as the function of a `Blockwise` node that reads `operands`, with `changes` made."""
        args = {name: changes.get(name, value) for name, value in self.args.items()}
        args = {name: self._with_sizes(value) if isinstance(value, list) else value for name, value in args.items()}
        numbers = {node: _Operand(number) for number, node in enumerate(self.operands)}
        args = replaced(self.fixed(args), Node, numbers.__getitem__)
        return _Operator(self.calls[0].func, args, self.results[0].index)

    def _with_sizes(self, sizes: list[Any]) -> list[Any]:
        """Finds the lengths in a list of sizes. Only there may the length of a chunk stand for that of the whole."""
        return [
            self._as_a_size(size, position) if isinstance(size, Growing) else size
            for position, size in enumerate(sizes)
        ]

    def _as_a_size(self, size: Growing, position: int) -> Size | Growing:
        fitting = []
        for index, time in enumerate(self.type.times):
            shares = {Fraction(value) / time.length(periods) for value, periods in zip(size.values, self.periods)}
            fitting += [(time.dim, Size(index, *shares))] if len(shares) == 1 else []
        return next((found for dim, found in fitting if not fitting[1:] or dim == position), size)


class _Operator:
    """Calls an operator on pieces of its operands. Unlike an `Operation`, it keeps no record alive."""

    def __init__(self, func: Any, args: dict[str, Any], index: int) -> None:
        self._func, self._index = func, index
        self._args, self._kwargs = arguments_of(func, args)
        self._open = [position for position, value in enumerate(self._args) if instances(value, (_Operand, Size))]

    def __call__(self, steps: Sequence[int], *operands: Tensor) -> Tensor:
        def filled(blank: Any) -> Tensor | int:
            if isinstance(blank, _Operand):
                return operands[blank.number]
            return -1 if steps[blank.time] < 0 else int(steps[blank.time] * blank.per_step)

        args = list(self._args)
        for position in self._open:
            args[position] = replaced(args[position], (_Operand, Size), filled)
        result = self._func(*args, **(self._kwargs and replaced(self._kwargs, (_Operand, Size), filled)))
        tensor: Tensor = result if isinstance(result, Tensor) else result[self._index]
        return tensor
