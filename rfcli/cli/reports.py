"""Runs a command over its targets, and turns the outcome into an exit status."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TypeVar

from rfcli.cli import CANNOT_ANALYSE, Finished
from rfcli.cli.options import TextOrJson
from rfcli.errors import RfcliError
from rfcli.progress import showing_progress
from rfcli.project.cache import STOCK
from rfcli.project.jobs import Job
from rfcli.report.json_form import Json
from rfcli.report.screen import Screen, printable, wrap

T = TypeVar("T")


class Run:
    """One run of a command over its targets, with the exit status and the errors so far."""

    def __init__(self) -> None:
        self.status = 0
        self.broken: list[tuple[Job, RfcliError]] = []

    def each(self, jobs: Iterable[Job], work: Callable[[Job], T]) -> Iterator[tuple[Job, T]]:
        """Yields each job with its result. A broken target is reported, and does not hide the others."""
        for job in jobs:
            try:
                result = work(job)
            except RfcliError as error:
                self.broken.append((job, RfcliError(error.message, error.place or job.entry_at)))
                complain(self.broken[-1][1])
                self.status = CANNOT_ANALYSE
            else:
                yield job, result


def show(form: TextOrJson, record: Json, print_text: Callable[[Screen, Json], None]) -> None:
    """Prints a record as JSON or as text."""
    print(json.dumps(record)) if form is TextOrJson.json else print_text(Screen(sys.stdout), record)


def with_status(command: Callable[..., int | None]) -> Callable[..., None]:
    """Wraps a command so that its return value is the exit status, unless its output could not be written."""

    @wraps(command)
    def run(**given: object) -> None:
        try:
            STOCK.is_on = True
            with showing_progress():
                status = command(**given) or 0
            sys.stdout.flush()
        except OSError as error:
            # Python flushes again as it exits, and would print a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):
                complain(RfcliError(str(error)))
            status = CANNOT_ANALYSE
        finally:
            STOCK.is_on = False
        raise Finished(status)

    return run


@contextmanager
def logging_runs() -> Iterator[None]:
    import logging

    log, handler = logging.getLogger("rfcli"), logging.StreamHandler(sys.stderr)

    def as_text(record: logging.LogRecord) -> bool:
        record.msg, record.args = printable(record.getMessage()), None
        return True

    handler.addFilter(as_text)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False  # A model's file may have set up a handler of its own.
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True


def complain(error: RfcliError) -> None:
    """Prints an error on standard error. It is wrapped only on a terminal, so that a log can be searched by line."""
    sys.stdout.flush()
    lines = [printable(line) for line in f"error: {error}".split("\n")]
    if sys.stderr.isatty():
        paths = [*sys.argv[1:], *([error.place.file] if error.place else [])]
        # Further lines quote code, and keep their layout.
        lines[:1] = map(printable, wrap(lines[0], _width_of_stderr(), "  ", paths))
    print("\n".join(lines), file=sys.stderr)


def _width_of_stderr() -> int:
    """Returns the terminal's width, also when standard output goes to a file."""
    stated = os.environ.get("COLUMNS", "")
    return (int(stated) if stated.isdecimal() else os.get_terminal_size(sys.stderr.fileno()).columns) or 80


def remark(text: str) -> None:
    """Prints a message on standard error."""
    print(printable(text), file=sys.stderr)


def progress(steps: list[int]) -> Iterable[int]:
    """Shows a progress bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        return steps
    from rich.console import Console
    from rich.progress import track

    return track(steps, "Running the model", console=Console(stderr=True), transient=True)
