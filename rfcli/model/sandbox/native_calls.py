"""Stops a forced branch before it calls compiled code whose effects rfcli does not know.

No stand-in sees what such code does. Python's profile function sees each call of a plain C function. Cython, nanobind,
cffi and ctypes make other objects, so a trace function looks at what each line names. Both slow Python down, and are
only set once a branch is forced.
"""

import ctypes
import dis
import sys
import weakref
from _thread import LockType
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from inspect import getattr_static
from types import BuiltinFunctionType, CodeType, FrameType, WrapperDescriptorType
from typing import Any

from rfcli.model.places import call_user, package_name
from rfcli.model.sandbox.context import SANDBOX, Sandbox, Stopped
from rfcli.model.sandbox.libraries import is_setting_itself_up
from rfcli.model.sandbox.stand_ins import stands_in_for

_KNOWN_PACKAGES = {
    *("torch", "torchvision", "torchaudio", "optree", "safetensors", "soundfile", "numpy", "scipy", "pandas", "rfcli"),
    *("matplotlib", "PIL", "kiwisolver", "contourpy", "fontTools", "yaml", "regex", "psutil", "pydantic_core"),
    "google",  # For protobuf.
    *sys.stdlib_module_names,
}
"""The packages that write files only through Python, or through a function that has a stand-in."""
_UNSAFE_FUNCTIONS = {
    "posix": ("_exit", "abort", "write"),
    "nt": ("_exit", "abort", "write"),
    "time": ("sleep",),
    "select": ("select", "poll", "control"),
    "_queue": ("put", "put_nowait", "get"),
    "_csv": ("writerow", "writerows"),
    "sqlite3": ("execute", "executemany", "executescript"),
    "safetensors": ("serialize_file",),
}
"""By package, the C functions that wait or have an outside effect, if they bypass their stand-in or have none."""
_SUSPECT_NAMES = {"acquire"}.union(*_UNSAFE_FUNCTIONS.values())
_WITH_STAND_INS = ("soundfile", "concurrent")
"""The packages whose calls of compiled code have already passed a stand-in."""
_COLLECTIVES = (
    *("all_", "barrier", "broadcast", "destroy", "gather"),
    *("irecv", "isend", "recv", "reduce", "scatter", "send"),
)
_C_FUNCTION: Any = ctypes.CFUNCTYPE(None).__base__


class NativeCalls:
    """Watches one thread for calls of unknown compiled code, and stops the run at the first."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._is_on, self._has_been_on = sandbox, False, False
        self._profiler, self._tracer = sys.getprofile(), sys.gettrace()

    def __enter__(self) -> "NativeCalls":
        return self

    def __exit__(self, *error: object) -> None:
        self.watch(False)
        if self._has_been_on:
            sys.settrace(self._tracer)
            if self._profiler:  # cProfile leaves an object there that is no profile function.
                sys.setprofile(self._profiler) if callable(self._profiler) else self._profiler.enable()

    def watch(self, is_on: bool) -> None:
        """Turns the watch on or off. Turning it on marks the run as forced."""
        if is_on == self._is_on:
            return
        if not self._has_been_on:
            self._has_been_on = self._sandbox.is_forced = True
            self._watch_running_frames()
        self._is_on = is_on
        sys.settrace(self._on_frame if is_on else None)
        sys.setprofile(self._on_call if is_on else None)

    def unwatched(self, work: Callable[..., object], *args: object) -> None:
        """Does some of rfcli's own work, which runs none of the model's code, without the cost of the watch."""
        if not self._is_on:
            work(*args)
            return
        self.watch(False)
        try:
            work(*args)
        finally:
            self.watch(True)

    def _watch_running_frames(self) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not call_user.__code__:
            if not _is_known(frame):
                frame.f_trace = self._on_line
            frame = frame.f_back

    def _on_frame(self, frame: FrameType, event: str, value: object) -> Any:
        module = frame.f_globals.get("__name__")
        if module == "torch.distributed.distributed_c10d" and frame.f_code.co_name.startswith(_COLLECTIVES):
            self._stop_from_trace(frame, f"torch.distributed.{frame.f_code.co_name}")
        return None if package_name(module) in _KNOWN_PACKAGES else self._on_line

    def _on_line(self, frame: FrameType, event: str, value: object) -> Any:
        if sys.getprofile() is None and self._is_on:  # Python unsets it if it raises, but a `finally` may still run.
            sys.setprofile(self._on_call)
        for names in _dotted_names(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ():
            if any(map(_is_opaque, _values_along(frame, names))):
                self._stop_from_trace(frame, ".".join(names))
        return self._on_line

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name = function.__name__
            owner: type = type(function.__self__)
            package = _package_defining(function.__module__, owner, name)
            if package in _KNOWN_PACKAGES and name not in _SUSPECT_NAMES:
                return
            is_unsafe = name in _UNSAFE_FUNCTIONS.get(package, ()) and not self._is_made_here(function.__self__)
            is_unsafe |= name == "acquire" and type(function.__self__) is LockType and not _is_known(frame)
            if (is_unsafe or package not in _KNOWN_PACKAGES) and _package_of(frame) not in _WITH_STAND_INS:
                self._stop(f"{package}.{name}")

    def _is_made_here(self, writer: object) -> bool:
        writer = getattr(writer, "connection", writer)  # A database's cursor.
        return any(writer is made for made in self._sandbox.writers)

    def _stop_from_trace(self, frame: FrameType, name: str) -> None:
        """Stops the run from a trace function. Python unsets one that raises, so a finalizer sets it again."""

        def trace_again() -> None:
            self._watch_running_frames()
            sys.settrace(self._on_frame)

        try:
            self._stop(name)
        except Stopped:
            frame.f_trace = partial(self._on_line)
            weakref.finalize(frame.f_trace, trace_again).atexit = False
            raise

    def _stop(self, name: str) -> None:
        if SANDBOX.get() and not is_setting_itself_up():
            self._sandbox.stop(f"calls {name}")


@stands_in_for("ctypes", "CDLL.__getitem__")
def _find_c_function(sandbox: Sandbox, real: Any, /, library: ctypes.CDLL, name: str) -> Any:
    return sandbox.stop(f"calls {name} in a C library") if sandbox.is_forced else real(library, name)


def _package_of(frame: FrameType) -> str:
    return package_name(frame.f_globals.get("__name__"))


def _is_known(frame: FrameType) -> bool:
    return _package_of(frame) in _KNOWN_PACKAGES


@lru_cache(4096)
def _package_defining(module: str | None, owner: type, function: str) -> str:
    return package_name(module or _defining_class(owner, function).__module__)


def _defining_class(owner: type, method: str) -> type:
    """Returns the first base class to define the method: one inherited from a tensor or a dict is not the user's."""
    return next((base for base in reversed(owner.__mro__) if method in vars(base)), object)


@lru_cache(4096)
def _dotted_names(code: CodeType) -> dict[int | None, list[list[str]]]:
    """Returns, by line number, each dotted name that the code reads, split into its parts."""
    by_line, names = defaultdict[int | None, list[list[str]]](list), list[str]()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(name)
        elif any(kind in operation for kind in ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")):
            for variable in name if isinstance(name, tuple) else [name]:  # One instruction may load two.
                names = [variable]
                by_line[instruction.positions and instruction.positions.lineno].append(names)
        elif operation != "EXTENDED_ARG":
            names = []
    return by_line


def _values_along(frame: FrameType, names: list[str]) -> Iterator[object]:
    """Yields the value of each prefix of a dotted name, without running any code."""
    with suppress(AttributeError, KeyError):
        variables = frame.f_locals
        yield (value := variables[names[0]] if names[0] in variables else frame.f_globals[names[0]])
        for name in names[1:]:
            yield (value := getattr_static(value, name))


def _is_opaque(value: Any) -> bool:
    """Whether the value is compiled code of an unknown package, whose call the profile function would not see."""
    kind: type = type(value)
    is_foreign, has_compiled_call = _how_called(kind)
    if is_foreign:
        return True
    if issubclass(kind, type):
        members = vars(value)
        is_compiled = isinstance(members.get("__new__"), BuiltinFunctionType) or (
            "__init__" in members and type(members["__init__"]).__name__ in ("instancemethod", "nb_method")
        )
    else:
        is_compiled = has_compiled_call
    return is_compiled and package_name(getattr(value, "__module__", None)) not in _KNOWN_PACKAGES


@lru_cache(4096)
def _how_called(kind: type) -> tuple[bool, bool]:
    """Whether instances are functions of ctypes or cffi, and whether other unknown compiled code answers a call."""
    is_foreign = issubclass(kind, _C_FUNCTION) or package_name(kind.__module__) in ("cffi", "_cffi_backend")
    caller = _defining_class(kind, "__call__")
    is_in_c = isinstance(vars(caller).get("__call__"), WrapperDescriptorType)
    is_unknown = package_name(caller.__module__) not in _KNOWN_PACKAGES or "cython" in caller.__name__
    return is_foreign, is_in_c and is_unknown
