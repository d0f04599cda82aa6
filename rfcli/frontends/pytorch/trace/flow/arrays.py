"""Arrays that have a tensor's rank, but size 1 along each dimension where they do not vary."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Array = TypeVar("Array", bound=NDArray[Any])


def varying(array: NDArray[Any]) -> list[int]:
    return [dim for dim, size in enumerate(array.shape) if size > 1]


def along_dim(values: Array, dim: int, rank: int) -> Array:
    return values.reshape([-1 if other == dim else 1 for other in range(rank)])  # type: ignore[return-value]


def everywhere(rank: int) -> Mask:
    return np.ones((1,) * rank, bool)


def compact(array: Array) -> Array:
    """Cuts each dimension along which the array does not vary down to size 1."""
    return array.copy() if array.size == 1 else compact_view(array).copy()


def compact_view(array: Array) -> Array:
    small: Any = array[tuple(slice(None) if stride else slice(1) for stride in array.strides) or ...]
    for dim in varying(small):
        before = (slice(None),) * dim
        first = small[(*before, slice(1))]
        if (small[(*before, slice(-1, None))] == first).all() and (small == first).all():
            small = first
    return small  # type: ignore[no-any-return]


def left_of(present: Mask, hidden: Mask) -> Mask:
    """Gives what is present and not hidden: compact and read-only, so that terms can share it."""
    left = np.asarray(present > hidden)  # `present & ~hidden`, in one array.
    if left.shape == present.shape and np.count_nonzero(left) == np.count_nonzero(present):
        return present
    small = view.copy() if (view := compact_view(left)).size < left.size else left
    small.flags.writeable = False
    return small
