"""Finds the line of the user's code behind an operation, a module or an error."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

import rfcli
from rfcli.errors import Place
from rfcli.model.operators import MODULE_CALL

Line = tuple[str, int]
"""A file and the number of a line in it."""
Site = tuple[tuple[CodeType, int], ...]
BUILT_AT: WeakKeyDictionary[nn.Module, Place] = WeakKeyDictionary()
_RFCLI = str(Path(rfcli.__file__).parent) + os.sep
_FRAMEWORK_PREFIXES = (_RFCLI, str(Path(torch.__file__).parent) + os.sep, "<")
_STANDARD_LIBRARY = str(Path(os.__file__).parent) + os.sep


def call_user(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function, and so marks the top of the user's code on the stack."""
    return function(*args, **kwargs)


# CPython keeps frames in blocks of 16 kB. A call that needs a new block maps it, and unmaps it on return, so hooks that
# happen to run at that depth take twice as long. A frame this large gets a block with room for all the calls below it.
call_user.__code__ = call_user.__code__.replace(co_stacksize=1 << 15)


def current_place() -> Place | None:
    """Returns the innermost running line of the user's code, or else of a library other than torch."""
    users, in_library = current_lines()
    return Place(shown(users[0]), users[1]) if users else in_library and Place(*in_library)


def current_lines() -> tuple[Line | None, Line | None]:
    """Returns the innermost running line of the user's code, and the innermost one of a library that it has called."""
    frame: FrameType | None = sys._getframe(1)
    in_library, here = None, globals()
    while frame and not ((namespace := frame.f_globals) is here and frame.f_code is call_user.__code__):
        # Asking a frame for its code is an audit event, and so is slow.
        is_users = _is_users(namespace.get("__file__") or frame.f_code.co_filename)
        if is_users or (is_users is False and in_library is None):
            if is_users := _is_users(file := frame.f_code.co_filename):
                return (file, frame.f_lineno), in_library
            in_library = in_library or (None if is_users is None else (file, frame.f_lineno))
        frame = frame.f_back
    return None, in_library


def current_site(*, within_the_module: bool = False) -> Site:
    """Returns the call stack without rfcli's frames. The same line is another site if it has another caller.

    `within_the_module` leaves out the callers of the innermost running module.
    """
    site, top = [], MODULE_CALL if within_the_module else None
    frame: FrameType | None = sys._getframe()
    while frame and (code := frame.f_code) is not call_user.__code__ and code is not top:
        if not code.co_filename.startswith(_RFCLI):
            site.append((code, frame.f_lasti))
        frame = frame.f_back
    return tuple(site)


def place_of(error: BaseException) -> Place | None:
    """Returns the innermost line of the user's code in the traceback, or else of a library other than torch."""
    if isinstance(error, SyntaxError) and error.filename:
        return Place(shown(error.filename), error.lineno)
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)][::-1]
    users_places = (Place(shown(file), line) for file, line in lines if _is_users(file))
    return next(users_places, None) or next(
        (Place(file, line) for file, line in lines if _is_users(file) is False), None
    )


def first_line(error: BaseException) -> str:
    """Returns the error's type and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


@cache
def _is_users(file: str) -> bool | None:
    """Returns True for a file of the user's, False for a library's, and None for one of PyTorch, rfcli or Python."""
    is_framework = file.startswith(_FRAMEWORK_PREFIXES) or (
        file.startswith(_STANDARD_LIBRARY) and not is_installed(file)
    )
    return None if is_framework else not is_installed(file)


def package_name(module: object) -> str:
    """Returns the top-level package of a module's name. A name of None gives "None"."""
    return str(module).partition(".")[0]


def is_users_file(file: str) -> bool:
    return _is_users(file) is True


def is_model_code(frame: FrameType) -> bool:
    """Whether the frame runs the user's code or a library's, and not that of PyTorch, rfcli or Python."""
    return _is_users(frame.f_code.co_filename) is not None


def is_rfclis_file(file: str) -> bool:
    return file.startswith(_RFCLI)


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def shown(file: str) -> str:
    """Returns a path for display: relative to the working directory, if it lies inside that."""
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
