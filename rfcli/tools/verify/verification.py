"""Tests the analysis against the running model."""

from dataclasses import replace

import numpy as np

from rfcli.analysis import Counterexample, End, Field
from rfcli.analysis.connections import Flags, Locator
from rfcli.frontends.models import load_model
from rfcli.gate import Asked, with_evidence
from rfcli.gate.probe_witness import any_leak
from rfcli.model.isolation import changed_once
from rfcli.model.weights import randomise_zero_weights
from rfcli.network import LengthFunction, Reach
from rfcli.project.jobs import Job
from rfcli.tools.verify.agreement import AxisVerification, Measures, Pair, Verification
from rfcli.tools.verify.probes import Prober
from rfcli.tools.verify.sweep import Sweep, sweep_axis
from rfcli.tools.watched_model import Progress, WatchedModel

_LONGEST_INPUT = 1 << 17
_LONG_ENOUGH = 20_000
"""A longer input shows no more of a window that fits. The gate's scenarios still run at the given length."""
_OTHER_AXES = (8, 32)
"""The lengths to try for the other axes. Short ones hide nothing, since a probe changes a whole row."""


def verify(job: Job, progress: Progress) -> Verification:
    with load_model(job.model, job.tracing, weightless=False) as loaded_model:
        randomise_zero_weights(loaded_model.model)
        first = WatchedModel.of(job, loaded_model)
        ends = (replace(first, position=position) for position in range(len(first.analysis.reported)))
        with changed_once(loaded_model.model):  # Sets the mode and the stand-ins once for the hundreds of runs.
            axes = [
                _verify_axis(_resized_for_probing(end, axis), axis, progress)
                for end in ends
                for axis in range(len(first.size))
            ]
        return Verification(first.analysis, axes, *_under_all_conditions(first))


def _under_all_conditions(watched: WatchedModel) -> tuple[Counterexample | None, Counterexample | None]:
    """Looks for a leak, and for one that the analysis rules out, in the gate's scenarios."""
    baseline, analysis = watched.baseline, watched.analysis
    if baseline.growth is None:
        return None, None
    verdicts = [analysis.is_causal(end.layer) for end in analysis.reported]
    leak = None if all(verdicts) else any_leak(baseline, analysis)  # The scenarios test a causal claim anyway.
    if None in verdicts:
        return leak, None
    evidence = with_evidence(baseline, analysis, Asked(lookahead=0)).evidence
    leaking = (
        scenario.scenario
        for scenario in evidence.scenarios
        if scenario.end is End.LEAK and not scenario.scenario.training
    )
    leak = (
        leak
        or evidence.counterexample
        or next(filter(None, (any_leak(baseline, analysis, scenario) for scenario in leaking)), None)
    )
    return leak, evidence.counterexample


def _length_for(field: Field) -> int:
    """Picks a length at which no window in the middle comes near a border."""
    if field.rf is None or field.length_fn is None or field.drifts:
        return 0
    offset = field.offset or 0
    return 3 * max(field.rf + offset, -offset, field.length_fn.needs(1)) + 6 * field.components[0].advance


def _resized_for_probing(watched: WatchedModel, axis: int) -> WatchedModel:
    wanted = _length_for(watched.fields[axis])
    given = watched.size[axis]
    if wanted and watched.fields[axis].reach == Reach.LOCAL:
        given = min(given, watched.length_near(axis, max(wanted, _LONG_ENOUGH)))
    probed = max(given, watched.length_near(axis, wanted) if wanted <= _LONGEST_INPUT else 0)
    narrow = (
        [min(length, watched.length_near(other, short)) for other, length in enumerate(watched.size)]
        for short in _OTHER_AXES[len(watched.size) < 3 :]
    )
    sizes = ((*others[:axis], probed, *others[axis + 1 :]) for others in (*narrow, watched.size))
    return next(filter(None, map(watched.resized, sizes)), watched)


def _verify_axis(watched: WatchedModel, axis: int, progress: Progress) -> AxisVerification:
    analysis, field, length = watched.analysis, watched.fields[axis], watched.size[axis]
    prober = Prober(watched, axis)
    known = field.reach != Reach.UNKNOWN
    growth, (hook_point, _) = watched.growth(axis), watched.hook_point
    measured = None
    for dim in (growth.growing_dims(hook_point) or ())[:1]:
        measured = growth.length_fn(hook_point, dim, max(1, prober.base.shape[dim] // prober.outputs), field.length_fn)
    length_fn = field.length_fn or measured
    if length_fn is None and prober.outputs > 1 and length % prober.outputs == 0:
        # Without a length function, assume that each output is due as early as possible.
        step = length // prober.outputs
        length_fn = LengthFunction((1 - step,), step)
    runs = watched.baseline.runs
    runs.path(watched.loaded_model)  # It shows whether the operators are worth several threads.
    with runs.threads_as_needed():
        sweep = sweep_axis(prober, axis, length_fn, progress)
    folded = bool(sweep.period) and not sweep.skips_outputs and (not sweep.is_complete or (known and not field.drifts))
    low = sweep.measures(sweep.certain, folded=folded)
    # A subset of the inputs gives upper bounds only if it covers every phase.
    high = sweep.measures(sweep.possible, folded=folded) if sweep.possible is not None and sweep.period else None
    analysed = Measures(field.rf, field.holes, field.reach, analysis.lookahead(watched.layer), None)
    unforeseen = unseen = None
    confirmed = sweep.skips_outputs
    if known and field.length_fn and not confirmed:
        estimated = Locator(analysis, watched.layer, axis, length).moved_by(sweep.positions)
        unforeseen = _first_pair(sweep, sweep.certain & ~estimated)
        if sweep.possible is not None:
            confirmed = not (sweep.possible & ~estimated).any()
            unseen = _first_pair(sweep, estimated & ~sweep.possible) if field.reach == Reach.LOCAL else None
    timed = axis == analysis.network.time_axis
    return AxisVerification(
        layer=analysis.network.layers[watched.layer].name,
        axis=axis,
        shape=watched.loaded_model.inputs[0].shape,
        probed=len(sweep.positions),
        length=length,
        outputs=len(sweep.outputs),
        of_outputs=prober.outputs,
        clipped=length < _length_for(field)
        or field.drifts
        or bool(length_fn and length_fn.length(length) > prober.outputs),
        analysed=analysed,
        analysed_jump=field.jump,
        analysed_causal=analysis.is_causal(watched.layer) if timed else None,
        jump=measured.jump if measured else None,
        low=low,
        high=high,
        confirmed=confirmed,
        unforeseen=unforeseen,
        unseen=unseen,
        leak_size=prober.change(*low.leak) if timed and low.leak else None,
        unforeseen_size=prober.change(*unforeseen) if unforeseen else None,
    )


def _first_pair(sweep: Sweep, flags: Flags) -> Pair | None:
    pairs = np.argwhere(flags)
    return (int(pairs[0, 0]), sweep.positions[pairs[0, 1]]) if len(pairs) else None
