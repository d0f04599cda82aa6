"""The table of converters, and what they share.

A converter takes the operator's inputs by position and its attributes by name. A node with an attribute that its
converter does not name is unknown. A converter may also name `opset`, and `outputs` for the number of the node's
outputs. An operator of onnxruntime's own goes by its domain and its name, such as `com.microsoft.FusedConv`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar, get_args

import torch
from onnx import TensorProto
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Ints = Tensor | Sequence[int] | None
"""A list of integers as an attribute or as a tensor, since many attributes became inputs in later opsets."""

DTYPES: dict[int, torch.dtype] = {
    getattr(TensorProto, name.upper()): getattr(torch, name)
    for name in ("float", "double", "float16", "bfloat16", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16")
}


class Unsupported(Exception):
    """The converter does not cover this use of its operator."""

    def reason(self, operator: str) -> str:
        return f"its rule for the ONNX operator {operator} does not cover {self}"


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    weights: tuple[int, ...] = ()
    """The positions of the inputs at which a constant counts as a learned weight, unless it is a mask."""
    like: str | None = None
    """The standard operator whose work it does on its first input, such as Conv for a fused convolution."""
    is_quantized: bool = False
    """Whether its weights are quantized. Rounding makes zeros, so none of them is a mask."""
    is_approximate: bool = False
    """Whether onnxruntime may round values to 8 bits on the way, so that the two agree only roughly."""
    lengths: int | None = None
    """The position of an input that says where each row's padding starts. If masks alone give it, it comes as None."""

    @cached_property
    def _names(self) -> set[str]:
        return set(inspect.signature(self.function).parameters)

    def bound(self, attributes: Mapping[str, Any], opset: int, outputs: int) -> Callable[..., Any]:
        """Returns the function with a node's attributes bound. Raises `Unsupported` for one that it does not name."""
        for name in (name for name in attributes if name not in self._names):
            raise Unsupported(f"the attribute `{name}`")
        extras = {name: value for name, value in (("opset", opset), ("outputs", outputs)) if name in self._names}
        return partial(self.function, **{**extras, **attributes})  # QLinearSoftmax states its own opset.

    def require_inputs(self, names: Sequence[str]) -> None:
        """Raises `Unsupported` if a node has an input past those that the function takes."""
        parameters = inspect.signature(self.function).parameters.values()
        if all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
            taken = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters)
            require(not any(names[taken:]), f"more than {taken} inputs")


CONVERTERS: dict[str, Converter] = {}


def converter(name: str, *weights: int, **traits: Any) -> Callable[[F], F]:
    """Registers a function as the converter of an ONNX operator. The other arguments are as in `Converter`."""

    def register(function: F) -> F:
        assert name not in CONVERTERS, f"two converters for {name}"
        CONVERTERS[name] = Converter(function, weights, **traits)
        return function

    return register


def with_attributes_of(standard: Callable[..., Any]) -> Callable[[F], F]:
    """Lets a converter's `**attributes` be those of another converter: its parameters that are no tensors."""

    def extend(function: F) -> F:
        own = [each for each in inspect.signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
        others = [
            each.replace(kind=each.KEYWORD_ONLY)
            for each in inspect.signature(standard).parameters.values()
            if Tensor not in (each.annotation, *get_args(each.annotation))
        ]
        vars(function)["__signature__"] = inspect.Signature([*own, *others])
        return function

    return extend


def ints(value: Ints) -> list[int]:
    return [] if value is None else value.flatten().tolist() if isinstance(value, Tensor) else list(value)


def dtype_of(code: int) -> torch.dtype:
    if code not in DTYPES:
        raise Unsupported(f"the element type {TensorProto.DataType.Name(code)}")
    return DTYPES[code]


def require(holds: object, what: str) -> None:
    """Raises `Unsupported` unless the condition holds. `what` names the case that is not covered."""
    if not holds:
        raise Unsupported(what)


def along(values: Tensor, dim: int, rank: int) -> Tensor:
    """Reshapes a vector to lie along one dimension, so that it broadcasts to a tensor of this rank."""
    return values.reshape([-1 if other == dim % rank else 1 for other in range(rank)])
