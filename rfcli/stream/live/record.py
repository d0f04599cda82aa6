"""Records the ATen operators that a function calls, with the tensors that flow between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from rfcli.errors import Place
from rfcli.model.operators import Invocation, OperatorHook, plain_name, tensors_in, with_whole_operators
from rfcli.model.places import Site

T = TypeVar("T")


class Origin(NamedTuple):
    """Where a model calls an operator."""

    layer: str = ""
    place: Place | None = None
    site: Site = ()
    operator: str = ""


@dataclass(eq=False)
class Value:
    """A tensor at one moment of a run."""

    tensor: Tensor
    shape: tuple[int, ...]
    is_variable: bool = False
    """Whether it depends on an input. If not, `tensor` still holds what it held at that moment."""
    call: "Call | None" = None
    index: int = 0
    """Which of the call's results it is."""


@dataclass(eq=False)
class Call:
    """One call of an operator. `args` has every argument by name, with a `Value` in place of each tensor."""

    func: Any
    args: dict[str, Any]
    order: float
    origin: Origin
    results: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return plain_name(self.func)


def replaced(value: Any, kind: type[T] | tuple[type[T], ...], change: Callable[[T], Any]) -> Any:
    """Applies `change` to each instance of `kind` in an argument, or in a list or a dict of arguments."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return [replaced(part, kind, change) for part in value]
    if type(value) is dict:
        return {name: replaced(part, kind, change) for name, part in value.items()}
    return value


def instances(value: Any, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """Returns each instance of `kind` that `replaced` would change."""
    found: list[T] = []
    replaced(value, kind, found.append)
    return found


class Recorder:
    """Records operators that write to none of their arguments."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.calls: list[Call] = []
        self.inputs = [Value(tensor, tuple(tensor.shape), is_variable=True) for tensor in inputs]
        self._values = {id(value.tensor): value for value in self.inputs}
        self._hook = OperatorHook(self._at_operator)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with with_whole_operators(), self._hook:
            yield

    def value_of(self, tensor: Tensor) -> Value:
        """Returns what the tensor holds now. A tensor that no recorded operator has made is a constant."""
        if id(tensor) not in self._values:
            self._values[id(tensor)] = Value(tensor, tuple(tensor.shape))
        return self._values[id(tensor)]

    def _at_operator(self, invoked: Invocation) -> Any:
        results = tensors_in([invoked.result])
        if not (results and invoked.inputs and results[0] is invoked.inputs[0]):
            for value in self._add(invoked.func, replaced(invoked.named, Tensor, self.value_of), results):
                self._values[id(value.tensor)] = value
        return invoked.result

    def _add(self, func: Any, args: dict[str, Any], results: Sequence[Tensor]) -> list[Value]:
        """Appends a call, and returns its results."""
        call = Call(func, args, len(self.calls), self._origin(func))
        is_variable = self._is_variable(call)
        call.results = [Value(tensor, tuple(tensor.shape), is_variable, call, n) for n, tensor in enumerate(results)]
        self.calls.append(call)
        return call.results

    def _is_variable(self, call: Call) -> bool:
        return any(value.is_variable for value in instances(call.args, Value))

    def _origin(self, func: Any) -> Origin:
        return Origin()
