"""Describes an operator call, apart from what its results depend on: its cost, and the kind of work that it does.

Each rule here is a pure function of the call. An operator without one gets the default `Description`.
"""

import re
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, expand_names
from rfcli.frontends.pytorch.trace.ops.interpolation import RESIZES, SCALES
from rfcli.model.operators import tensors_in


class Description(NamedTuple):
    """Each field is explained where it goes, in `Operation`."""

    macs: int = 0
    held: int = 0
    learned: bool = False
    is_body: bool = False
    adaptive: bool = False
    sized: bool = False
    pads_with_zeros: bool = False
    type: str | None = None
    """The layer's type, where the arguments decide it."""


Describer = Callable[[OperatorCall, Mapping[str, Any]], Description]
DESCRIBERS: dict[str, Describer] = {}
"""By ATen name. Each gets the call, and its arguments by name."""


def description_of(call: OperatorCall) -> Description:
    is_pytorchs = call.func is not None and call.func.namespace == "aten"
    name = call.func.overloadpacket.__name__.removesuffix("_") if is_pytorchs else ""
    return DESCRIBERS[name](call, call.arguments) if name in DESCRIBERS else Description()


def _describes(names: str) -> Callable[[Describer], Describer]:
    def register(describer: Describer) -> Describer:
        DESCRIBERS.update(dict.fromkeys(expand_names(names), describer))
        return describer

    return register


def _varies_along(call: OperatorCall, tensor: Tensor, dim: int) -> bool:
    """Whether the tensor's elements along this dimension depend on different positions."""
    return call.is_traced(tensor) and call.dep_maps.get(tensor).varies_along(dim)


def _numbers_in(*tensors: Tensor) -> int:
    return sum(tensor.numel() * (2 if tensor.is_complex() else 1) for tensor in tensors)


def _product(call: OperatorCall, macs: int, left: Tensor, right: Tensor) -> Description:
    """A product of two signals is attention written out, which keeps its right factor."""
    are_signals = all(call.is_traced(factor) and call.dep_maps.get(factor).terms for factor in (left, right))
    return Description(macs, _numbers_in(right) if are_signals else 0, learned=call.operation.weighted or are_signals)


@_describes("conv{n}d conv_transpose{n}d convolution _convolution")
def _convolution(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    signal, is_transposed = args["input"], args.get("transposed") or "transpose" in call.func.__name__
    positions = signal.numel() if is_transposed else prod(call.shape)
    macs = positions * prod(args["weight"].shape[1:])
    return Description(macs, _numbers_in(signal), learned=True, type="conv_transpose" if is_transposed else None)


@_describes("istft")
def _inverse_stft(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    return Description(held=_numbers_in(args["self"]))


@_describes("matmul mm bmm mv dot vdot addmm baddbmm addmv")
def _matrix_product(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    left, right = tensors_in(value for name, value in args.items() if name not in call.outs)[-2:]
    return _product(call, prod(call.shape) * left.shape[-1], left, right)


@_describes("linear")
def _linear(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    return _product(call, prod(call.shape) * args["input"].shape[-1], args["input"], args["weight"])


@_describes("einsum")
def _einsum(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    subscripts, factors = re.split(",|->", args["equation"].replace(" ", "")), args["tensors"]
    sizes = {
        letter: size for letters, factor in zip(subscripts, factors) for letter, size in zip(letters, factor.shape)
    }
    return _product(call, prod(sizes.values()), factors[0], factors[-1])


@_describes("bilinear")
def _bilinear(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    return Description(prod(call.shape[:-1]) * args["weight"].numel(), learned=True)


@_describes("_grouped_mm")
def _grouped_product(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    rows, matrices = args["self"], args["mat2"]
    splits_the_sum = rows.dim() == matrices.dim() == 2
    results = rows.shape[0] * matrices.shape[-1] if splits_the_sum else prod(call.shape)
    return Description(results * rows.shape[-1], learned=True)


@_describes("scaled_dot_product_attention")
def _attention(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    query, key, value = args["query"], args["key"], args["value"]
    macs = prod(call.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    # A few queries that read a whole axis are a way to pool it.
    pools = _varies_along(call, key, -2) and not _varies_along(call, query, -2)
    is_body = min(query.shape[-2], key.shape[-2]) > 1 and not pools
    return Description(macs, _numbers_in(key, value), learned=True, is_body=is_body)


@_describes("lstm gru rnn_tanh rnn_relu")
def _recurrence(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    """A packed sequence counts as if it were padded."""
    if "batch_sizes" in args:
        signal, dim, steps, rows = args["data"], 0, len(args["batch_sizes"]), int(args["batch_sizes"][0])
    else:
        signal, dim = args["input"], int(args["batch_first"])
        steps, rows = signal.shape[dim], signal.shape[1 - dim]
    weights = sum(weight.numel() for weight in args["params"] if weight.dim() == 2)
    is_body = steps > 1 and not _varies_along(call, signal, dim)
    return Description(steps * rows * weights, _numbers_in(*tensors_in([args["hx"]])), learned=True, is_body=is_body)


@_describes("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    return Description(call.shape[0] * (args["w_ih"].numel() + args["w_hh"].numel()), learned=True)


@_describes("linalg_solve_triangular triangular_solve")
def _triangular_system(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    matrix = args.get("A", args["self"])
    return Description(prod(call.shape) * matrix.shape[-1] // 2, learned=True)


@_describes("adaptive_avg_pool{n}d adaptive_max_pool{n}d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    return Description(adaptive=True, sized=True)


@_describes(RESIZES)
def _resize(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    return Description(sized=not any(args.get("scale_factors") or map(args.get, SCALES)))


@_describes("pad constant_pad_nd")
def _pad(call: OperatorCall, args: Mapping[str, Any]) -> Description:
    return Description(pads_with_zeros=args.get("mode", "constant") == "constant" and not args["value"])
