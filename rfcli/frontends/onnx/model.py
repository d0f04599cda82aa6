"""A file as a model: one call of its graph, or a stream of calls that hand their states on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rfcli.errors import Place
from rfcli.frontends.onnx.building import Builder
from rfcli.frontends.onnx.interface import Port
from rfcli.frontends.onnx.runtime import Runtime
from rfcli.frontends.onnx.twin import Node, Opaque, Watcher
from rfcli.model.foreign import Foreign, Label, Labelled, runs_as_twin


class Call(Foreign):
    """Takes the graph's inputs in order, and returns its outputs by name."""

    def __init__(self, runtime: Runtime, ports: Sequence[Port], given: Mapping[str, Tensor]) -> None:
        super().__init__()
        built = Builder(runtime, [port.name for port in ports], given)
        self.graph, self.ports = built.graph, list(ports)
        # These weights hide their branch. Whoever fills them in must be heard by onnxruntime too.
        blank = built.blank_weights()
        # Closures keep all this out of the search for the model's state.
        self.feeds: Callable[[Sequence[Tensor]], dict[str, Tensor]] = lambda tensors: {
            **given,
            **blank,
            **{port.name: own for port, own in zip(ports, tensors)},
        }
        self.runtime: Callable[[], Runtime] = lambda: runtime

    def forward(self, *tensors: Tensor) -> dict[str, Any]:
        results = self.twin(tensors) if runs_as_twin() else self.native(tensors, self.graph.outputs)
        return dict(zip(self.graph.outputs, results))

    def _require_fit(self, tensors: Sequence[Tensor]) -> None:
        for port, tensor in zip(self.ports, tensors, strict=True):
            if not port.takes(tensor.shape) or tensor.dtype != port.dtype:
                raise ValueError(f"its input {port} cannot be given {list(tensor.shape)} of {tensor.dtype}")

    def native(self, tensors: Sequence[Tensor], wanted: Sequence[str]) -> list[Any]:
        self._require_fit(tensors)
        return self.runtime().run(self.feeds(tensors), wanted)

    def twin(self, tensors: Sequence[Tensor], watch: Watcher | None = None) -> list[Any]:
        self._require_fit(tensors)
        guessed: list[Any] = []

        def noting(node: Node, values: Mapping[str, Any]) -> None:
            guessed.extend(values[name] for name in node.reads if name in guesses and name in values)
            guesses.update(node.outputs if node.opaque else ())
            if watch:
                watch(node, values)

        guesses: set[str] = set()
        try:
            return self.graph.run(tensors, watch=noting)
        except (RuntimeError, IndexError, ValueError):
            if not (guessed and any(own.has_guessed for own in self.modules() if isinstance(own, Opaque))):
                raise
        return [guessed[0]] * len(self.graph.outputs)  # The guess at a shape was wrong. All after it is unknown anyway.

    def value_at(self, node: nn.Module) -> str:
        """Gives the name of what this module returns first."""
        if not isinstance(node, Node) or all(node is not own for own in self.graph.each_node()):
            raise ValueError("a value inside a subgraph cannot be tapped")
        return str(next(filter(None, node.outputs)))

    def named_weights(self) -> Mapping[str, Tensor]:
        file = self.runtime().file
        return {own.name: file.tensor(own) for own in file.model.graph.initializer}


@dataclass(frozen=True)
class State:
    input: int
    output: str
    shape: tuple[int, ...]
    """At the start of a stream of one row."""
    batch_dims: tuple[int, ...]
    dtype: torch.dtype

    def zeros(self, rows: int = 1) -> Tensor:
        return torch.zeros(
            [rows if dim in self.batch_dims else size for dim, size in enumerate(self.shape)], dtype=self.dtype
        )


class Step(Foreign):
    """Is called as `forward(*chunks, *states)`, and returns `(*outputs, *states)`."""

    def __init__(self, call: Call, states: Sequence[State], signal: int) -> None:
        super().__init__()
        self.call, self.states = call, list(states)
        stateful = [state.input for state in states]
        self.order = [
            signal,
            *(index for index in range(len(call.ports)) if index not in (signal, *stateful)),
            *stateful,
        ]
        self.results = [name for name in call.graph.outputs if all(name != state.output for state in states)]

    def in_order(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for _, tensor in sorted(zip(self.order, tensors, strict=True), key=lambda pair: pair[0])]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.call.forward(*self.in_order(tensors))
        return tuple(results[name] for name in (*self.results, *(state.output for state in self.states)))

    def named_weights(self) -> Mapping[str, Tensor]:
        return self.call.named_weights()


@dataclass(frozen=True)
class Cut:
    """Where time lies in one input or output of a step."""

    dim: int
    is_added: bool = False
    """The step has no such dimension."""


class _Join(Labelled):
    """Joins one output over the steps. All the steps become its one layer, which has the output's name."""

    def __init__(self, label: Label, cut: Cut) -> None:
        super().__init__()
        self.label, self.cut = label, cut

    def forward(self, pieces: Sequence[Tensor]) -> Tensor:
        return (torch.stack if self.cut.is_added else torch.cat)(list(pieces), self.cut.dim)


class Stream(Foreign):
    """Takes a whole signal, feeds it to a step graph chunk by chunk, and joins the outputs."""

    def __init__(
        self, step: Step, chunk: int, cuts: Sequence[Cut | None], joins: Sequence[Cut], batch: int | None
    ) -> None:
        """`chunk` is 0 for one call on the whole signal. `batch` is the first input's dimension for that."""
        super().__init__()
        self.step, self.chunk, self.cuts, self.batch = step, chunk, list(cuts), batch
        place = Place(step.call.runtime().file.name)
        self.joins = nn.ModuleList(_Join(Label(name, (), place), cut) for name, cut in zip(step.results, joins))

    def _start(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [state.zeros(1 if self.batch is None else tensors[0].shape[self.batch]) for state in self.step.states]

    def forward(self, **named: Tensor) -> dict[str, Tensor]:
        tensors = list(named.values())
        states = self._start(tensors)
        if not self.chunk:
            return dict(zip(self.step.results, self.step.forward(*tensors, *states)))
        assert self.cuts[0] is not None
        steps, rest = divmod(tensors[0].shape[self.cuts[0].dim], self.chunk)
        if rest:
            raise ValueError(f"it takes only whole chunks of {self.chunk}")
        pieces = [
            [own] * steps if cut is None else own.unbind(cut.dim) if cut.is_added else own.split(self.chunk, cut.dim)
            for own, cut in zip(tensors, self.cuts)
        ]
        made = []
        for chunks in zip(*pieces):
            results = self.step.forward(*chunks, *states)
            made.append(results[: len(self.joins)])
            states = results[len(self.joins) :]
        return {name: join(own) for name, join, own in zip(self.step.results, self.joins, zip(*made))}

    def tapped(self, tensors: list[Tensor], paths: list[str]) -> list[Tensor]:
        if self.chunk:
            raise ValueError("a value inside a step cannot be tapped")
        call = self.step.call
        wanted = [call.value_at(self.get_submodule(path)) for path in paths]
        return call.native(self.step.in_order([*tensors, *self._start(tensors)]), wanted)

    def named_weights(self) -> Mapping[str, Tensor]:
        return self.step.named_weights()
