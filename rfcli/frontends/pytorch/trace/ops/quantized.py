"""Runs PyTorch's quantized operators as the floating-point ones that they stand for, so that those can be followed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.frontends.pytorch.trace.constants.propagation import Origin
from rfcli.model.operators import Invocation, map_only, tensors_in

_NAME = re.compile(
    r"(?:quantized_)?(?P<base>leaky_relu|.+?)(?:[123]d)?(?:_scalar)?(?P<relu>_relu)?(?P<dynamic>_dynamic)?(?P<half>_fp16)?"
)
_OUTPUT_GRIDS = (("output_scale", "output_zero_point"), ("Y_scale_i", "Y_zero_point_i"), ("scale", "zero_point"))
_LEVELS = 127


@dataclass(frozen=True)
class _Packed:
    """The weight and the bias in a packed argument, as floats, and the argument itself for its other settings."""

    weight: Tensor
    bias: Tensor | None
    settings: Any


def _convolution(x: Tensor, packed: _Packed, *_: Any) -> Tensor:
    settings, rank = packed.settings, x.dim() - 2
    stride, padding, dilation, extra = (
        sizes[-rank:]
        for sizes in (settings.stride(), settings.padding(), settings.dilation(), settings.output_padding())
    )
    weight = packed.weight.squeeze(2) if rank == 1 else packed.weight  # One axis is packed as the second of two.
    return torch.convolution(
        x, weight, packed.bias, stride, padding, dilation, settings.transpose(), extra, settings.groups()
    )


def _recurrence(run: Callable[..., Any]) -> Callable[..., Any]:
    def recurrent(x: Tensor, state: Any, cells: list[list[_Packed]], has_biases: bool, *options: Any) -> Any:
        parts = ("weight", "bias") if has_biases else ("weight",)
        weights = [getattr(packed, part) for cell in cells for part in parts for packed in cell]
        return run(x, state, weights, has_biases, *options[:5])

    return recurrent


def _cell(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, state, ih, hh, *biases: run(x, state, ih.weight, hh.weight, *biases)


_IN_FLOATS: dict[str, Callable[..., Any]] = {
    "conv": _convolution,
    "conv_transpose": _convolution,
    "conv2d_add": lambda x, added, packed, *_: _convolution(x, packed) + added,
    "linear": lambda x, packed, *_: F.linear(x, packed.weight, packed.bias),
    "matmul": lambda first, second, *_: first @ second,
    "add": lambda first, second, *_: first + second,
    "mul": lambda first, second, *_: first * second,
    "cat": lambda tensors, dim, *_: torch.cat(tensors, dim),
    "softmax": lambda x, dim, *_: x.softmax(dim),
    "batch_norm": lambda x, weight, bias, mean, var, eps, *_: F.batch_norm(x, mean, var, weight, bias, eps=eps),
    "layer_norm": lambda *args: F.layer_norm(*args[:5]),
    "group_norm": lambda *args: F.group_norm(*args[:5]),
    "instance_norm": lambda x, weight, bias, eps, *_: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "embedding_byte": lambda packed, indices, *_: F.embedding(indices, packed.weight),
    "hardswish": lambda x, *_: F.hardswish(x),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "elu": lambda x, _scale, _zero, alpha, *_: F.elu(x, alpha),
    "leaky_relu": lambda x, slope, *_: F.leaky_relu(x, slope),
    "prelu": lambda x, weight, *_: F.prelu(x, weight),
    "lstm": _recurrence(torch.lstm),
    "gru": _recurrence(torch.gru),
    "lstm_cell": _cell(torch.lstm_cell),
    "gru_cell": _cell(torch.gru_cell),
}
_RECURRENCES = ("quantized_lstm", "quantized_gru")
"""The quantized operators that are in the namespace `aten`."""


def is_quantized(invoked: Invocation) -> bool:
    return invoked.func.namespace == "quantized" or invoked.name in _RECURRENCES


class FloatForms:
    """Gives the quantized operators of one run their floating-point forms. Each weight is unpacked once."""

    def __init__(self, constants: ConstantPropagation) -> None:
        self.params = 0
        """The number of weights that have been unpacked. The model lists none of them among its parameters."""
        self._constants = constants
        self._unpacked: dict[int, tuple[Any, _Packed | list[_Packed]]] = {}

    def of(self, invoked: Invocation) -> Callable[[], Any] | None:
        """Returns a function that does the operator's work in floats; None if it has no such form."""
        name, named = _NAME.fullmatch(invoked.name), invoked.named
        if (
            not name
            or name["base"] not in _IN_FLOATS
            or invoked.written
            or named.get("inplace")
            or "batch_sizes" in named
        ):
            return None
        is_dynamic = bool(name["dynamic"] and not name["half"])
        if invoked.name in _RECURRENCES:
            is_dynamic = named["params"][0].__getstate__()[0][0] != "quantized_fp16"
        args = map_only(torch.ScriptObject, partial(self._weights, invoked.name), list(named.values()))
        first = invoked.inputs[0]
        grids: list[Any] = [(named[scale], named[zero]) for scale, zero in _OUTPUT_GRIDS if zero in named]
        grids += [(first.q_scale(), first.q_zero_point())] if first.is_quantized else []

        def run() -> Any:
            signal, *others = map_only(Tensor, lambda given: given.dequantize() if given.is_quantized else given, args)
            if is_dynamic:
                signal = _rounded(signal)
                others[:1] = map_only(Tensor, _rounded, others[:1])  # A recurrent state gets a scale of its own.
            result = _IN_FLOATS[name["base"]](signal, *others)
            result = result.relu() if name["relu"] else result
            return torch.quantize_per_tensor(result, grids[0][0], grids[0][1], first.dtype) if grids else result

        return run

    def _weights(self, operator: str, packed: Any) -> _Packed | list[_Packed]:
        if hash(packed) not in self._unpacked:
            self._unpacked[hash(packed)] = (
                packed,
                self._unpack(operator, packed),
            )  # Kept alive: the hash is its address.
        return self._unpacked[hash(packed)][1]

    def _unpack(self, operator: str, packed: Any) -> _Packed | list[_Packed]:
        if operator in _RECURRENCES:
            return [
                self._learned(matrix, torch.ops.quantized.linear_unpack(matrix))
                for matrix in packed.__getstate__()[0][-1]
            ]
        if operator.startswith("embedding"):
            return self._learned(packed, (torch.ops.quantized.embedding_bag_unpack(packed), None))
        return self._learned(
            packed, packed.unpack() if "conv" in operator else torch.ops.quantized.linear_unpack(packed)
        )

    def _learned(self, packed: Any, weight_and_bias: tuple[Tensor, Tensor | None]) -> _Packed:
        """Makes parameters of unpacked weights, so that one which was rounded to zero hides nothing."""
        weight, bias = map_only(Tensor, lambda given: nn.Parameter(given.dequantize().clone(), False), weight_and_bias)
        for parameter in tensors_in([weight, bias]):
            self.params += parameter.numel()
            self._constants.mark(
                parameter, Origin(variable=True, parameters=frozenset([cast(nn.Parameter, parameter)]))
            )
        return _Packed(weight, bias, packed)


def _rounded(x: Tensor) -> Tensor:
    """Quantizes dynamically: the scale comes from the whole tensor, so every element reads all the others."""
    step = x.abs().amax().clamp(min=torch.finfo(x.dtype).eps) / _LEVELS
    return (x / step).round() * step
