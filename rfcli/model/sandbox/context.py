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
    """The model tried something that cannot be contained. Not an `Exception`: nobody may take it for a refusal."""

    def __init__(self, action: str, place: Place | None, *, training: bool) -> None:
        super().__init__(action)
        self.action, self.place, self.training = action, place, training


class Sandbox:
    def __init__(self, reachable: Reachable, *, training: bool) -> None:
        self.reachable = reachable
        self.packages = set(map(package_name, reachable.sources))
        """Those that define the model. They count as the user's, even if they are installed."""
        self.overlay, self._undo = Overlay(), ExitStack()
        self.cache_files: list[os.stat_result] = []
        """Those that a library has opened by descriptor."""
        self.writers: list[object] = []
        """The compiled writers that were made in the run, and so lead to its overlay."""
        self.thread = threading.current_thread()
        self.helpers: set[object] = set()
        """Stands for the work that the model has handed to other threads, and that is still going on."""
        self.waiting: set[Callable[[], None]] = set()
        """A function to wake each of those threads that is waiting."""
        self.is_forced = False
        """The run has been made to take a branch that its values do not take."""
        self.has_ended, self.skipped_waits, self.seconds_waited = False, 0, 0.0
        self.has_withheld = False
        """It has used a copy of a queue or an event, which a thread from before the run does not see."""
        self.has_transient_state = False
        """It has made something that ends with it, such as a thread or a variable of the environment."""
        self._training = training
        self._stopped: Stopped | None = None

    def at_end(self, undo: Callable[..., object], /, *args: object) -> None:
        self.has_transient_state = True
        self._undo.callback(undo, *args)

    @property
    def is_rolled_back(self) -> bool:
        """Whether the run has done something that does not last, or that it would not have done by itself."""
        return self.is_forced or self.has_transient_state or self.overlay.is_used or self._stopped is not None

    def stop(self, action: str) -> NoReturn:
        self._stopped = self._stopped or Stopped(action, current_place(), training=self._training)
        raise self._stopped

    def raise_if_over(self) -> None:
        """Ends a thread that the run has left behind, and a run that has caught its stop and gone on."""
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
            for randomise_zero_weights in list(self.waiting):
                randomise_zero_weights()
            self._undo.close()
        finally:
            self.overlay.discard()
        if self._stopped and not isinstance(error, KeyboardInterrupt):
            raise self._stopped from None

    def _may_have_caused(self, error: BaseException) -> bool:
        """Such an error must not count as the model's own refusal."""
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
    token = SANDBOX.set(sandbox)
    try:
        yield
    finally:
        SANDBOX.reset(token)


@contextmanager
def outside() -> Iterator[None]:
    with inside(None):
        yield
