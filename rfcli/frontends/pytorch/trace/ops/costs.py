"""What an operator call costs: its multiply-adds, and the numbers that a streaming version of it would keep.

Each rule here is a pure function of the call. An operator without one costs nothing.
"""

import re
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, expand_names
from rfcli.model.operators import tensors_in


class Cost(NamedTuple):
    macs: int = 0
    held: int = 0
    """The numbers that it would keep if it kept every step: see `Layer.held`."""


CostRule = Callable[[OperatorCall, Mapping[str, Any]], Cost]
COST_RULES: dict[str, CostRule] = {}
"""By ATen name. A rule gets the call, and its arguments by name."""


def cost_of(call: OperatorCall) -> Cost:
    is_pytorchs = call.func is not None and call.func.namespace == "aten"
    name = call.func.overloadpacket.__name__.removesuffix("_") if is_pytorchs else ""
    return COST_RULES[name](call, call.arguments) if name in COST_RULES else Cost()


def _cost(names: str) -> Callable[[CostRule], CostRule]:
    def register(cost_rule: CostRule) -> CostRule:
        COST_RULES.update(dict.fromkeys(expand_names(names), cost_rule))
        return cost_rule

    return register


def _numbers_in(*tensors: Tensor) -> int:
    return sum(tensor.numel() * (2 if tensor.is_complex() else 1) for tensor in tensors)


def _product(call: OperatorCall, macs: int, left: Tensor, right: Tensor) -> Cost:
    """A product of two signals is attention written out, which keeps its right factor."""
    are_signals = all(call.is_traced(factor) and call.dep_maps.get(factor).terms for factor in (left, right))
    return Cost(macs, _numbers_in(right) if are_signals else 0)


@_cost("conv{n}d conv_transpose{n}d convolution _convolution")
def _convolution(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    signal, is_transposed = args["input"], args.get("transposed") or "transpose" in call.func.__name__
    positions = signal.numel() if is_transposed else prod(call.shape)
    return Cost(positions * prod(args["weight"].shape[1:]), _numbers_in(signal))


@_cost("istft")
def _inverse_stft(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    return Cost(held=_numbers_in(args["self"]))


@_cost("matmul mm bmm mv dot vdot addmm baddbmm addmv")
def _matrix_product(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    left, right = tensors_in(value for name, value in args.items() if name not in call.outs)[-2:]
    return _product(call, prod(call.shape) * left.shape[-1], left, right)


@_cost("linear")
def _linear(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    return _product(call, prod(call.shape) * args["input"].shape[-1], args["input"], args["weight"])


@_cost("einsum")
def _einsum(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    subscripts, factors = re.split(",|->", args["equation"].replace(" ", "")), args["tensors"]
    sizes = {
        letter: size for letters, factor in zip(subscripts, factors) for letter, size in zip(letters, factor.shape)
    }
    return _product(call, prod(sizes.values()), factors[0], factors[-1])


@_cost("bilinear")
def _bilinear(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    return Cost(prod(call.shape[:-1]) * args["weight"].numel())


@_cost("_grouped_mm")
def _grouped_product(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    return Cost(prod(call.shape) * args["self"].shape[-1])


@_cost("scaled_dot_product_attention")
def _attention(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    query, key, value = args["query"], args["key"], args["value"]
    scores = prod(call.shape[:-1]) * key.shape[-2]
    return Cost(scores * (query.shape[-1] + value.shape[-1]), _numbers_in(key, value))


@_cost("lstm gru rnn_tanh rnn_relu")
def _recurrence(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    """A packed sequence counts as if it were padded."""
    sizes = args.get("batch_sizes")
    steps = prod(args["input"].shape[:2]) if sizes is None else len(sizes) * int(sizes[0])
    weights = sum(weight.numel() for weight in args["params"] if weight.dim() == 2)
    return Cost(steps * weights, _numbers_in(*tensors_in([args["hx"]])))


@_cost("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    return Cost(call.shape[0] * (args["w_ih"].numel() + args["w_hh"].numel()))


@_cost("linalg_solve_triangular triangular_solve")
def _triangular_system(call: OperatorCall, args: Mapping[str, Any]) -> Cost:
    matrix = args.get("A", args["self"])
    return Cost(prod(call.shape) * matrix.shape[-1] // 2)
