"""Finds the inputs that reach an output although the swapped tensor of --from is held fixed."""

from collections.abc import Iterator, Sequence

from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.probe.perturbation import Noise, Probe


def inputs_that_bypass(
    loaded_model: LoadedModel, indices: Sequence[int], judged: Sequence[HookPoint], others: Sequence[HookPoint] = ()
) -> Iterator[int]:
    """Yields those of these inputs that move a judged tensor, or one of the others that the first input moves too."""
    hook_points = [*judged, *others]
    for noise in (Noise(), Noise(is_positive=True)):
        tensors, changed = noise.drawn(loaded_model)
        probe = Probe(loaded_model, hook_points, tensors)
        if all(result.isfinite().all() for result in probe.base.results):
            break

    def moved_by(index: int) -> set[int]:
        difference = probe.on([*tensors[:index], changed[index], *tensors[index + 1 :]])
        return {number for number in range(len(hook_points)) if difference.change(number).any()}

    watched = set(range(len(judged))) | (moved_by(0) if others else set())
    return (index for index in indices if moved_by(index) & watched)
