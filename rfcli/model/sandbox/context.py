"""The sandbox of one run, and which threads are in it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NoReturn

import numpy as np

from rfcli.errors import Place
from rfcli.model.places import current_place, first_line, package_name, place_of
from rfcli.model.reachable import Reachable
from rfcli.model.sandbox.overlay import Overlay


class Stopped(BaseException):
    """The model tried something that cannot be contained.

    It is not an `Exception`, so that no handler mistakes it for the model's rejection of an input.
    """

    def __init__(self, action: str, place: Place | None, *, training: bool) -> None:
        super().__init__(action)
        self.action, self.place, self.training = action, place, training


class Sandbox:
    """The state of one sandboxed run: its file overlay, its threads, and the effects to undo when it ends."""

    def __init__(self, reachable: Reachable, *, training: bool) -> None:
        self.reachable = reachable
        self.packages = set(map(package_name, reachable.sources))
        """The packages that define the model. They count as the user's code, even if they are installed."""
        self.overlay, self._undo = Overlay(), ExitStack()
        self.cache_files: list[os.stat_result] = []
        """The files of a library's own cache that were opened by descriptor. Writes to them are real."""
        self.writers: list[object] = []
        """The compiled writers, such as database connections, that the run made. They write to its overlay."""
        self.thread = threading.current_thread()
        self.helpers: set[object] = set()
        """One token for each unfinished task that the model has handed to another thread."""
        self.waiting: set[Callable[[], None]] = set()
        """For each helper thread that is waiting, a function that wakes it."""
        self.is_forced = False
        """Whether the run has been forced into a branch that its values would not take."""
        self.has_ended, self.skipped_waits, self.seconds_waited = False, 0, 0.0
        self.has_withheld = False
        """Whether the run has used a private copy of a queue or an event, which an older thread does not see."""
        self.has_transient_state = False
        """Whether the run has made something that ends with it, such as a thread or an environment variable."""
        self._training = training
        self._stopped: Stopped | None = None

    def at_end(self, undo: Callable[..., object], /, *args: object) -> None:
        """Schedules `undo(*args)` for the end of the run."""
        self.has_transient_state = True
        self._undo.callback(undo, *args)

    @property
    def is_rolled_back(self) -> bool:
        """Whether the run was forced or stopped, or had an effect that the sandbox undoes."""
        return self.is_forced or self.has_transient_state or self.overlay.is_used or self._stopped is not None

    def stop(self, action: str) -> NoReturn:
        """Raises `Stopped`, and again at the end of the run if it is caught. `action` says what the model tried."""
        self._stopped = self._stopped or Stopped(action, current_place(), training=self._training)
        raise self._stopped

    def raise_if_over(self) -> None:
        """Ends a thread that has outlived the run, or a run that has caught `Stopped` and continued."""
        if self.has_ended:
            raise SystemExit
        if self._stopped:
            raise self._stopped

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.has_ended = True
        if isinstance(error, Exception) and self._may_have_caused(cause := error.__context__ or error):
            action = f"raises {first_line(cause)}, perhaps only because its writes are contained"
            self._stopped = self._stopped or Stopped(action, place_of(cause), training=self._training)
        try:
            for wake in list(self.waiting):
                wake()
            self._undo.close()
        finally:
            self.overlay.discard()
        if self._stopped and not isinstance(error, KeyboardInterrupt):
            raise self._stopped from None

    def _may_have_caused(self, error: BaseException) -> bool:
        """Whether the sandbox may have caused the error. If so, it must not count as the model's own."""
        if isinstance(error, ValueError) and "read-only" in str(error):
            return any(isinstance(array, np.memmap) for array in self.reachable.arrays)
        is_about_files = isinstance(error, OSError) or (type(error) is RuntimeError and "file" in str(error).lower())
        return is_about_files and self.overlay.is_used


SANDBOX: ContextVar[Sandbox | None] = ContextVar("sandbox", default=None)


def current_sandbox() -> Sandbox:
    sandbox = SANDBOX.get()
    assert sandbox is not None, "no model is running"
    return sandbox


@contextmanager
def inside(sandbox: Sandbox | None) -> Iterator[None]:
    """Makes this the current thread's sandbox for the duration of the context."""
    token = SANDBOX.set(sandbox)
    try:
        yield
    finally:
        SANDBOX.reset(token)


@contextmanager
def outside() -> Iterator[None]:
    """Leaves the sandbox for the duration of the context, so that the real functions run."""
    with inside(None):
        yield
