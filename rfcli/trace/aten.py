"""What the tracer asks of an ATen operator and its arguments."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from rfcli.trace.constants import shares


def is_view(func: Any) -> bool:
    return bool(func.is_view) and func.namespace == "aten"


def may_be_a_view(func: Any) -> bool:
    return is_view(func) or torch.Tag.inplace_view in func.tags


def is_new(name: str, result: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
    """`to` and `reshape` may copy. `lift_fresh` hands on the numbers of torch.tensor(), or memory that numpy owns."""
    if name == "lift_fresh":
        return result.untyped_storage().resizable()
    return not any(shares(result, tensor) for tensor in inputs)


def run(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
    """A model whose parameters take no memory may still have real buffers and masks."""
    if any(tensor.is_meta for tensor in inputs) and not all(tensor.is_meta for tensor in inputs):
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    if func is torch.ops.aten.batch_norm.default and args[0].is_meta:
        return torch.empty_like(args[0])  # PyTorch's own way to this shape takes a third of a DenseNet's trace.
    return func(*args, **kwargs)
