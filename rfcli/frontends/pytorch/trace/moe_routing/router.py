"""Replaces the results of the operators that route rows, so that one run covers every possible routing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.branches.conditions import COUNTS, About, BranchConditions
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprints
from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.frontends.pytorch.trace.constants.bounds import bounds_of
from rfcli.frontends.pytorch.trace.constants.propagation import Origin
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.moe_routing.orders import Order, Orders, numbered, places_along
from rfcli.frontends.pytorch.trace.moe_routing.tallies import Holds, Spread, Tallies
from rfcli.frontends.pytorch.trace.ops import OperatorCall, OperatorRule
from rfcli.frontends.pytorch.trace.rule_results import apply
from rfcli.model.operators import Invocation
from rfcli.model.places import Site, current_site

PRETENDED = ("sort", "argsort", "nonzero", "_unique2")


class Routing:
    """The routing state of one run: its pretended sorts, selections and counts, and what Python has seen of them."""

    def __init__(
        self,
        builder: LayerBuilder,
        dep_maps: DependencyStore,
        constants: ConstantPropagation,
        prints: Fingerprints,
        conditions: BranchConditions,
    ) -> None:
        spread = Spread.EVEN if conditions.forcing.answers.get(COUNTS, True) else Spread.LOPSIDED
        self.tallies = Tallies(spread if conditions.forcing.few is None else Spread.ONE_EACH)
        self.orders = Orders(builder, dep_maps, constants, self.tallies)
        self.costs_are_known = True
        self._builder, self._dep_maps, self._constants = builder, dep_maps, constants
        self._prints, self._conditions = prints, conditions
        self._by_mask: dict[int, Order] = {}
        self._guarded: set[int] = set()
        """The roots of the tallies whose values Python has read."""
        self._counted: set[int] = set()
        self._guards: dict[int | None, list[tuple[Site, int | None, list[int]]]] = {}
        """For each root, the emptiness tests: the site, the true row count, and the counts that were then selected."""

    def pretended(self, invoked: Invocation, operation: Callable[[], Operation]) -> Any:
        """Returns the result that a sort or a selection is given in place of its true one; None to run it as it is."""
        key = invoked.inputs[0]
        if invoked.written or self.orders.has(key) or not self._dep_maps.has(key) or key.numel() < 2:
            return None
        if (site := current_site()) in self._conditions.distrusted:
            return None
        if invoked.name in ("sort", "argsort"):
            return self._sorted(invoked, site, operation)
        tally = self.tallies.of(key)
        if invoked.name == "nonzero" and not (tally and tally.holds is Holds.EMPTINESS):
            return self._selected(key, site, operation)
        groups = self._groups(invoked) if tally else None
        if tally is None or groups is None:
            return None
        self._guarded.add(tally.root)
        self._conditions.is_invented = True
        groups = groups if self._conditions.answer(site, About.EMPTINESS, lambda: True, 0) else groups[:1].clone()
        self._constants.mark(groups, Origin())
        self._prints.name_by_value(groups)
        return groups if invoked.name == "nonzero" else (groups, groups[:0], groups[:0])

    def _groups(self, invoked: Invocation) -> torch.Tensor | None:
        """Lists every group that could get a row, as the result of a call that lists the groups that did get one."""
        key, named = invoked.inputs[0], invoked.named
        if invoked.name == "nonzero":
            part = self._constants.constant_part(key)
            never = part.constant_where(torch.logical_not) if part else torch.tensor(False)
            return (~never).expand(key.shape).nonzero()
        bounds = bounds_of(self._constants, key)
        if bounds is None or named["return_inverse"] or named["return_counts"]:
            return None
        return torch.arange(int(bounds.least.min()), int(bounds.most.max()) + 1)

    def _sorted(self, invoked: Invocation, site: Site, operation: Callable[[], Operation]) -> Any:
        key = invoked.inputs[0]
        dep_map, dim = self._dep_maps.get(key), invoked.named["dim"] % key.dim()
        # A sort within windows is a median filter or its like.
        if not dep_map.varies_along(dim) or any(
            dep_map.varies_along(other) for other in range(key.dim()) if other != dim
        ):
            return None
        order = self._begin(key, dim, site, operation())
        indices = places_along(order.shape, dim).clone().to("cpu" if key.is_meta else key.device)
        self.orders.mark(indices, order, numbered(order), is_index=True)
        if invoked.name == "argsort":
            return indices
        values = invoked.run()[0]
        self.orders.mark(values, order, numbered(order), is_index=False)
        return values, indices

    def _selected(self, mask: torch.Tensor, site: Site, operation: Callable[[], Operation]) -> torch.Tensor:
        fingerprint = self._prints.of(mask).strict
        if fingerprint not in self._by_mask:
            order = self._by_mask[fingerprint] = self._begin(mask, None, site, operation())
            count = None if mask.is_meta else int(mask.count_nonzero())
            order.share = 1 if count is None else count / mask.numel()
            order.picked = 1 if len(self._by_mask) % 2 == self._conditions.forcing.few else order.rows
            self.costs_are_known &= count is not None
            for *_, picked in self._guards.get(order.root, [])[-1:]:
                picked.append(count or 0)
        order = self._by_mask[fingerprint]
        every = torch.ones(mask.shape, dtype=torch.bool).nonzero()
        indices = every[: order.picked].to("cpu" if mask.is_meta else mask.device, copy=True)
        self.orders.mark(indices, order, np.arange(order.picked, dtype=np.int32)[:, None], is_index=True)
        return indices

    def _begin(self, key: torch.Tensor, dim: int | None, site: Site, operation: Operation) -> Order:
        tally, dep_map = self.tallies.of(key), self._dep_maps.get(key)
        root, operation.type = tally.root if tally else None, "nonzero" if dim is None else "sort"
        order = Order(operation, site, tuple(key.shape), dim, root, len(self._builder.pending.layers))
        self.orders.begin(order, self._builder.tried(dep_map, operation) if dep_map.untried else dep_map)
        self._conditions.is_invented, order.fingerprint = True, self._prints.of(key).lenient
        return order

    def apply(self, call: OperatorCall, invoked: Invocation, rule: OperatorRule | None) -> None:
        """Applies the rule of an operator that has routed arguments."""
        before = self._prints.of_storage(invoked.inputs[0])
        outcome = self.orders.follow(call, invoked.name, rule, is_view=call.only_views)
        if not outcome:
            with self.orders.mixed_up(invoked.inputs, invoked.written):
                apply(call, rule)
        elif isinstance(outcome, Order) and outcome.root in self._guarded:
            result = call.results[0]
            lenient = outcome.fingerprint if self.orders.has(invoked.inputs[0]) else before.lenient
            call.afterwards.append(
                lambda: self._prints.put(result, self._prints.of_storage(result)._replace(lenient=lenient))
            )

    def tests_emptiness(self, tensors: Sequence[torch.Tensor], site: Site) -> bool:
        """Whether a truth test of these tensors only asks if any rows are routed. If so, the test is recorded."""
        tally = self.tallies.of(tensors[0]) if len(tensors) == 1 else None
        if tally is None or tally.holds not in (Holds.EMPTINESS, Holds.COUNTS):
            return False
        self._guarded.add(tally.root)
        self._guards.setdefault(tally.root, []).append((site, tally.rows, []))
        return True

    def are_forced_counts(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are pretended counts. Python may read those, since two very different spreads are tried."""
        tallies = [tally for tally in map(self.tallies.of, tensors) if tally and tally.is_pretended]
        if len(tallies) < len(tensors) or COUNTS in self._conditions.distrusted:
            return False
        self._counted.update(tally.root for tally in tallies)
        self._guarded |= self._counted
        self._conditions.answer(COUNTS, About.EMPTINESS, lambda: True, 0)
        return True

    @property
    def counted_at(self) -> set[Site]:
        """The sites at which Python may have learnt how many rows an expert gets, in routing that is otherwise safe."""
        picking = {order.site for order in self.orders.all if order.dim is None and order.is_put_back}
        return picking | ({COUNTS} if self._counted else set())

    @property
    def asked_about_other_rows(self) -> set[Site]:
        """The sites that test whether some rows exist, and then select a different number of rows."""
        guards = (guard for guards in self._guards.values() for guard in guards)
        return {site for site, rows, picked in guards if picked and rows not in (None, picked[0], sum(picked))}

    def unaccounted(self, outputs: Sequence[DependencyMap]) -> set[Site]:
        """Returns the sites whose pretended result the run did not justify: a row count may have reached Python."""
        layers, orders = self._builder.pending.layers, self.orders.all
        sites = {COUNTS} if self._counted - {order.root for order in orders if order.is_put_back} else set()
        for order in (order for order in orders if order.dim is None and not order.is_put_back):
            after = {term.layer for dep_map in order.mixed.values() for term in dep_map.terms}
            for index in range(order.first_layer, len(layers)):
                after.update([index] if any(edge.source in after for edge in layers[index].edges) else [])
            for dep_map in outputs:
                read = {term.layer for term in dep_map.terms}
                is_earlier = max(read, default=0) < order.first_layer and not dep_map.trail
                if not (order.mixed and (is_earlier or read & after)):
                    sites.add(order.site)
        return sites
