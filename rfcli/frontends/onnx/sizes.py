"""Refuses a file that declares or computes a tensor too large to hold, before anything is allocated."""

from collections.abc import Iterator, Sequence
from math import prod

import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from rfcli.errors import Place, RfcliError
from rfcli.frontends.onnx.file import OnnxFile, subgraphs

_MOST_INPUT_ELEMENTS = 1 << 28
_MOST_COMPUTED_ELEMENTS = 1 << 30
_MOST_PER_STORED_ELEMENT = 4
"""A weight may be unpacked to this many times its stored size, however large it is."""
_LARGEST_SHAPE = 64
"""A stored tensor with more elements is no shape, so its values cannot decide a size."""


def require_input_size(name: str, shape: Sequence[int], file: str) -> None:
    _require_size(f"its input {name}", shape, _MOST_INPUT_ELEMENTS, file)


def _require_size(what: str, shape: Sequence[int], most: int, file: str) -> None:
    if prod(shape) > most:
        sizes = "×".join(f"{size:,}" for size in shape)
        raise RfcliError(
            f"{what} has the shape {sizes}, which is too large: the limit is {most:,} elements", Place(file)
        )


def require_computed_sizes(file: OnnxFile) -> None:
    """Raises if a node's result is too large even on the least input, as far as onnx can infer its shape."""
    graph = file.model.graph
    largest_stored = max((prod(stored.dims) for stored in graph.initializer), default=0)
    most = max(_MOST_COMPUTED_ELEMENTS, _MOST_PER_STORED_ELEMENT * largest_stored)
    try:
        inferred = onnx.shape_inference.infer_shapes(_without_weights(file.model), data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return  # onnxruntime names what is wrong with such a graph.
    for value in _computed(inferred.graph):
        shape = [dim.dim_value if dim.HasField("dim_value") else 1 for dim in value.type.tensor_type.shape.dim]
        if min(shape, default=0) > 0:
            _require_size(f"its value {value.name}", shape, most, file.name)


def _without_weights(model: ModelProto) -> ModelProto:
    """Returns the model with each large weight as an input, each dynamic dimension at 1, and no stated results."""
    graph, stored_names = model.graph, {stored.name for stored in model.graph.initializer}
    shapes: list[TensorProto] = []
    inputs = [value for value in graph.input if value.name not in stored_names]
    for stored in graph.initializer:
        if prod(stored.dims) <= _LARGEST_SHAPE and stored.data_location != TensorProto.EXTERNAL:
            shapes.append(stored)
        else:
            inputs.append(helper.make_tensor_value_info(stored.name, stored.data_type, stored.dims))
    light = helper.make_model(
        helper.make_graph(graph.node, "light", inputs, [], shapes), opset_imports=model.opset_import
    )
    for dim in (dim for value in light.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.dim_value = max(dim.dim_value, 1)
    return light


def _computed(graph: GraphProto) -> Iterator[ValueInfoProto]:
    yield from (*graph.value_info, *graph.output)
    for inner in (inner for node in graph.node for inner in subgraphs(node).values()):
        yield from _computed(inner)
