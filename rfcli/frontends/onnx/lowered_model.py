"""The lowered model: an ONNX graph as PyTorch modules, one for each node that is not folded into a constant."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
from onnx import GraphProto, NodeProto
from torch import Tensor, nn

from rfcli.frontends.onnx.constants import is_mask
from rfcli.frontends.onnx.converters import Converter, Unsupported
from rfcli.frontends.onnx.converters.table import require
from rfcli.frontends.onnx.file import reads_of
from rfcli.frontends.onnx.runtime import Runtime
from rfcli.frontends.pytorch.registry import rule_for
from rfcli.model.foreign import Label, Labelled
from rfcli.network import Unknown

Values = MutableMapping[str, Any]
Watcher = Callable[["Node", Mapping[str, Any]], None]


class Opaque(Labelled):
    """Runs a node that no converter covers in onnxruntime. The tracer treats its dependencies as unknown."""

    def __init__(self, proto: NodeProto, label: Label, runtime: Runtime) -> None:
        super().__init__()
        self.label, self.reason, self.has_guessed = label, "", False
        self._run: Callable[[Sequence[Any]], list[Any]] = lambda inputs: runtime.run_alone(
            proto, dict(zip(reads_of(proto), inputs))
        )
        self._outputs = len(proto.output)

    def forward(self, *inputs: Any) -> Sequence[Any]:
        try:
            return self._run(inputs)
        except Exception:  # onnxruntime lacks the operator too. What follows is unknown, so guess a shape.
            self.has_guessed = True
            like = next((given for given in inputs if isinstance(given, Tensor)), torch.zeros(1))
            return [torch.ones_like(like) for _ in range(self._outputs)]


@rule_for(Opaque)
def _unknown(module: Opaque, inputs: Sequence[Any]) -> Unknown:
    return Unknown(module.reason)


class Node(Labelled):
    """One ONNX node as a module. Its parameters and buffers are the constants that it reads."""

    def __init__(self, proto: NodeProto, label: Label, runtime: Runtime, converter: Converter | None) -> None:
        super().__init__()
        self.converter = converter
        self.kind: str = (converter and converter.like) or proto.op_type
        """The standard operator whose work it does."""
        self.label, self.operator, self.inputs, self.outputs = (
            label,
            proto.op_type,
            list(proto.input),
            list(proto.output),
        )
        self.reads = reads_of(proto)
        self.work: Callable[..., Any] | None = None
        """The bound converter, or the module of a control-flow operator; None if the node is opaque."""
        self.attributes: dict[str, Any] = {}
        self.doubtful: list[int] = []
        """The positions of factors of the signal that are constant, but are only computed when the graph runs."""
        self.masked: list[int] = []
        """The positions of the weights whose zeros are a mask."""
        self.skipped: list[int] = []
        """The positions of inputs that only hide padding. Without them it reads no less of the signal."""
        self.opaque: Opaque | None = None
        self._make_opaque = partial(Opaque, proto, label, runtime)

    def give_up(self, reason: str) -> None:
        """Makes the node opaque: onnxruntime runs it, and the tracer reports it as unknown for this reason."""
        self.opaque = self.opaque or self._make_opaque()
        self.opaque.reason, self.work = reason, None

    def constant(self, position: int) -> Tensor | None:
        """Returns the input at this position if it is a constant; otherwise None."""
        return self._parameters.get(f"input{position}", self._buffers.get(f"input{position}"))

    def operands(self, values: Mapping[str, Any]) -> list[Any]:
        constants = [self.constant(position) for position in range(len(self.inputs))]
        return [
            values[name] if name and constant is None else constant for name, constant in zip(self.inputs, constants)
        ]

    def forward(self, values: Callable[[], Values]) -> Sequence[Any]:
        """Takes a function that returns the values in scope, since module hooks would search a dict for operands."""
        if self.work:
            try:
                return self.worked(values())
            except Unsupported as problem:
                self.give_up(problem.reason(self.operator))
        assert self.opaque is not None
        given = dict(zip(self.inputs, self.operands(values())))
        results: Sequence[Any] = self.opaque(*(given[name] if name in given else values()[name] for name in self.reads))
        return results

    def worked(self, values: Values) -> Sequence[Any]:
        """Runs the node's converter on the values in scope, and returns its outputs."""
        assert self.work is not None
        operands = self.operands(values)
        while operands and operands[-1] is None:
            operands.pop()
        for position in self.skipped:
            operands[position] = None
        for position in self.masked:
            operands[position] = operands[position] * self.get_buffer(f"mask{position}")
        for position in self.doubtful:
            if (factor := operands[position]).is_floating_point() and bool((factor == 0).any()) and not is_mask(factor):
                operands[position] = factor + (self.get_parameter("one") - 1)  # The same values, but learned.
        results = self.work.forward(values, *operands) if isinstance(self.work, nn.Module) else self.work(*operands)
        results = [results] if isinstance(results, Tensor) else results
        require(not any(self.outputs[len(results) :]), f"more than {len(results)} outputs")
        return results


class Graph(nn.Module):
    """An ONNX graph or subgraph as a module. Its buffers are the constants that it returns or its subgraphs read."""

    def __init__(self, proto: GraphProto, inputs: Sequence[str]) -> None:
        super().__init__()
        self.inputs, self.outputs = list(inputs), [port.name for port in proto.output]
        self.nodes = nn.ModuleList()
        self.constants: list[str] = []
        self.last_reads: dict[str, int] = {}
        """For each intermediate value, the index of the last node that reads it. The value is freed after that node."""

    def keep(self, name: str, value: Tensor) -> None:
        """Registers a constant as a buffer, so that it is in scope when the graph runs."""
        if name not in self.constants:
            self.register_buffer(f"constant{len(self.constants)}", value)
            self.constants.append(name)

    def each_node(self) -> Iterable[Node]:
        return (node for node in self.nodes if isinstance(node, Node))

    def held(self) -> dict[str, Any]:
        """Returns the kept constants by name."""
        return dict(zip(self.constants, self._buffers.values()))

    def run(self, inputs: Sequence[Any], around: Values | None = None, watch: Watcher | None = None) -> list[Any]:
        """Runs the nodes in order. `around` holds the enclosing scope, and `watch` is called before each node."""
        values: Values = ChainMap(self.held() | dict(zip(self.inputs, inputs)), around or {})
        for index, node in enumerate(self.each_node()):
            if watch:
                watch(node, values)
            values.update(zip(node.outputs, node(lambda: values)))
            for name in (name for name in node.reads if self.last_reads.get(name) == index):
                del values[name]
        return [values[name] for name in self.outputs]
