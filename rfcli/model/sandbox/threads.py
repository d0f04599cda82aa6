"""Stand-ins for threads and for waiting. A model's threads are in its sandbox, and end with its run."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from time import monotonic
from typing import Any

from rfcli.model.sandbox.context import Sandbox, Stopped, inside
from rfcli.model.sandbox.native_calls import NativeCalls
from rfcli.model.sandbox.stand_ins import standing_in, stands_in_for

_MOST_SKIPPED_WAITS = 10_000
_PATIENCE = 5
"""The seconds that a forced branch may wait for its own threads, and that any run may wait for other threads."""
_POLL_SECONDS = 0.01
"""The seconds between two checks of whether the run is over."""


def _as_helper(sandbox: Sandbox, work: Callable[..., Any]) -> tuple[Callable[..., Any], ExitStack]:
    """Wraps work so that another thread runs it in the sandbox. Close the returned stack when the work is done."""
    context, until_done = copy_context(), ExitStack()
    until_done.enter_context(standing_in())
    sandbox.helpers.add(until_done)
    until_done.callback(sandbox.helpers.discard, until_done)

    def contained(*args: Any, **kwargs: Any) -> Any:
        with inside(sandbox), NativeCalls(sandbox) as native_calls:
            sandbox.raise_if_over()
            native_calls.watch(sandbox.is_forced)
            return work(*args, **kwargs)

    return lambda *args, **kwargs: context.run(contained, *args, **kwargs), until_done


@stands_in_for("threading", "Thread.start")
def _start_thread(sandbox: Sandbox, real: Any, /, thread: threading.Thread) -> None:
    work, until_done = _as_helper(sandbox, thread.run)
    sandbox.has_transient_state = True

    def run() -> None:
        with until_done, suppress(Stopped, SystemExit):
            work()

    with ExitStack() as on_failure:
        on_failure.push(until_done)
        thread.daemon, vars(thread)["run"] = True, run
        real(thread)
        on_failure.pop_all()


@stands_in_for("concurrent.futures.thread", "ThreadPoolExecutor.submit")
def _submit(sandbox: Sandbox, real: Any, /, pool: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Sandboxes only the task, since the pool's threads may serve the user later."""
    work, until_done = _as_helper(sandbox, function)
    with ExitStack() as on_failure:
        on_failure.push(until_done)
        future = real(pool, work, *args, **kwargs)
        on_failure.pop_all()
    future.add_done_callback(lambda _: until_done.close())
    return future


@stands_in_for("time", "sleep")
def _sleep(sandbox: Sandbox, real: Any, /, seconds: float) -> None:
    if threading.current_thread() is not sandbox.thread:
        _wait_in_slices(sandbox, real, seconds)
    else:
        _skip_a_wait(sandbox)
        if sandbox.helpers:  # The model may be polling for one of its threads.
            real(min(seconds, _POLL_SECONDS / 10))


@stands_in_for("threading", "Condition.wait")
def _wait(sandbox: Sandbox, real: Any, /, condition: threading.Condition, timeout: float | None = None) -> bool:
    """Limits the waits of events, queues, semaphores and futures. It does not poll, which could miss a notification."""
    if threading.current_thread() is not sandbox.thread:
        return _wait_as_helper(sandbox, real, condition, timeout)
    is_cut_short = (sandbox.is_forced or not sandbox.helpers) and (timeout is None or timeout > _PATIENCE)
    is_notified = bool(real(condition, _PATIENCE if is_cut_short else timeout))
    sandbox.raise_if_over()
    if not is_notified:
        sandbox.seconds_waited += (timeout or 0) * sandbox.is_forced
        if is_cut_short or sandbox.has_withheld or sandbox.seconds_waited > _PATIENCE:
            sandbox.stop("keeps waiting")
    return is_notified


def _wait_as_helper(sandbox: Sandbox, real: Any, condition: threading.Condition, timeout: float | None) -> bool:
    def wake() -> None:
        with condition:
            condition.notify_all()

    sandbox.waiting.add(wake)
    try:
        sandbox.raise_if_over()
        is_notified = bool(real(condition, timeout))
    finally:
        sandbox.waiting.discard(wake)
    sandbox.raise_if_over()
    return is_notified


@stands_in_for("threading", "Thread.join")
def _join(sandbox: Sandbox, real: Any, /, thread: threading.Thread, timeout: float | None = None) -> None:
    def has_ended(seconds: float) -> bool:
        real(thread, seconds)
        return not thread.is_alive()

    _wait_in_slices(sandbox, has_ended, timeout)


def _wait_in_slices(sandbox: Sandbox, wait: Callable[[float], object], timeout: float | None) -> None:
    """Waits until `wait` returns something true, or the time is up."""
    start = monotonic()
    deadline = start + _PATIENCE
    while not wait(_POLL_SECONDS if timeout is None else max(0, min(_POLL_SECONDS, start + timeout - monotonic()))):
        sandbox.raise_if_over()
        if timeout is not None and monotonic() >= start + timeout:
            return
        if threading.current_thread() is not sandbox.thread or (sandbox.helpers and not sandbox.is_forced):
            deadline = monotonic() + _PATIENCE
        elif monotonic() > deadline:
            sandbox.stop("keeps waiting")


def _skip_a_wait(sandbox: Sandbox) -> None:
    """Counts a skipped sleep, and stops the run after too many, since a polling loop would never end."""
    sandbox.skipped_waits += 1
    if sandbox.skipped_waits > _MOST_SKIPPED_WAITS:
        sandbox.stop("keeps waiting")
