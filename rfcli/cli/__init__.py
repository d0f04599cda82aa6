"""The command line: options and exit status, no logic."""

import sys
import traceback
from contextlib import suppress

from rfcli.cli.app import app
from rfcli.cli.running import CANNOT_ANALYSE, complain
from rfcli.errors import RfcliError


def main() -> None:
    """Keeps exit status 1 for a failed check: Python and typer would use it for a crash as well."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="rfcli")
    except RfcliError as error:
        complain(error)
    except Exception:
        traceback.print_exc()
        print("rfcli crashed. That is a bug in rfcli, not a verdict on the network.", file=sys.stderr)
    sys.exit(CANNOT_ANALYSE)
