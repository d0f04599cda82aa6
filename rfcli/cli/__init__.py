"""The command line: one file per command, with its options and its exit status.

Takes the arguments of the process, prints a report, and exits with a status.
"""

import sys
import traceback
from contextlib import suppress

from rfcli.cli.supervisor import CANNOT_ANALYSE, INTERRUPTED, supervise
from rfcli.cli.tuning import tune_process
from rfcli.errors import RfcliError

CHECK_FAILED = 1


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
    tune_process()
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
