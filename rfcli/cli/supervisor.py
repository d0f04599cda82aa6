"""Runs a command in a child process, so that nothing a model does to its process can be mistaken for a verdict."""

import atexit
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from typing import Any, NoReturn

CANNOT_ANALYSE = 2
INTERRUPTED = 130
_CODES = {0: 180, 1: 181, CANNOT_ANALYSE: 182, INTERRUPTED: 183}
"""Maps each exit status to the code by which the child reports it. Other programs are unlikely to use these."""
_GRACE_SECONDS = 2
"""The time that the child gets to clean up after Ctrl-C, and that threads get to end after the command."""
_POLL_SECONDS = 0.25
_FORKS = sys.platform == "linux"
"""Forking saves Python's start-up time. Windows cannot fork, and the libraries of macOS are not fork-safe."""
_CHILD = """import sys
sys.path[:] = {path}
from {module} import {function}
from rfcli.cli.supervisor import run_as_child
run_as_child({function}, {parent})"""


def supervise(command: Callable[[], int]) -> NoReturn:
    """Exits with the status that the command returns; with 2 if its process ends in any other way."""
    try:
        _supervise(command)
    except OSError as error:
        print(f"error: cannot run a child process: {error}", file=sys.stderr)
        sys.exit(CANNOT_ANALYSE)


def _supervise(command: Callable[[], int]) -> NoReturn:
    parent = os.getpid()
    if sys.platform != "win32":  # If SIGCHLD is inherited as ignored, the child's status is lost.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not _FORKS:
        import subprocess

        code = _CHILD.format(path=ascii(sys.path), module=command.__module__, function=command.__name__, parent=parent)
        process = subprocess.Popen([sys.executable, "-c", code, *sys.argv[1:]])
        sys.exit(_status_of(process.pid, process.wait))
    if not (child := os.fork()):
        run_as_child(command, parent)
    # The child inherited this process's exit handlers and buffers, and has already run and flushed them.
    os._exit(_status_of(child, lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _status_of(child: int, wait: Callable[[], int]) -> int:
    is_interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        if sys.platform != "win32":  # On Windows the console signals both, and os.kill would end the child.
            _signal(child, signal.SIGINT)
        _after_grace(lambda: _signal(child, getattr(signal, "SIGKILL", signal.SIGTERM)))

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    code = wait()
    if is_interrupted:
        return INTERRUPTED
    if (status := next((status for status, known_code in _CODES.items() if known_code == code), None)) is not None:
        return status
    print(f"error: the run ended without a verdict, since {_cause(code)}", file=sys.stderr, flush=True)
    return CANNOT_ANALYSE


def _cause(code: int) -> str:
    if code == -getattr(signal, "SIGKILL", signal.SIGTERM):
        return "its process was killed, perhaps for lack of memory"
    if 0 <= code < 256:
        return f"the model's code ended the process, with status {code}"
    crash = (signal.strsignal(-code) or f"signal {-code}").lower() if code < 0 else f"error {code:#x}"
    return f"its process crashed ({crash}). PYTHONFAULTHANDLER=1 shows where"


def _signal(process: int, number: int) -> None:
    with suppress(OSError):
        os.kill(process, number)


def _after_grace(action: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(_GRACE_SECONDS, action)
    timer.daemon = True
    timer.start()
    return timer


def run_as_child(command: Callable[[], int], parent: int) -> NoReturn:
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _InterruptOnce())
    results = sys.stdout = _Results.taking_over()
    code = _CODES[command()]
    with suppress(OSError):  # The command has already reported the error.
        results.close()
    sys.stdout = sys.stderr

    def leave_the_threads() -> None:
        atexit._run_exitfuncs()
        os._exit(code)

    # Python waits for the threads, and then runs the exit handlers, this one first. Those may take their time.
    atexit.register(_after_grace(leave_the_threads).cancel)
    sys.exit(code)


class _InterruptOnce:
    """A SIGINT handler that fires once. The terminal and the parent both signal, which must not cut clean-up short."""

    has_fired = False

    def __call__(self, number: int, frame: object) -> None:
        if not self.has_fired:
            self.has_fired = True
            raise KeyboardInterrupt


def _exit_with_parent(parent: int) -> None:
    """Exits when the parent process dies, as at a CI time limit, so that no child is left running."""
    if sys.platform == "win32":
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    while sys.platform != "win32" and os.getppid() == parent:
        sleep(_POLL_SECONDS)
    os._exit(CANNOT_ANALYSE)


class _Results(io.TextIOWrapper):
    """Standard output, reserved for the command's results. Other threads' writes go to standard error."""

    @classmethod
    def taking_over(cls) -> "_Results":
        """Takes over standard output. Descriptor 1, which compiled code and subprocesses use, then goes to stderr."""
        results = cls(open(os.dup(1), "wb"), sys.stdout.encoding, line_buffering=sys.stdout.isatty())  # noqa: SIM115
        os.dup2(2, 1)
        return results

    def write(self, text: str, /) -> int:
        return super().write(text) if _is_main_thread() else sys.stderr.write(text)

    @property
    def buffer(self) -> Any:
        return super().buffer if _is_main_thread() else sys.stderr.buffer

    def fileno(self) -> int:
        return super().fileno() if _is_main_thread() else 1


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
