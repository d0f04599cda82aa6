"""The convolutions, products, norms and activations that onnxruntime's optimiser fuses."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.arithmetic import gemm
from rfcli.frontends.onnx.converters.quantization import dequantized
from rfcli.frontends.onnx.converters.reductions import rms_norm
from rfcli.frontends.onnx.converters.table import CONVERTERS, converter, require, with_attributes_of
from rfcli.frontends.onnx.converters.windows import conv

_ACTIVATIONS = {
    *("Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish"),
    *("Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"),
}


def activated(x: Tensor, activation: str, *parameters: float, **named: float) -> Tensor:
    """Applies the standard operator of this name, if a name is given."""
    require(not activation or activation in _ACTIVATIONS, f"the activation {activation}")
    return CONVERTERS[activation].function(x, *parameters, **named) if activation else x


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@converter("com.microsoft.FusedConv", 1, 2, like="Conv")
@with_attributes_of(conv)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    return activated(_biased(conv(x, weight, bias, **attributes), skip), activation, *activation_params)


@converter("com.microsoft.FusedGemm", 0, 1, 2, like="Gemm")
@with_attributes_of(gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    named = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in named.items() if value is not None}
    return activated(gemm(a, b, c, **attributes), activation, **given)


@converter("com.microsoft.FusedMatMul", 0, 1, like="MatMul")
@converter("com.microsoft.TransposeMatMul", 0, 1, like="MatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
        x = x.movedim(0, -2) if has_rows_first else x
        return x.mT if is_transposed and x.dim() > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


converter("com.microsoft.Gelu")(lambda x: F.gelu(x))
converter("com.microsoft.BiasGelu", 1)(lambda x, bias: F.gelu(x + bias))
converter("com.microsoft.FastGelu", 1)(lambda x, bias=None: F.gelu(_biased(x, bias), approximate="tanh"))
converter("com.microsoft.QuickGelu")(lambda x, *, alpha=1.702: x * torch.sigmoid(alpha * x))
converter("SimplifiedLayerNormalization", 1)(rms_norm)


def _with_its_input(normalised: Tensor, summed: Tensor) -> Sequence[Tensor | None]:
    """Returns the outputs of a norm with a skip connection. The two statistics in between serve only training."""
    return normalised, None, None, summed


@converter("com.microsoft.SkipLayerNormalization", 1, 2, 3, 4)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Tensor | None]:
    summed = _biased(x + skip, bias)
    return _with_its_input(F.layer_norm(summed, scale.shape, scale, shift, epsilon), summed)


@converter("com.microsoft.SkipSimplifiedLayerNormalization", 1, 2, 3)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Sequence[Tensor | None]:
    summed = _biased(x + skip, bias)
    return _with_its_input(rms_norm(summed, scale, epsilon=epsilon), summed)


@converter("com.microsoft.EmbedLayerNormalization", 2, 3, 4, 5, 6, like="Gather")
def embedded(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Tensor]:
    """Returns the normalised embeddings, the number of real tokens in each row, and the embeddings before the norm."""
    positions = torch.arange(tokens.shape[1]) if positions is None else positions
    summed = F.embedding(tokens, token_table) + F.embedding(positions, position_table)
    if segments is not None and segment_table is not None:
        summed = summed + F.embedding(segments, segment_table)
    lengths = torch.zeros(len(tokens)) if mask is None else (mask == 1).sum(1)
    return F.layer_norm(summed, scale.shape, scale, shift, epsilon), lengths.int(), summed


@converter("com.microsoft.QEmbedLayerNormalization", 2, 3, 4, 5, 6, like="Gather", is_quantized=True)
def embedded_by_quantized_tables(
    tokens: Tensor, segments: Tensor | None, *inputs: Any, epsilon: float = 1e-12
) -> Sequence[Tensor]:
    """`inputs` has three tables, the norm's two weights, the mask, and a scale and a zero point for each weight."""
    quantized, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    weights: list[Any] = [None if each[0] is None else dequantized(*each) for each in zip(quantized, scales, zeros)]
    return embedded(tokens, segments, *weights, mask=mask, epsilon=epsilon)[:2]  # type: ignore[misc]
