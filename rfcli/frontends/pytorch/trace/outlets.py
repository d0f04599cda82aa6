"""Notes where the tensor of each layer can be had when the model runs untraced."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.flow.drafts import Drafts
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.storage import Shadows
from rfcli.model.runner import ModuleResult, Operand, Outlet

Placed = tuple[Outlet, tuple[Codes, ...] | None]
"""Where a layer's tensor can be had, and per axis the position of each of its elements."""


class Outlets:
    def __init__(self, shadows: Shadows, drafts: Drafts) -> None:
        self.by_layer: dict[int, Placed] = {}
        self._shadows, self._drafts = shadows, drafts
        self._turns: Counter[tuple[int, Place | None]] = Counter()

    def note_module(self, result: ModuleResult, shadow: Shadow) -> None:
        """Notes a module's result as an outlet. The outermost wins, since a fast path does not call the inner ones."""
        layer = shadow.terms[0].layer
        if result.turn == 1 or not (layer in self.by_layer and isinstance(self.by_layer[layer][0], ModuleResult)):
            self.by_layer[layer] = result, shadow.terms[0].codes

    def note_call(self, func: Any, place: Place | None, operands: Sequence[torch.Tensor]) -> None:
        """Notes an operator's arguments as outlets. It must be told of every call, in order to count them."""
        turn = self._turns[id(func), place] = self._turns[id(func), place] + 1
        if len(self.by_layer) == len(self._drafts.layers):
            return
        for index, shadow in enumerate(map(self._shadows.known, operands)):
            term = shadow.terms[0] if shadow and shadow.terms else None
            if shadow and term and term.layer not in self.by_layer and shadow.is_placed and term.on_grid:
                self.by_layer[term.layer] = Operand(func, place, turn, index), term.codes
