"""Notes where the tensor of each layer can be had when the model runs untraced."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from rfcli.errors import Place
from rfcli.frontends.pytorch.harness.runner import ModuleResult, Operand, Outlet
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.storage import Shadows
from rfcli.frontends.pytorch.trace.flow.terms import on_grid

Placed = tuple[Outlet, tuple[Codes, ...] | None]
"""Where a layer's tensor can be had, and per axis the position of each of its elements."""


class Outlets:
    def __init__(self, shadows: Shadows) -> None:
        self.by_layer: dict[int, Placed] = {}
        self._shadows = shadows
        self._turns: Counter[tuple[Any, Place | None]] = Counter()

    def note_module(self, path: str, shadow: Shadow) -> None:
        """Notes a module's result as an outlet. The outermost wins, since a fast path does not call the inner ones."""
        self.by_layer[shadow.terms[0].layer] = ModuleResult(path), shadow.terms[0].codes

    def note_call(self, func: Any, place: Place | None, operands: Sequence[torch.Tensor]) -> None:
        """Notes an operator's arguments as outlets. It must be told of every call, in order to count them."""
        self._turns[func, place] += 1
        for index, shadow in enumerate(map(self._shadows.known, operands)):
            term = shadow.terms[0] if shadow and shadow.terms else None
            if shadow and term and term.layer not in self.by_layer and shadow.is_placed and on_grid(term):
                self.by_layer[term.layer] = Operand(func, place, self._turns[func, place], index), term.codes
