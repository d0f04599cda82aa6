"""Guards the ways out that a model holds from before the run: open files and queues."""

import queue
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from rfcli.model.sandbox.context import Sandbox, inside
from rfcli.model.sandbox.stand_ins import StandIn, patched

_QUEUE_METHODS = ("put", "get", "qsize", "empty", "full", "task_done")


@contextmanager
def guarding(handles: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for handle in handles:
            for name, stand_in in _private_queue(handle) if isinstance(handle, queue.Queue) else _muted_file(handle):
                undo.enter_context(patched(handle, name, stand_in))
        yield


def _muted_file(file: Any) -> Iterator[tuple[str, StandIn]]:
    def write(sandbox: Sandbox, real: Any, /, data: Any) -> int:
        if file in (sys.__stdout__, sys.__stderr__) and isinstance(data, str):
            return sys.stderr.write(data)
        return len(data) if isinstance(data, str) else memoryview(data).nbytes

    yield "write", StandIn(file.write, write)
    for name in ("writelines", "truncate", "seek", "close") if not file.closed and file.writable() else ():
        if name != "seek" or not file.readable():
            yield name, StandIn(getattr(file, name), lambda *args: None)


def _private_queue(shared: "queue.Queue[Any]") -> Iterator[tuple[str, StandIn]]:
    """The run works on a copy, so that a thread at the other end is given nothing to do."""
    private = copy(shared)
    queue.Queue.__init__(private, shared.maxsize)
    with shared.mutex:
        private.queue, private.unfinished_tasks = copy(shared.queue), shared.unfinished_tasks

    def on_the_copy(sandbox: Sandbox, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        with inside(sandbox):
            return getattr(type(private), real.__name__)(private, *args, **kwargs)

    yield from ((name, StandIn(getattr(shared, name), on_the_copy)) for name in _QUEUE_METHODS)
    yield "join", StandIn(shared.join, lambda *args: None)
