"""Finds the line of the user's code behind an operation, a module or an error."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

import rfcli
from rfcli.errors import Place

Site = tuple[tuple[CodeType, int], ...]
BUILT_AT: WeakKeyDictionary[nn.Module, Place] = WeakKeyDictionary()
_RFCLI = str(Path(rfcli.__file__).parent) + os.sep
_PLUMBING = (_RFCLI, str(Path(torch.__file__).parent) + os.sep, "<")
_STANDARD_LIBRARY = str(Path(os.__file__).parent) + os.sep


def call_user(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function, and so marks the top of the user's code on the stack."""
    return function(*args, **kwargs)


def current_place() -> Place | None:
    return _best(walk_stack(sys._getframe(1)), until=call_user.__code__)


def current_site() -> Site:
    """Tells apart the points that a run can be at: the same line is another site if it was called from another."""
    frames = takewhile(lambda frame: frame.f_code is not call_user.__code__, (own for own, _ in walk_stack(None)))
    return tuple((own.f_code, own.f_lasti) for own in frames if not own.f_code.co_filename.startswith(_RFCLI))


def place_of(error: BaseException) -> Place | None:
    if isinstance(error, SyntaxError) and error.filename:
        return Place(shown(error.filename), error.lineno)
    return _best(reversed(list(walk_tb(error.__traceback__))))


def _best(innermost_first: Iterable[tuple[FrameType, int]], until: CodeType | None = None) -> Place | None:
    """Picks the user's own line, or failing that one in a library other than torch."""
    in_library = None
    for frame, line in innermost_first:
        if frame.f_code is until:
            break
        if _is_plumbing(file := frame.f_code.co_filename):
            continue
        if not is_installed(file):
            return Place(shown(file), line)
        in_library = in_library or Place(file, line)
    return in_library


@cache
def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) or (file.startswith(_STANDARD_LIBRARY) and not is_installed(file))


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def shown(file: str) -> str:
    return _relative(file, os.getcwd())


@cache
def _relative(file: str, folder: str) -> str:
    return str(Path(file).relative_to(folder)) if Path(file).is_relative_to(folder) else file


@contextmanager
def noting_where_modules_are_built() -> Iterator[None]:
    """Records the line that builds each module, since that is where a stock layer's padding is written."""

    def note(module: nn.Module) -> None:
        if type(module).__hash__ is object.__hash__ and (place := current_place()):
            BUILT_AT[module] = place

    with on_each_new_module(note):
        yield


@contextmanager
def on_each_new_module(hook: Callable[[nn.Module], None]) -> Iterator[None]:
    """Calls the hook as each module starts to be built, before it has any layers."""
    plain_init = nn.Module.__init__

    def noting_init(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        plain_init(module, *args, **kwargs)
        hook(module)

    nn.Module.__init__ = noting_init  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.__init__ = plain_init  # type: ignore[method-assign]
