"""Converters for quantization, dequantization and integer matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rfcli.frontends.onnx.converters.table import along, converter, dtype_of, require


def _broadcastable(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Reshapes scales or zero points, per tensor, axis or block, so that they broadcast to `x`."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return along(values, axis, x.dim()) if values.numel() > 1 else values.reshape(())


@converter("QuantizeLinear")
def quantized(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else torch.uint8
    require(not dtype.is_floating_point, "a floating-point result")
    steps = (x / _broadcastable(scale, x, axis, block_size)).round()
    steps = steps if zero is None else steps + _broadcastable(zero.to(steps.dtype), x, axis, block_size)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@converter("DequantizeLinear")
def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0) -> Tensor:
    steps = x.float() if zero is None else x.float() - _broadcastable(zero.float(), x, axis, block_size)
    return (steps * _broadcastable(scale, x, axis, block_size)).to(scale.dtype)


@converter("DynamicQuantizeLinear")
def quantized_by_its_range(x: Tensor) -> Sequence[Tensor]:
    least = x.min().clamp(max=0)
    scale = (x.max().clamp(min=0) - least) / 255
    scale = scale + (scale == 0)
    zero = (-least / scale).round().clamp(0, 255).to(torch.uint8)
    return quantized(x, scale, zero), scale, zero


@converter("MatMulInteger", 0, 1)
def whole_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    left = a.double() - (0 if a_zero is None else a_zero.double().reshape(-1, 1))
    return (left @ (b.double() - (0 if b_zero is None else b_zero.double()))).int()
