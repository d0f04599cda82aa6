"""Runs a command over its targets, and turns the outcome into an exit status."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer
from rich.console import Console

from rfcli.errors import RfcliError
from rfcli.report import Report
from rfcli.report.terminal import printable

CHECK_FAILED = 1
CANNOT_ANALYSE = 2


class Terminal(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit 1, which means a failed check.


class Run:
    """One broken target does not hide the results of the others."""

    def __init__(self) -> None:
        self.status = 0

    def reports(self, targets: Sequence[str], report_on: Callable[[str], Report]) -> Iterator[Report]:
        for target in targets:
            try:
                report = report_on(target)
            except RfcliError as error:
                complain(error)
                self.status = CANNOT_ANALYSE
                continue
            self.status = max(self.status, 0 if report.passed else CHECK_FAILED)
            yield report


@contextmanager
def running() -> Iterator[Run]:
    run = Run()
    try:
        yield run
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again as it exits, and would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        run.status = CANNOT_ANALYSE
    raise typer.Exit(run.status)


def complain(error: RfcliError) -> None:
    sys.stdout.flush()
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
