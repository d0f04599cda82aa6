"""Makes the layers of one call of a step graph. A chunk is too short to show a pattern, so each layer is a table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, everywhere, varying
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape, combined
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.layer_plan import Urgency
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, PendingLayer, PendingNetwork, uncounted
from rfcli.frontends.pytorch.trace.flow.positions import NOTHING, Positions
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing
from rfcli.network import INPUT, SAME, Edge, Global, Role, Scan, Step, Transposed

Table = dict[int, list[Positions]]
"""For each source layer, the source cells that each cell reads.

A cell is a slice of a tensor whose elements all have the same dependencies.
"""

_FEATURE_MIXING_ROLES = (Role.DENSE, Role.PRODUCT, Role.SPECTRAL)


@dataclass
class CallTables:
    """The dependency tables of the layers of one call, and what is known of their time dimensions."""

    tables: dict[int, Table] = field(default_factory=dict)
    """Each layer's table. For a state, it is the table of the value that the previous call returned for it."""
    states: dict[int, int] = field(default_factory=dict)
    """The layer of each state, by its index among the inputs."""
    along_time: set[int] = field(default_factory=lambda: {INPUT})
    """The layers whose cells are known to be time steps, even if all the cells have the same dependencies."""
    transposed: dict[int, Transposed] = field(default_factory=dict)
    """The step of each layer that is a transposed convolution."""
    mixes_time: bool = False
    """A dense layer, a matrix product or a Fourier transform has used the time steps of a chunk as its features."""


class TableBuilder(LayerBuilder):
    """A layer builder that records an exact table for each layer, and fits no patterns."""

    fits_patterns = False

    def __init__(self, pending: PendingNetwork) -> None:
        super().__init__(pending)
        self.made = CallTables()
        self._scan: Operation | None = None

    def state(self, index: int, shape: Shape, dims: tuple[int, ...]) -> DependencyMap:
        """Adds a source layer for a state, with one cell for each index along `dims`, and returns its map."""
        grid = grid_of(shape, dims)
        self.pending.layers.append(PendingLayer((), (prod(grid),), None, repeats=(1,)))
        layer = self.made.states[index] = len(self.pending.layers) - 1
        if shape[-1] != prod(shape) and len(dims) == 1:  # A flat vector may hold anything.
            self.made.along_time.add(layer)
        codes = np.arange(prod(grid), dtype=np.int32).reshape(grid)
        return DependencyMap(shape, (Term(layer, self.pending.books(layer), (codes,), everywhere(len(shape))),))

    def as_layer(
        self, dep_map: DependencyMap, operation: Operation | None, urgency: Urgency = Urgency.ANY_ARRANGEMENT
    ) -> DependencyMap | None:
        """Makes a layer if the elements' dependencies differ along one dimension at most, which may then be time."""
        dims = differing_dims(dep_map)
        if (
            operation
            and Role.of(operation.type) in _FEATURE_MIXING_ROLES
            and not any(self.is_time(dep_map, dim) for dim in dims)
        ):
            timed = (term for term in dep_map.terms if term.layer in self.made.along_time)
            self.made.mixes_time |= any(term.codes[0].min() < NOTHING for term in timed)
        if not dep_map.terms or dep_map.held or len(dims) > 1 or operation is None or operation.type == "concat":
            return None
        if operation is self._scan:  # A scan's layer waits until its initial state is joined in.
            self._scan = None
            return None
        if (dims and self._holds_channels(dep_map, dims[0])) or (
            not operation.weighted and self._only_rearranges(dep_map)
        ):
            return None
        return self.layer_along(dep_map, next(iter(dims), None), operation)

    def _holds_channels(self, dep_map: DependencyMap, dim: int) -> bool:
        """Whether `dim` is no time dimension: branches were concatenated along it, or it repeats the time steps."""
        steps = (term.present_codes(0).ravel() for term in dep_map.terms if term.layer in self.made.along_time)
        return not dep_map.varies_along(dim) or any((np.diff(codes[codes >= 0]) < 0).any() for codes in steps)

    def _only_rearranges(self, dep_map: DependencyMap) -> bool:
        """Whether the map only moves cells, so that each element reads one at most.

        A map that is exactly one layer's output counts only if that layer is a state.
        """
        if dep_map.is_layer_output and dep_map.terms[0].present.size == 1:
            return dep_map.terms[0].layer in self.made.states.values()
        reads_one_each = all(term.present_codes(0).min() >= 0 for term in dep_map.terms)
        return reads_one_each and bool(np.max(sum(term.present.astype(np.int16) for term in dep_map.terms)) <= 1)

    def layer_along(self, dep_map: DependencyMap, dim: int | None, operation: Operation) -> DependencyMap:
        """Makes a layer with one cell for each index along `dim`, and returns its map."""
        grid = grid_of(dep_map.shape, () if dim is None else (dim,))
        table = table_of(dep_map, grid)
        edges = [Edge(source, (SAME,)) for source in table]
        layer = self.pending.add(edges, (prod(grid),), operation, uncounted(dep_map.trail))
        pending_layer = self.pending.layers[layer]
        pending_layer.shape, pending_layer.dims = dep_map.shape, (None if dim is None else dim - dep_map.rank,)
        self.made.tables[layer] = table
        if dim is not None and self.is_time(dep_map, dim):
            self.made.along_time.add(layer)
        codes = np.arange(prod(grid), dtype=np.int32)
        codes = codes.reshape(grid) if dim is None else along_dim(codes, dim, dep_map.rank)
        return DependencyMap(
            dep_map.shape, (Term(layer, self.pending.books(layer), (codes,), everywhere(dep_map.rank)),)
        )

    def is_time(self, dep_map: DependencyMap, dim: int) -> bool:
        """Whether `dim` runs over the cells of a layer that are known to be time steps."""
        return any(term.layer in self.made.along_time and term.varies_along(dim) for term in dep_map.terms)

    def after_steps(
        self, before: DependencyMap, after: DependencyMap, steps: Mapping[int, Step], operation: Operation
    ) -> DependencyMap:
        """Returns the map after a window or a scan, and makes a layer of it if the time dimension would be lost.

        The dimension is lost when the steps leave all elements along it with the same dependencies.
        """
        if len(steps) != 1 or not after.terms:
            return after
        ((dim, step),) = steps.items()
        if isinstance(step, Global) and step.keeps_positions:
            return combined([before, after], after.shape)
        if isinstance(step, Scan) and after.differs_along(dim):
            self._scan = operation
        upsamples = step.local is not None and step.local.upsamples
        if upsamples and before.rank == 3 and before.shape[dim] == 1:  # One step becomes several.
            after = after.reduced(set(differing_dims(after)) - {dim}).broadcast(after.shape)
        elif not (before.differs_along(dim) if isinstance(step, Transposed) else self._loses_time(before, after, dim)):
            return after
        if set(differing_dims(after)) - {dim}:
            return after
        made = self.layer_along(after, dim, operation)
        self.made.along_time.add(made.terms[0].layer)
        if isinstance(step, Transposed):
            self.made.transposed[made.terms[0].layer] = step
        return made

    def _loses_time(self, before: DependencyMap, after: DependencyMap, dim: int) -> bool:
        """Whether all time steps along `dim` now read the same cells, as after a window wider than the chunk."""
        return self.is_time(before, dim) and after.shape[dim] > 1 and not after.differs_along(dim)


def differing_dims(dep_map: DependencyMap) -> list[int]:
    """Returns the dimensions along which the elements' dependencies differ."""
    return sorted({dim for term in dep_map.terms for array in (*term.codes, term.present) for dim in varying(array)})


def grid_of(shape: Shape, dims: tuple[int, ...]) -> Shape:
    """Returns `shape` with size 1 in every dimension but `dims`."""
    return tuple(size if dim in dims else 1 for dim, size in enumerate(shape))


def table_of(dep_map: DependencyMap, grid: Shape) -> Table:
    """Returns what each cell of the grid reads. All elements of a cell must have the same dependencies."""
    table: Table = {}
    for term in dep_map.terms:
        codes = np.broadcast_to(absent_as_nothing(term, 0), grid).ravel().tolist()
        rows = list(map(term.books[0].positions, codes))
        table[term.layer] = list(map(Positions.joined, table[term.layer], rows)) if term.layer in table else rows
    return table
