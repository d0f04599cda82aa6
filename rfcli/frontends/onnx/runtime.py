"""Runs a file, or one node of it, in onnxruntime: the reference that shares no code with the converters."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import NodeProto, helper

from rfcli.frontends.onnx.file import OnnxFile, all_nodes, as_tensor
from rfcli.frontends.onnx.fixed_draws import OLDEST_OPSET_WITH_FIXED_DRAWS, fix_draws

_LOG_ONLY_FATAL = 4
_OLDEST_IR_VERSION = 4
"""The first IR version in which initializers need not be listed among the graph's inputs."""


class Runtime:
    """Runs an ONNX file, and caches a session for each combination of inputs and requested values."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self._sessions: dict[object, onnxruntime.InferenceSession] = {}

    def run(self, feeds: Mapping[str, torch.Tensor], wanted: Sequence[str], *, keeps_session: bool = True) -> list[Any]:
        """Computes any of the graph's values. `feeds` holds its inputs, and may override constants.

        Each session holds the weights, so one that no later run needs should not be kept.
        """
        key = frozenset(feeds), frozenset(wanted)
        if key not in self._sessions:
            model = onnx.ModelProto()
            model.CopyFrom(self.file.model)
            model.ir_version, graph = max(model.ir_version, _OLDEST_IR_VERSION), model.graph
            declared = {port.name: port for port in self.file.model.graph.input}
            returned = {port.name for port in graph.output}
            del graph.input[:]
            graph.input.extend(declared.get(name) or _value_info(name, feeds[name]) for name in feeds)
            for node in graph.node:
                node.output[:] = [f"{name} (overridden)" if name in feeds else name for name in node.output]
            graph.output.extend(
                onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted) if name not in returned
            )
            self._sessions[key] = self._session(model)
        return _run_session(self._sessions[key] if keeps_session else self._sessions.pop(key), feeds, wanted)

    def run_alone(self, node: NodeProto, feeds: Mapping[str, torch.Tensor]) -> list[Any]:
        """Runs a single node as a graph of its own."""
        outputs = [name for name in node.output if name]
        # Sibling subgraphs may use the same names, so the names of its outputs do not tell one node from another.
        if (key := node.SerializeToString()) not in self._sessions:
            inputs, whole = [_value_info(*named) for named in feeds.items()], self.file.model
            graph = helper.make_graph([node], "alone", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
            version = max(whole.ir_version, _OLDEST_IR_VERSION)
            self._sessions[key] = self._session(
                helper.make_model(graph, opset_imports=whole.opset_import, ir_version=version)
            )
        results = iter(_run_session(self._sessions[key], feeds, outputs))
        return [next(results) if name else None for name in node.output]

    def _session(self, model: onnx.ModelProto) -> onnxruntime.InferenceSession:
        for node in all_nodes(model.graph):
            _write_out_same_padding(node)
        if self.file.opset >= OLDEST_OPSET_WITH_FIXED_DRAWS:
            fix_draws(model.graph, self.file.opset)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _LOG_ONLY_FATAL, torch.get_num_threads()
        # Fused nodes would have no values to tap, and would round in other ways.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", self.file.folder)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _write_out_same_padding(node: NodeProto) -> None:
    """Replaces a Conv's SAME padding with numbers. PyTorch exports it with dilation too, which onnxruntime refuses."""
    attributes = (
        {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Conv"
        else {}
    )
    if (
        attributes.get("auto_pad", b"").startswith(b"SAME")
        and "kernel_shape" in attributes
        and set(attributes.get("strides", [1])) == {1}
    ):
        totals = [
            (kernel - 1) * dilation
            for kernel, dilation in zip(attributes["kernel_shape"], attributes.get("dilations", repeat(1)))
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        attributes["pads"] = less + more if attributes.pop("auto_pad") == b"SAME_UPPER" else more + less
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())


def _value_info(name: str, tensor: torch.Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.detach().numpy().dtype), None)


def _run_session(
    session: onnxruntime.InferenceSession, feeds: Mapping[str, torch.Tensor], wanted: Sequence[str]
) -> list[Any]:
    arrays = {name: tensor.detach().contiguous().numpy() for name, tensor in feeds.items()}
    results = session.run(list(wanted), arrays)
    return [
        result if result is None else list(map(as_tensor, result)) if isinstance(result, list) else as_tensor(result)
        for result in results
    ]
