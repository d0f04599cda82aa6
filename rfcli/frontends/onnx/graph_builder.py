"""Builds the lowered model of a graph: folds the constants, and gives every other node its converter."""

import ast
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from onnx import GraphProto, NodeProto, TensorProto
from torch import Tensor, nn

from rfcli.errors import Place
from rfcli.frontends.onnx.constants import has_folded_mask, is_mask
from rfcli.frontends.onnx.control import CONTROLS
from rfcli.frontends.onnx.converters import CONVERTERS, Converter, Unsupported
from rfcli.frontends.onnx.converters.indices import looked_up
from rfcli.frontends.onnx.file import RANDOM, READ_ONLY_A_SHAPE, STANDARD, full_name, reads_of, subgraphs
from rfcli.frontends.onnx.lowered_model import Graph, Node
from rfcli.frontends.onnx.runtime import Runtime
from rfcli.model.foreign import Label
from rfcli.model.places import is_installed, shown

_MULTIPLY = ("Mul", "Div", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_EMBEDDING = Converter(looked_up, (0,))


def dependents_of(graph: GraphProto, moved: set[str]) -> set[str]:
    """Returns the values that depend on those in `moved`, also within subgraphs. Random ones count; shapes do not."""
    moved = set(moved)
    for node in graph.node:
        results = [node.op_type not in READ_ONLY_A_SHAPE and not moved.isdisjoint(reads_of(node))] * len(node.output)
        if node.op_type in RANDOM:
            results = [True] * len(node.output)
        for body in subgraphs(node).values():
            moved |= _moved_in_subgraph(node, body, moved)
        moved.update(name for name, is_moved in zip(node.output, results) if is_moved)
    return moved


def _moved_in_subgraph(node: NodeProto, body: GraphProto, moved: set[str]) -> set[str]:
    """Propagates the dependence through a subgraph, from one iteration to the next, until it reaches a fixed point."""
    first = node.op_type == "Loop"  # A loop body's first input is the iteration number.
    inside = moved | {port.name for port, given in list(zip(body.input, node.input))[first:] if given in moved}
    while True:
        inside = dependents_of(body, inside)
        carried = {port.name for port, result in zip(body.input[first:], body.output) if result.name in inside}
        if carried <= inside:
            return inside
        inside |= carried


def _padding_masks(graph: GraphProto) -> set[str]:
    """Names the inputs that hold whole numbers or flags, and whose name ends in "mask"."""
    whole = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)
    return {
        port.name for port in graph.input if port.name.endswith("mask") and port.type.tensor_type.elem_type in whole
    }


class Builder:
    """Lowers an ONNX file to a `Graph` of PyTorch modules, which it holds as `graph`."""

    def __init__(self, runtime: Runtime, inputs: Sequence[str], given: Mapping[str, Tensor]) -> None:
        """`given` holds the values of the inputs that are constant, such as those from --call-arg."""
        self.runtime, self.file = runtime, runtime.file
        self.moved = dependents_of(self.file.model.graph, set(inputs))
        signals = set(inputs) - _padding_masks(self.file.model.graph)
        self._of_masks = self.moved - dependents_of(self.file.model.graph, signals) if signals else set()
        self._learned: dict[str, nn.Parameter] = {}
        self._fixed: set[str] = set()
        self._shared: dict[int, tuple[Tensor, nn.Parameter]] = {}
        self._quantized: set[str] = set()
        self._masked: set[str] = set()
        self.graph = self._graph(self.file.model.graph, inputs, given)

    def blank_weights(self) -> dict[str, nn.Parameter]:
        """Returns, by name, the constants of the main graph that are all zeros and are used only as weights."""
        graph = self.file.model.graph
        names = {*(stored.name for stored in graph.initializer), *(name for node in graph.node for name in node.output)}
        return {
            name: weight
            for name, weight in self._learned.items()
            if name in names and name not in self._fixed and not weight.any()
        }

    def _graph(self, proto: GraphProto, inputs: Sequence[str], around: Mapping[str, Tensor]) -> Graph:
        graph, initializers = (
            Graph(proto, inputs),
            {stored.name: self.file.tensor(stored) for stored in proto.initializer},
        )
        constants = ChainMap({name: value for name, value in initializers.items() if name not in inputs}, dict(around))
        for name in inputs:
            constants.maps[1].pop(name, None)
        nodes = [
            self._node(node_proto, constants, graph)
            for node_proto in _needed_nodes(proto)
            if not self._try_folding(node_proto, constants)
        ]
        graph.nodes.extend(nodes)
        for name in (name for name in graph.outputs if name in constants):
            graph.keep(name, constants[name])
        made = {name for node in nodes for name in node.outputs} - set(graph.outputs)
        graph.last_reads = {name: index for index, node in enumerate(nodes) for name in node.reads if name in made}
        return graph

    def _bound(self, proto: NodeProto, converter: Converter) -> Any:
        converter.require_inputs(proto.input)
        return converter.bound(
            {attribute.name: self.file.attribute(attribute) for attribute in proto.attribute},
            self.file.opset,
            len(proto.output),
        )

    def _try_folding(self, proto: NodeProto, constants: ChainMap[str, Tensor]) -> bool:
        """Evaluates a node now if all of its inputs are constant, and returns whether it did."""
        if proto.op_type == "Constant" and proto.attribute[0].name.startswith(("value_f", "value_i")):
            constants[proto.output[0]] = torch.tensor(self.file.attribute(proto.attribute[0]))
            return True
        if proto.op_type == "Constant" and proto.attribute[0].name == "value":
            constants[proto.output[0]] = self.file.attribute(proto.attribute[0])
            return True
        converter = CONVERTERS.get(full_name(proto))
        if converter is None or proto.op_type in RANDOM or not all(name in constants for name in proto.input if name):
            return False
        operands = [constants[name] if name else None for name in proto.input]
        if proto.op_type == "Mul" and _masks_a_weight(proto, constants):
            self._masked.add(proto.output[0])
            return False
        try:
            results = self._bound(proto, converter)(*operands)
        except (Unsupported, RuntimeError, TypeError, ValueError, IndexError):
            return False  # The node is tried again when the graph runs, and is then reported.
        results = [results] if isinstance(results, Tensor) else results
        if any(proto.output[len(results) :]) or not all(isinstance(result, Tensor) for result in results):
            return False
        constants.update(zip(proto.output, results))
        if proto.op_type == "DequantizeLinear" or not self._quantized.isdisjoint(proto.input):
            self._quantized.update(proto.output)
        return True

    def _node(self, proto: NodeProto, constants: Mapping[str, Tensor], graph: Graph) -> Node:
        label = label_of(proto, self.file.name)
        converter = CONVERTERS.get(full_name(proto))
        node = Node(proto, label, self.runtime, converter)
        if proto.op_type == "Gather" and proto.input[0] in constants and proto.input[1] in self.moved:
            converter = _EMBEDDING
        if not self._masked.isdisjoint(proto.input) and self.moved.isdisjoint(proto.input):
            self._masked.update(proto.output)
        applies_weights = not self.moved.isdisjoint(proto.input) or proto.output[0] in self._masked
        for position, name in enumerate(proto.input):
            is_weight = bool(converter and applies_weights and position in converter.weights)
            if converter and position == converter.lengths and name in self._of_masks:
                node.skipped.append(position)
            if name in constants:
                self._register_constant(node, position, constants[name], is_weight=is_weight)
            elif is_weight and node.kind in _MULTIPLY and name and not (name in self.moved or name in self._masked):
                node.doubtful.append(position)
                node.register_parameter("one", nn.Parameter(torch.ones(())))
        for name in (name for name in node.reads if name in constants and name not in proto.input):
            graph.keep(name, constants[name])
        try:
            if converter:
                node.work = self._bound(proto, converter)
                node.attributes = node.work.keywords
            elif proto.op_type in CONTROLS and proto.domain in STANDARD:
                self._control(node, proto, constants)
            else:
                node.give_up(f"it has no rule for the ONNX operator {full_name(proto)}")
        except Unsupported as problem:
            node.give_up(problem.reason(proto.op_type))
        return node

    def _register_constant(self, node: Node, position: int, value: Tensor, *, is_weight: bool) -> None:
        """Registers a constant on the node: as a parameter if it counts as learned, and otherwise as a buffer."""
        name, is_matmul_or_conv = node.inputs[position], node.kind in _MULTIPLY[2:]
        is_quantized = name in self._quantized or bool(node.converter and node.converter.is_quantized)
        # A number other than 0 hides nothing, and scores that are scaled by it must keep their mask.
        is_nonzero_scalar = value.numel() == 1 and bool(value != 0) and (is_quantized or not is_matmul_or_conv)
        is_constant = is_nonzero_scalar or (
            not is_matmul_or_conv and not is_quantized and node.kind != "Gather" and is_mask(value, name)
        )
        if not is_weight or is_constant or not (value.is_floating_point() or is_quantized):
            node.register_buffer(f"input{position}", value)
            self._fixed.add(name)
            return
        if id(value) not in self._shared:
            self._shared[id(value)] = value, nn.Parameter(value.clone(), value.is_floating_point())
        self._learned[name] = self._shared[id(value)][1]
        node.register_parameter(f"input{position}", self._learned[name])
        if is_matmul_or_conv and not is_quantized and has_folded_mask(value, name):
            node.register_buffer(f"mask{position}", (value != 0).to(value.dtype))
            node.masked.append(position)

    def _control(self, node: Node, proto: NodeProto, constants: Mapping[str, Tensor]) -> None:
        """Lowers an If, Loop or Scan. The node is unknown if its condition or trip count depends on an input."""
        bodies = subgraphs(proto)
        conditions = {"If": proto.input[:1], "Loop": proto.input[:2]}.get(proto.op_type, [])
        if proto.op_type == "Loop" and proto.input[1]:
            conditions = [*conditions, bodies["body"].output[0].name]
        if not self.moved.isdisjoint(conditions):
            node.give_up(f"which way the ONNX operator {proto.op_type} goes depends on an input")
            return
        if proto.op_type == "Scan" and self.file.opset < 9:
            raise Unsupported("opset 8")
        attributes = {
            attribute.name: self.file.attribute(attribute)
            for attribute in proto.attribute
            if attribute.name not in bodies
        }
        graphs = {key: self._graph(body, [port.name for port in body.input], constants) for key, body in bodies.items()}
        node.work = CONTROLS[proto.op_type](**graphs, **attributes)


def _needed_nodes(graph: GraphProto) -> list[NodeProto]:
    """Returns the nodes that the outputs depend on, in topological order."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    order: dict[int, None] = {}
    entered: set[int] = set()
    wanted = {producers[port.name] for port in graph.output if port.name in producers}
    stack = [(index, False) for index in sorted(wanted, reverse=True)]
    while stack:
        index, is_ready = stack.pop()
        if is_ready:
            order[index] = None
        elif index not in entered:
            entered.add(index)
            stack += [
                (index, True),
                *((producers[name], False) for name in reads_of(graph.node[index])[::-1] if name in producers),
            ]
    is_sorted = all(producers.get(name, -1) < index for index in order for name in reads_of(graph.node[index]))
    return [graph.node[index] for index in (sorted(order) if is_sorted else order)]


def _masks_a_weight(proto: NodeProto, constants: Mapping[str, Tensor]) -> bool:
    """Whether a Mul of two constants multiplies a weight by a mask."""
    factors = [(constants[name], name) for name in proto.input]
    is_large = all(value.is_floating_point() and value.dim() > 1 and value.numel() > 1 for value, _ in factors)
    return is_large and sum(is_mask(*factor) for factor in factors) == 1


def label_of(node: NodeProto, file: str) -> Label:
    name, metadata = (
        node.name or next(filter(None, node.output), node.op_type),
        {entry.key: entry.value for entry in node.metadata_props},
    )
    return Label(
        name, _groups(name, metadata.get("pkg.torch.onnx.name_scopes")), _source(node, metadata) or Place(file)
    )


def _groups(name: str, scopes: str | None) -> tuple[str, ...]:
    """Returns the paths of a node's enclosing modules, from the exporter's scopes or else from the node's name."""
    with suppress(ValueError, SyntaxError, TypeError):
        if scopes:
            return tuple(dict.fromkeys(str(scope) for scope in ast.literal_eval(scopes)[:-1] if scope))
    paths = tuple(accumulate(name.split("/")[:-1], "{}/{}".format))
    return tuple(filter(None, paths))


def _source(node: NodeProto, facts: dict[str, str]) -> Place | None:
    """Picks the innermost line of the user's code from the stack that PyTorch's exporters record."""
    newer = re.findall(r'File "([^"]+)", line (\d+)', facts.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    older = re.findall(r"^(.+\.py)\((\d+)\): ", node.doc_string, re.MULTILINE)
    users_lines = (
        (file, line) for file, line in (*newer, *older) if not is_installed(file) and not file.startswith("<")
    )
    return next((Place(shown(file), int(line)) for file, line in users_lines), None)
