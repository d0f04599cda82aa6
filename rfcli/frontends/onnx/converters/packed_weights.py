"""Operators whose weights are quantized in blocks, with several numbers in each byte."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.indices import looked_up
from rfcli.frontends.onnx.converters.quantization import dequantized
from rfcli.frontends.onnx.converters.table import converter, require


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Splits each byte along the last dimension into numbers of this many bits, the lowest first.

    >>> _unpacked(torch.tensor([0x21, 0x43], dtype=torch.uint8), 4).tolist()
    [1, 2, 3, 4]
    """
    require(bits in (2, 4, 8), f"numbers of {bits} bits")
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


def _restored(packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block_size: int) -> Tensor:
    """Dequantizes bytes in blocks along the last dimension. The zero point is by default the middle of the range."""
    if zeros is None:
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
    elif zeros.dtype == torch.uint8:
        zeros = _unpacked(zeros, bits)[..., : scales.shape[-1]]
    return dequantized(_unpacked(packed, bits), scales, zeros, -1, block_size)


@converter("com.microsoft.MatMulNBits", 1, 2, 5, like="MatMul", is_quantized=True, is_approximate=True)
def product_with_few_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    """At the lowest accuracy onnxruntime quantizes `x` too, but each step by itself, so that no steps mix."""
    require(groups is None and not weight_prepacked, "reordered groups, or weights that are packed for a GPU")
    zeros = None if zeros is None else zeros.reshape(N, -1)
    weight = _restored(packed.reshape(N, -1), scales.reshape(N, -1), zeros, bits, block_size)
    return F.linear(x, weight[:, :K], bias)


@converter("com.microsoft.GatherBlockQuantized", 0, 2, like="Gather", is_quantized=True)
def looked_up_in_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    require(not table.is_floating_point(), "a table of floats")
    if table.dtype == torch.uint8:
        require(quantize_axis % table.dim() == table.dim() - 1, "bytes that are packed along another axis")
        return looked_up(_restored(table, scales, zeros, bits, block_size), indices, gather_axis)
    return looked_up(dequantized(table, scales, zeros, quantize_axis, block_size), indices, gather_axis)
