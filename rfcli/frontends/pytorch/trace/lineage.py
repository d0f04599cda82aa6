"""Notes which operation made each tensor while taints are followed, so that a finding can name a line."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.by_storage import ByStorage
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.flow.taint_follower import TaintFollower
from rfcli.frontends.pytorch.trace.layer_names import layer_for
from rfcli.model.operators import Invocation
from rfcli.model.runner import HookPoint, Operand
from rfcli.network.taint import Node

_MOST_KEPT = 1 << 18
"""The largest array that a node keeps. A larger one is most often a matrix of attention scores."""

Captured = tuple[DependencyMap, Node | None]


class Lineage:
    """The graph of the operations on tainted tensors, and the tensors at the hook points that are judged."""

    def __init__(self, follower: TaintFollower, dep_maps: DependencyStore, hook_points: Collection[HookPoint]) -> None:
        self.captured: dict[HookPoint, Captured] = {}
        self._follower, self._dep_maps, self._hook_points = follower, dep_maps, hook_points
        self._operands = [point for point in hook_points if isinstance(point, Operand)]
        self._turns: Counter[tuple[Any, Place | None]] = Counter()
        self._uses: Counter[tuple[str, str]] = Counter()
        self._writers: ByStorage[Node] = ByStorage()
        self._views = WeakIdKeyDictionary()
        """For a view, its own node, and the node that had last written its storage when it was made."""

    def node_of(self, tensor: torch.Tensor) -> Node | None:
        writer = self._writers.get(hash(tensor.untyped_storage())) if tensor.layout == torch.strided else None
        view, written_by = self._views.get(tensor, (None, None))
        return view if view and written_by is writer else writer

    def note_inputs(self, tensors: Sequence[torch.Tensor], operation: Operation) -> None:
        for tensor in filter(self._dep_maps.has, tensors):
            self._writers.put(tensor.untyped_storage(), self._node(tensor, operation, (), computes=False))

    def capture(self, hook_point: HookPoint, tensor: torch.Tensor, dep_map: DependencyMap) -> None:
        if hook_point in self._hook_points:
            self.captured.setdefault(hook_point, (dep_map, self.node_of(tensor)))

    def before(self, invoked: Invocation, place: Place | None, map_of: Callable[[torch.Tensor], DependencyMap]) -> None:
        """Captures the operands that are hook points. It must be told of every call, in order to count them."""
        if any(point.func is invoked.func for point in self._operands):
            self._turns[site := (invoked.func, place)] += 1
            for index, tensor in enumerate(invoked.inputs):
                self.capture(Operand(*site, self._turns[site], index), tensor, map_of(tensor))

    def note(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], operation: Operation, *, in_place: bool
    ) -> None:
        """Notes the results of an operator, or of a module that has a user's rule."""
        sources = tuple(dict.fromkeys(filter(None, map(self.node_of, operands))))
        self._uses[operation.caller.path, operation.name] += 1
        for tensor in filter(self._dep_maps.has, results):
            writer = self._writers.get(hash(tensor.untyped_storage()))
            is_view = writer is not None and not in_place
            earlier = (*sources, writer) if writer and not is_view and writer not in sources else sources
            node = self._node(tensor, operation, earlier, computes=not is_view)
            if is_view:
                self._views[tensor] = node, writer
            else:
                self._writers.put(tensor.untyped_storage(), node)

    def _node(self, tensor: torch.Tensor, operation: Operation, sources: tuple[Node, ...], *, computes: bool) -> Node:
        dep_map = self._dep_maps.known(tensor)
        inherited = dict.fromkeys(taint for source in sources for taint in source.reads)
        reads = self._follower.reads(dep_map, _MOST_KEPT) if dep_map else inherited
        return Node(
            partial(layer_for, operation, self._uses[operation.caller.path, operation.name]),
            sources,
            tuple(tensor.shape),
            reads,
            computes,
        )
