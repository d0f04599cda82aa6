"""The progress line that a long run shows on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from shutil import get_terminal_size
from time import monotonic
from typing import TextIO

_FIRST_DELAY_SECONDS = 3
_REFRESH_SECONDS = 0.25


class _Line:
    def __init__(self) -> None:
        self.terminal: TextIO | None = None
        self.start = self.next_at = 0.0
        self.is_shown = False


_LINE = _Line()


@contextmanager
def showing_progress() -> Iterator[None]:
    """Enables the progress line. Saves the current stderr, since it is silenced later while the model runs."""
    _LINE.terminal, _LINE.start = sys.stderr if sys.stderr.isatty() else None, monotonic()
    _LINE.next_at = _LINE.start + _FIRST_DELAY_SECONDS
    try:
        yield
    finally:
        clear_progress()
        _LINE.terminal = None


def is_progress_due() -> bool:
    return _LINE.terminal is not None and monotonic() >= _LINE.next_at


def show_progress(text: str) -> None:
    assert _LINE.terminal is not None
    line = "".join(filter(str.isprintable, f"{monotonic() - _LINE.start:.0f} s: {text}"))
    print(f"\r{line[: get_terminal_size().columns - 1]}\033[K", end="", file=_LINE.terminal, flush=True)
    _LINE.next_at, _LINE.is_shown = monotonic() + _REFRESH_SECONDS, True


def clear_progress() -> None:
    if _LINE.terminal and _LINE.is_shown:
        print("\r\033[K", end="", file=_LINE.terminal, flush=True)
    _LINE.is_shown = False
