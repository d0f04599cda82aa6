"""Decides what the cross-check watches, and on which inputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from rfcli.analysis import Analysis
from rfcli.examine.crosscheck.growth import Growth
from rfcli.examine.crosscheck.trials import Signal, Trial
from rfcli.examine.timed import Timed

SCALES = (1, 100, 0.01)
_CHEAP_MACS = 10**7
_CHEAP_CALLS = 200
_THOROUGH_CUTS = 5
_FEW_STEPS = (2, 2, 2, 3, 3, 4, 4, 8)


def rows_to_try(timed: Timed) -> int | None:
    """Picks a batch size whose rows can be held against each other; None if the model takes only one row."""
    growth, given = timed.growth, timed.trace.subject.rows
    if growth is None or given is None:
        return None
    return next((rows for rows in (2, given) if rows > 1 and growth.shapes(growth.base, rows)), None)


def signals_of(timed: Timed, analysis: Analysis, rows: int | None) -> list[Signal]:
    signals = [timed.signals[end.layer] for end in analysis.reported if end.layer in timed.signals]
    growth = timed.growth
    if rows is None or growth is None:
        return signals
    if any(signal.outlet not in growth.outlets for signal in signals):
        growth = Growth(growth.subject, [signal.outlet for signal in signals], growth.base, growth.hop)
    return [replace(signal, row_dim=growth.row_dim(signal.outlet, rows)) for signal in signals]


def trials_for(timed: Timed, lengths: Sequence[int], rows: int | None, *, thorough: bool = False) -> list[Trial]:
    """Plans the runs: each scale at each length if the model is cheap, else a dozen, most of them brief."""
    assert timed.growth is not None
    given, base = timed.trace.subject.length, timed.growth.base
    others = [length for length in dict.fromkeys(lengths) if length not in (given, base)]
    macs = sum(layer.macs or 0 for layer in timed.trace.network.layers) * base // given
    trials = [Trial(given)] if base < given else []
    if thorough or (macs < _CHEAP_MACS and timed.trace.calls < _CHEAP_CALLS):
        trials += [Trial(length, scale, _THOROUGH_CUTS) for length in (base, *others) for scale in SCALES]
    else:
        trials += [Trial(length, scale, 2) for length, scale in zip(cycle((base, *others)), SCALES)]
    if timed.trace.routes:  # Only on few steps do experts go without any, and may be skipped for it.
        trials += [Trial(length, scale, 2) for length, scale in zip(_FEW_STEPS, cycle(SCALES[1::-1])) if length < base]
    return [*trials, Trial(base, cuts=0, rows=rows)] if rows else trials
