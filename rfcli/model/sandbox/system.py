"""Stand-ins for what a model may do to its process, to other processes and to the network."""

import os
import signal
from collections.abc import Sequence
from typing import Any, NoReturn

from rfcli.model.sandbox.context import Sandbox
from rfcli.model.sandbox.stand_ins import Handler, stands_in_for

_ENDING_SIGNALS = {getattr(signal, name, None) for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGABRT")}
_SENDS = ("send", "sendall", "sendfile", "write")
_UNCONTAINED: dict[str, dict[str, Sequence[str]]] = {
    "starts a process": {"multiprocessing.process": ("BaseProcess.start",), "_posixsubprocess": ("fork_exec",)},
    "makes a special file": {"os": ("mkfifo", "mknod")},
    "hands work to another process": {
        "concurrent.futures.process": ("ProcessPoolExecutor.submit",),
        "multiprocessing.pool": [f"Pool.{name}" for name in ("apply_async", "_map_async", "imap", "imap_unordered")],
        "multiprocessing.queues": ("Queue.put", "JoinableQueue.put", "SimpleQueue.put"),
        "multiprocessing.connection": ("_ConnectionBase.send", "_ConnectionBase.send_bytes"),
    },
    "uses the network": {
        "socket": [f"socket.{name}" for name in _SENDS],
        "ssl": [f"SSLSocket.{name}" for name in _SENDS],
    },
    "waits for input": {"getpass": ("getpass",), "signal": ("pause",)},
}
"""The functions that stop a run but raise no audit event, by what they do and then by module."""


def _stopping(action: str) -> Handler:
    return lambda sandbox, real, /, *args, **kwargs: sandbox.stop(action)


for _action, _functions in _UNCONTAINED.items():
    for _module, _names in _functions.items():
        stands_in_for(_module, *_names)(_stopping(_action))


@stands_in_for("os", "_exit", "abort")
def _exit(sandbox: Sandbox, real: Any, /, status: int = 1) -> NoReturn:
    raise SystemExit(status)


@stands_in_for("os", "kill", "killpg")
def _kill(sandbox: Sandbox, real: Any, /, process: int, number: int) -> NoReturn:
    if process in (0, os.getpid()) and number in _ENDING_SIGNALS:
        raise SystemExit(1)
    sandbox.stop("sends a signal")


@stands_in_for("signal", "raise_signal")
def _raise_signal(sandbox: Sandbox, real: Any, /, number: int) -> NoReturn:
    _kill(sandbox, real, os.getpid(), number)


@stands_in_for("builtins", "breakpoint")
@stands_in_for("pdb", "set_trace")
def _skip(sandbox: Sandbox, real: Any, /, *args: Any, **kwargs: Any) -> None:
    """Ignores a breakpoint, so that no debugger starts."""


@stands_in_for("signal", "alarm", "setitimer")
def _set_no_alarm(sandbox: Sandbox, real: Any, /, *args: Any) -> object:
    return 0 if real.__name__ == "alarm" else (0.0, 0.0)


@stands_in_for("atexit", "register")
def _at_exit(sandbox: Sandbox, real: Any, /, function: Any, *args: Any, **kwargs: Any) -> Any:
    # weakref.finalize registers itself once, for all that use it.
    return real(function, *args, **kwargs) if getattr(function, "__module__", "") == "weakref" else function


@stands_in_for("signal", "signal")
def _set_handler(sandbox: Sandbox, real: Any, /, signalnum: int, handler: object) -> Any:
    return signal.getsignal(signalnum)


@stands_in_for("os", "_Environ.__setitem__", "_Environ.__delitem__")
def _set_variable(sandbox: Sandbox, real: Any, /, variables: Any, name: Any, *value: Any) -> None:
    if name in variables:
        sandbox.at_end(variables.update, {name: variables[name]})
    else:
        sandbox.at_end(variables.pop, name, None)
    real(variables, name, *value)
