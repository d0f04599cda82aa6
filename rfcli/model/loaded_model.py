"""A model that is ready to run, whatever kind of target named it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn

from rfcli.model.border_inputs import with_free_borders
from rfcli.model.foreign import Foreign
from rfcli.model.gpu_code import GpuCode
from rfcli.model.inputs import Input
from rfcli.model.methods import method_of
from rfcli.model.operators import map_only
from rfcli.model.outputs import picked, with_steps_stacked
from rfcli.model.padding import padded
from rfcli.model.places import call_user
from rfcli.model.swap import Swap
from rfcli.network import TIME
from rfcli.scenario import GIVEN, Scenario

FEW_TOKENS = 512
"""The vocabulary size of a narrowed copy."""


@dataclass(frozen=True)
class Slot:
    """A placeholder for the input with this index."""

    index: int


@dataclass(frozen=True)
class Arguments:
    """The arguments of `forward`, with a `Slot` in place of each input tensor."""

    args: tuple[Any, ...] = (Slot(0),)
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadedModel:
    """A model with its inputs and the scenario to call it in. Call `run` only inside `isolation.running`."""

    name: str
    model: nn.Module
    inputs: tuple[Input, ...]
    arguments: Arguments = field(default_factory=Arguments)
    notes: tuple[str, ...] = ()
    guessed_from: str | None = None
    """The layer from which the input's shape was guessed."""
    layout_is_guessed: bool = False
    pick: str | None = None
    """The path of the part of the result to judge, from --pick."""
    segments: tuple[int, ...] = ()
    """The lengths of the documents or clips that are packed into the input."""
    scenario: Scenario = GIVEN
    step_lists: frozenset[str] = frozenset()
    """The names of the lists in the result that hold one tensor per time step."""
    keeps_graph: bool = True
    """If False, the weights require no gradient in training mode, so that a run does not keep its activations."""
    narrowed: nn.Module | None = None
    """For a model without weights, a copy with fewer channels that runs in its place."""
    guessed_frame: int | None = None
    """For a step graph, the number of values per call that are assumed to be one frame, but may be samples."""
    left_out: tuple[str, ...] = ()
    """Phrases for the verdict that say what no check of this model will cover."""
    method: str | None = None
    """The dotted name of the method to call in place of the model itself."""
    gpu: GpuCode = field(default_factory=GpuCode, compare=False)
    swap: Swap | None = None
    """For --from, the module whose result is replaced by the first input."""

    @property
    def runnable(self) -> "LoadedModel":
        """The model to run on real values: the narrowed copy if there is one, and otherwise this model."""
        if self.narrowed is None:
            return self
        first, *others = (
            replace(given, vocabulary=given.vocabulary and min(given.vocabulary, FEW_TOKENS)) for given in self.inputs
        )
        first = self.swap.in_the_narrowed_copy(first) if self.swap else first
        return replace(self, model=self.narrowed, inputs=(first, *others), narrowed=None)

    @cached_property
    def is_weightless(self) -> bool:
        """Whether any parameter is on the meta device."""
        return any(parameter.is_meta for parameter in self.model.parameters())

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Calls the model with one tensor for each input, and returns the part of its result that is judged."""
        if self.segments and self.length not in (0, sum(self.segments)):
            raise ValueError("the segments fix the input's length")
        given = (self.arguments.args, dict(self.arguments.kwargs))
        args, kwargs = map_only(Slot, lambda slot: tensors[slot.index], given)
        told = self.scenario.device
        emulated = self.gpu.emulated(told, self.device if told else None, has_autocast=self.scenario.has_autocast)
        with emulated, self._swapped(tensors):
            result = call_user(method_of(self.model, self.method), *args, **kwargs)
        result = result if self.pick is None else picked(result, self.pick)
        return with_steps_stacked(result, self.step_lists) if self.step_lists else result

    def tapped(self, tensors: Sequence[torch.Tensor], paths: list[str]) -> list[torch.Tensor]:
        """Runs a foreign model in its own runtime, and returns the first output of each lowered module in `paths`."""
        assert isinstance(self.model, Foreign)
        with self._swapped(tensors):
            return self.model.tapped(list(tensors[1:] if self.swap else tensors), paths)

    def _swapped(self, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[None]:
        return self.swap.applied(self.model, tensors[0]) if self.swap else nullcontext()

    @property
    def device(self) -> torch.device:
        held = chain(self.model.parameters(), self.model.buffers())
        return next((tensor.device for tensor in held if tensor.is_floating_point()), torch.device("cpu"))

    @property
    def length(self) -> int:
        """The length of the time axis; 0 without one."""
        return self.inputs[0].axes.get(TIME, 0)

    @property
    def rows(self) -> int | None:
        """The batch size; None without a batch dimension."""
        return self.inputs[0].batch

    def resized(self, lengths: Mapping[str, int]) -> "LoadedModel":
        return replace(self, inputs=tuple(given.resized(lengths) for given in self.inputs))

    def at(self, length: int, rows: int | None = None) -> "LoadedModel":
        """Returns the same model on an input with this length in time, and this many rows in the batch."""
        return self.resized({TIME: length} | ({"batch": rows} if rows else {}))

    def under(self, scenario: Scenario) -> "LoadedModel":
        """Returns the same model, called as the scenario says."""
        sized = self.resized(dict(zip(self.inputs[0].axes, scenario.size))) if scenario.size else self
        if scenario.has_free_borders:
            sized = replace(sized, inputs=tuple(map(with_free_borders, sized.inputs)), segments=())
        return replace(sized.at(scenario.length or sized.length, scenario.rows), scenario=scenario)

    def samples(self, seed: int = 0, scale: float = 1) -> list[torch.Tensor]:
        """Returns a seeded tensor for each input, with the scenario's padding applied."""
        generator = torch.Generator().manual_seed(seed)
        tensors = [given.sample(self.model, generator, scale) for given in self.inputs]
        first, *others = padded(self.inputs, tensors, self.scenario)
        return [self.swap.laid_out(first) if self.swap else first, *others]
