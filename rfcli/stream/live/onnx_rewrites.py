"""Replaces operators that PyTorch's exporter lacks or gets wrong, and those that are slow in onnxruntime."""

from collections.abc import Callable
from math import pi, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.stream.live.rewrites import Rewrite, along_one_axis, as_a_product
from rfcli.stream.live.rules.building import per_axis

_MANY_WEIGHTS = 1 << 15
_MOST_SLICES = 9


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


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, **args: Any) -> Any:
    """A transposed convolution is slow. Without a stride it is a plain one, with its kernel turned round."""
    axes, groups = weight.dim() - 2, args["groups"]
    stride, padding, dilation = (per_axis(args[name], axes) for name in ("stride", "padding", "dilation"))
    turned_padding = [(size - 1) * spacing - pad for size, spacing, pad in zip(weight.shape[2:], dilation, padding)]
    if not args["transposed"] or max(stride) > 1 or any(args["output_padding"]) or min(turned_padding) < 0:
        return _along_one_axis(input, weight, bias, **args)
    turned = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, 2 + axes)))
    return torch.convolution(input, turned, bias, stride, turned_padding, dilation, False, [0] * axes, groups)


def _convolved(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int, dilation: int) -> Tensor:
    """onnxruntime packs the weights of a matrix product ahead of time, which pays for the reshapes if they are many."""
    has_several_windows = weight.shape[2] > 1 and input.shape[2] - stride > (weight.shape[2] - 1) * dilation
    if weight.numel() < _MANY_WEIGHTS or has_several_windows:
        return torch.conv1d(input, weight, bias, stride, 0, dilation)
    return as_a_product(input, weight, bias, stride, dilation, most_taken=0)


_along_one_axis = along_one_axis(_convolved)


def _time_first(rnn: Callable[..., Any]) -> Rewrite:
    """Takes the transposes out of an RNN, so that they can be joined with the reshapes around them."""

    def rewrite(input: Tensor, batch_first: bool, **args: Any) -> Any:
        if not batch_first:
            return None
        steps, *state = rnn(input.transpose(0, 1), *args.values(), False)
        return steps.transpose(0, 1), *state

    return rewrite


def _patches(self: Tensor, **args: Any) -> Tensor | None:
    """Stacks shifted slices. The exporter would pick the elements one by one."""
    kernel, dilation, padding, stride = (per_axis(values, 2) for values in args.values())
    if prod(kernel) > _MOST_SLICES:
        return None
    padded = F.pad(self, [padding[1]] * 2 + [padding[0]] * 2) if any(padding) else self
    rows, columns = (
        [slice(n * spacing, size - (taps - 1 - n) * spacing, step) for n in range(taps)]
        for size, taps, spacing, step in zip(padded.shape[-2:], kernel, dilation, stride)
    )
    shifted = torch.cat([padded[..., row, column] for row in rows for column in columns], -2)
    return shifted.reshape(*self.shape[:-3], self.shape[-3] * prod(kernel), -1)


FOR_ONNX: dict[str, Rewrite] = {
    "convolution": _convolution,
    "gru": _time_first(torch.gru),
    "lstm": _time_first(torch.lstm),
    "im2col": _patches,
    "movedim": _moved,
    "atan2": _angle,
    "scaled_dot_product_attention": _grouped_attention,
    "_to_copy": lambda self, dtype, **args: self.to(dtype or self.dtype),
    "detach": lambda self: self,
    "alias": lambda self: self,
}
