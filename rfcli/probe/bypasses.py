"""Finds what reaches an output although the swapped tensor of --from is held fixed."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from fractions import Fraction

import torch

from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import Around, HookPoint, run_untraced
from rfcli.model.swap import FrontInput
from rfcli.probe.comparison import common_part, finite_probe, gap, largest
from rfcli.probe.perturbation import PerturbationRefused, Probe, jittered
from rfcli.probe.rounding import most_rounding, precision_of
from rfcli.probe.searches import Signal
from rfcli.probe.shared_draws import SharedDraws


def inputs_that_bypass(
    loaded_model: LoadedModel, indices: Sequence[int], judged: Sequence[HookPoint], padding_tokens: Collection[int]
) -> Iterator[int]:
    """Yields those of these inputs that move a judged tensor."""
    probe, changed = finite_probe(loaded_model, judged)
    for index in indices:
        given, tensor = loaded_model.inputs[index], probe.base.inputs[index]
        # A mask that the model derives from silence, or from the padding token, is the same for any noise.
        fills = sorted({0, *(token for token in padding_tokens if 0 < token < (given.vocabulary or 0))})
        endings = (_ending_in(tensor, given, fill) for fill in fills)
        # An input that is no signal, such as durations with a fixed sum, fails no check even if it does bypass.
        moved = _moved if isinstance(given, FrontInput) else _moved_if_taken
        if moved(probe, index, changed[index]) or any(_moved_if_taken(probe, index, values) for values in endings):
            yield index


def moved_by_the_swap(loaded_model: LoadedModel, hook_points: Sequence[HookPoint]) -> list[HookPoint]:
    probe, changed = finite_probe(loaded_model, hook_points)
    return [hook_points[number] for number in _moved(probe, 0, changed[0])]


def changes_with_the_length(
    usual: LoadedModel, other: LoadedModel, signals: Sequence[Signal], share: Fraction, *, shares_draws: bool = False
) -> bool:
    """Whether a signal differs between two calls that differ only in the length of the model's own inputs.

    Only this share of its steps is compared, from the first on. With `shares_draws`, both get the same noise.
    """
    hook_points = [signal.hook_point for signal in signals]
    around: Around = SharedDraws().around if shares_draws else nullcontext
    probe, changed = finite_probe(usual, hook_points, around)
    base, tensors = probe.base, other.samples()
    for given, ours, theirs in zip(other.inputs, base.inputs, tensors):
        if not given.is_constant and not (isinstance(given, FrontInput) and given.inner.is_constant):
            common = common_part(ours, theirs)
            theirs[common] = ours[common]
    results = run_untraced(other, tensors, hook_points, around)
    jitters, responses = (
        probe.on(each).after.results for each in (jittered(base.inputs), [changed[0], *base.inputs[1:]])
    )
    for signal, whole, result, jitter, response in zip(signals, base.results, results, jitters, responses):
        dim = signal.dim or 0
        early = whole.narrow(dim, 0, int(min(whole.shape[dim], result.shape[dim]) * share))
        ulp = precision_of(early) * largest(early)
        if gap(early, result) > (most_rounding(gap(early, jitter), gap(early, response), ulp) if ulp else 0):
            return True
    return False


def _moved(probe: Probe, index: int, values: torch.Tensor) -> list[int]:
    """Returns the numbers of the results whose values or shapes change if one input takes these values."""
    difference = probe.on([*probe.base.inputs[:index], values, *probe.base.inputs[index + 1 :]])
    return [
        number
        for number, (before, after) in enumerate(zip(difference.before.results, difference.after.results))
        if before.shape != after.shape or difference.change(number).any()
    ]


def _moved_if_taken(probe: Probe, index: int, values: torch.Tensor) -> list[int]:
    """Is `_moved` for special values, such as silence, which a model may rightly refuse."""
    try:
        return _moved(probe, index, values)
    except PerturbationRefused:
        return []


def _ending_in(tensor: torch.Tensor, given: Input, fill: int) -> torch.Tensor:
    """Returns a copy that holds the fill in the later half of each axis; everywhere if it has no axes."""
    filled = end = tensor.clone()
    for dim in given.inner.axis_dims if isinstance(given, FrontInput) else ():
        end = end.narrow(dim, end.shape[dim] // 2, (end.shape[dim] + 1) // 2)
    end.fill_(fill)
    return filled
