"""Finds the constant part of a view without expanding that of its base, such as one mask to all the heads."""

import torch

from rfcli.frontends.pytorch.trace.constants.parts import ConstantPart

Layout = tuple[tuple[int, ...], tuple[int, ...], int]
"""A tensor's shape, strides and offset in its storage."""


def seen_through(part: ConstantPart, base: Layout, view: Layout) -> ConstantPart | None:
    """Returns the part of a view that only slices, reorders or adds dimensions; None for any other view."""
    (sizes, strides, offset), (view_sizes, view_strides, view_offset) = base, view
    dims = sorted((dim for dim, size in enumerate(sizes) if size > 1), key=strides.__getitem__, reverse=True)
    if 0 in (*sizes, *view_sizes) or view_offset < offset or not _is_dense(sizes, strides, dims):
        return None

    def index_of(distance: int) -> list[int]:
        """Splits a distance in the storage into steps along the base's dimensions."""
        index = [0] * len(sizes)
        for dim in dims:
            index[dim], distance = divmod(distance, strides[dim])
        return index

    first = index_of(view_offset - offset)
    steps = [index_of(stride if size > 1 else 0) for size, stride in zip(view_sizes, view_strides)]
    for dim, size in enumerate(sizes):
        if first[dim] + sum(step[dim] * (count - 1) for step, count in zip(steps, view_sizes)) >= size:
            return None  # It runs over into another dimension, as a merged one does.

    def viewed(array: torch.Tensor) -> torch.Tensor:
        own = array.expand(sizes).stride()
        start, *new_strides = (sum(count * stride for count, stride in zip(index, own)) for index in (first, *steps))
        shape = [size if stride else 1 for size, stride in zip(view_sizes, new_strides)]
        return array.as_strided(shape, new_strides, array.storage_offset() + start)

    return ConstantPart(view_sizes, viewed(part.value), viewed(part.variable))


def _is_dense(sizes: tuple[int, ...], strides: tuple[int, ...], dims: list[int]) -> bool:
    """Whether these dimensions, from the widest stride to the narrowest, fill a span of the storage without a gap."""
    spans = [*(sizes[dim] * strides[dim] for dim in dims[1:]), 1]
    return bool(dims) and [strides[dim] for dim in dims] == spans
