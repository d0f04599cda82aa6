"""Convolutions and pools."""

from collections.abc import Sequence
from functools import partial
from math import ceil, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import along, converter, ints, require

Sides = list[tuple[int, int]]


def _or_ones(values: Sequence[int] | None, rank: int) -> list[int]:
    return list(values or [1] * rank)


def _spans(kernels: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(kernel - 1) * dilation + 1 for kernel, dilation in zip(kernels, dilations)]


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _sides(x: Tensor, spans: Sequence[int], strides: Sequence[int], pads: Sequence[int] | None, auto_pad: str) -> Sides:
    """Returns the padding before and after each spatial dimension."""
    if auto_pad.startswith("SAME"):
        per_dim = zip(x.shape[2:], spans, strides)
        return [
            _split_padding(max(0, (ceil(size / step) - 1) * step + span - size), auto_pad)
            for size, span, step in per_dim
        ]
    return list(zip(pads, pads[len(spans) :])) if pads and auto_pad != "VALID" else [(0, 0)] * len(spans)


def _padded(x: Tensor, sides: Sides, value: float = 0) -> Tensor:
    amounts = [side for pair in reversed(sides) for side in pair]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def _with_symmetric_padding(x: Tensor, sides: Sides) -> tuple[Tensor, list[int]]:
    """Returns `x` and the `padding` argument for PyTorch. That is symmetric, so asymmetric padding is applied here."""
    if all(before == after for before, after in sides):
        return x, [before for before, _ in sides]
    return _padded(x, sides), [0] * len(sides)


@converter("Conv", 1, 2)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = x.dim() - 2
    strides, dilations = _or_ones(strides, rank), _or_ones(dilations, rank)
    x, padding = _with_symmetric_padding(x, _sides(x, _spans(weight.shape[2:], dilations), strides, pads, auto_pad))
    result: Tensor = getattr(F, f"conv{rank}d")(x, weight, bias, strides, padding, dilations, group)
    return result


@converter("ConvTranspose", 1, 2)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank, run = x.dim() - 2, getattr(F, f"conv_transpose{x.dim() - 2}d")
    strides, dilations, extra = _or_ones(strides, rank), _or_ones(dilations, rank), output_padding or [0] * rank
    spans = _spans(weight.shape[2:], dilations)
    sides = _sides(x, spans, strides, pads, "NOTSET")
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else [size * step for size, step in zip(x.shape[2:], strides)]
        per_dim = zip(x.shape[2:], strides, spans, extra, wanted)
        surplus = [(size - 1) * step + span + more - goal for size, step, span, more, goal in per_dim]
        sides = [_split_padding(total, auto_pad) if total >= 0 else (0, total) for total in surplus]
    if all(before == after for before, after in sides):
        result: Tensor = run(x, weight, bias, strides, [before for before, _ in sides], extra, group, dilations)
        return result
    crops = [(-before, more - after) for (before, after), more in zip(sides, extra)]
    cropped = _padded(run(x, weight, None, strides, 0, 0, group, dilations), crops)
    return cropped if bias is None else torch.add(cropped, along(bias, 1, x.dim()))


def _pooled(
    kind: str,
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
    *,
    outputs: int,
) -> Sequence[Tensor]:
    rank, run = len(kernel_shape), getattr(F, f"{kind}_pool{len(kernel_shape)}d")
    strides, dilations = _or_ones(strides, rank), _or_ones(dilations, rank)
    sides = _sides(x, _spans(kernel_shape, dilations), strides, pads, auto_pad)
    is_symmetric = all(before == after <= kernel // 2 for (before, after), kernel in zip(sides, kernel_shape))
    padding = [before * is_symmetric for before, _ in sides]
    pool = partial(run, kernel_size=kernel_shape, stride=strides, padding=padding, ceil_mode=bool(ceil_mode))
    if kind == "max" and outputs > 1:
        require(is_symmetric and not storage_order, "indices with uneven padding, or by column")
        values, indices = pool(x, dilation=dilations, return_indices=True)
        planes = torch.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *(1,) * rank)
        return [values, indices + planes * prod(x.shape[2:])]
    if kind == "max":
        floats = x if x.is_floating_point() else x.float()  # PyTorch pools bytes only in small images.
        return [pool(floats if is_symmetric else _padded(floats, sides, -torch.inf), dilation=dilations).to(x.dtype)]
    require(max(dilations) == 1, "dilations")
    if is_symmetric:
        return [pool(x, count_include_pad=bool(count_include_pad))]
    share = 1 if count_include_pad else pool(_padded(torch.ones(1, 1, *x.shape[2:], dtype=x.dtype), sides))
    return [pool(_padded(x, sides)) / share]


max_pool = converter("MaxPool")(partial(_pooled, "max"))
average_pool = converter("AveragePool")(partial(_pooled, "avg"))


@converter("Col2Im")
def fold(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require(len(ints(image_shape)) == 2, "other than two axes")
    sides = _sides(x, [1, 1], [1, 1], pads, "NOTSET")
    size = [length + sum(pair) for length, pair in zip(ints(image_shape), sides)]
    whole = F.fold(x, tuple(size), tuple(ints(block_shape)), tuple(dilations or (1, 1)), 0, tuple(strides or (1, 1)))
    return _padded(whole, [(-before, -after) for before, after in sides])
