"""Converters for quantization and dequantization."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rfcli.frontends.onnx.converters.table import along, converter, dtype_of, require


def _broadcastable(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Reshapes scales or zero points, per tensor, axis or block, so that they broadcast to `x`."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return along(values, axis, x.dim()) if values.numel() > 1 else values.reshape(())


@converter("com.microsoft.QuantizeLinear")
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


@converter("com.microsoft.DequantizeLinear")
@converter("DequantizeLinear")
def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0) -> Tensor:
    steps = x.float() if zero is None else x.float() - _broadcastable(zero.float(), x, axis, block_size)
    return (steps * _broadcastable(scale, x, axis, block_size)).to(scale.dtype)


@converter("DynamicQuantizeLinear")
def quantized_by_its_range(x: Tensor) -> Sequence[Tensor]:
    least, most = torch.aminmax(x)  # No other converter calls this, so the rules know dynamic quantization by it.
    least = least.clamp(max=0)
    scale = (most.clamp(min=0) - least) / 255
    scale = scale + (scale == 0)
    zero = (-least / scale).round().clamp(0, 255).to(torch.uint8)
    return quantized(x, scale, zero), scale, zero


def dynamically_rounded(x: Tensor) -> Tensor:
    """Returns `x` as an operator sees it that quantizes it by its own range."""
    steps, scale, zero = quantized_by_its_range(x)
    return dequantized(steps, scale, zero)
