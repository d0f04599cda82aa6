"""Arrays that have a tensor's rank, but size 1 along each dimension where they do not vary."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Array = TypeVar("Array", bound=NDArray[Any])


def varying(array: NDArray[Any]) -> list[int]:
    """Returns the dimensions along which the array has more than one element."""
    return [dim for dim, size in enumerate(array.shape) if size > 1]


def along_dim(values: Array, dim: int, rank: int) -> Array:
    """Reshapes `values` to the given rank, so that they lie along `dim`."""
    return values.reshape([-1 if other == dim else 1 for other in range(rank)])  # type: ignore[return-value]


def everywhere(rank: int) -> Mask:
    """Returns an all-true mask that broadcasts to any shape of this rank."""
    return np.ones((1,) * rank, bool)


def compact(array: Array) -> Array:
    """Returns a copy with size 1 along each dimension where the array does not vary."""
    return array.copy() if array.size == 1 else compact_view(array).copy()


def compact_view(array: Array) -> Array:
    """Like `compact`, but returns a view."""
    small: Any = array[tuple(slice(None) if stride else slice(1) for stride in array.strides) or ...]
    for dim in varying(small):
        before = (slice(None),) * dim
        first = small[(*before, slice(1))]
        if (small[(*before, slice(-1, None))] == first).all() and (small == first).all():
            small = first
    return small  # type: ignore[no-any-return]


def unmasked_part(present: Mask, hidden: Mask) -> Mask:
    """Returns `present & ~hidden`. A new mask is compact and read-only, so that terms can share it."""
    remaining = np.asarray(present > hidden)  # Needs no temporary array for `~hidden`.
    if remaining.shape == present.shape and np.count_nonzero(remaining) == np.count_nonzero(present):
        return present
    small = view.copy() if (view := compact_view(remaining)).size < remaining.size else remaining
    small.flags.writeable = False
    return small
