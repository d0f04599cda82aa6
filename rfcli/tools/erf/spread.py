"""The standard error of a measured half-peak width, by the bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rfcli.analysis.influence import Influence, Weights

_RESAMPLES = 200


@dataclass(frozen=True)
class Batch:
    """The gradients of some inputs, which ran with one draw of the weights."""

    draw: int
    profiles: tuple[Weights, ...]
    """For each axis, the absolute gradient summed over the inputs and over the other axes."""

    @classmethod
    def of(cls, draw: int, gradient: Weights) -> "Batch":
        axes = range(gradient.ndim)
        return cls(draw, tuple(gradient.sum(tuple(other for other in axes if other != axis)) for axis in axes))


def standard_errors(batches: Sequence[Batch]) -> list[float] | None:
    """Returns, per axis, how much the width would vary with other inputs and draws; None for a single batch."""
    if len(batches) < 2:
        return None
    draws = np.array([batch.draw for batch in batches])
    errors = []
    for profiles in zip(*(batch.profiles for batch in batches)):
        by_batch = np.stack(profiles)
        by_draw = np.stack([by_batch[draws == draw].sum(0) for draw in np.unique(draws)])
        # Batches that share a draw are not independent, and a few draws can agree by chance. So take the larger.
        errors.append(max(_bootstrapped(by_batch), _bootstrapped(by_draw)))
    return errors


def _bootstrapped(profiles: Weights) -> float:
    """Returns the standard deviation of the width, over sums of rows that are drawn with replacement."""
    count = len(profiles)
    if count < 2:
        return 0.0
    repeats = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
    sums = (times @ profiles for times in repeats)
    widths = [len(Influence((0,), profile, profile > 0).half_peak(0)) for profile in sums]
    return float(np.std(widths) * np.sqrt(count / (count - 1)))
