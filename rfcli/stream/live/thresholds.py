"""Finds the input lengths at which a model's Python code would do something else, without running it at them.

During a record, the sizes of tensors are numbers that note each comparison. Two records then show which comparison
turns round at a longer input, as `x.shape[-1] > 480_000` does, or the end of `x[..., :480_000]`.
"""

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import floor
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Margins = dict[object, list[float]]
"""For each place in the code, the difference between the two sides of each comparison that was made there."""
_MARGINS: ContextVar[Margins | None] = ContextVar("margins", default=None)
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv")


def _note(frame: FrameType, margin: float) -> None:
    if (margins := _MARGINS.get()) is not None:
        margins[frame.f_code, frame.f_lasti].append(margin)


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, _Size) else float(number) if isinstance(number, _Share) else number


def _watched(number: Any) -> Any:
    return _Size(number) if type(number) is int else _Share(number) if type(number) is float else number


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        _note(sys._getframe(1), _plain(self) - _plain(other))
        return compare(_plain(self), _plain(other))

    return method


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        is_mixed = any(isinstance(other, float) for other in others)
        return _watched(getattr(float(self) if is_mixed else _plain(self), name)(*map(_plain, others)))

    return method


class _Size(int):
    """A size, or a whole number that was worked out from one."""


class _Share(float):
    """The same for a fraction, such as a duration."""


for _kind in (_Size, _Share):
    for _name in ("lt", "le", "gt", "ge"):
        setattr(_kind, f"__{_name}__", _comparison(getattr(operator, _name)))
    for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "ceil", "floor"):
        setattr(_kind, f"__{_name}__", _arithmetic(f"__{_name}__"))


class _Sizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if isinstance(result, torch.Size):
            return torch.Size([_watched(size) for size in result])
        if name in ("size", "numel"):
            return _watched(result)
        if name in ("__getitem__", "__setitem__"):
            for size, bound in _bounds(args[0], args[1]):
                _note(sys._getframe(1), size - abs(bound))
        elif name == "split" and isinstance(args[1], int) and len(result) == 1:
            dim = args[2] if args[2:] else (kwargs or {}).get("dim", 0)
            _note(sys._getframe(1), args[0].shape[dim] - _plain(args[1]))
        return result


def _bounds(tensor: Tensor, index: Any) -> Iterator[tuple[int, int]]:
    """Yields each size with the start or the stop of its slice, since a slice is cut to fit the tensor."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    skipped = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
    for position, part in enumerate(parts):
        for bound in (part.start, part.stop) if isinstance(part, slice) else ():
            if isinstance(bound, int):
                yield tensor.shape[position if position < skipped else position - len(parts)], _plain(bound)


@contextmanager
def noting_comparisons(margins: Margins) -> Iterator[None]:
    noted: Margins = defaultdict(list)
    token = _MARGINS.set(noted)
    try:
        with _Sizes():
            yield
    finally:
        _MARGINS.reset(token)
        margins.update(noted)


def thresholds_of(margins: Sequence[Margins], lengths: Sequence[int]) -> Iterator[int]:
    """Yields the last length before each comparison turns round. `margins` are those of records at these lengths."""
    for place, first in margins[0].items():
        second = margins[1].get(place, [])
        # In a loop over time the counts differ. Its first turns are then alike in both records, and so are its last.
        pairs = zip(first, second) if len(first) == len(second) else zip(first[-1:], second[-1:])
        for short, long in pairs:
            if short * long > 0 and abs(long) < abs(short):
                yield lengths[0] + floor(short / (short - long)) * (lengths[1] - lengths[0])
