"""A proxy for the number that `.item()` returns, so that merely comparing or printing it is no graph break."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_CONVERSIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (int, float, complex, hash, abs, round, divmod)},
    **{function.__name__: function for function in (math.floor, math.ceil, math.trunc)},
    **{name: getattr(operator, name) for name in ("index", "neg", "pos", "invert")},
}


class ItemProxy:
    """A proxy for `tensor.item()`. Comparisons run on the tensor, as branch conditions; other uses read the number."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.clone().reshape(())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self._tensor.is_floating_point() else int

    def number(self) -> Any:
        return torch.ops.aten.item(self._tensor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.number(), name)

    def __bool__(self) -> bool:
        return bool(self._tensor)

    def __format__(self, form: str) -> str:
        return format(self._tensor, form)

    def __repr__(self) -> str:
        return format(self._tensor)


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[ItemProxy, Any], Any]:
    def method(self: ItemProxy, other: Any) -> Any:
        if isinstance(other, int | float):
            return bool(compare(self._tensor, getattr(other, "_tensor", other)))
        return compare(self.number(), other)

    return method


def _computing(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *rest: function(*rest, self.number()) if reflected else function(self.number(), *rest)


for _name in _COMPARISONS:
    setattr(ItemProxy, f"__{_name}__", _comparing(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(ItemProxy, f"__{_name}__", _computing(getattr(operator, f"__{_name}__")))
    setattr(ItemProxy, f"__r{_name}__", _computing(getattr(operator, f"__{_name}__"), reflected=True))
for _name, _function in _CONVERSIONS.items():
    setattr(ItemProxy, f"__{_name}__", _computing(_function))
