"""Traces a model at other lengths, across its rows, in training and on other random draws."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from rfcli.analysis import Analysis, Evidence, Remark, SoftMask, Variant, analyse
from rfcli.analysis.retiming import retimed
from rfcli.errors import RfcliError
from rfcli.examine.lengths import hop_of, worst_lengths
from rfcli.examine.plan import SCALES, rows_to_try, signals_of
from rfcli.examine.retracing import has_layer, trace_again
from rfcli.examine.timed import Timed
from rfcli.frontends.pytorch.trace import Trace, trace_layers, trace_rows
from rfcli.model.runner import ModuleResult, Outlet
from rfcli.model.sandbox import quietly
from rfcli.network import INPUT, Clock, Reach

_MOST_QUESTIONS = 4


def traced_evidence(timed: Timed, analysis: Analysis) -> Evidence:
    """Gathers all that further traces show."""
    assert timed.growth is not None
    trace, base = timed.trace, timed.growth.base
    rows = rows_to_try(timed)
    modes = (False,) if trace.network.is_exported else (False, True)
    remarks = [remark for mode in modes for remark in _row_remarks(timed, rows, mode)]
    mixing = next((remark for remark in remarks if not remark.text), None)
    unknown = [remark for remark in remarks if remark.text]
    variants = _at_other_lengths(timed, analysis)
    variants += _with_other_draws(timed, analysis, trace)
    for other in _with_other_padding(trace):
        if isinstance(other, Remark):
            unknown.append(other)
        elif variant := _variant(timed, analysis, other, "with other values in its padding mask"):
            variants.append(variant)
    if trace.network.is_exported:
        return Evidence(tuple(variants), mixing, tuple(unknown), (), _soft_masks(timed, analysis))
    training = _trace_in_training(trace, base, rows)
    if isinstance(training, str):
        unknown.append(Remark(None, training, training=True))
    elif variant := _variant(timed, analysis, training, "in training mode"):
        variants += [variant, *_with_other_draws(timed, analysis, training)]
    statistics = () if isinstance(training, str) else training.training_statistics
    return Evidence(tuple(variants), mixing, tuple(unknown), statistics, _soft_masks(timed, analysis))


def in_training(timed: Timed, analysis: Analysis) -> Iterator[Variant]:
    trace = _trace_in_training(timed.trace, timed.trace.subject.length, rows_to_try(timed))
    if not isinstance(trace, str) and (variant := _variant(timed, analysis, trace, "in training mode")):
        yield variant


def _trace_in_training(trace: Trace, length: int, rows: int | None) -> Trace | str:
    """Traces in training mode, or else says why that fails. BatchNorm may refuse a single row."""
    for count in dict.fromkeys([trace.subject.rows, rows or trace.subject.rows]):
        try:
            with quietly():
                return trace_layers(trace.subject.at(length, count), replace(trace.settings, training=True))
        except RfcliError as error:
            problem = error.message.splitlines()[0]
    return problem


def _with_other_padding(trace: Trace, depth: int = 0) -> Iterator[Trace | Remark]:
    """Traces every other way that the model goes on what its padding mask holds."""
    answers = dict(trace.settings.answers)
    for site, answer in (
        (site, own) for site, own in trace.padding_answers.items() if site not in trace.settings.answers
    ):
        problem = "it asks too many questions about its padding mask to try every answer"
        try:
            with quietly():
                other = trace_layers(trace.subject, replace(trace.settings, answers=answers | {site: not answer}))
        except RfcliError as error:
            problem = "" if getattr(error, "is_refusal", False) else error.message.splitlines()[0]
        else:
            if depth < _MOST_QUESTIONS:
                problem = ""
                yield other
                yield from _with_other_padding(other, depth + 1)
        if problem:
            yield Remark(trace.network.layers[trace.network.outputs[0].layer], problem, when="with padding in its mask")
        answers[site] = answer


def _row_remarks(timed: Timed, rows: int | None, training: bool) -> Iterator[Remark]:
    """Traces across the rows. A remark without a text says that the layer mixes them."""
    trace, growth = timed.trace, timed.growth
    if rows is None or growth is None:
        return
    dims: dict[Outlet, int | None] = {outlet: growth.row_dim(outlet, rows) for outlet in growth.outlets}
    if timed.layer is not None:  # What comes after that layer is not to be judged.
        signals = signals_of(timed, timed.analysis, rows)
        dims = {
            own.outlet: own.row_dim for own in signals if own.outlet in dims or isinstance(own.outlet, ModuleResult)
        }
    try:
        with quietly():
            subject, settings = trace.subject.at(growth.base, rows), replace(trace.settings, training=training)
            found = trace_rows(subject, settings, {outlet: dim for outlet, dim in dims.items() if dim is not None})
    except RfcliError:
        return
    if found.mixed_at:
        yield Remark(found.mixed_at, training=training)
    elif found.unknown and timed.layer is None:
        yield Remark(*found.unknown, training=training)


def _at_other_lengths(timed: Timed, analysis: Analysis) -> list[Variant]:
    assert timed.growth is not None
    trace, base, hop, chunk = timed.trace, timed.growth.base, hop_of(analysis), analysis.chunk

    def at(length: int) -> Variant | None:
        other = trace_again(trace, length)
        found = _variant(timed, analysis, other, f"at a length of {length}") if other else None
        return replace(found, other_length=True) if found else None

    def at_or_beyond(length: int) -> Variant | None:
        """Traces at this length, or at a longer one if the pattern needs more periods to show."""
        variant = at(length)
        if variant is None or _widest_reach(variant.analysis) <= max(Reach.PAST, _widest_reach(analysis)):
            return variant
        longer = at(length + max(trace.subject.length - length, 3 * length) // (hop * chunk) * hop * chunk)
        return longer if longer and _widest_reach(longer.analysis) <= Reach.PAST else variant

    lengths = worst_lengths(analysis, base, chunk)
    if timed.given_length not in (1, trace.subject.length) and timed.given_length % chunk == 0:
        lengths.append(timed.given_length)
    variants = list(filter(None, map(at_or_beyond, lengths)))
    if base < trace.subject.length and not any(hop_of(variant.analysis) == hop for variant in variants):
        # The model takes another path on a brief input, so that says nothing of the remainders on this one.
        variants += filter(None, map(at_or_beyond, worst_lengths(analysis, trace.subject.length, chunk)))
    return variants


def _widest_reach(analysis: Analysis) -> Reach:
    assert analysis.timing is not None
    return max(analysis.timing.fields[end.layer].reach for end in analysis.reported)


def _with_other_draws(timed: Timed, analysis: Analysis, trace: Trace) -> Iterator[Variant]:
    """Traces on a low and a high draw, since a number from `random` or numpy cannot be followed."""
    for seed in _extreme_seeds() if trace.draws_in_python else ():
        other = trace_again(trace, trace.subject.length, seed=seed)
        when = "in training mode, on another random draw" if trace.settings.training else "on another random draw"
        if other and (variant := _variant(timed, analysis, other, when)):
            yield variant


@cache
def _extreme_seeds() -> tuple[int, int]:
    draws = {seed: (random.Random(seed).random(), np.random.RandomState(seed).random()) for seed in range(256)}
    return min(draws, key=lambda seed: max(draws[seed])), max(draws, key=lambda seed: min(draws[seed]))


def _variant(timed: Timed, analysis: Analysis, trace: Trace, when: str) -> Variant | None:
    """Analyses another trace, with its outputs due when the first one's are."""
    ours, time = analysis.network, analysis.network.time_axis or 0
    if not has_layer(trace.network, timed.layer):
        return None
    grows = {outlet: output.grows for (outlet, _), output in zip(timed.trace.returned, ours.outputs)}
    outputs = (replace(own, grows=grows.get(outlet)) for (outlet, _), own in zip(trace.returned, trace.network.outputs))
    network = replace(trace.network, name=ours.name, rate=ours.rate, outputs=tuple(outputs))
    theirs = analyse(network, timed.layer, analysis.chunk)
    same_remainder = (trace.subject.length - timed.trace.subject.length) % hop_of(analysis) == 0
    for own, end in zip(analysis.reported, theirs.reported) if len(analysis.reported) == len(theirs.reported) else ():
        clock = analysis.fields[own.layer][time].clock
        if clock and theirs.fields[end.layer][time].clock:
            is_alike = same_remainder and (
                trace.settings.training or trace.subject.length == timed.trace.subject.length
            )
            network = retimed(network, end.layer, clock if is_alike else Clock.steady(clock.jump, clock.eaten))
    return Variant(theirs.of(network), when, trace.settings.training)


def _soft_masks(timed: Timed, analysis: Analysis) -> tuple[SoftMask, ...]:
    """Lists the soft masks, each with the largest score that it meets on loud input."""
    trace, judged = timed.trace, {INPUT, *analysis.feeding_reported()}
    found = {layer: own for layer, own in trace.soft_masks.items() if layer in judged}
    loud = trace_again(trace, trace.subject.length, scale=max(SCALES)) if found else None
    louder = loud.soft_masks if loud else {}
    return tuple(
        SoftMask(layer, fill, max(score, louder.get(layer, (0, 0))[1])) for layer, (fill, score) in found.items()
    )
