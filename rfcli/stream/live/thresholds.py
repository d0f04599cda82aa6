"""Finds the input lengths at which a model's Python code would do something else, without running it at them.

During a record, the sizes of tensors are numbers that remember how they were worked out, and note each comparison. With
two records, a comparison can be made again for any length, such as `x.shape[-1] // 160 > 3000`. The end of a slice, as
in `x[..., :480_000]`, is a comparison too.
"""

import math
import operator
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DEEPEST = 32
"""A deeper expression comes from a loop, and is replaced by its value."""
_LONGEST = 1 << 40


class _Expression(NamedTuple):
    function: Callable[..., Any]
    operands: tuple["_Expression | float", ...]
    depth: int


Comparisons = dict[object, list[_Expression]]
"""The comparisons that were made at each place in the code."""
_COMPARISONS: ContextVar[Comparisons | None] = ContextVar("comparisons", default=None)


class _Size(int):
    """A size, or a whole number that was worked out from one."""


class _Share(float):
    """The same for a fraction, such as a duration."""


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, _Size) else float(number) if isinstance(number, _Share) else number


def _expression(function: Callable[..., Any], *numbers: Any) -> _Expression:
    operands = tuple(getattr(number, "expression", None) or _plain(number) for number in numbers)
    return _Expression(function, operands, 1 + max(getattr(operand, "depth", 0) for operand in operands))


def _watched(number: Any, expression: _Expression | None = None) -> Any:
    if type(number) not in (int, float):
        return number
    watched = _Size(number) if isinstance(number, int) else _Share(number)
    vars(watched)["expression"] = expression if expression and expression.depth < _DEEPEST else None
    return watched


def _note(frame: FrameType, compare: Callable[..., Any], *numbers: Any) -> None:
    if (comparisons := _COMPARISONS.get()) is not None:
        comparisons[frame.f_code, frame.f_lasti].append(_expression(compare, *numbers))


def _comparison(compare: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        _note(sys._getframe(1), compare, self, other)
        return compare(_plain(self), _plain(other))

    return method


def _arithmetic(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(*numbers: Any) -> Any:
        if not all(isinstance(number, int | float) for number in numbers):
            return NotImplemented
        numbers = numbers[::-1] if is_reflected else numbers
        return _watched(function(*map(_plain, numbers)), _expression(function, *numbers))

    return method


for _kind in (_Size, _Share):
    for _name in ("lt", "le", "gt", "ge"):
        setattr(_kind, f"__{_name}__", _comparison(getattr(operator, _name)))
    for _name in ("add", "sub", "mul", "floordiv", "truediv"):
        setattr(_kind, f"__{_name}__", _arithmetic(getattr(operator, _name)))
        setattr(_kind, f"__r{_name}__", _arithmetic(getattr(operator, _name), is_reflected=True))
    for _function in (operator.neg, math.ceil, math.floor):
        setattr(_kind, f"__{_function.__name__}__", _arithmetic(_function))


class _Sizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name, frame = func(*args, **(kwargs or {})), getattr(func, "__name__", ""), sys._getframe(1)
        if isinstance(result, torch.Size):
            return torch.Size([_watched(size) for size in result])
        if name in ("size", "numel"):
            return _watched(result)
        if name in ("__getitem__", "__setitem__"):
            for size, bound in _bounds(args[0], args[1]):
                _note(frame, operator.le, size, bound if _plain(bound) >= 0 else -bound)
        elif name in ("split", "chunk") and args[1:] and isinstance(args[1], int) and len(result) == 1:
            dim = args[2] if args[2:] else (kwargs or {}).get("dim", 0)
            _note(frame, operator.le, *((args[0].shape[dim], args[1]) if name == "split" else (args[1], 1)))
        return result


def _bounds(tensor: Tensor, index: Any) -> Iterator[tuple[int, int]]:
    """Yields each size with the start or the stop of its slice, since a slice is cut to fit the tensor."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    skipped = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
    for position, part in enumerate(parts):
        for bound in (part.start, part.stop) if isinstance(part, slice) else ():
            if isinstance(bound, int):
                yield tensor.shape[position if position < skipped else position - len(parts)], bound


@contextmanager
def noting_comparisons(comparisons: Comparisons) -> Iterator[None]:
    noted: Comparisons = defaultdict(list)
    token = _COMPARISONS.set(noted)
    try:
        with _Sizes():
            yield
    finally:
        _COMPARISONS.reset(token)
        comparisons.update(noted)


def thresholds_of(comparisons: Sequence[Comparisons], lengths: Sequence[int]) -> Iterator[int]:
    """Yields the last length before each comparison turns round. They were noted in records at these lengths."""
    pairs: set[tuple[_Expression, _Expression]] = set()
    for place, first in comparisons[0].items():
        second = comparisons[1].get(place, [])
        # In a loop over time the counts differ. Its last turn is then alike in both records.
        pairs.update(zip(first, second) if len(first) == len(second) else zip(first[-1:], second[-1:]))
    for short, long in (pair for pair in pairs if pair[0] != pair[1]):
        with suppress(ArithmeticError, ValueError):  # It cannot be made at that length, or is of another form.
            if times := _first_change(short, long, _LONGEST // (lengths[1] - lengths[0])):
                yield lengths[0] + (times - 1) * (lengths[1] - lengths[0])


def _first_change(short: _Expression, long: _Expression, most: int) -> int | None:
    def has_changed(times: int) -> bool:
        return bool(_value(short, long, times) != _value(short, long, 0))

    times = next((1 << power for power in range(most.bit_length()) if has_changed(1 << power)), None)
    return times and bisect_left(range(times), True, lo=times // 2, key=has_changed)


def _value(short: "_Expression | float", long: "_Expression | float", times: int) -> Any:
    """Works an expression out for an input that is longer by `times` the difference of the records."""
    if not isinstance(short, _Expression) and not isinstance(long, _Expression):
        return short if short == long else short + times * (long - short)
    if not (isinstance(short, _Expression) and isinstance(long, _Expression)) or short.function != long.function:
        raise ValueError("the records work it out differently")
    return short.function(*(_value(*pair, times) for pair in zip(short.operands, long.operands)))
