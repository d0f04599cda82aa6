"""The sandbox of one run, and which threads are in it."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NoReturn

from rfcli.errors import Place
from rfcli.model.places import current_place
from rfcli.model.sandbox.overlay import Overlay


class Stopped(BaseException):
    """The model tried something that cannot be contained. Not an `Exception`: nobody may take it for a refusal."""

    def __init__(self, action: str, place: Place | None, *, training: bool) -> None:
        super().__init__(action)
        self.action, self.place, self.training = action, place, training

    @property
    def reason(self) -> str:
        return f"it {self.action}, which rfcli cannot contain"


class Sandbox:
    def __init__(self, sources: Collection[str], *, training: bool) -> None:
        self.packages = {source.partition(".")[0] for source in sources}
        """Those that define the model. They count as the user's, even if they are installed."""
        self.overlay, self.undo = Overlay(), ExitStack()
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
        self.has_ended, self.skipped_waits = False, 0
        self._training = training
        self._stopped: Stopped | None = None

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
        try:
            for wake in list(self.waiting):
                wake()
            self.undo.close()
        finally:
            self.overlay.discard()
        if self._stopped and not isinstance(error, KeyboardInterrupt):
            raise self._stopped from None


SANDBOX: ContextVar[Sandbox | None] = ContextVar("sandbox", default=None)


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
