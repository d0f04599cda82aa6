"""Checks each node's converter against onnxruntime, on the input values that onnxruntime computes for that node."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rfcli.frontends.onnx.converters import Unsupported
from rfcli.frontends.onnx.file import RANDOM
from rfcli.frontends.onnx.lowered_model import Graph, Node
from rfcli.frontends.onnx.runtime import Runtime

_TOLERANCE_BY_DTYPE = {torch.float16: 2e-2}
_TOLERANCE = 1e-3
"""The relative tolerance. Times the largest element, it is also the absolute tolerance."""
_ROUGH_TOLERANCE = 5e-2
"""The same, for a converter that is approximate."""
_LEAST_TOLERANCE = 1e-6
"""The least absolute tolerance, for a result that is almost zero."""
_MASK_FILL = 1e4
"""An element of at least this magnitude is taken for the fill value of a mask."""
_MOST_MISROUNDED = 0.01
"""The share of quantized elements that may be off by one, since ties are rare."""


def audit(graph: Graph, runtime: Runtime, feeds: Mapping[str, Tensor]) -> dict[Node, str]:
    """Returns the nodes whose converter fails or disagrees with onnxruntime, each with the reason."""
    nodes = list(graph.each_node())
    read = {*graph.outputs, *(name for node in nodes for name in node.reads)}
    made = [name for node in nodes for name in node.outputs if name in read]
    computed = runtime.run(feeds, made, keeps_session=False) if made else []
    values = graph.held() | dict(feeds) | dict(zip(made, computed))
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
    if any(isinstance(inner, Node) and inner.operator in RANDOM for inner in node.modules()):
        return None
    roughly = bool(node.converter and node.converter.is_approximate)
    agrees = all(agree(results.get(name), values[name], roughly=roughly) for name in node.outputs if name in read)
    return None if agrees else problem


def agree(ours: Any, theirs: Any, *, roughly: bool = False) -> bool:
    """Whether a converter's result equals onnxruntime's, up to rounding."""
    if isinstance(theirs, list):
        return (
            isinstance(ours, list)
            and len(ours) == len(theirs)
            and all(map(partial(agree, roughly=roughly), ours, theirs))
        )
    if not isinstance(ours, Tensor) or ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not theirs.is_floating_point():  # A quantizer may round a tie the other way.
        difference = (ours.long() - theirs.long()).abs()
        is_quantized = theirs.dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16)
        return not difference.any() or bool(
            is_quantized and difference.max() == 1 and (roughly or difference.float().mean() <= _MOST_MISROUNDED)
        )
    if torch.equal(ours, theirs):
        return True
    finite = theirs.double().abs().nan_to_num(0, 0, 0)
    ordinary = (
        finite[finite < _MASK_FILL] if (finite < _MASK_FILL).any() else finite
    )  # A mask's fill must not widen atol.
    rtol = _ROUGH_TOLERANCE if roughly else _TOLERANCE_BY_DTYPE.get(theirs.dtype, _TOLERANCE)
    atol = rtol * float(ordinary.max()) + _LEAST_TOLERANCE if theirs.numel() else 0
    return bool(torch.isclose(ours.double(), theirs.double(), rtol, atol, equal_nan=True).all())
