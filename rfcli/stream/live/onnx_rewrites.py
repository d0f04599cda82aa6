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
    steep = torch.atan(self / other).masked_fill((self == 0) & (other == 0), 0)
    is_left, is_below = ((part < 0) | (1 / part < 0) for part in (other, self))  # A zero has a sign too.
    return torch.where(is_left, torch.where(is_below, steep - pi, steep + pi), steep)


def _chosen(condition: Tensor, self: Any, other: Any) -> Tensor | None:
    """onnxruntime has no `Where` for flags."""
    are_flags = all(isinstance(part, Tensor) and part.dtype == torch.bool for part in (self, other))
    return (condition & self) | (~condition & other) if are_flags else None


def _written(self: Tensor, src: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    size, positions = self.shape[dim], range(self.shape[dim])[start:end:step]
    if step > 1:
        order = [size + positions.index(n) if n in positions else n for n in range(size)]
        return torch.cat([self, src], dim).index_select(dim, torch.tensor(order, device=self.device))
    parts = self.narrow(dim, 0, positions.start), src, self.narrow(dim, positions.stop, size - positions.stop)
    return torch.cat([part for part in parts if part.shape[dim]], dim)


def _written_at(self: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    dim, index = dim % self.dim(), index % self.shape[dim]
    return _written(self, src.unsqueeze(dim), dim, index, index + 1, 1)


def _rms_norm(input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    squares = (input * input).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normalised = input / (squares + (torch.finfo(input.dtype).eps if eps is None else eps)).sqrt()
    return normalised if weight is None else normalised * weight


def _running(join: Callable[[Tensor, Tensor], Tensor], *, has_indices: bool = False) -> Rewrite:
    """Returns a running operator as a few joins of shifted copies, each twice as far apart as the one before."""

    def rewrite(self: Tensor, dim: int, **args: Any) -> Any:
        size, results = self.shape[dim], self
        for shift in (1 << power for power in range((size - 1).bit_length())):
            later = join(results.narrow(dim, 0, size - shift), results.narrow(dim, shift, size - shift))
            results = torch.cat([results.narrow(dim, 0, shift), later], dim)
        if not has_indices:
            return results
        positions = torch.arange(size, device=self.device).reshape(-1, *[1] * (self.dim() - 1 - dim % self.dim()))
        return results, _running(torch.maximum)(positions * (self == results), dim)

    return rewrite


def _log_of_the_sum(self: Tensor, other: Tensor) -> Tensor:
    return torch.maximum(self, other) + (-(self - other).masked_fill(self == other, 0).abs()).exp().log1p()


def _distances(x1: Tensor, x2: Tensor) -> Tensor:
    squares = (x1 * x1).sum(-1, keepdim=True) + (x2 * x2).sum(-1).unsqueeze(-2) - 2 * x1 @ x2.transpose(-1, -2)
    return squares.clamp(min=0).sqrt()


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
    weights = scores.softmax(-1)
    if mask is not None:  # PyTorch gives zeros for a query with no key.
        weights = weights.masked_fill(scores.amax(-1, keepdim=True) == -torch.inf, 0)
    return product(weights, value)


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


def _projected_lstm(input: Tensor, hx: list[Tensor], params: list[Tensor], batch_first: bool, **args: Any) -> Any:
    """ONNX has no LSTM with `proj_size`."""
    if args["bidirectional"]:
        return None
    steps, each, last = list(input.unbind(int(batch_first))), len(params) // args["num_layers"], []
    for layer, (hidden, cell) in enumerate(zip(*hx)):
        of_input, of_hidden, *biases, projection = params[layer * each : (layer + 1) * each]
        for n, step in enumerate(steps):
            gates = F.linear(step, of_input, *biases[:1]) + F.linear(hidden, of_hidden, *biases[1:])
            enters, stays, new, leaves = gates.chunk(4, -1)
            cell = stays.sigmoid() * cell + enters.sigmoid() * new.tanh()
            steps[n] = hidden = F.linear(leaves.sigmoid() * cell.tanh(), projection)
        last.append((hidden, cell))
    return torch.stack(steps, int(batch_first)), *(torch.stack(parts) for parts in zip(*last))


def _time_first(rnn: Callable[..., Any]) -> Rewrite:
    """Takes the transposes out of an RNN, so that they can be joined with the reshapes around them."""

    def rewrite(input: Tensor, batch_first: bool, **args: Any) -> Any:
        if isinstance(args["hx"], list) and args["hx"][0].shape != args["hx"][1].shape:
            return _projected_lstm(input, batch_first=batch_first, **args)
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
    "unfold": lambda self, dimension, size, step: self.unfold(dimension % self.dim(), size, step),
    "where": _chosen,
    "slice_scatter": _written,
    "select_scatter": _written_at,
    "rms_norm": _rms_norm,
    "_euclidean_dist": _distances,
    "cumprod": _running(torch.mul),
    "logcumsumexp": _running(_log_of_the_sum),
    "logaddexp": _log_of_the_sum,
    "cummax": _running(torch.maximum, has_indices=True),
    "cummin": _running(torch.minimum, has_indices=True),
    "_cdist_forward": lambda x1, x2, p, **args: (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1),
    "log_sigmoid": lambda self: -F.softplus(-self),
    "pow": lambda self, exponent: self * self if isinstance(exponent, int | float) and exponent == 2 else None,
    "expm1": lambda self: (self / 2).tanh() * (self.exp() + 1),
    "atan2": _angle,
    "scaled_dot_product_attention": _grouped_attention,
    "_to_copy": lambda self, dtype, **args: self.to(dtype or self.dtype),
    "detach": lambda self: self,
    "alias": lambda self: self,
}
