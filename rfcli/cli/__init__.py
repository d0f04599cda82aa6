"""The command line: one file per command, with its options and its exit status."""

import atexit
import gc
import os
import sys
import traceback
from contextlib import suppress

from rfcli.errors import RfcliError

CHECK_FAILED = 1
CANNOT_ANALYSE = 2
INTERRUPTED = 130
_LARGE_BLOCK = 31 << 20


class Finished(BaseException):
    """A command has run to its end. Only this gives the status 1."""


def main() -> None:
    """Keeps exit status 1 for a failed check: Python and typer would use it for a crash as well."""
    # Importing torch makes a million objects that live to the end. Searching them for garbage, while they are
    # made and again at exit, would take a third of the run.
    gc.set_threshold(100_000, 50, 50)
    atexit.register(gc.freeze)
    # Looking for pydantic plugins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # PyTorch's idle threads would spin while the tracer works between two operators, and double the CPU time.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Once it has freed a block this large, glibc keeps freed tensors' memory, which saves a tenth of a model's check.
    bytes(_LARGE_BLOCK)
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        from rfcli.cli.app import run_command

        run_command()
    except Finished as finished:
        sys.exit(finished.args[0])
    except SystemExit as stop:
        sys.exit(CANNOT_ANALYSE if stop.code == CHECK_FAILED else stop.code)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except RfcliError as error:
        from rfcli.cli.running import complain

        complain(error)
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
    except Exception:
        traceback.print_exc()
        print("rfcli crashed. That is a bug in rfcli, not a verdict on the network.", file=sys.stderr)
    sys.exit(CANNOT_ANALYSE)
