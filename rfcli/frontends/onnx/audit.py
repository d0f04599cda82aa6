"""Holds each node's converter against onnxruntime, on the very values that onnxruntime gives the node."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rfcli.frontends.onnx.converters import Unsupported
from rfcli.frontends.onnx.lowered_model import Graph, Node
from rfcli.frontends.onnx.runtime import Runtime

_SHARE = {torch.float16: 2e-2}
_USUAL_SHARE = 1e-3
"""Of the largest element."""
_FLOOR = 1e-6
"""For a result that is all but zero."""
_FILL = 1e4
"""An element this large is the fill of a mask."""
_MOST_MISROUNDED = 0.01
"""The share of quantized elements that may be off by one, since ties are rare."""


def audit(graph: Graph, runtime: Runtime, feeds: Mapping[str, Tensor]) -> dict[Node, str]:
    """Finds the nodes whose converter gives another result, each with the words for that."""
    nodes = list(graph.each_node())
    read = {*graph.outputs, *(name for node in nodes for name in node.reads)}
    made = [name for node in nodes for name in node.outputs if name in read]
    values = graph.held() | dict(feeds) | dict(zip(made, runtime.run(feeds, made) if made else ()))
    runtime.forget()
    return {node: problem for node in nodes if node.work and (problem := _problem(node, values, read))}


def _problem(node: Node, values: dict[str, Any], read: set[str]) -> str | None:
    problem = f"its result for the ONNX operator {node.operator} differs from onnxruntime's"
    try:
        with torch.no_grad():
            results = dict(zip(node.outputs, node.worked(values)))
    except Unsupported as uncovered:
        return uncovered.reason(node.operator)
    except Exception as error:
        return f"{problem}: {next(iter(str(error).splitlines()), type(error).__name__)}"
    draws = any(isinstance(inner, Node) and inner.operator.startswith("Random") for inner in node.modules())
    return (
        None
        if draws or all(agree(results.get(name), values[name]) for name in node.outputs if name in read)
        else problem
    )


def agree(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, list):
        return isinstance(ours, list) and len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if not isinstance(ours, Tensor) or ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not theirs.is_floating_point():  # A quantizer may round a tie the other way.
        apart = (ours.long() - theirs.long()).abs()
        is_coarse = theirs.dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16)
        return not apart.any() or bool(is_coarse and apart.max() == 1 and apart.float().mean() <= _MOST_MISROUNDED)
    finite = theirs.double().abs().nan_to_num(0, 0, 0)
    ordinary = finite[finite < _FILL] if (finite < _FILL).any() else finite  # A mask's fill must not excuse the rest.
    share = _SHARE.get(theirs.dtype, _USUAL_SHARE)
    bound = share * float(ordinary.max()) + _FLOOR if theirs.numel() else 0
    return bool(torch.isclose(ours.double(), theirs.double(), share, bound, equal_nan=True).all())
