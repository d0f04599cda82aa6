"""An audit hook that stops a run which starts a process, uses the network, or changes a file past the stand-ins."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from rfcli.model.sandbox.context import SANDBOX, Sandbox, outside
from rfcli.model.sandbox.files import WRITING_FLAGS
from rfcli.model.sandbox.libraries import is_own_cache, is_setting_itself_up

_CHANGES_A_FILE = "changes a file in a way that has no stand-in"
_EVENTS = {
    "starts a process": (
        *("subprocess.Popen", "_winapi.CreateProcess", "os.system", "os.fork", "os.forkpty"),
        *("os.exec", "os.spawn", "os.posix_spawn", "os.startfile"),
    ),
    "starts a thread without `threading`": ("_thread.start_new_thread", "_thread.start_joinable_thread"),
    "sends a signal": ("os.kill", "os.killpg", "signal.pthread_kill"),
    "uses the network": (
        *("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"),
        *("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"),
    ),
    "writes to the system's log or registry": (
        *("syslog.syslog", "winreg.SetValue", "winreg.CreateKey", "winreg.DeleteKey", "winreg.DeleteValue"),
    ),
    "waits for input": ("builtins.input",),
    _CHANGES_A_FILE: (
        *("open", "os.truncate", "os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.link", "os.symlink"),
        *("os.chmod", "os.chown", "os.utime", "os.chflags", "os.setxattr", "os.removexattr", "sqlite3.connect"),
    ),
}
_ACTIONS = {event: action for action, events in _EVENTS.items() for event in events}
_WITH_TWO_PATHS = ("os.rename", "os.link", "os.symlink")


@cache
def start_auditing() -> None:
    """Installs the audit hook once. Python cannot remove it again, but it does nothing outside a sandbox."""
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _ACTIONS and (sandbox := SANDBOX.get()):
        with outside():
            if not (_is_harmless(sandbox, event, args) or is_setting_itself_up()):
                sandbox.stop(_ACTIONS[event])


def _is_harmless(sandbox: Sandbox, event: str, args: tuple[Any, ...]) -> bool:
    if _ACTIONS[event] != _CHANGES_A_FILE:
        return False
    if event == "open" and not args[2] & WRITING_FLAGS:
        return True
    given = args[: 2 if event in _WITH_TWO_PATHS else 1]
    paths = (Path(os.fsdecode(path)) for path in given if not isinstance(path, int))
    return all(sandbox.overlay.is_scratch(path) or is_own_cache(sandbox, path) for path in paths)
