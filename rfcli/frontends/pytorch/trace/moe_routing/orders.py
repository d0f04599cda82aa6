"""Follows routed rows from their sort or selection to where they are put back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from weakref import WeakSet

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.frontends.pytorch.trace.flow.arrays import compact, varying
from rfcli.frontends.pytorch.trace.flow.batch_rows import rows_read
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape, combined
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.frontends.pytorch.trace.labels import Follower
from rfcli.frontends.pytorch.trace.moe_routing.tallies import Holds, Tallies
from rfcli.frontends.pytorch.trace.ops import OperatorCall, OperatorRule
from rfcli.frontends.pytorch.trace.ops.index_tables import GATHERS, SCATTERS, Addressing, collected, values_of
from rfcli.frontends.pytorch.trace.rule_results import keep
from rfcli.model.operators import whole_storage
from rfcli.model.places import Site


@dataclass(eq=False)
class Order:
    """One sort or selection. Its rows are the elements of the sort key or the mask, numbered in flattened order."""

    operation: Operation
    site: Site
    shape: Shape
    dim: int | None
    """The dimension that is sorted; None for a selection."""
    root: int | None
    """The `Tally.root` of the key or the mask, if it has one."""
    first_layer: int
    share: float = 1
    """The share of the rows that the real selection picks."""
    fingerprint: int = 0
    """The lenient fingerprint of the key, which is the same whichever experts were skipped before it."""
    picked: int = 0
    """How many rows a selection pretends to pick."""
    key: int = 0
    """The label source that stands for the key or the mask."""
    undoes: "Order | None" = None
    """The order of which this one is the inverse permutation."""
    is_put_back: bool = False
    work: list[Operation] = field(default_factory=list)
    mixed: dict[frozenset[int], DependencyMap] = field(default_factory=dict)
    """Caches, by label sources, the dependency map of rows that are not put back and so may be in any order."""

    @property
    def rows(self) -> int:
        return prod(self.shape)


class Orders:
    """The sorts and selections of one run, and the row labels of the tensors that they have routed."""

    def __init__(
        self, builder: LayerBuilder, dep_maps: DependencyStore, constants: ConstantPropagation, tallies: Tallies
    ) -> None:
        self.all: list[Order] = []
        self.work_done = 0
        """Counts the operators whose routed rows have been put back."""
        self._builder, self._positions, self._constants, self._tallies = builder, dep_maps, constants, tallies
        self._rows = Follower(allows_noise=True)
        self._sources: dict[int, tuple[Order, DependencyMap]] = {}
        """For each label source, its order and the dependency map of its rows."""
        self._indices: WeakSet[torch.UntypedStorage] = WeakSet()
        """The routed tensors whose values depend only on each row's original position, and so hold for any order."""

    def has(self, tensor: torch.Tensor) -> bool:
        return bool(self.all) and self._rows.dep_maps.has(tensor)

    def begin(self, order: Order, key: DependencyMap) -> None:
        order.key = self._new_source(order, key.reshaped((order.rows,)))
        self.all.append(order)

    def mark(self, tensor: torch.Tensor, order: Order, rows: Codes, *, is_index: bool) -> None:
        """Labels the tensor's elements with the rows of `order` that they belong to."""
        self._rows.dep_maps.write(
            tensor, DependencyMap(tuple(tensor.shape), (self._rows.term(order.key, compact(rows)),))
        )
        if is_index:
            self._indices.add(tensor.untyped_storage())

    def _new_source(self, order: Order, reads: DependencyMap) -> int:
        source = self._rows.new_source(order.rows)
        self._sources[source] = order, reads
        return source

    def follow(self, call: OperatorCall, name: str, rule: OperatorRule | None, *, is_view: bool) -> Order | bool:
        """Tracks row labels through a call. Returns the order that it puts back, or else whether rows stay apart."""
        routed = [tensor for _, tensor in call.tensors() if self.has(tensor)]
        if is_view:
            if rule and (dep_maps := self._rows.through(call, rule)):
                self._rows.keep(call, dep_maps)
            return True
        orders = list(map(self._order_of, routed))
        if (order := orders[-1]) is None or None in orders:
            return False
        if name in (*GATHERS, *SCATTERS) and (addressing := Addressing.of(call, name)):
            indices = [tensor for tensor, _ in addressing.indices]
            if any(map(self._is_index, indices)) and self._depend_only_on_position(indices):
                route = self._gather if name in GATHERS else self._scatter
                return route(call, addressing)
        if name in ("sort", "argsort") and self._inverts(call, order):
            return True
        return len(set(orders)) == 1 and self._row_by_row(call, rule, order)

    def _is_index(self, tensor: torch.Tensor) -> bool:
        return self.has(tensor) and tensor.untyped_storage() in self._indices

    def _depend_only_on_position(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether each tensor is constant, or depends only on the original positions of the routed rows."""
        return all(
            self._is_index(tensor) if self.has(tensor) else self._constants.is_constant(tensor) for tensor in tensors
        )

    def _order_of(self, tensor: torch.Tensor) -> Order | None:
        """Returns the order of a tensor that holds all its rows, or whole groups by the pretended counts; else None."""
        dep_map = self._rows.get(tensor)
        if dep_map is None or len(orders := {self._sources[term.layer][0] for term in dep_map.terms}) > 1:
            return None
        (order,) = orders
        borders = self._tallies.borders.get(order.root or 0, set()) if order.dim is not None else set()
        for term in dep_map.terms:
            rows = np.unique(term.present_codes(0))
            is_group = rows[-1] - rows[0] + 1 == len(rows) and {int(rows[0]), int(rows[-1]) + 1} <= borders
            if rows[0] < 0 or not (len(rows) == (order.picked or order.rows) or is_group):
                return None
        return order if rows_read(dep_map) is not None else None

    def _row_by_row(self, call: OperatorCall, rule: OperatorRule | None, order: Order) -> bool:
        """Passes the labels through a call that treats each row separately and alike. Returns False for any other."""
        for name, tensor in call.tensors():
            tally = self._tallies.of(tensor) if name == "offs" else None
            is_offsets = tally is not None and tally.holds is Holds.OFFSETS and tally.root == order.root
            if not is_offsets and (name == "offs" or (self._positions.has(tensor) and not self.has(tensor))):
                return False
        is_index = self._depend_only_on_position([tensor for _, tensor in call.tensors()])
        if (dep_maps := self._rows.through(call, rule)) is None:
            return False
        self._rows.keep(call, dep_maps)
        for result in call.results:
            (self._indices.add if is_index else self._indices.discard)(result.untyped_storage())
        call.operation.macs = round(call.operation.macs * order.share)
        order.work.append(call.operation)
        return True

    def _addressed_rows(self, addressing: Addressing) -> tuple[Order, DependencyMap, Codes] | None:
        """Returns the order of the indices, their labels, and the row that each addressed element belongs to."""
        routed = [(tensor, shape) for tensor, shape in addressing.indices if self.has(tensor)]
        orders = {self._order_of(tensor) for tensor, _ in routed}
        dep_map = combined(
            (self._rows.dep_maps.get(tensor).reshaped(shape) for tensor, shape in routed), addressing.dense
        )
        rows, order = rows_read(dep_map), orders.pop()
        if orders or order is None or rows is None:
            return None
        constant = (
            compact(index.cpu().numpy().reshape(shape)) for index, shape in addressing.indices if not self.has(index)
        )
        # A constant index may vary with the rows only along the batch dimensions of a sort.
        by_place = {dim for index in constant for dim in varying(index)} & set(varying(rows))
        return None if by_place and len(varying(rows)) == 1 else (order, dep_map, rows)

    def _gather(self, call: OperatorCall, addressing: Addressing) -> Order | bool:
        if (addressed := self._addressed_rows(addressing)) is None:
            return False
        (order, index, rows), table = addressed, call.first
        if self.has(table):
            moved = addressing.taken(self._rows.dep_maps.get(table))
            if order.undoes is not self._order_of(table) or not _same_rows(moved, rows):
                return False
            assert order.undoes is not None
            return self._put_back(call, order.undoes, self._reads(moved))
        if order.undoes:
            return False
        taken = addressing.taken(call.dep_map(table))
        if any(taken.varies_along(dim) for dim in range(taken.rank) if rows.shape[dim] == 1):
            return False
        terms = index.terms
        if taken.terms:
            per_row = taken.reduced(dim for dim in range(taken.rank) if rows.shape[dim] == 1)
            reads = collected(per_row.reshaped((rows.size,)), rows.ravel(), order.rows)
            terms = (*terms, self._rows.term(self._new_source(order, reads), rows))
        self._rows.keep(call, [DependencyMap(call.shape, terms)])
        if self._constants.is_constant(table):
            self._indices.add(call.results[0].untyped_storage())
        order.work.append(call.operation)
        return True

    def _scatter(self, call: OperatorCall, addressing: Addressing) -> Order | bool:
        addressed, values = self._addressed_rows(addressing), values_of(call)
        if addressed is None or addressed[0].undoes or self.has(call.first):
            return False
        order, index, rows = addressed
        if isinstance(values, torch.Tensor) and self.has(values):
            moved = addressing.fitted(self._rows.dep_maps.get(values))
            if self._order_of(values) is not order or not _same_rows(moved, rows):
                return False
            index = combined([index, moved], addressing.dense)
        elif isinstance(values, torch.Tensor) and values.numel() > 1:
            return self._is_inverse(call, addressing, order, values)
        elif call.is_traced(values):
            return False
        # Rows that are not picked keep what they had.
        return self._put_back(
            call, order, combined([call.dep_map(call.first), addressing.put(self._reads(index))], call.shape)
        )

    def _put_back(self, call: OperatorCall, order: Order, dep_map: DependencyMap) -> Order:
        keep(call, [call.layer(replace(dep_map, trail=(*dep_map.trail, *order.work)))])
        self.work_done += 1 + len(order.work)
        order.work, order.is_put_back = [], True
        return order

    def _is_inverse(self, call: OperatorCall, addressing: Addressing, order: Order, values: torch.Tensor) -> bool:
        """Recognises `inverse[order] = arange(n)`, and labels the result as the inverse permutation."""
        result = call.results[0]
        is_plain = (
            self._constants.is_constant(values) and not self._positions.has(result) and not call.get("accumulate")
        )
        return is_plain and addressing.dense == order.shape and self._mark_inverse(result, order)

    def _inverts(self, call: OperatorCall, order: Order) -> bool:
        """Recognises `order.argsort()`, and labels the result as the inverse permutation."""
        key = call.first
        if not self._is_index(key) or call["dim"] % key.dim() != order.dim or not _counts_up(key, order):
            return False
        return _same_rows(self._rows.dep_maps.get(key), numbered(order)) and self._mark_inverse(call.results[-1], order)

    def _mark_inverse(self, tensor: torch.Tensor, order: Order) -> bool:
        if order.undoes or not _counts_up(tensor, order):
            return False
        inverse = replace(order, undoes=order, work=[], mixed={})
        inverse.key = self._new_source(inverse, self._sources[order.key][1])
        self.mark(tensor, inverse, numbered(order), is_index=True)
        return True

    def _reads(self, routed: DependencyMap, per_row: DependencyMap | None = None) -> DependencyMap:
        """Turns row labels into a dependency map, by looking each row up in its source's map or in `per_row`."""
        parts = []
        for term in routed.terms:
            reads, rows = per_row or self._sources[term.layer][1], term.codes[0].clip(0)
            parts.append(reads.moved(routed.shape, lambda array: array[rows]).only_where(term.present))  # noqa: B023
        return combined(parts, routed.shape)

    @contextmanager
    def mixed_up(self, tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor] = ()) -> Iterator[None]:
        """Within the context, routed tensors have dependency maps that hold for any order. Written ones keep them."""
        routed = list(filter(self.has, tensors))
        lost = [tensor for tensor in written if self.has(tensor)]
        for tensor in (*map(whole_storage, lost), *routed):
            self._positions.write(tensor, self._in_any_order(tensor))
        for tensor in lost:
            self._rows.dep_maps.forget(tensor)
        yield
        for tensor in filter(self.has, routed):
            self._positions.forget(tensor)

    def _in_any_order(self, tensor: torch.Tensor) -> DependencyMap:
        shape, routed = tuple(tensor.shape), self._rows.get(tensor)
        everywhere = [routed] if routed else self._rows.dep_maps.anywhere_in(tensor)
        parts = []
        for term in (term for dep_map in everywhere for term in dep_map.terms):
            order = self._sources[term.layer][0]
            sources = frozenset(
                term.layer for dep_map in everywhere for term in dep_map.terms if self._sources[term.layer][0] is order
            )
            mixed = self._mixed(order, sources).broadcast(order.shape).reshaped((order.rows,))
            if routed:
                parts.append(self._reads(DependencyMap(shape, (term,)), mixed))
            else:
                parts.append(mixed.reduced([0]).reshaped(()).broadcast(shape))
        return combined(parts, shape)

    def _mixed(self, order: Order, sources: frozenset[int]) -> DependencyMap:
        """Returns the map in which each row reads what any row that could take its place reads."""
        if sources not in order.mixed:
            reads = combined((self._sources[source][1] for source in {order.key, *sources}), (order.rows,))
            spread = reads.reshaped(order.shape).reduced(range(len(order.shape)) if order.dim is None else [order.dim])
            operation = replace(order.operation, counted=False)
            order.mixed[sources] = self._builder.as_layer(spread, operation) or replace(spread, trail=(operation,))
        return order.mixed[sources]


def numbered(order: Order) -> Codes:
    """Returns the numbers of the order's rows, in the shape of its key."""
    return np.arange(order.rows, dtype=np.int32).reshape(order.shape)


def places_along(shape: Shape, dim: int) -> torch.Tensor:
    """Returns each element's index along `dim`, which is what an argsort of sorted values returns."""
    return torch.arange(shape[dim]).reshape([-1 if other == dim else 1 for other in range(len(shape))]).expand(shape)


def _counts_up(tensor: torch.Tensor, order: Order) -> bool:
    is_alike = order.dim is not None and tuple(tensor.shape) == order.shape and not tensor.is_meta
    return is_alike and bool((tensor.cpu() == places_along(order.shape, order.dim or 0)).all())


def _same_rows(dep_map: DependencyMap, rows: Codes) -> bool:
    read = rows_read(dep_map)
    return read is not None and bool((read == rows).all())
