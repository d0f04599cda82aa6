"""Replaces operators that PyTorch's exporter lacks or gets wrong, and those that are slow in onnxruntime."""

from math import pi
from typing import Any

import torch
from torch import Tensor

from rfcli.stream.live.rewrites import Rewrite


def _moved(self: Tensor, source: Any, destination: Any) -> Tensor:
    """The exporter takes no negative dimensions in `movedim`."""
    numbered = torch.empty(list(range(self.dim())), device="meta")
    return self.permute(numbered.movedim(source, destination).shape)


def _angle(self: Tensor, other: Tensor) -> Tensor:
    """The exporter's `atan2` is NaN at the origin, and wrong on the axes."""
    is_origin = (self == 0) & (other == 0)
    steep = torch.atan(self / torch.where(other == 0, is_origin.to(other.dtype), other))
    return torch.where(other < 0, torch.where(self < 0, steep - pi, steep + pi), steep)


def _grouped_attention(query: Tensor, key: Tensor, value: Tensor, **args: Any) -> Tensor | None:
    """Written out, the heads of a group can share their keys, and a cache that grows needs no known size."""
    if args["is_causal"] or args["dropout_p"]:
        return None
    mask, groups = args["attn_mask"], key.shape[-3] if args["enable_gqa"] else None
    query = query * (query.shape[-1] ** -0.5 if args["scale"] is None else args["scale"])

    def product(left: Tensor, right: Tensor) -> Tensor:
        if groups is None:
            return left @ right
        rows = (*query.shape[:-3], groups, query.shape[-3] // groups * query.shape[-2], -1)
        return (left.reshape(rows) @ right).reshape(*query.shape[:-1], -1)

    scores = product(query, key.transpose(-1, -2))
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return product(scores.softmax(-1), value)


FOR_ONNX: dict[str, Rewrite] = {
    "movedim": _moved,
    "atan2": _angle,
    "scaled_dot_product_attention": _grouped_attention,
    "_to_copy": lambda self, dtype, **args: self.to(dtype or self.dtype),
    "detach": lambda self: self,
    "alias": lambda self: self,
}
