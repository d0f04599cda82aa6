"""Sends what a model prints or logs to standard error, or discards it. Other threads print as usual."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from rfcli.model.sandbox.context import SANDBOX, Sandbox, outside
from rfcli.model.sandbox.stand_ins import patched, stands_in_for

_CONSOLE: ContextVar[TextIO | None] = ContextVar("console", default=None)
"""Where this thread's output goes; None unless it is loading or running a model."""
_TARGET: ContextVar[TextIO | None] = ContextVar("target", default=None)
"""The stream that this thread's console forwards to; None while it is silenced."""


class _Forwarder(io.RawIOBase):
    """A raw stream that forwards to `_TARGET` and cannot be closed. A real text stream wraps it, so `buffer` exists."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if target := _TARGET.get():
            with outside():  # A notebook sends its output through a socket.
                target.write(bytes(data).decode(errors="replace"))
        return memoryview(data).nbytes

    def fileno(self) -> int:
        return 2

    def close(self) -> None:
        pass


class _Output:
    """Replaces `sys.stdout` or `sys.stderr`, and delegates to this thread's console if there is one."""

    def __init__(self, real: TextIO) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(_CONSOLE.get() or object.__getattribute__(self, "_real"), name)


class _Input:
    """Replaces `sys.stdin`, and stops a sandboxed run that reads from it."""

    def __init__(self, real: TextIO) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        if (sandbox := SANDBOX.get()) and name in ("read", "readline", "readlines", "buffer", "__iter__"):
            sandbox.stop("waits for input")
        return getattr(object.__getattribute__(self, "_real"), name)

    def __iter__(self) -> Any:
        return self.__getattr__("__iter__")()


@contextmanager
def _setting(variable: ContextVar[TextIO | None], stream: TextIO | None) -> Iterator[None]:
    token = variable.set(stream)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Redirects this thread's standard output to standard error, and guards standard input."""
    target = _TARGET.get() if _CONSOLE.get() else sys.stderr
    with (
        patched(sys, "stdout", _Output(sys.stdout)),
        patched(sys, "stderr", _Output(sys.stderr)),
        patched(sys, "stdin", _Input(sys.stdin)),
        _setting(_TARGET, target),
        printing_anew(),
    ):
        yield


@contextmanager
def printing_anew() -> Iterator[None]:
    """Starts a new stream, in case the model has detached or reconfigured the last."""
    stream = io.TextIOWrapper(_Forwarder(), "utf-8", "backslashreplace", "", write_through=True)  # type: ignore[type-var]
    with _setting(_CONSOLE, stream):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silences prints and warnings in a repeated run, since the first run has shown them."""
    with _setting(_TARGET, None), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@stands_in_for("logging", "Logger.addHandler", "Logger.removeHandler", "Logger.setLevel")
def _configure(sandbox: Sandbox, real: Any, /, logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    def restore(handlers: list[logging.Handler], level: int) -> None:
        logger.handlers[:] = handlers
        logger.setLevel(level)

    sandbox.at_end(restore, list(logger.handlers), logger.level)
    real(logger, *args, **kwargs)


@stands_in_for("logging", "shutdown", "Handler.close", "FileHandler.close")
def _keep_open(sandbox: Sandbox, real: Any, /, *args: Any) -> None:
    """Ignores the call, since a closed handler would lose the user's later records."""


@stands_in_for("logging", "Handler.handle")
def _log(sandbox: Sandbox, real: Any, /, handler: logging.Handler, record: logging.LogRecord) -> None:
    """Shows a log record if it was meant for the console. No record goes to a file or a server."""
    # A handler without a stream, such as that of PyTorch's compiler, opens a file at its first record.
    has_a_stream = isinstance(handler, logging.StreamHandler) and handler.stream is not None
    is_for_console = has_a_stream and not isinstance(handler, logging.FileHandler)
    if is_for_console and _TARGET.get() and handler.filter(record):
        try:
            print(handler.format(record), file=sys.stderr)
        except (TypeError, ValueError):  # The record's arguments do not fit its format string.
            handler.handleError(record)
