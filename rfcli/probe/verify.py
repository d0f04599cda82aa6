"""Holds the analysis against the running model."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from rfcli.analysis import Field, Reach
from rfcli.analysis.evidence import Witness
from rfcli.analysis.locate import Flags, Locator
from rfcli.examine.variants import traced_evidence
from rfcli.examine.witnesses import any_leak, cross_checked
from rfcli.harness.loading import loaded
from rfcli.harness.weights import wake
from rfcli.jobs import Job
from rfcli.network.clock import Clock
from rfcli.probe.probes import Prober
from rfcli.probe.specimen import Specimen
from rfcli.probe.survey import Progress, Survey, measured_clock, outputs_at, surveyed
from rfcli.report.verification import AxisVerification, Measures, Pair, Verification

_LONGEST_INPUT = 1 << 17
_OTHER_AXES = 64
"""Shorter other axes save time and hide nothing, since a probe changes a whole row."""


def verify(job: Job, progress: Progress) -> Verification:
    with loaded(job.model, job.tracing, weightless=False) as subject:
        wake(subject.model)
        first = Specimen.of(job, subject)
        ends = (replace(first, position=position) for position in range(len(first.analysis.reported)))
        found = [_along(_roomy(end, axis), axis, progress) for end in ends for axis in range(len(first.size))]
        return Verification(first.analysis, found, *_under_all_conditions(first))


def _under_all_conditions(specimen: Specimen) -> tuple[Witness | None, Witness | None]:
    """At the gate's scales, lengths and rows: a leak, and one that the analysis rules out."""
    timed, analysis = specimen.timed, specimen.analysis
    if timed.growth is None:
        return None, None
    if None in (analysis.is_causal(end.layer) for end in analysis.reported):
        return any_leak(timed, analysis).witness, None
    analysis = replace(analysis, evidence=traced_evidence(timed, analysis))
    leak = any_leak(timed, analysis).witness
    return leak, cross_checked(timed, analysis, thorough=True).witness if leak else None


def _length_for(field: Field) -> int:
    """Enough that no window in the middle comes near a border."""
    if field.rf is None or field.clock is None or field.drifts:
        return 0
    offset = field.offset or 0
    return 3 * max(field.rf + offset, -offset, field.clock.needs(1)) + 6 * field.strands[0].advance


def _roomy(specimen: Specimen, axis: int) -> Specimen:
    wanted = _length_for(specimen.fields[axis])
    longer = max(specimen.size[axis], specimen.length_near(axis, wanted) if wanted <= _LONGEST_INPUT else 0)
    narrow = [min(length, specimen.length_near(own, _OTHER_AXES)) for own, length in enumerate(specimen.size)]
    sizes = ((*others[:axis], longer, *others[axis + 1 :]) for others in (narrow, specimen.size))
    return next(filter(None, map(specimen.resized, sizes)), specimen)


def _along(specimen: Specimen, axis: int, progress: Progress) -> AxisVerification:
    analysis, field, length = specimen.analysis, specimen.fields[axis], specimen.size[axis]
    prober = Prober(specimen, axis)
    known = field.reach != Reach.UNKNOWN
    clock = field.clock or measured_clock(specimen, prober, axis)
    grown = clock and outputs_at(prober, axis, length + clock.advance)
    jump = Fraction(clock.advance, grown - prober.outputs) if clock and grown and grown > prober.outputs else None
    if clock is None and prober.outputs > 1 and length % prober.outputs == 0:
        # With nothing to go by, each output is due as early as it could be.
        step = length // prober.outputs
        clock = Clock((1 - step,), step)
    survey = surveyed(prober, axis, clock, progress)
    folded = not survey.is_complete or (known and not field.drifts)
    low = survey.measures(survey.certain, folded=folded)
    high = None if survey.possible is None else survey.measures(survey.possible, folded=folded)
    analysed = Measures(field.rf, field.holes, field.reach, analysis.lookahead(specimen.layer), None)
    unforeseen = unseen = None
    confirmed = False
    if known and field.clock:
        foreseen = Locator(analysis, specimen.layer, axis, length).moved_by(survey.positions)
        unforeseen = _first_pair(survey, survey.certain & ~foreseen)
        if survey.possible is not None:
            confirmed = not (survey.possible & ~foreseen).any()
            unseen = _first_pair(survey, foreseen & ~survey.possible) if field.reach == Reach.LOCAL else None
    timed = axis == analysis.network.time_axis
    return AxisVerification(
        layer=analysis.network.layers[specimen.layer].name,
        axis=axis,
        shape=specimen.subject.inputs[0].shape,
        probed=len(survey.positions),
        length=length,
        clipped=length < _length_for(field) or field.drifts or bool(clock and clock.length(length) > prober.outputs),
        analysed=analysed,
        analysed_jump=field.jump,
        analysed_causal=analysis.is_causal(specimen.layer) if timed else None,
        jump=jump,
        low=low,
        high=high,
        confirmed=confirmed,
        unforeseen=unforeseen,
        unseen=unseen,
        leak_size=prober.change(*low.leak) if timed and low.leak else None,
        unforeseen_size=prober.change(*unforeseen) if unforeseen else None,
    )


def _first_pair(survey: Survey, flags: Flags) -> Pair | None:
    found = np.argwhere(flags)
    return (int(found[0, 0]), survey.positions[found[0, 1]]) if len(found) else None
