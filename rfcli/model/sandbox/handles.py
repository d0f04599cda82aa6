"""Guards the open files, queues and events that a model holds from before the run."""

import io
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from rfcli.model.sandbox.context import Sandbox, inside
from rfcli.model.sandbox.stand_ins import Handler, StandIn, patched

_QUEUE_METHODS = ("put", "get", "qsize", "empty", "full", "task_done")
_EVENT_METHODS = ("set", "clear", "is_set", "wait")


@contextmanager
def guarding(handles: Iterable[Any]) -> Iterator[None]:
    """Patches the methods of these files, queues and events, so that a sandboxed run cannot change them."""
    with ExitStack() as undo:
        for handle in handles:
            for name, handler in (
                _file_handlers(handle) if isinstance(handle, io.IOBase) else _copy_handlers(handle)
            ).items():
                undo.enter_context(patched(handle, name, StandIn(getattr(handle, name), handler)))
        yield


def _do_nothing(*args: object) -> None:
    pass


def _file_handlers(file: Any) -> dict[str, Handler]:
    """Returns handlers, by method name, that discard writes to an open file and keep it open."""
    try:
        is_readable, is_writable = file.readable(), file.writable()
    except ValueError:  # The file is closed, or detached.
        return {}
    is_console = file in (sys.__stdout__, sys.__stderr__)

    def write(sandbox: Sandbox, real: Any, /, data: Any) -> int:
        if isinstance(data, str):
            return sys.stderr.write(data) if is_console else len(data)
        return memoryview(data).nbytes

    def fileno(sandbox: Sandbox, real: Any, /) -> int:
        """Returns the descriptor of a scratch file, since compiled code writes through the descriptor."""
        if is_readable:
            sandbox.stop("uses the descriptor of a file that was open before")
        descriptor, _ = tempfile.mkstemp(dir=sandbox.overlay.scratch)
        sandbox.at_end(os.close, descriptor)
        return descriptor

    def seek(sandbox: Sandbox, real: Any, /, *args: int) -> Any:
        sandbox.at_end(real, file.tell())
        return real(*args)

    handlers: dict[str, Handler] = {"write": write, "seek": seek}
    handlers |= dict.fromkeys(("writelines", "truncate", "close"), _do_nothing)
    return (handlers if is_console else handlers | {"fileno": fileno}) if is_writable else {"close": _do_nothing}


def _copy_handlers(shared: Any) -> dict[str, Handler]:
    """Returns handlers that work on a copy of a queue or an event, so that a thread at the other end gets no work."""
    private, is_event = copy(shared), isinstance(shared, threading.Event)
    if is_event:
        threading.Event.__init__(private)
        if shared.is_set():
            private.set()
    else:
        queue.Queue.__init__(private, shared.maxsize)
        with shared.mutex:
            private.queue, private.unfinished_tasks = copy(shared.queue), shared.unfinished_tasks

    def on_the_copy(sandbox: Sandbox, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        sandbox.has_withheld |= real.__name__ in ("put", "set", "get", "wait")
        with inside(sandbox):
            return getattr(type(private), real.__name__)(private, *args, **kwargs)

    handlers: dict[str, Handler] = dict.fromkeys(_EVENT_METHODS if is_event else _QUEUE_METHODS, on_the_copy)
    return handlers if is_event else handlers | {"join": _do_nothing}
