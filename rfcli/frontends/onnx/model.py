"""The modules that call an ONNX graph: with its inputs as declared, as a step with states, or on a whole signal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from rfcli.frontends.onnx.graph_builder import Builder
from rfcli.frontends.onnx.lowered_model import Node, Opaque, Watcher
from rfcli.frontends.onnx.ports import Port
from rfcli.frontends.onnx.runtime import Runtime
from rfcli.model.foreign import Foreign, runs_lowered
from rfcli.model.stepwise import State, StepFunction

_OVERRIDDEN: ContextVar[tuple[tuple[str, Tensor], ...]] = ContextVar("overridden", default=())
"""The values that are fed to onnxruntime in place of those that the graph computes."""


class GraphCall(Foreign):
    """Takes the graph's inputs in order, and returns its outputs by name."""

    def __init__(self, runtime: Runtime, ports: Sequence[Port], given: Mapping[str, Tensor]) -> None:
        super().__init__()
        built = Builder(runtime, [port.name for port in ports], given)
        self.graph, self.ports = built.graph, list(ports)
        # All-zero weights may be randomised later, so they are fed as inputs for onnxruntime to see that too.
        blank = built.blank_weights()
        # Closures keep all this out of the search for the model's state.
        self.feeds: Callable[[Sequence[Tensor]], dict[str, Tensor]] = lambda tensors: {
            **given,
            **blank,
            **{port.name: tensor for port, tensor in zip(ports, tensors)},
        }
        self.runtime: Callable[[], Runtime] = lambda: runtime

    def forward(self, *tensors: Tensor) -> dict[str, Any]:
        results = self.lowered(tensors) if runs_lowered() else self.native(tensors, self.graph.outputs)
        return dict(zip(self.graph.outputs, results))

    def _require_fit(self, tensors: Sequence[Tensor]) -> None:
        for port, tensor in zip(self.ports, tensors, strict=True):
            if not port.takes(tensor.shape) or tensor.dtype != port.dtype:
                raise ValueError(f"its input {port} cannot be given {list(tensor.shape)} of {tensor.dtype}")

    def native(self, tensors: Sequence[Tensor], wanted: Sequence[str]) -> list[Any]:
        """Runs the graph in onnxruntime, and returns the values with the wanted names."""
        self._require_fit(tensors)
        return self.runtime().run(self.feeds(tensors) | dict(_OVERRIDDEN.get()), wanted)

    def lowered(self, tensors: Sequence[Tensor], watch: Watcher | None = None) -> list[Any]:
        """Runs the graph as PyTorch operations, and returns its outputs."""
        self._require_fit(tensors)
        opaque_values: list[Any] = []

        def noting(node: Node, values: Mapping[str, Any]) -> None:
            opaque_values.extend(values[name] for name in node.reads if name in opaque_names and name in values)
            opaque_names.update(node.outputs if node.opaque else ())
            if watch:
                watch(node, values)

        opaque_names: set[str] = set()
        try:
            return self.graph.run(tensors, watch=noting)
        except (RuntimeError, IndexError, ValueError):
            if not (
                opaque_values and any(module.has_guessed for module in self.modules() if isinstance(module, Opaque))
            ):
                raise
        return [opaque_values[0]] * len(
            self.graph.outputs
        )  # The guess at a shape was wrong. All after it is unknown anyway.

    def value_at(self, node: nn.Module) -> str:
        """Returns the name of a node's first output. Raises unless the node is in the main graph."""
        if not isinstance(node, Node) or all(node is not other for other in self.graph.each_node()):
            raise ValueError("a value inside a subgraph cannot be tapped")
        return str(next(filter(None, node.outputs)))

    def named_weights(self) -> Mapping[str, Tensor]:
        file = self.runtime().file
        return {stored.name: file.tensor(stored) for stored in file.model.graph.initializer}


class StepGraph(StepFunction):
    """A graph as a step function, with its inputs reordered: the signal first and the states last."""

    def __init__(self, call: GraphCall, states: Sequence[State], signal: int) -> None:
        super().__init__()
        self.call, self.states = call, list(states)
        names = [port.name for port in call.ports]
        stateful = [names.index(state.input) for state in states]
        self.order = [signal, *(index for index in range(len(names)) if index not in (signal, *stateful)), *stateful]
        self.outputs = [name for name in call.graph.outputs if all(name != state.output for state in states)]
        self.outputs = self.outputs or list(call.graph.outputs)  # A bare cell returns only its state.
        self.settled_work: dict[Node, Callable[..., Any]] = {}
        """What the nodes that count the calls of the start-up do after it."""

    @contextmanager
    def after_start_up(self) -> Iterator[None]:
        usual = {node: node.work for node in self.settled_work}
        try:
            for node, work in self.settled_work.items():
                node.work = work
            yield
        finally:
            for node, converter in usual.items():
                node.work = converter

    def in_order(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Reorders the step's arguments into the order of the graph's ports."""
        return [tensor for _, tensor in sorted(zip(self.order, tensors, strict=True), key=lambda pair: pair[0])]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.call.forward(*self.in_order(tensors))
        return tuple(results[name] for name in (*self.outputs, *(state.output for state in self.states)))

    def named_weights(self) -> Mapping[str, Tensor]:
        return self.call.named_weights()


class WholeCall(Foreign):
    """Calls a graph once, on a whole signal. Any states are empty, or zeros."""

    def __init__(self, step: StepGraph, batch_dim: int | None) -> None:
        super().__init__()
        self.step, self.batch_dim = step, batch_dim

    def _with_states(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rows = 1 if self.batch_dim is None else tensors[0].shape[self.batch_dim]
        return [*tensors, *(state.zeros(rows) for state in self.step.states)]

    def forward(self, **named: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.step.outputs, self.step.forward(*self._with_states(list(named.values())))))

    def tapped(self, tensors: list[Tensor], paths: list[str]) -> list[Tensor]:
        call = self.step.call
        wanted = [call.value_at(self.get_submodule(path)) for path in paths]
        return call.native(self.step.in_order(self._with_states(tensors)), wanted)

    @contextmanager
    def overriding(self, path: str, tensor: Tensor) -> Iterator[None]:
        token = _OVERRIDDEN.set(((self.step.call.value_at(self.get_submodule(path)), tensor),))
        try:
            yield
        finally:
            _OVERRIDDEN.reset(token)

    def named_weights(self) -> Mapping[str, Tensor]:
        return self.step.named_weights()
