"""Taint tracking: each input element carries its position, and each later element the positions that reach it.

Unlike a layer list, this needs no pattern and keeps the axes together. It holds at one size only.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfcli.network.layers import Layer

Numbers = NDArray[np.integer[Any]]
NONE = -1
"""In place of a position: the element carries none."""


@dataclass(frozen=True, eq=False)
class Taint:
    """The positions to follow from one input."""

    input: int
    positions: Numbers
    """The position of each element, in a shape that broadcasts to the input."""
    keeps_sets: bool = False
    """Whether to keep every position that reaches an element. If not, only the highest is kept, which is faster."""


@dataclass(frozen=True, eq=False)
class Reads:
    """The positions of one taint that reach each element of a tensor. The arrays broadcast to the tensor."""

    highest: Numbers
    """If the sets are kept, this only tells them apart. It is `NONE` for an empty one."""
    includes: Callable[[Numbers], NDArray[np.bool_]] | None = None
    """If the sets are kept: says whether each element reads the position that is given for it."""

    def is_like(self, other: "Reads") -> bool:
        """Whether both read the same, in whatever arrangement of the elements."""
        return np.array_equal(np.sort(self.highest, None), np.sort(other.highest, None))


@dataclass(eq=False, slots=True)
class Node:
    """One layer or operation, with what its result reads."""

    layer: Callable[[], Layer]
    """Gives the name and the line. It is called only for a finding."""
    sources: tuple["Node", ...]
    shape: tuple[int, ...]
    reads: Mapping[int, Reads | None]
    """By the index of each taint that reaches it. None where the arrays are too large to keep."""
    computes: bool = True
    """False for a view, which only rearranges its source."""
