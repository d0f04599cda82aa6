"""The command line: one file per command, with its options and its exit status.

Takes the arguments of the process, prints a report, and exits with a status.
"""

import atexit
import gc
import os
import sys
import traceback
from contextlib import suppress

from rfcli.cli.supervisor import CANNOT_ANALYSE, INTERRUPTED, supervise
from rfcli.errors import RfcliError

CHECK_FAILED = 1
_LARGE_BLOCK = 31 << 20


class Finished(BaseException):
    """Raised with the exit status when a command has run to its end. Nothing else can lead to status 1."""


def main() -> None:
    # A program that has redirected `sys.stdout` expects the output there, which a child process could not give it.
    is_embedded = sys.stdout is None or sys.stdout is not sys.__stdout__
    if is_embedded:
        sys.exit(exit_status())
    supervise(exit_status)


def exit_status() -> int:
    """Runs the command. Keeps exit status 1 for a failed check: Python and typer would use it for a crash as well."""
    # Importing torch makes a million objects that live to the end. Searching them for garbage, while they are
    # made and again at exit, would take a third of the run.
    gc.set_threshold(100_000, 50, 50)
    atexit.register(gc.freeze)
    # Looking for pydantic plugins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # PyTorch's idle threads would spin while the tracer works between two operators, and double the CPU time.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # After freeing a block this large, glibc reuses freed tensors' memory, which saves a tenth of a check's time.
    bytes(_LARGE_BLOCK)
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        from rfcli.cli.app import run_command

        run_command()
    except Finished as finished:
        return int(finished.args[0])
    except SystemExit as stop:  # typer's own, after --help, a usage error or Ctrl-C.
        return next((status for status in (0, INTERRUPTED) if status == stop.code), CANNOT_ANALYSE)
    except KeyboardInterrupt:
        return INTERRUPTED
    except RfcliError as error:
        from rfcli.cli.reports import complain

        complain(error)
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        print("rfcli crashed. That is a bug in rfcli, not a verdict on the network.", file=sys.stderr)
    return CANNOT_ANALYSE
