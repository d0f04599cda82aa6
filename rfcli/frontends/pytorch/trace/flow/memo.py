"""Remembers work on dependency maps, since the blocks of a network ask for the same again and again."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Contents = tuple[tuple[tuple[int, ...], bytes], ...]
"""The shapes and the bytes of some arrays."""
T = TypeVar("T")
_MOST_BYTES = 1 << 26


class Memo:
    def __init__(self) -> None:
        self._known: dict[object, Any] = {}
        self._bytes = 0

    def of(
        self, task: object, operands: Sequence[Contents | None], work: Callable[[], T], size: Callable[[T], int]
    ) -> T:
        """Does the work, unless it was done for this task on equal operands. None is an operand too large to keep."""
        if None in operands:
            return work()
        if (key := (task, *operands)) in self._known:
            return self._known[key]  # type: ignore[no-any-return]
        self._known[key] = result = work()
        self._bytes += size(result) + sum(len(data) for operand in operands for _, data in operand or ())
        if self._bytes > _MOST_BYTES:  # A long loop never asks the same twice.
            self._known, self._bytes = {}, 0
        return result
