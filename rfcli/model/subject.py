"""A model that is ready to run, whatever kind of target named it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from rfcli.model.inputs import Input
from rfcli.model.operators import map_only
from rfcli.model.outputs import picked
from rfcli.model.places import call_user
from rfcli.network import TIME


@dataclass(frozen=True)
class Slot:
    """Stands for the input with this index."""

    index: int


@dataclass(frozen=True)
class Arguments:
    """What `forward` is given, with a slot in place of each tensor."""

    args: tuple[Any, ...] = (Slot(0),)
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    inputs: tuple[Input, ...]
    arguments: Arguments = field(default_factory=Arguments)
    notes: tuple[str, ...] = ()
    guessed_from: str | None = None
    """The layer from which the input's shape was guessed."""
    layout_is_guessed: bool = False
    pick: str | None = None
    segments: tuple[int, ...] = ()
    """The lengths of the documents or clips that the input packs."""

    @property
    def is_weightless(self) -> bool:
        return any(parameter.is_meta for parameter in self.model.parameters())

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Calls the model with one tensor for each input, and gives the part of its result that is judged."""
        if self.segments and self.length not in (0, sum(self.segments)):
            raise ValueError("the segments fix the input's length")
        given = (self.arguments.args, dict(self.arguments.kwargs))
        args, kwargs = map_only(Slot, lambda slot: tensors[slot.index], given)
        result = call_user(self.model, *args, **kwargs)
        return result if self.pick is None else picked(result, self.pick)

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
