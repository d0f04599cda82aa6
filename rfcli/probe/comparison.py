"""The parts that comparisons of a model on inputs of different sizes share."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import Around, HookPoint
from rfcli.probe.perturbation import Noise, Probe
from rfcli.probe.rounding import precision_of


def finite_probe(
    loaded_model: LoadedModel, hook_points: Sequence[HookPoint], around: Around = nullcontext
) -> tuple[Probe, list[torch.Tensor]]:
    """Returns a probe, on positive noise if the results overflow otherwise, and other values for each input."""
    for noise in (Noise(), Noise(is_positive=True)):
        tensors, changed = noise.drawn(loaded_model)
        probe = Probe(loaded_model, hook_points, tensors, around)
        if all(result.isfinite().all() for result in probe.base.results):
            break
    return probe, changed


def common_part(first: torch.Tensor, second: torch.Tensor) -> tuple[slice, ...]:
    """Returns the index of the elements that both tensors have."""
    return tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape))


def gap(first: torch.Tensor, second: torch.Tensor) -> float:
    """Returns the largest finite difference between the elements that both tensors have."""
    common = common_part(first, second)
    ours, theirs = (tensor[common] if precision_of(tensor) else tensor[common].long() for tensor in (first, second))
    return float((ours - theirs).abs().nan_to_num(0, 0, 0).max()) if ours.numel() else 0


def largest(tensor: torch.Tensor) -> float:
    """Returns the largest finite size of an element."""
    return gap(tensor, torch.zeros_like(tensor))
