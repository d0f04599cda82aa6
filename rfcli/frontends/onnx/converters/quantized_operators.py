"""Operators on quantized tensors. Each dequantizes its inputs, and does the work of a standard operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.arithmetic import gemm
from rfcli.frontends.onnx.converters.quantization import dequantized, dynamically_rounded, quantized
from rfcli.frontends.onnx.converters.recurrent import recurrent
from rfcli.frontends.onnx.converters.reductions import softmax
from rfcli.frontends.onnx.converters.table import CONVERTERS, along, converter, require, with_attributes_of
from rfcli.frontends.onnx.converters.windows import average_pool, conv, max_pool


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """Takes the zero point off, in a type in which sums of products are exact."""
    if zero is None:
        return x.double()
    return x.double() - (along(zero.double(), axis, x.dim()) if zero.dim() == 1 else zero.double())


def _requantized(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    """Quantizes a result. Without a zero point, it gets the type of the input `like`."""
    return quantized(y, scale, torch.zeros((), dtype=like.dtype) if zero is None else zero)


def _with_channels_first(work: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    return work(x.movedim(-1, 1)).movedim(1, -1) if channels_last else work(x)


@converter("MatMulInteger", 0, 1, like="MatMul", is_quantized=True)
def whole_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).int()


@converter("com.microsoft.MatMulIntegerToFloat", 0, 1, 3, 6, like="MatMul", is_quantized=True)
def product_as_floats(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    # The optimiser may hand the two scales over in either order, so both scale the product.
    product = whole_product(a, b, a_zero, b_zero) * (a_scale * b_scale)
    return product if bias is None else product + bias


@converter("com.microsoft.DynamicQuantizeMatMul", 1, 2, 4, like="MatMul", is_quantized=True, is_approximate=True)
def dynamic_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    product = dynamically_rounded(a) @ (_centred(b, b_zero, -1).to(a.dtype) * b_scale)
    return product if bias is None else product + bias


@converter("QLinearMatMul", 0, 3, 4, like="MatMul", is_quantized=True)
def quantized_product(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    require(a_scale.numel() == 1, "a scale for each row")
    return quantized(whole_product(a, b, a_zero, b_zero) * (a_scale.float() * b_scale.float()), scale.float(), zero)


@converter("com.microsoft.QGemm", 0, 3, 4, 6, like="Gemm", is_quantized=True)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = _centred(a, a_zero, 0), _centred(b, b_zero, 0 if transB else 1)
    product = gemm(left, right, None if bias is None else bias.double(), transA=transA, transB=transB)
    y = product.float() * (alpha * a_scale * b_scale)
    return y if scale is None else _requantized(y, scale, zero, a)


@converter("ConvInteger", 1, like="Conv", is_quantized=True)
@with_attributes_of(conv)
def whole_conv(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **attributes).int()


@converter("com.microsoft.QLinearConv", 3, 4, 8, like="Conv", is_quantized=True)
@converter("QLinearConv", 3, 4, 8, like="Conv", is_quantized=True)
@with_attributes_of(conv)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    def work(x: Tensor) -> Tensor:
        kernel = dequantized(weight, weight_scale, weight_zero, axis=0)
        shift = None if bias is None else bias * (x_scale * weight_scale)
        return conv(dequantized(x, x_scale, x_zero), kernel, shift, **attributes)

    return quantized(_with_channels_first(work, x, channels_last), scale, zero)


def _of_one_input(work: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes the converter of a QLinear operator with one input, from the function that it computes on floats."""

    @with_attributes_of(work)
    def convert(
        x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, **attributes: Any
    ) -> Tensor:
        return _requantized(work(dequantized(x, x_scale, x_zero), **attributes), scale, zero, x)

    return convert


def _of_two_inputs(work: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def convert(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _requantized(work(dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero)), scale, zero, a)

    return convert


def _sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


def _leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@with_attributes_of(average_pool)
def _average_pool(x: Tensor, *, channels_last: int = 0, **attributes: Any) -> Tensor:
    return _with_channels_first(lambda x: average_pool(x, **attributes)[0], x, channels_last)


def _global_average_pool(x: Tensor, channels_last: int = 0) -> Tensor:
    return _with_channels_first(CONVERTERS["GlobalAveragePool"].function, x, channels_last)


# These round at other points than onnxruntime does, and sums of few whole numbers often end in a tie.
_ROUGH = {"is_quantized": True, "is_approximate": True}
converter("com.microsoft.QLinearAdd", 0, 3, **_ROUGH)(_of_two_inputs(torch.add))
converter("com.microsoft.QLinearMul", 0, 3, **_ROUGH)(_of_two_inputs(torch.mul))
converter("com.microsoft.QLinearSigmoid", **_ROUGH)(_of_one_input(_sigmoid))
converter("com.microsoft.QLinearLeakyRelu", **_ROUGH)(_of_one_input(_leaky_relu))
converter("com.microsoft.QLinearAveragePool", like="AveragePool", **_ROUGH)(_of_one_input(_average_pool))
converter("com.microsoft.QLinearGlobalAveragePool", **_ROUGH)(_of_one_input(_global_average_pool))
converter("com.microsoft.QLinearSoftmax", **_ROUGH)(_of_one_input(softmax))


@converter("com.microsoft.QLinearConcat", **_ROUGH)
def quantized_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    """`inputs` has each part, followed by its scale and its zero point."""
    return quantized(torch.cat(list(map(dequantized, inputs[::3], inputs[1::3], inputs[2::3])), axis), scale, zero)


@converter("com.microsoft.QLinearWhere", **_ROUGH)
def quantized_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    chosen = torch.where(condition, dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero))
    return quantized(chosen, scale, zero)


@converter("com.microsoft.NhwcMaxPool", like="MaxPool")
@with_attributes_of(max_pool)
def max_pool_with_channels_last(x: Tensor, **attributes: Any) -> Tensor:
    return max_pool(x.movedim(-1, 1), **attributes)[0].movedim(1, -1)


@converter("com.microsoft.DynamicQuantizeLSTM", 1, 2, 3, 8, 10, like="LSTM", **_ROUGH)
def dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    activations: Sequence[str] | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> Sequence[Tensor]:
    """The input has one scale for all its steps and rows. The state has one for all its rows, at each step."""

    def restored(weight: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        by_direction = (len(weight), 1, -1)
        return ((weight.float() - zero.reshape(by_direction)) * scale.reshape(by_direction)).mT

    weights = restored(w, w_scale, w_zero), restored(r, r_scale, r_zero)
    options: dict[str, Any] = {"activations": activations, "direction": direction, "input_forget": input_forget}
    h, c = (state if state is None else dynamically_rounded(state) for state in (h, c))
    return recurrent("lstm", dynamically_rounded(x), *weights, bias, lengths, h, c, peepholes, **options)
