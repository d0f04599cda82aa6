"""Notes where the tensor of each layer can be had when the model runs untraced."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.pending_layers import PendingNetwork
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.model.runner import HookPoint, ModuleResult, Operand

Placed = tuple[HookPoint, tuple[Codes, ...] | None]
"""Where a layer's tensor can be had, and per axis the position of each of its elements."""


class HookPoints:
    def __init__(self, dep_maps: DependencyStore, pending: PendingNetwork) -> None:
        self.by_layer: dict[int, Placed] = {}
        self._dep_maps, self._pending = dep_maps, pending
        self._turns: Counter[tuple[int, Place | None]] = Counter()

    def note_module(self, result: ModuleResult, dep_map: DependencyMap) -> None:
        """Notes a module's result as a hook point. The outermost wins, since a fast path skips the inner ones."""
        layer = dep_map.terms[0].layer
        if result.turn == 1 or not (layer in self.by_layer and isinstance(self.by_layer[layer][0], ModuleResult)):
            self.by_layer[layer] = result, dep_map.terms[0].codes

    def note_call(self, func: Any, place: Place | None, operands: Sequence[torch.Tensor]) -> None:
        """Notes an operator's arguments as hook points. It must be told of every call, in order to count them."""
        turn = self._turns[id(func), place] = self._turns[id(func), place] + 1
        if len(self.by_layer) == len(self._pending.layers):
            return
        for index, dep_map in enumerate(map(self._dep_maps.known, operands)):
            term = dep_map.terms[0] if dep_map and dep_map.terms else None
            if dep_map and term and term.layer not in self.by_layer and dep_map.is_layer_output and term.on_grid:
                self.by_layer[term.layer] = Operand(func, place, turn, index), term.codes
