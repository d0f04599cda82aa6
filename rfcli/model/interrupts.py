"""Defers Ctrl-C while a context manager is setting up or cleaning up, so that no state is left half restored."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import CO_GENERATOR
from traceback import walk_stack
from types import FrameType
from typing import Any

from rfcli.model.places import call_user
from rfcli.model.sandbox.context import outside

_RETRY_SECONDS = 0.005


class _Handler:
    """Forwards SIGINT to the previous handler. Inside `__enter__` or `__exit__`, it resends the signal later."""

    def __init__(self, previous: Any) -> None:
        self._previous = previous
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        # The stack is searched up to these frames. Generators are left out: an `__exit__` above may resume one.
        self._callers = {frame for frame in frames if not frame.f_code.co_flags & CO_GENERATOR}
        self._timer: threading.Timer | None = None
        self._is_pending = self._is_closing = self._has_interrupted = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = self._is_closing or self._is_in_transition(frame)
        if not self._is_pending:
            self._cancel()
            try:
                self._previous(number, frame)
            except KeyboardInterrupt:
                self._has_interrupted = True
                raise
        elif not self._is_closing:
            self._cancel()
            self._timer = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
            with outside():
                self._timer.start()

    def _is_in_transition(self, frame: FrameType | None) -> bool:
        while frame and frame not in self._callers and frame.f_code is not call_user.__code__:
            if frame.f_code.co_name in ("__enter__", "__exit__"):
                return True
            frame = frame.f_back
        return False

    def _cancel(self) -> None:
        if self._timer:
            with outside():
                self._timer.cancel()

    def close(self) -> None:
        self._is_closing = True
        self._cancel()
        if self._timer:
            self._timer.join()
        self._callers.clear()
        signal.signal(signal.SIGINT, self._previous)
        if self._is_pending:
            self._previous(signal.SIGINT, None)
        if self._has_interrupted and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt  # A bare `except` has swallowed it, and so that run may have shown too little.


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Defers Ctrl-C during any `__enter__` or `__exit__` outside the user's code. Only acts in the main thread."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    handler = _Handler(previous)
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        handler.close()
