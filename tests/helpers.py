import contextlib
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import rfcli
from rfcli.cli import main
from rfcli.frontends.spec import read_spec, spec_text

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"


def spec_network(spec):
    return read_spec(spec.encode() if isinstance(spec, str) else spec_text(spec).encode(), "spec.yaml").network


def checked(network, **options):
    return rfcli.check(network, **options).to_dict()


def check_spec(spec, **options):
    return checked(spec_network(spec), **options)


def errors(report):
    return [(finding["rule"], finding["layer"]) for finding in report["findings"] if finding["severity"] == "error"]


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """The output with its line breaks undone."""
        return " ".join(self.out.split())


def run(*args, stdin=b""):
    """The console script, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["rfcli", *map(str, args)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        mock.patch.dict("os.environ", COLUMNS="80", NO_COLOR="1"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return Ran(status, out.getvalue(), err.getvalue())
