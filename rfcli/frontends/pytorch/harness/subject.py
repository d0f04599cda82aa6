"""A model that is ready to run, whatever kind of target named it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from rfcli.frontends.pytorch.harness.inputs import Input
from rfcli.network import TIME


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    inputs: tuple[Input, ...]
    notes: tuple[str, ...] = ()
    guessed_from: str | None = None
    """The layer from which the input's shape was guessed."""
    layout_is_guessed: bool = False

    @property
    def length(self) -> int:
        """The length of the time axis; 0 without one."""
        return self.inputs[0].axes.get(TIME, 0)

    @property
    def rows(self) -> int | None:
        return self.inputs[0].batch

    def resized(self, lengths: Mapping[str, int]) -> "Subject":
        return replace(self, inputs=tuple(given.resized(lengths) for given in self.inputs))

    def at(self, length: int, rows: int | None = None) -> "Subject":
        """Gives the same model on an input with this length in time, and this many rows in the batch."""
        return self.resized({TIME: length} | ({"batch": rows} if rows else {}))

    def samples(self, seed: int = 0, scale: float = 1) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        tensors = [given.sample(self.model, generator, scale) for given in self.inputs]
        return [own.fill_(self.length) if given.is_length else own for given, own in zip(self.inputs, tensors)]
