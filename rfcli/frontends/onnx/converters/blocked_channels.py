"""The NCHWc operators, which onnxruntime's highest level of optimisation writes for the CPU that it runs on.

Their tensors have the shape (N, C, H, W), but hold their elements in the order (N, C / c, H, W, c). The size c of a
block of channels is that of the CPU's vectors.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import parser
from torch import Tensor

from rfcli.frontends.onnx.converters.fused import fused_conv
from rfcli.frontends.onnx.converters.interpolation import resize
from rfcli.frontends.onnx.converters.table import CONVERTERS, converter, with_attributes_of
from rfcli.frontends.onnx.converters.windows import average_pool, max_pool

_REORDERING = """
<ir_version: 8, opset_import: ["": 13, "com.microsoft.nchwc": 1]>
reordering (float[1, 4, 1, 1] x) => (float[1, c, 1, 1] y) { y = com.microsoft.nchwc.ReorderInput(x) }
"""


@cache
def _block_size() -> int:
    """Asks onnxruntime, which pads a few channels to one block."""
    model = parser.parse_model(_REORDERING).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])


def _blocked(x: Tensor) -> Tensor:
    return torch.unflatten(x, 1, (-1, _block_size())).movedim(2, -1).reshape(x.shape)


def _plain(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1, *x.shape[2:], _block_size()).movedim(-1, 2).flatten(1, 2)


@converter("com.microsoft.nchwc.ReorderInput")
def reordered_input(x: Tensor, *, channels_last: int = 0) -> Tensor:
    x = x.movedim(-1, 1) if channels_last else x
    return _blocked(F.pad(x, (0, 0) * (x.dim() - 2) + (0, -x.shape[1] % _block_size())))


@converter("com.microsoft.nchwc.ReorderOutput")
def reordered_output(x: Tensor, *, channels: int, channels_last: int = 0) -> Tensor:
    x = _plain(x)[:, :channels]
    return x.movedim(1, -1) if channels_last else x


@converter("com.microsoft.nchwc.Conv", 1, 2, like="Conv")
@with_attributes_of(fused_conv)
def blocked_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, skip: Tensor | None = None, **attributes: Any
) -> Tensor:
    block, (outputs, inputs, *kernel) = _block_size(), weight.shape
    # A kernel has blocks of output channels, and of input channels too unless it reads too few of those.
    inner = block if inputs >= block else 1
    parts = weight.reshape(outputs // block, inputs // inner, *kernel, inner, block)
    weight = parts.movedim(-1, 1).movedim(-1, 3).reshape(weight.shape)
    x = _plain(x) if x.shape[1] >= block else x
    return _blocked(fused_conv(x, weight, bias, None if skip is None else _plain(skip), **attributes))


def _blocked_pool(pool: Callable[..., Sequence[Tensor]]) -> Callable[..., Tensor]:
    return with_attributes_of(pool)(lambda x, **attributes: _blocked(pool(_plain(x), **attributes)[0]))


converter("com.microsoft.nchwc.MaxPool")(_blocked_pool(max_pool))
converter("com.microsoft.nchwc.AveragePool")(_blocked_pool(average_pool))
converter("com.microsoft.nchwc.GlobalMaxPool")(lambda x: CONVERTERS["GlobalMaxPool"].function(_plain(x)))
converter("com.microsoft.nchwc.GlobalAveragePool")(lambda x: CONVERTERS["GlobalAveragePool"].function(_plain(x)))


@converter("com.microsoft.nchwc.Upsample")
def blocked_upsample(
    x: Tensor, *, scales: Sequence[int], coordinate_transformation_mode: str = "asymmetric", mode: str = "nearest"
) -> Tensor:
    factors, grid = torch.tensor(scales, dtype=torch.float32), coordinate_transformation_mode
    return _blocked(
        resize(_plain(x), None, factors, mode=mode, coordinate_transformation_mode=grid, nearest_mode="floor", opset=11)
    )
