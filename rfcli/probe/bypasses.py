"""Finds the inputs that reach an output although the swapped tensor of --from is held fixed."""

from collections.abc import Collection, Iterator, Sequence

import torch

from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.model.swap import FrontInput
from rfcli.probe.perturbation import Noise, Probe


def inputs_that_bypass(
    loaded_model: LoadedModel,
    indices: Sequence[int],
    judged: Sequence[HookPoint],
    others: Sequence[HookPoint],
    padding_tokens: Collection[int],
) -> Iterator[int]:
    """Yields those of these inputs that move a judged tensor, or one of the others that the first input moves too."""
    hook_points = [*judged, *others]
    for noise in (Noise(), Noise(is_positive=True)):
        tensors, changed = noise.drawn(loaded_model)
        probe = Probe(loaded_model, hook_points, tensors)
        if all(result.isfinite().all() for result in probe.base.results):
            break

    def moved_by(index: int, values: torch.Tensor) -> set[int]:
        difference = probe.on([*tensors[:index], values, *tensors[index + 1 :]])
        return {
            number
            for number, (before, after) in enumerate(zip(difference.before.results, difference.after.results))
            if before.shape != after.shape or difference.change(number).any()
        }

    watched = set(range(len(judged))) | (moved_by(0, changed[0]) if others else set())
    for index in indices:
        vocabulary = loaded_model.inputs[index].vocabulary or 0
        # A mask that the model derives from silence, or from the padding token, is the same for any noise.
        fills = sorted({0, *(token for token in padding_tokens if 0 < token < vocabulary)})
        trials = (changed[index], *(_ending_in(tensors[index], loaded_model.inputs[index], fill) for fill in fills))
        if any(moved_by(index, values) & watched for values in trials):
            yield index


def _ending_in(tensor: torch.Tensor, given: Input, fill: int) -> torch.Tensor:
    """Returns a copy that holds the fill in the later half of each axis; everywhere if it has no axes."""
    filled = end = tensor.clone()
    for dim in given.inner.axis_dims if isinstance(given, FrontInput) else ():
        end = end.narrow(dim, end.shape[dim] // 2, (end.shape[dim] + 1) // 2)
    end.fill_(fill)
    return filled
