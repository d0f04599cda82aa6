"""Converters for elementwise operators and matrix products."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import converter, dtype_of, require

_SAME_NAME_IN_TORCH = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor", "IsNaN"),
    *("Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
    *("Greater", "Less", "Where"),
)
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME_IN_TORCH},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    **{f"Bitwise{name}": getattr(torch, f"bitwise_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    **{"Equal": torch.eq, "GreaterOrEqual": torch.ge, "LessOrEqual": torch.le},
    **{"HardSwish": F.hardswish, "Mish": F.mish, "Softplus": F.softplus, "Softsign": F.softsign},
}


def _without_attributes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a PyTorch function so that it has a signature, and one that names no attribute."""
    return lambda *inputs: function(*inputs)


for name, function in _PLAIN.items():
    converter(name)(_without_attributes(function))
converter("Add", 0, 1)(_without_attributes(torch.add))
converter("Sub", 0, 1)(_without_attributes(torch.sub))
converter("Mul", 0, 1)(_without_attributes(torch.mul))
converter("MatMul", 0, 1)(_without_attributes(torch.matmul))
converter("Identity")(lambda x: [x])
converter("Sum")(lambda *terms: reduce(torch.add, terms))
converter("Mean")(lambda *terms: reduce(torch.add, terms) / len(terms))
converter("Max")(lambda *terms: reduce(torch.maximum, terms))
converter("Min")(lambda *terms: reduce(torch.minimum, terms))
converter("Div", 0)(lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"))
converter("Mod")(lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b))
converter("Pow")(lambda a, b: torch.pow(a, b).to(a.dtype))
converter("PRelu", 1)(lambda x, slope: x.clamp(min=0) + slope * x.clamp(max=0))
converter("Celu")(lambda x, alpha=1.0: F.celu(x, alpha))
converter("Elu")(lambda x, alpha=1.0: F.elu(x, alpha))
converter("Selu")(lambda x, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha))
converter("Gelu")(lambda x, approximate="none": F.gelu(x, approximate=approximate))
converter("Swish")(lambda x, alpha=1.0: x * torch.sigmoid(alpha * x))
converter("LeakyRelu")(lambda x, alpha=0.01: F.leaky_relu(x, alpha))
converter("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1))
converter("ThresholdedRelu")(lambda x, alpha=1.0: F.threshold(x, alpha, 0))
converter("Shrink")(lambda x, bias=0.0, lambd=0.5: F.hardshrink(x, lambd) - bias * F.hardshrink(x, lambd).sign())
converter("Cast")(lambda x, to, saturate=1, round_mode="up": x.to(dtype_of(to)))
converter("CastLike")(lambda x, like, saturate=1, round_mode="up": x.to(like.dtype))
converter("Einsum", 0, 1, 2)(lambda *operands, equation: torch.einsum(equation, *operands))


@converter("IsInf")
def is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -torch.inf) & bool(detect_negative)) | ((x == torch.inf) & bool(detect_positive))


@converter("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@converter("Dropout")
def dropout(x: Tensor, ratio: Any = None, training: Tensor | None = None, seed: int = 0) -> tuple[Tensor, Tensor]:
    require(training is None or not training, "training mode")
    return x, torch.ones_like(x, dtype=torch.bool)


@converter("Gemm", 0, 1, 2)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    require(a.dim() == b.dim() == 2, "more than two dimensions")
    a, b = a.t() if transA else a, b.t() if transB else b
    if c is not None and alpha == beta == 1:
        return F.linear(a, b.t(), c) if c.dim() == 1 else torch.addmm(c, a, b)
    result = a @ b if alpha == 1 else alpha * (a @ b)
    return (result if c is None else result + beta * c).to(a.dtype)
