"""Checks the types of the Python API's arguments, so that a wrong one is named before any work starts."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from decimal import Decimal
from functools import wraps
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from rfcli.errors import RfcliError, suggest

P = ParamSpec("P")
T = TypeVar("T")
Test = Callable[[Any], bool]


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_whole(value) and value > 0


def _is_amount(value: object) -> bool:
    return isinstance(value, str | Real | Decimal) and not isinstance(value, bool)


def _is_dtype(value: object) -> bool:
    libraries = filter(None, map(sys.modules.get, ("torch", "numpy")))
    return _is_text(value) or any(isinstance(value, library.dtype) for library in libraries)


def _list_of(test: Test) -> Test:
    return lambda value: (
        isinstance(value, Sequence | Set) and not isinstance(value, str | bytes) and all(map(test, value))
    )


def _dict_of(test: Test) -> Test:
    return lambda value: (
        all(_is_text(key) and test(value[key]) for key in value) if isinstance(value, Mapping) else value == []
    )


def _by_input(test: Test) -> Test:
    return lambda value: test(value) or _list_of(test)(value) or _dict_of(test)(value)


_KINDS: dict[str, tuple[Test, str]] = {
    "layout": (_by_input(_is_text), 'letters such as "NTC", or a list or a dict of those'),
    "dtype": (_by_input(_is_dtype), "a torch.dtype or its name, or a list or a dict of those"),
    "args call_args against_args against_call_args": (_dict_of(lambda value: True), "a dict of arguments by name"),
    "pick": (lambda value: _is_text(value) or _is_whole(value), "a key or an index"),
    "layer from_layer method": (_is_text, "a string"),
    "rate max_latency chunk": (_is_amount, "a number, or a string with a unit"),
    "spacing target object_size max_rf": (
        lambda value: _is_amount(value) or _list_of(_is_amount)(value),
        "a number, or a string with a unit, or one of those for each axis",
    ),
    "max_lookahead lookahead horizon": (_by_input(_is_amount), "a length, or a list or a dict of lengths"),
    "causal blind_spot no_holes": (lambda value: isinstance(value, bool) or value in (0, 1), "True or False"),
    "min_length max_length": (_is_count, "a whole number from 1 up, such as 4096"),
    "segments": (_list_of(_is_count), "whole numbers from 1 up, such as [20, 12, 32]"),
    "ignore": (_dict_of(lambda value: _is_text(value) or _list_of(_is_text)(value)), "a dict of layer names by rule"),
}
"""A test and its description, by the names of the arguments. The others are checked as they are parsed."""
_KIND_OF = {name: kind for names, kind in _KINDS.items() for name in names.split()}


def with_checked_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function raise `RfcliError` for an argument that it does not take, or that has the wrong type."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            stray = next((name for name in kwargs if name not in signature.parameters), "")
            raise RfcliError(f"{function.__name__}: {error}.{suggest(stray, signature.parameters, 1)}") from None
        for name in (name for name, value in kwargs.items() if name in _KIND_OF and value is not None):
            kwargs[name] = value = _plain(kwargs[name])
            is_right, expected = _KIND_OF[name]
            if not is_right(value):
                raise RfcliError(f"{name}: expected {expected}, got {value!r}")
        return function(*args, **kwargs)

    return checked


def _plain(value: Any) -> Any:
    """Turns numbers and arrays of numpy or PyTorch into Python's own, which a JSON report can hold."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
