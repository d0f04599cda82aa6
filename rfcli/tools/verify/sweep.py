"""Probes one axis over every phase and at both borders, and reads the field off the results."""

from dataclasses import dataclass
from math import lcm

import numpy as np

from rfcli.analysis.connections import Flags, Locator
from rfcli.network import INPUT, LengthFunction, Reach
from rfcli.probe.paths import Path
from rfcli.tools.verify.agreement import Measures
from rfcli.tools.verify.probes import Prober
from rfcli.tools.watched_model import Progress, WatchedModel

_END = 1 / 8
"""A middle output that reads this share of the input at either end is not local: the input is three windows long."""
_PROBED_IN_FULL = 256
_MOST_WORK_IN_FULL = 2e8
"""Up to this many positions are all probed, unless one pass for each is more work than this and the field repeats."""
_STRETCH = 128
"""The number of consecutive positions to probe if the period is not known. They give only lower bounds."""
_MOST_GRADIENTS = 8


@dataclass(frozen=True)
class Sweep:
    """The results of probing one axis. At [n, i], its matrices say whether outputs[n] reads input positions[i]."""

    length: int
    length_fn: LengthFunction | None
    period: range
    """A range of inputs in the middle that covers every phase. Empty if the period is not known."""
    positions: list[int]
    outputs: list[int]
    """The measured outputs. The last output is always among them."""
    certain: Flags
    possible: Flags | None
    """The connections that NaN shows; None if the model refuses or drops NaN, so that it bounds nothing."""

    def measures(self, reads: Flags, *, folded: bool) -> Measures:
        """Computes the measures from a matrix: from one period if `folded`, and otherwise from the middle outputs."""
        rows, columns = np.nonzero(reads)
        outputs, inputs, count = np.array(self.outputs)[rows], np.array(self.positions)[columns], self.outputs[-1] + 1
        middle = inputs[outputs == count // 2]
        far_ahead, far_back = (middle >= int(self.length * (1 - _END))).any(), (middle < self.length * _END).any()
        reach = Reach.GLOBAL if far_ahead else Reach.PAST if far_back else Reach.LOCAL
        if self.length_fn is None:
            return Measures(None, None, reach, None, None)
        moved, inverse = np.unique(outputs, return_inverse=True)
        ahead = inputs - np.array(list(map(self.length_fn.due, moved.tolist())), int)[inverse]
        leaks = np.flatnonzero((ahead > 0) & (inputs > 0))
        first_leaks = leaks[outputs[leaks] == outputs[leaks].min()] if leaks.size else leaks
        counterexample = (int(outputs[first_leaks[-1]]), int(inputs[first_leaks[-1]])) if leaks.size else None
        if folded:
            inner = (inputs >= self.period.start) & (inputs < self.period.stop)
            periods, groups = np.divmod(outputs[inner], int(len(self.period) / self.length_fn.jump))
            taps = inputs[inner] - periods * len(self.period)
        else:
            inner = abs(outputs - count // 2) <= count // 8
            groups, taps = outputs[inner], inputs[inner]
        sets = [taps[groups == group] for group in np.unique(groups)]
        rf = max((int(np.ptp(window)) + 1 for window in sets), default=0)
        holes = max((int(np.ptp(window)) + 1 - len(window) for window in sets), default=0)
        return Measures(rf, holes, reach, int(ahead[inner & (outputs >= count // 8)].max(initial=0)), counterexample)

    @property
    def is_complete(self) -> bool:
        return len(self.positions) == self.length

    @property
    def skips_outputs(self) -> bool:
        return len(self.outputs) <= self.outputs[-1]


def sweep_axis(prober: Prober, axis: int, length_fn: LengthFunction | None, progress: Progress) -> Sweep:
    watched, count = prober.watched, prober.outputs
    length, field = watched.size[axis], watched.fields[axis]
    advance = lcm(
        length_fn.advance if length_fn else 1,
        *(component.advance for component in field.components if not field.drifts),
    )
    start = max(0, length - advance) // 2
    period = range(start, start + advance)
    is_periodic = field.reach != Reach.UNKNOWN and not field.drifts
    in_full = length <= _PROBED_IN_FULL and (not is_periodic or field.at_one_size or _is_affordable(watched, length))
    if not in_full and (by_outputs := _by_outputs(prober, axis, period, progress)):
        return by_outputs
    # Without an analysis that repeats, nothing says how many phases there are. A long stretch shows most.
    stretch = period if is_periodic else _middle(length, max(2 * advance, _STRETCH))
    chosen = set(range(length) if in_full else (*stretch, *_ladder(length)))
    rows = {0, count - 1, *range(count // 2, count)[:_MOST_GRADIENTS]}
    gradients = {n: gradient for n in rows if (gradient := prober.gradient(n)) is not None and gradient.any()}
    chosen.update(int(end) for gradient in gradients.values() for end in np.flatnonzero(gradient)[[0, -1]])
    positions = sorted(position for position in chosen if position < length)
    nudged, poisoned = zip(
        *((prober.nudged(at), prober.poisoned(at)) for at in (slice(t, t + 1) for t in progress(positions)))
    )
    certain = np.stack(nudged, 1)
    for n, gradient in gradients.items():
        certain[n] |= gradient[positions]
    possible = None if any(column is None for column in poisoned) else np.stack(poisoned, 1)
    lost = possible is None or (certain & ~possible).any()
    period = period if is_periodic or len(positions) == length else range(0)
    return Sweep(length, length_fn, period, positions, list(range(count)), certain, None if lost else possible)


def _is_affordable(watched: WatchedModel, length: int) -> bool:
    path = watched.baseline.runs.path(watched.loaded_model)
    return isinstance(path, Path) and length * path.work <= _MOST_WORK_IN_FULL


def _by_outputs(prober: Prober, axis: int, period: range, progress: Progress) -> Sweep | None:
    """Measures a few outputs against every input, in far fewer runs. Returns None unless all match the analysis.

    An output's gradient proves its window. Perturbing all other inputs at once shows that they do not reach it.
    """
    watched, count = prober.watched, prober.outputs
    length, field = watched.size[axis], watched.fields[axis]
    if field.reach != Reach.LOCAL or field.length_fn is None or field.drifts or len(prober.dims) > 1:
        return None
    locator, phases = Locator(watched.analysis, watched.layer, axis, length), len(field.outputs_of_every_phase)
    if phases > _MOST_GRADIENTS or count < 8 * (phases // 2 + 2) or locator.lengths[watched.layer] != count:
        return None
    first = count // 2 - phases // 2
    outputs, rows = sorted({*range(first, first + phases), *_ladder(count, 2)}), []
    for n in progress(outputs):
        gradient = prober.gradient(n)
        if (
            gradient is None
            or not np.array_equal(gradient, locator.read_by(n)[INPUT])
            or not prober.reads_only(n, gradient)
        ):
            return None
        rows.append(gradient)
    return Sweep(length, field.length_fn, period, list(range(length)), outputs, np.stack(rows), np.stack(rows))


def _middle(length: int, count: int) -> range:
    return range(length)[max(0, length - count) // 2 :][:count]


def _ladder(length: int, doublings: int = 1) -> list[int]:
    """Returns positions that are dense at both borders and sparser towards the middle."""
    steps = [0, *(1 << power for power in range(0, length.bit_length() - 1, doublings))]
    return [*steps, *(length - 1 - step for step in steps)]
