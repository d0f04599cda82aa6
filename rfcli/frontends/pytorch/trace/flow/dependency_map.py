"""The dependency map of a tensor, and how tensor operations transform it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow import terms as on_terms
from rfcli.frontends.pytorch.trace.flow.arrays import Mask, along_dim, compact, unmasked_part
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.flow.terms import Term, any_present, merged, tidied

Shape = tuple[int, ...]
_FEWEST_SCAN_STEPS = 32
"""Fewer maps are cheap enough to concatenate one by one."""


@dataclass(eq=False, slots=True)
class DependencyMap:
    """The layer positions that each element of a tensor reads. A constant's map has no terms.

    Maps and terms are never changed. They are not frozen, since that would slow a trace down.

    Each element of a tensor with 2 channels and 3 steps reads its own step. A sum over time then reads them all:

    >>> from rfcli.frontends.pytorch.trace.flow.positions import Codebook
    >>> book = Codebook(3)
    >>> own_step = Term(0, (book,), (np.array([[0, 1, 2]], np.int32),), np.ones((1, 1), bool))
    >>> summed = DependencyMap((2, 3), (own_step,)).reduced([1])
    >>> summed.shape, book.positions(summed.terms[0].codes[0].item()).listed()
    ((2, 1), (0, 1, 2))
    """

    shape: Shape
    terms: tuple[Term, ...] = ()
    parts: tuple[Term, ...] | None = None
    """After a concatenation, the separate terms of its branches, in case only some channels are used later."""
    trail: tuple[Operation, ...] = ()
    """The latest operations that led to this map and have made no layer."""
    held: bool = False
    """The tensor holds attention weights, which make no layer until they are applied to the values."""
    untried: bool = False
    """No attempt has been made yet to turn this map into a layer."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_layer_output(self) -> bool:
        """Whether the map is exactly one layer's output, in any arrangement of its positions."""
        return len(self.terms) == 1 and all(self.terms[0].labels_axis)

    @property
    def present(self) -> Mask:
        """The mask of the elements that depend on some layer."""
        return any_present(self.terms, self.rank)

    def varies_along(self, dim: int) -> bool:
        return any(term.varies_along(dim) for term in self.terms)

    def differs_along(self, dim: int) -> bool:
        """Whether the elements along `dim` read different positions, or differ in which layers they read."""
        return any(term.varies_along(dim) or term.present.shape[dim] > 1 for term in self.terms)

    def mapped(self, shape: Shape, change: Callable[[Term], Term | None], task: object = None) -> "DependencyMap":
        """Applies `change` to each term. A `task` is a cache key that, with both shapes, identifies the change."""
        terms = self.terms
        if task and not all(term.is_uniform for term in terms):
            change = partial(on_terms.remembered, (task, self.shape, shape), change)
        if self.parts is not None:
            parts = [change(part) for part in self.parts]
            if all(parts):
                return replace(self, shape=shape, terms=merged(map(change, terms)), parts=merged(parts))
            return replace(self, shape=shape, terms=merged(parts), parts=None, untried=True)
        return DependencyMap(shape, merged(map(change, terms)), None, self.trail, self.held, self.untried)

    def _relabelled(self, shape: Shape, change: Callable[[Any], Any]) -> "DependencyMap":
        """Permutes the dimensions, or adds or drops some along which nothing varies. No terms need merging."""
        terms = tuple([term.relabelled(change) for term in self.terms])
        parts = self.parts and tuple([part.relabelled(change) for part in self.parts])
        return DependencyMap(shape, terms, parts, self.trail, self.held, self.untried)

    def moved(self, shape: Shape, move: Callable[[Any], Any], task: object = None) -> "DependencyMap":
        """Rearranges the map with `move`, which takes an array of the tensor's shape and zero-fills new elements."""
        moved_by_id: dict[int, Any] = {}

        def move_once(array: Any) -> Any:
            if id(array) not in moved_by_id:
                moved_by_id[id(array)] = compact(move(np.broadcast_to(array, self.shape)))
            return moved_by_id[id(array)]

        return self.mapped(shape, lambda term: tidied(term.mapped(move_once)), task)

    def reshaped(self, shape: Sequence[int]) -> "DependencyMap":
        if tuple(shape) == self.shape:
            return self
        old, new = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (self.shape, shape))
        # Broadcasting the arrays to full size is costly, and needless if only dimensions of size 1 come or go.
        keeps_dims = [self.shape[dim] for dim in old] == [shape[dim] for dim in new]
        if keeps_dims or all(term.is_uniform for term in (*self.terms, *(self.parts or ()))):
            places = dict(zip(new, old)) if keeps_dims else {}
            origins = list(map(places.get, range(len(shape))))

            def regrouped(array: Any) -> Any:
                return array.reshape([1 if dim is None else array.shape[dim] for dim in origins])

            if 0 not in shape:
                return self._relabelled(tuple(shape), regrouped)
        return self.moved(tuple(shape), lambda array: array.reshape(shape), "reshape")

    def permuted(self, order: Sequence[int]) -> "DependencyMap":
        if list(order) == list(range(self.rank)):
            return self
        return self._relabelled(tuple(self.shape[dim] for dim in order), lambda array: array.transpose(order))

    def transposed(self) -> "DependencyMap":
        return self.permuted([*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def unsqueezed(self, dim: int) -> "DependencyMap":
        dim %= self.rank + 1
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        return self._relabelled(shape, lambda array: array[(*(slice(None),) * dim, None)])

    def broadcast(self, shape: Sequence[int]) -> "DependencyMap":
        extra = (None,) * (len(shape) - self.rank)
        if tuple(shape) == self.shape:
            return self
        if not extra:
            return DependencyMap(tuple(shape), self.terms, self.parts, self.trail, self.held, self.untried)
        return self._relabelled(tuple(shape), lambda array: array[extra])

    def reduced(self, dims: Iterable[int]) -> "DependencyMap":
        """Takes the union of the dependencies along `dims`, which are kept with size 1."""
        chosen = sorted({dim % self.rank for dim in dims}) if self.rank else []
        shape = tuple(1 if dim in chosen else size for dim, size in enumerate(self.shape))
        task = "reduce", *chosen
        joined = self.mapped(shape, lambda term: term if term.is_uniform else on_terms.reduced(term, chosen), task)
        return replace(joined, held=False) if joined.held else joined

    def reduced_in_groups(self, dim: int, groups: int, size: int) -> "DependencyMap":
        """Mixes the channels along `dim` within each group, as a grouped convolution with `size` outputs does."""
        before, after = self.shape[:dim], self.shape[dim + 1 :]
        uniform = not any(term.varies_along(dim) or term.present.shape[dim] > 1 for term in self.parts or self.terms)
        if uniform or groups == 1:
            return self.reduced([dim]).broadcast((*before, size, *after))
        table = np.arange(self.shape[dim]).reshape(groups, -1).repeat(size // groups, 0)
        return self.gathered(dim, table)

    def gathered(self, dim: int, table: NDArray[np.int64]) -> "DependencyMap":
        """Makes element i along `dim` read the elements that row i of the table lists; -1 lists nothing."""
        shape = (*self.shape[:dim], len(table), *self.shape[dim + 1 :])
        return self.mapped(shape, lambda term: on_terms.gathered(term, dim, table))

    def only_where(self, mask: Mask) -> "DependencyMap":
        return self.except_where(~mask)

    def except_where(self, hidden: Mask) -> "DependencyMap":
        remaining: dict[int, Mask] = {}  # Terms that share a mask share the result, since masks may be large.

        def masked(term: Term) -> Term | None:
            if (key := id(term.present) if term.present.size > 1 else int(term.present.item())) not in remaining:
                remaining[key] = unmasked_part(term.present, hidden)
            return on_terms.tidied(replace(term, present=remaining[key]))

        return self.mapped(self.shape, masked)


def combined(dep_maps: Iterable[DependencyMap], shape: Sequence[int]) -> DependencyMap:
    """Returns the elementwise union of the maps, broadcast to `shape`."""
    operands = [dep_map.broadcast(shape) for dep_map in dep_maps if dep_map.terms]
    if len(operands) == 1:
        return operands[0]
    has_parts = any(operand.parts for operand in operands)
    return DependencyMap(
        tuple(shape),
        merged(term for operand in operands for term in operand.terms),
        merged(part for operand in operands for part in operand.parts or operand.terms) if has_parts else None,
        _joint_trail(operands),
        any(operand.held for operand in operands),
    )


def _joint_trail(dep_maps: Sequence[DependencyMap]) -> tuple[Operation, ...]:
    return tuple(dict.fromkeys(operation for dep_map in dep_maps for operation in dep_map.trail))


def _with_iterations_joined(dep_maps: Sequence[DependencyMap], dim: int) -> Iterator[DependencyMap]:
    """Concatenates each run of uniform maps of one layer, as a loop's iterations produce, in a single operation.

    Concatenating them one by one would take quadratic time.
    """

    def layer(dep_map: DependencyMap) -> int | None:
        is_an_iteration = len(dep_map.terms) == 1 and not dep_map.parts and dep_map.terms[0].is_uniform
        return dep_map.terms[0].layer if is_an_iteration and not dep_map.terms[0].stencil else None

    for shared, group in groupby(dep_maps, layer):
        run = list(group)
        if shared is None or len(run) == 1:
            yield from run
            continue
        terms, sizes = [iteration.terms[0] for iteration in run], [iteration.shape[dim] for iteration in run]
        codes = (np.concatenate(arrays, dim).repeat(sizes, dim) for arrays in zip(*(term.codes for term in terms)))
        term = replace(terms[0], codes=tuple(map(compact, codes)))
        shape = (*run[0].shape[:dim], sum(sizes), *run[0].shape[dim + 1 :])
        yield DependencyMap(shape, (term,), None, _joint_trail(run), any(iteration.held for iteration in run))


def _with_scan_steps_joined(dep_maps: Sequence[DependencyMap], dim: int) -> Iterator[DependencyMap]:
    """Does the same for a loop over flattened axes, whose steps have stencils and may run several scans at once."""

    def layers(dep_map: DependencyMap) -> tuple[tuple[int, ...], ...] | None:
        has_axes = bool(dep_map.terms) and len(dep_map.terms[0].codes) > 1
        if not has_axes or dep_map.shape[dim] > 1 or dep_map.held:
            return None
        return tuple(tuple(term.layer for term in terms) for terms in (dep_map.terms, dep_map.parts or ()))

    def stacked(arrays: Sequence[Any]) -> Any:
        return compact(np.concatenate(np.broadcast_arrays(*arrays), dim))

    def joined(terms: Sequence[Term]) -> Term | None:
        codes = tuple(map(stacked, zip(*(term.codes for term in terms))))
        whole = replace(terms[0], codes=codes, present=stacked([term.present for term in terms]))
        return tidied(whole if len({term.stencil for term in terms}) == 1 else on_terms.irregular(whole))

    for shared, group in groupby(dep_maps, layers):
        run = list(group)
        if not shared or len(run) < _FEWEST_SCAN_STEPS:
            yield from run
            continue
        shape = (*run[0].shape[:dim], len(run), *run[0].shape[dim + 1 :])
        terms = merged(map(joined, zip(*(step.terms for step in run))))
        parts = merged(map(joined, zip(*(step.parts or () for step in run))))
        yield DependencyMap(shape, terms, parts or None, _joint_trail(run))


def concatenated(dep_maps: Sequence[DependencyMap], dim: int, shape: Shape) -> DependencyMap:
    def placed(term: Term, start: int, size: int) -> Term:
        def spread(array: Any) -> Any:
            if array.shape[dim] == 1:
                return array
            padding = [(0, 0)] * len(shape)
            padding[dim] = (start, shape[dim] - start - size)
            return np.pad(array, padding, "edge")

        is_inside = np.zeros(shape[dim], bool)
        is_inside[start : start + size] = True
        wide = term.mapped(spread)
        return replace(wide, present=wide.present & along_dim(is_inside, dim, len(shape)))

    dep_maps = list(_with_iterations_joined(list(_with_scan_steps_joined(dep_maps, dim)), dim))
    starts = accumulate((dep_map.shape[dim] for dep_map in dep_maps), initial=0)
    return combined(
        (
            dep_map.mapped(shape, lambda term: placed(term, start, dep_map.shape[dim]))  # noqa: B023
            for dep_map, start in zip(dep_maps, starts)
        ),
        shape,
    )
