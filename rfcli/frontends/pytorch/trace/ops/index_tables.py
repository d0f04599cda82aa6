"""Which element of a table each index points at, for all the operators that read or write at indices."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow import terms as on_terms
from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, compact
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled
from rfcli.network.tables import MAX_TABLE

GATHERS = ("index", "_unsafe_index", "index_select", "gather")
SCATTERS = (
    *("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
)


@dataclass(frozen=True)
class Addressing:
    table: Shape
    dense: Shape
    """The shape of what is read, or of what is written."""
    indices: list[tuple[torch.Tensor, Shape]]
    """The index tensors, each with the shape in which it broadcasts to `dense`."""
    addressed: list[int]
    """The dimension of the table that each index is for."""
    kept: dict[int, int]
    """For each other dimension of the table, the dense one that runs along it."""

    @classmethod
    def of(cls, call: OperatorCall, name: str) -> "Addressing | None":
        """Reads a call's arguments; None if it indexes with a boolean mask."""
        table = tuple(call.first.shape) or (1,)
        if "indices" not in call:
            dim, index = call["dim"] % len(table), call["index"]
            shape = tuple(index.shape) or (1,)
            if name.startswith("index"):
                shape = tuple(index.numel() if other == dim else 1 for other in range(len(table)))
            dense = (*table[:dim], index.numel(), *table[dim + 1 :]) if name.startswith("index") else shape
            return cls(
                table, dense, [(index, shape)], [dim], {other: other for other in range(len(table)) if other != dim}
            )
        given = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            return None
        shared = np.broadcast_shapes(*(tuple(index.shape) for index in given.values()))
        rest = [dim for dim in range(len(table)) if dim not in given]
        start = min(given) if max(given) - min(given) + 1 == len(given) else 0
        dense = (*(table[dim] for dim in rest[:start]), *shared, *(table[dim] for dim in rest[start:]))
        after = (1,) * (len(rest) - start)
        indices = [
            (index_tensor, (*(1,) * (start + len(shared) - index_tensor.dim()), *index_tensor.shape, *after))
            for index_tensor in given.values()
        ]
        kept = {dim: place + len(shared) * (place >= start) for place, dim in enumerate(rest)}
        return cls(table, dense, indices, list(given), kept)

    def _coordinate(self, dim: int) -> NDArray[Any]:
        if dim in self.kept:
            return along_dim(np.arange(self.dense[self.kept[dim]]), self.kept[dim], len(self.dense))
        index, shape = self.indices[self.addressed.index(dim)]
        return np.asarray(compact(index.cpu().numpy().reshape(shape)) % self.table[dim])

    def taken(self, dep_map: DependencyMap) -> DependencyMap:
        """Returns the map of what is read. Along a dimension where that is all alike, the index does not matter."""
        zero = np.zeros((1,) * len(self.dense), np.int64)

        def take(array: Any) -> Any:
            small = compact(array)
            return np.asarray(small[tuple(self._coordinate(d) if n > 1 else zero for d, n in enumerate(small.shape))])

        return dep_map.broadcast(self.table).moved(self.dense, take)

    def fitted(self, values: DependencyMap) -> DependencyMap:
        """Returns the map of what is written, in the dense shape. `scatter` uses only a corner of a larger source."""
        if values.rank > len(self.dense):
            values = values.reshaped(values.shape[values.rank - len(self.dense) :])
        if values.rank == len(self.dense) and any(
            given_size > size for given_size, size in zip(values.shape, self.dense)
        ):
            return values.moved(self.dense, lambda array: array[tuple(map(slice, self.dense))])
        return values.broadcast(self.dense)

    def put(self, dense: DependencyMap) -> DependencyMap:
        """Gives each element of the table what all the elements read that land on it."""
        places = [self._coordinate(dim) for dim in self.addressed]
        passing = {
            dim: kept_dim
            for dim, kept_dim in self.kept.items()
            if self.dense[kept_dim] == self.table[dim] and all(place.shape[kept_dim] == 1 for place in places)
        }
        bound = [dim for dim in range(len(self.table)) if dim not in passing]
        spread = [dense_dim for dense_dim in range(len(self.dense)) if dense_dim not in passing.values()]
        sizes, rest = [self.table[dim] for dim in bound], [self.table[dim] for dim in passing]
        shape = [size if dense_dim in spread else 1 for dense_dim, size in enumerate(self.dense)]
        targets = np.ravel_multi_index([np.broadcast_to(self._coordinate(dim), shape) for dim in bound], sizes)
        lined_up = dense.permuted([*spread, *passing.values()]).reshaped((prod(shape), *rest))
        landed = collected(lined_up, np.ravel(targets), prod(sizes)).reshaped((*sizes, *rest))
        return landed.permuted(np.argsort([*bound, *passing]).tolist())

    def put_anywhere(self, dense: DependencyMap) -> DependencyMap:
        """Gives each element of the table what all the elements read that could land on it."""
        whole = {dim: kept_dim for dim, kept_dim in self.kept.items() if self.dense[kept_dim] == self.table[dim]}
        if any(dense.varies_along(kept_dim) for dim, kept_dim in self.kept.items() if dim not in whole):
            raise Unmodelled("it writes to only a part of an axis, at indices that are not fixed")
        merged = dense.reduced(dense_dim for dense_dim in range(dense.rank) if dense_dim not in whole.values())
        shape = [size if dim in whole else 1 for dim, size in enumerate(self.table)]
        return merged.reshaped(shape).broadcast(self.table)

    @property
    def spread_dims(self) -> list[int]:
        """The dense dimensions that the indices have made."""
        return [dense_dim for dense_dim in range(len(self.dense)) if dense_dim not in self.kept.values()]


def values_of(call: OperatorCall) -> Any:
    """Returns what an operator writes at its indices: a tensor, or a number."""
    return call[next(name for name in ("src", "source", "value", "values") if name in call)]


def collected(dep_map: DependencyMap, targets: NDArray[Any], count: int) -> DependencyMap:
    """Gives `count` elements along the first dimension, each with what the elements read that have it for a target."""
    order, sizes = np.argsort(targets, kind="stable"), np.bincount(targets, minlength=count)
    if count * int(sizes.max()) > MAX_TABLE:
        raise Unmodelled("too many elements land on one place to follow")
    table = np.full((count, int(sizes.max())), -1)
    table[targets[order], np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)] = order
    return dep_map.mapped((count, *dep_map.shape[1:]), lambda term: on_terms.gathered(term, 0, table))
