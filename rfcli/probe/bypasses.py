"""Finds what reaches an output although the swapped tensor of --from is held fixed."""

from collections.abc import Collection, Iterator, Sequence

import torch

from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.model.swap import FrontInput
from rfcli.probe.perturbation import Noise, Probe


def inputs_that_bypass(
    loaded_model: LoadedModel, indices: Sequence[int], judged: Sequence[HookPoint], padding_tokens: Collection[int]
) -> Iterator[int]:
    """Yields those of these inputs that move a judged tensor."""
    probe, changed = _finite_probe(loaded_model, judged)
    for index in indices:
        given, tensor = loaded_model.inputs[index], probe.base.inputs[index]
        # A mask that the model derives from silence, or from the padding token, is the same for any noise.
        fills = sorted({0, *(token for token in padding_tokens if 0 < token < (given.vocabulary or 0))})
        trials = (changed[index], *(_ending_in(tensor, given, fill) for fill in fills))
        if any(_moved(probe, index, values) for values in trials):
            yield index


def moved_by_the_swap(loaded_model: LoadedModel, hook_points: Sequence[HookPoint]) -> list[HookPoint]:
    probe, changed = _finite_probe(loaded_model, hook_points)
    return [hook_points[number] for number in _moved(probe, 0, changed[0])]


def _finite_probe(loaded_model: LoadedModel, hook_points: Sequence[HookPoint]) -> tuple[Probe, list[torch.Tensor]]:
    """Returns a probe, on positive noise if the results overflow otherwise, and other values for each input."""
    for noise in (Noise(), Noise(is_positive=True)):
        tensors, changed = noise.drawn(loaded_model)
        probe = Probe(loaded_model, hook_points, tensors)
        if all(result.isfinite().all() for result in probe.base.results):
            break
    return probe, changed


def _moved(probe: Probe, index: int, values: torch.Tensor) -> list[int]:
    """Returns the numbers of the results whose values or shapes change if one input takes these values."""
    difference = probe.on([*probe.base.inputs[:index], values, *probe.base.inputs[index + 1 :]])
    return [
        number
        for number, (before, after) in enumerate(zip(difference.before.results, difference.after.results))
        if before.shape != after.shape or difference.change(number).any()
    ]


def _ending_in(tensor: torch.Tensor, given: Input, fill: int) -> torch.Tensor:
    """Returns a copy that holds the fill in the later half of each axis; everywhere if it has no axes."""
    filled = end = tensor.clone()
    for dim in given.inner.axis_dims if isinstance(given, FrontInput) else ():
        end = end.narrow(dim, end.shape[dim] // 2, (end.shape[dim] + 1) // 2)
    end.fill_(fill)
    return filled
