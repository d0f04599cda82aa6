"""Sets of positions along one axis, and the integer codes that let arrays hold them."""

from collections.abc import Iterable
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow.memo import Memo

Codes = NDArray[np.int32]
"""An array of position sets. A code from 0 up is that single position; other sets have negative codes."""
NOTHING = -1
EVERYTHING = -2
_MOST_IN_WORDS, _FEW_ROWS, _MANY_PAIRS = 256, 24, 1024
"""Sizes at which another union algorithm is faster. All the algorithms give the same result."""


class Positions(NamedTuple):
    """A set of positions along one axis, as an offset and a bit mask."""

    first: int
    bits: int
    """Bit i stands for position first + i. Bit 0 is set, unless the set is empty."""

    @property
    def last(self) -> int:
        return self.first + self.bits.bit_length() - 1

    @property
    def is_solid(self) -> bool:
        """Whether the set has no gaps."""
        return self.bits & (self.bits + 1) == 0

    def shifted(self, distance: int) -> "Positions":
        return Positions(self.first + distance, self.bits) if self.bits else self

    def joined(self, other: "Positions") -> "Positions":
        if not (self.bits and other.bits):
            return self if self.bits else other
        first = min(self.first, other.first)
        return Positions(first, self.bits << (self.first - first) | other.bits << (other.first - first))

    def clipped(self, length: int) -> "Positions":
        """Returns the positions that lie in `range(length)`."""
        if self.first >= 0 and self.last < length:
            return self
        start = max(self.first, 0)
        bits = (self.bits >> (start - self.first)) & ((1 << max(length - start, 0)) - 1)
        return _from_bits(start, bits)

    def listed(self) -> tuple[int, ...]:
        return tuple(range(self.first, self.last + 1) if self.is_solid else self.as_array().tolist())

    def as_array(self) -> NDArray[np.int64]:
        if self.is_solid:
            return np.arange(self.first, self.last + 1)
        packed = np.frombuffer(self.bits.to_bytes((self.bits.bit_length() + 7) // 8, "little"), np.uint8)
        return np.flatnonzero(np.unpackbits(packed, bitorder="little")) + self.first


EMPTY = Positions(0, 0)


def solid(first: int, count: int) -> Positions:
    """Returns the `count` consecutive positions that start at `first`."""
    return Positions(first, (1 << count) - 1) if count > 0 else EMPTY


def _from_bits(first: int, bits: int) -> Positions:
    skipped = (bits & -bits).bit_length() - 1
    return Positions(first + skipped, bits >> skipped) if bits else EMPTY


def positions_of(members: Iterable[int]) -> Positions:
    array = members if isinstance(members, np.ndarray) else np.fromiter(members, np.int64)
    if not array.size:
        return EMPTY
    first = int(array.min())
    flags = np.zeros(int(array.max()) - first + 1, bool)
    flags[array - first] = True
    return Positions(first, int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little"))


def runs_of(line: Codes, length: int) -> tuple[int, int] | None:
    """Returns how often each position repeats in a row and how often the whole axis repeats; None if out of order."""
    inner = int((line != line[0]).argmax()) or line.size
    in_order = line.size % (inner * length) == 0 and np.array_equal(line, np.arange(line.size) // inner % length)
    return (inner, line.size // (inner * length)) if in_order else None


def as_rows(array: NDArray[Any], dims: tuple[int, ...]) -> NDArray[Any]:
    """Reshapes the array to a matrix in which each row holds the elements along `dims`."""
    return np.moveaxis(array, dims, range(-len(dims), 0)).reshape(-1, prod(array.shape[dim] for dim in dims))


class Codebook:
    """Translates between codes and position sets, for axes of one length."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._sets = [EMPTY, solid(0, length)]
        self._codes = {
            (positions, positions.bits.bit_length()): -1 - index for index, positions in enumerate(self._sets)
        }
        """The code of each set. The width is in the key, since Python has only 61 hashes for the masks of ranges."""
        self.memo = Memo()
        """Caches operations on the terms whose first axis uses this codebook."""
        self._words = np.zeros((0, -(-length // 64)), "<u8")
        """Each single position and then each set, as a bit mask in 64-bit words. Filled on demand."""

    def counts_up(self, codes: Codes) -> bool:
        """Whether the codes are every position once, in order."""
        return codes.size == self.length and codes.astype(np.int32, copy=False).tobytes() == self._in_order

    @cached_property
    def _in_order(self) -> bytes:
        return np.arange(self.length, dtype=np.int32).tobytes()

    def code(self, positions: Positions) -> int:
        if positions.bits == 1:
            return positions.first
        code = self._codes.setdefault((positions, positions.bits.bit_length()), -1 - len(self._sets))
        if code < -len(self._sets):
            self._sets.append(positions)
        return code

    def positions(self, code: int) -> Positions:
        return Positions(code, 1) if code >= 0 else self._sets[-1 - code]

    def union(self, codes: Codes, dims: tuple[int, ...]) -> Codes:
        """Returns the union of the sets along `dims`, which are kept with size 1."""
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(codes.shape))
        rows = as_rows(codes, dims)
        if rows.shape[1] == 2 and len(rows) > _MANY_PAIRS:
            return self._united_pairs(rows).reshape(kept)
        if self.length <= _MOST_IN_WORDS and len(rows) > _FEW_ROWS:
            return self._united_in_words(rows).reshape(kept)
        known: dict[bytes, int] = {}
        unions = (
            known[key] if (key := row.tobytes()) in known else known.setdefault(key, self._union_of(row))
            for row in rows
        )
        return np.fromiter(unions, np.int32, len(rows)).reshape(kept)

    def _united_pairs(self, rows: Codes) -> Codes:
        """Takes the union of each distinct pair once. Neighbours are mostly equal, so only run starts are sorted."""
        keys = np.ascontiguousarray(rows, np.int32).view(np.int64).ravel()
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        pairs, inverse = np.unique(keys[starts], return_inverse=True)
        distinct = pairs.view(np.int32).reshape(-1, 2)
        is_short = self.length <= _MOST_IN_WORDS
        each = self._united_in_words(distinct) if is_short else np.array(list(map(self._union_of, distinct)), np.int32)
        return each[inverse].repeat(np.diff(starts, append=len(keys)))

    def _united_in_words(self, rows: Codes) -> Codes:
        """Takes the unions of all rows with one vectorised OR over bit masks. This suits a short axis."""
        size = 8 * -(-self.length // 64)
        if len(self._words) < self.length + len(self._sets):
            singles = [] if len(self._words) else [Positions(n, 1) for n in range(self.length)]
            new = [*singles, *self._sets[max(0, len(self._words) - self.length) :]]
            packed = b"".join((positions.bits << positions.first).to_bytes(size, "little") for positions in new)
            self._words = np.concatenate([self._words, np.frombuffer(packed, "<u8").reshape(len(new), -1)])
        united = np.bitwise_or.reduce(self._words[np.where(rows >= 0, rows, self.length - 1 - rows)], 1)
        keys = np.ascontiguousarray(united).view(f"V{size}" if size > 8 else "<u8").ravel()
        distinct, inverse = np.unique(keys, return_inverse=True)
        codes = [self.code(_from_bits(0, int.from_bytes(words.tobytes(), "little"))) for words in distinct]
        return np.array(codes, np.int32)[inverse]

    def flagged(self, flags: NDArray[np.bool_], dim: int, first: int) -> Codes:
        """Encodes each line of flags along `dim` as a set, where flag 0 is position `first`. `dim` keeps size 1."""
        lines = np.packbits(np.moveaxis(flags, dim, -1), -1, bitorder="little")
        marks = (int.from_bytes(line.tobytes(), "little") for line in lines.reshape(-1, lines.shape[-1]))
        codes = [self.code(_from_bits(first, bits)) for bits in marks]
        return np.expand_dims(np.array(codes, np.int32).reshape(lines.shape[:-1]), dim)

    def running_union(self, codes: Codes, dim: int) -> Codes:
        """Returns the cumulative union of the sets along `dim`."""
        lines = np.moveaxis(codes, dim, -1)
        running = np.empty(lines.shape, np.int32)
        for line in np.ndindex(lines.shape[:-1]):
            so_far = EMPTY
            for index, code in enumerate(lines[line].tolist()):
                so_far = so_far.joined(self.positions(code))
                running[(*line, index)] = self.code(so_far)
        return np.moveaxis(running, -1, dim)

    def _union_of(self, row: Codes) -> int:
        if len(row) > 16:
            total, others = positions_of(row[row >= 0]), row[row < NOTHING]
        else:
            total, others = EMPTY, row
        for code in set(others.tolist()):
            total = total.joined(self.positions(code))
        return self.code(total)
