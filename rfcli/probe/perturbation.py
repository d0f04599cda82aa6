"""The one way to perturb a running model: a span of its input is replaced by other values."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import torch

from rfcli.errors import ModelRaised, RfcliError
from rfcli.model.border_inputs import BorderInput
from rfcli.model.inputs import Input
from rfcli.model.isolation import changed_once
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.padding import padded
from rfcli.model.runner import Around, HookPoint, run_untraced
from rfcli.model.weights import randomise_zero_weights
from rfcli.probe.rounding import Difference, Outcome, part_way, precision_of

Span = slice | torch.Tensor
_JITTER = 4e-9
"""The relative jitter in double precision. It is large enough to sometimes change how a float32 step rounds."""
_MILDER = (1 / 4, 1 / 64)
"""The factors by which a perturbation is scaled down if the model refuses it, as one that checks a range does."""


class PerturbationRefused(RfcliError):
    """The model took an input, but raised on the perturbed one. Not a `ModelRaised`, since the call itself is valid."""


@dataclass(frozen=True)
class Noise:
    """The settings for a random input, and for a second one that replaces parts of it."""

    scale: float = 1
    seed: int = 0
    louder: float = 3
    """The replacement is this many times louder than the input, so that it also changes a maximum."""
    is_positive: bool = False
    """Whether to use only positive values, for a model that takes a logarithm or a root of its input."""

    def drawn(self, loaded_model: LoadedModel) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns the input and its replacement. They differ at every step that is not padding."""
        first = self._formed(loaded_model, loaded_model.samples(2 * self.seed, self.scale))
        second = self._formed(loaded_model, loaded_model.samples(2 * self.seed + 1, self.scale * self.louder))
        return first, padded(
            loaded_model.inputs, list(map(unlike, loaded_model.inputs, first, second)), loaded_model.scenario
        )

    def _formed(self, loaded_model: LoadedModel, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [
            tensor.abs()
            if self.is_positive and tensor.is_floating_point() and not (given.is_constant or given.holds_flags)
            else tensor
            for given, tensor in zip(loaded_model.inputs, tensors)
        ]


class Probe:
    """Keeps a model's results on one input, and compares the results on perturbed inputs with them."""

    def __init__(
        self,
        loaded_model: LoadedModel,
        hook_points: Sequence[HookPoint],
        tensors: Sequence[torch.Tensor],
        around: Around = nullcontext,
    ) -> None:
        self.loaded_model, self._hook_points, self._around = loaded_model, hook_points, around
        self.runs = 0
        self.has_moved = False
        self.base = Outcome.of(self._run, tensors)

    def _run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.runs += 1
        return run_untraced(self.loaded_model, tensors, self._hook_points, self._around)

    def on(self, tensors: Sequence[torch.Tensor]) -> Difference:
        """Runs the model on these inputs, or else on milder ones, and returns the difference."""
        try:
            outcome = Outcome.of(self._run, tensors)
        except ModelRaised as error:
            if (milder := self._on_milder(tensors)) is None:
                raise PerturbationRefused(f"on a perturbed input, {error.message}", error.place) from None
            outcome = milder
        difference = Difference(self.base, outcome)
        self.has_moved = self.has_moved or difference.exists
        return difference

    def _on_milder(self, tensors: Sequence[torch.Tensor]) -> Outcome | None:
        """Returns the results for the first scaled-down perturbation that the model takes. Tokens stay perturbed."""
        pairs = list(zip(self.base.inputs, tensors))
        for part in _MILDER if any(precision_of(new) for new in tensors) else ():
            with suppress(ModelRaised):
                inputs = [part_way(old, new, part) if precision_of(old) else new for old, new in pairs]
                return Outcome.of(self._run, inputs)
        return None


def replaced(
    inputs: Sequence[Input], tensors: Sequence[torch.Tensor], others: Sequence[torch.Tensor], axis: str, span: Span
) -> list[torch.Tensor]:
    """Returns `tensors` with this span of an axis, or of the "batch", taken from `others`."""
    dims = [
        None if given.is_constant or (given.is_separate and axis != "batch") else given.dim_of(axis) for given in inputs
    ]
    return [
        tensor if dim is None else spliced(tensor, other, dim, span)
        for tensor, other, dim in zip(tensors, others, dims)
    ]


def spliced(tensor: torch.Tensor, other: torch.Tensor, dim: int, span: Span) -> torch.Tensor:
    """Returns a copy of `tensor` with `span` along `dim` taken from `other`."""
    result = tensor.clone()
    result.movedim(dim, 0)[span] = other.movedim(dim, 0)[span]
    return result


def unlike(given: Input, tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Returns `other`, with each integer that equals the one in `tensor` changed to a neighbouring value."""
    if given.is_constant or precision_of(tensor):
        return other
    neighbours = (tensor.long() - 1).abs().clamp(max=(given.vocabulary or 2) - 1).to(tensor.dtype)
    changed = torch.where(other == tensor, neighbours, other)
    return given.with_separators(changed) if isinstance(given, BorderInput) and given.is_fixed else changed


def jittered(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors with their last digits changed."""
    generator = torch.Generator().manual_seed(0)

    def with_jitter(tensor: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(tensor.shape, generator=generator).to(tensor.device, tensor.real.dtype)
        return tensor * (1 + max(_JITTER, precision_of(tensor)) * noise)

    return [with_jitter(tensor) if precision_of(tensor) else tensor for tensor in tensors]


def without_zero_weights(loaded_model: LoadedModel) -> AbstractContextManager[None]:
    """Temporarily randomises the weights that are all zeros, since they would hide their branch."""
    return changed_once(loaded_model.model, randomise_zero_weights)
