"""Caches operations on dependency maps, since the repeated blocks of a network have equal maps."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Contents = tuple[tuple[tuple[int, ...], bytes], ...]
"""The shapes and the bytes of some arrays."""
T = TypeVar("T")
_MOST_BYTES = 1 << 26


class Memo:
    """A cache that is keyed by the contents of arrays, and empties itself when it outgrows `_MOST_BYTES`."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}
        self._bytes = 0

    def of(
        self, task: object, operands: Sequence[Contents | None], work: Callable[[], T], size: Callable[[T], int]
    ) -> T:
        """Returns `work()`, cached by task and operands. An operand of None is too large, and bypasses the cache."""
        if None in operands:
            return work()
        if (key := (task, *operands)) in self._known:
            return self._known[key]  # type: ignore[no-any-return]
        self._known[key] = result = work()
        self._bytes += size(result) + sum(len(data) for operand in operands for _, data in operand or ())
        if self._bytes > _MOST_BYTES:  # A long loop fills the cache with keys that never recur.
            self._known, self._bytes = {}, 0
        return result
