"""The random operators. Their numbers differ from onnxruntime's, but not what those depend on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rfcli.frontends.onnx.converters.table import converter, dtype_of, require
from rfcli.frontends.onnx.fixed_draws import OLDEST_OPSET_WITH_FIXED_DRAWS


def _typed(drawn: Tensor, dtype: int | None, default: torch.dtype, opset: int) -> Tensor:
    require(opset >= OLDEST_OPSET_WITH_FIXED_DRAWS, f"opset {opset}")  # The cross-check could not repeat a run.
    return drawn.to(default if dtype is None else dtype_of(dtype))


@converter("RandomNormal")
@converter("RandomNormalLike")
def normal(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float = 0,
    opset: int,
) -> Tensor:
    like = torch.empty(shape, dtype=torch.float32) if like is None else like
    return _typed(torch.randn(like.shape) * scale + mean, dtype, like.dtype, opset)


@converter("RandomUniform")
@converter("RandomUniformLike")
def uniform(
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    high: float = 1,
    low: float = 0,
    seed: float = 0,
    opset: int,
) -> Tensor:
    like = torch.empty(shape, dtype=torch.float32) if like is None else like
    return _typed(torch.rand(like.shape) * (high - low) + low, dtype, like.dtype, opset)


@converter("Bernoulli")
def bernoulli(chances: Tensor, *, dtype: int | None = None, seed: float = 0, opset: int) -> Tensor:
    return _typed(torch.rand(chances.shape) < chances, dtype, chances.dtype, opset)


@converter("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: int | None = None, sample_size: int = 1, seed: float = 0, opset: int
) -> Tensor:
    return _typed(torch.multinomial(logits.softmax(-1), sample_size, replacement=True), dtype, torch.int32, opset)
