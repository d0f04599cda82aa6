"""Runs a command over its targets, and turns the outcome into an exit status."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rfcli.cli import CANNOT_ANALYSE, CHECK_FAILED, Finished
from rfcli.cli.options import TextOrJson
from rfcli.errors import RfcliError
from rfcli.jobs import Job
from rfcli.report.screen import Screen, printable

T = TypeVar("T")


class Run:
    def __init__(self) -> None:
        self.status = 0
        self.screen = Screen(sys.stdout)
        self.broken: list[tuple[Job, RfcliError]] = []

    def each(self, jobs: Iterable[Job], work: Callable[[Job], T]) -> Iterator[tuple[Job, T]]:
        """One broken target does not hide the results of the others."""
        for job in jobs:
            try:
                result = work(job)
            except RfcliError as error:
                self.broken.append((job, RfcliError(error.message, error.place or job.listed_at)))
                complain(self.broken[-1][1])
                self.status = CANNOT_ANALYSE
            else:
                yield job, result

    def require(self, passed: bool) -> None:
        self.status = max(self.status, 0 if passed else CHECK_FAILED)

    def show(self, form: TextOrJson, result: T, record: Callable[[T], Any], text: Callable[[Screen, T], None]) -> None:
        if form is TextOrJson.json:
            print(json.dumps(record(result)))
        else:
            text(self.screen, result)


@contextmanager
def running() -> Iterator[Run]:
    run = Run()
    try:
        yield run
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again as it exits, and would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            complain(RfcliError(str(error)))
        run.status = CANNOT_ANALYSE
    raise Finished(run.status)


def complain(error: RfcliError) -> None:
    sys.stdout.flush()
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


def progress(steps: list[int]) -> Iterable[int]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        return steps
    from rich.console import Console
    from rich.progress import track

    return track(steps, "Running the model", console=Console(stderr=True), transient=True)
