"""Lists the scenarios of a model. The list comes from the model and the options, never from which trace worked."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from math import lcm

import numpy as np

from rfcli.gate.baseline import Baseline
from rfcli.gate.ladder import Ladder
from rfcli.gate.lengths import FEWEST_STEPS, hop_of, worst_lengths
from rfcli.gate.runs import attempted
from rfcli.model.border_inputs import BorderInput
from rfcli.model.devices import Query
from rfcli.model.foreign import Foreign
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.padding import tokens_at_the_ends
from rfcli.model.process import first_torch_draw
from rfcli.network import aligned
from rfcli.probe.paths import Path, changes_its_state, queries_of
from rfcli.scenario import GIVEN, Padding, Scenario

_CHEAP_WORK = 3e7
"""A model whose forward pass is less work than this also gets pairs of variations, all at the given length."""
_SEEDS = 256
"""The seeds to search. The lowest first draw among them is about 1/256, enough to take a branch that rare."""
_MOST_TOKENS = 3


@dataclass(frozen=True)
class Planned:
    scenario: Scenario
    why_traced: str | None = None
    """Why the scenario is traced even if an earlier one has run the same operators."""


def is_cheap(baseline: Baseline) -> bool:
    given = baseline.runs.path(baseline.trace.loaded_model)
    return isinstance(given, Path) and given.work < _CHEAP_WORK


def brief_length_of(baseline: Baseline, chunk: int, min_length: int) -> int:
    """Returns the length for the scenarios that need not be as long as the given input."""
    assert baseline.growth is not None
    given, period = baseline.trace.loaded_model.length, lcm(hop_of(baseline.analysis), chunk)
    brief = baseline.growth.base
    return given if is_cheap(baseline) else min(given, aligned(max(min_length, brief), brief, period))


def scenarios_of(
    loaded_model: LoadedModel, baseline: Baseline, ladder: Ladder | None, chunk: int, min_length: int
) -> list[Planned]:
    """Lists the scenarios: the given call, one variation at a time, and the pairs of variations that are cheap."""
    cheap, period = is_cheap(baseline), lcm(hop_of(baseline.analysis), chunk) if baseline.growth else 1
    brief = Scenario(brief_length_of(baseline, chunk, min_length)) if baseline.growth else GIVEN
    rows, paddings = list(_rows(loaded_model, brief)), list(_paddings(loaded_model, baseline, brief))
    lengths = _two_lengths(loaded_model, ladder)
    planned = [Planned(GIVEN), *map(Planned, (brief, *rows, *paddings))]
    rungs = [
        Planned(Scenario(aligned(max(min_length, length), length, period)), why)
        for length, why in (_lengths(loaded_model, baseline, ladder, chunk) if ladder else ())
    ]
    planned += rungs
    if has_borders_in_its_data := any(isinstance(given, BorderInput) for given in loaded_model.inputs):
        planned.append(Planned(Scenario(has_free_borders=True), "borders that vary"))
    planned += map(Planned, _draws(loaded_model, baseline, [brief, *lengths[-1:]]))
    if cheap and loaded_model.rows == 1:
        planned += (Planned(replace(scenario, rows=2)) for scenario in lengths)
    if isinstance(loaded_model.model, Foreign):  # An exported graph has no state, no device and no training.
        return _deduplicated(loaded_model, planned)

    with baseline.runs.threads_as_needed():
        planned += _later_calls(loaded_model, brief, lengths)
    planned += map(Planned, _other_device(loaded_model, baseline, brief, [GIVEN, *(rung.scenario for rung in rungs)]))
    # The figures may have needed a far longer input than the user's, at which training would be costly.
    as_given = (
        Scenario(baseline.given_length) if not cheap and baseline.given_length >= FEWEST_STEPS * period else GIVEN
    )
    planned.append(Planned(replace(as_given, training=True), "training mode"))
    if has_borders_in_its_data:
        planned.append(Planned(Scenario(training=True, has_free_borders=True), "borders that vary"))
    pairs = [*rows[:1], *((*paddings, *lengths) if cheap else ())]
    trained = [replace(scenario, training=True) for scenario in (as_given, *pairs)]
    planned += map(Planned, (*trained, *_draws(loaded_model, baseline, trained)))
    if cheap:
        longer = [replace(scenario, training=True) for scenario in lengths[-1:]]
        planned += map(Planned, _other_device(loaded_model, baseline, replace(brief, training=True), longer))
    return _deduplicated(loaded_model, planned)


def other_sizes(baseline: Baseline) -> list[Planned]:
    """Lists the sizes at which a question about all the axes is put: odd ones, ones that are not square, and so on."""
    analysis, given = baseline.analysis, tuple(baseline.trace.loaded_model.inputs[0].axes.values())
    if analysis.judged_axes == [analysis.network.time_axis] and len(given) == 1:
        return []  # The ladder has those.
    jumps = ([field.jump for field in along if field.jump] for along in zip(*analysis.fields))
    hops = [min(size, lcm(*(jump.numerator for jump in along))) for size, along in zip(given, jumps)]
    sizes = [
        tuple(size + hops[axis] * (axis == longer) for axis, size in enumerate(given)) for longer in (0, len(given) - 1)
    ]
    sizes += [tuple(size + change for size in given) for change in (1, -1)]
    sizes += [tuple(int(size * factor) for size in given) for factor in (1 / 2, 2)[: 1 + is_cheap(baseline)]]
    traced = sizes if is_cheap(baseline) else sizes[1:3]
    return [
        Planned(Scenario(size=size), "another size" if size in traced else None)
        for size in dict.fromkeys(sizes)
        if min(size) > 0
    ]


def _deduplicated(loaded_model: LoadedModel, planned: list[Planned]) -> list[Planned]:
    trace_reasons: dict[Scenario, str | None] = {}
    for plan in planned:
        length, rows = plan.scenario.length, plan.scenario.rows
        scenario = replace(
            plan.scenario,
            length=None if length == loaded_model.length else length,
            rows=None if rows == loaded_model.rows else rows,
        )
        trace_reasons[scenario] = trace_reasons.get(scenario) or plan.why_traced
    return [Planned(*pair) for pair in trace_reasons.items()]


def _lengths(
    loaded_model: LoadedModel, baseline: Baseline, ladder: Ladder, chunk: int
) -> Iterator[tuple[int, str | None]]:
    """Yields each length to run, with the reason to trace it whatever its path is, or None."""
    assert baseline.growth is not None
    base, given = baseline.growth.base, baseline.given_length
    remainders = worst_lengths(baseline.analysis, base, chunk)
    brief, whole = (baseline.runs.path(loaded_model.at(length)) for length in (base, loaded_model.length))
    is_alike = isinstance(brief, Path) and isinstance(whole, Path) and whole.steps <= brief.steps
    if not is_alike and hop_of(baseline.analysis) > 1:
        # A short input takes another path, so it says nothing about the remainders at the given length.
        remainders += worst_lengths(baseline.analysis, loaded_model.length, chunk)
    if hop_of(baseline.analysis) > 1 or is_cheap(baseline):
        yield from ((length, "a remainder of the hop") for length in remainders)
    else:
        yield from ((length, None) for length in remainders[-1:])
    if given % chunk == 0:
        yield given, "the given length"
    if ladder.traced:
        yield ladder.traced, "a long input"
    yield from ((length, None) for length in ladder.lengths)


def _two_lengths(loaded_model: LoadedModel, ladder: Ladder | None) -> list[Scenario]:
    """Returns a short length and the longest cheap one, to pair with other variations."""
    works = ladder.works if ladder else {}
    shorter = [length for length in sorted(works) if length < loaded_model.length]
    longer = [length for length in sorted(works) if length > loaded_model.length and works[length] < _CHEAP_WORK]
    return list(map(Scenario, (*shorter[len(shorter) // 2 :][:1], *longer[-1:])))


def _rows(loaded_model: LoadedModel, brief: Scenario) -> Iterator[Scenario]:
    return (replace(brief, rows=rows) for rows in (2, 1) if loaded_model.rows not in (None, rows))


def _paddings(loaded_model: LoadedModel, baseline: Baseline, brief: Scenario) -> Iterator[Scenario]:
    main, *others = loaded_model.inputs
    masks, lengths = (
        [given for given in others if given.real_flag is not None],
        [given for given in others if given.is_length],
    )
    if any(given.holds_flags and given.real_flag is None for given in others):
        yield replace(brief, padding=Padding.FLAGS_OFF)
    if loaded_model.segments or not loaded_model.length:  # A packed row has no padding, nor has an image.
        return
    vocabulary = loaded_model.runnable.inputs[0].vocabulary or 1
    likely = (*tokens_at_the_ends(main), *sorted(baseline.runs.numbers.padding_tokens, reverse=True))
    tokens = list(dict.fromkeys([*[token for token in likely if 0 < token < vocabulary][:_MOST_TOKENS], 0]))
    sides = [Padding.LEFT] if masks or not lengths else []
    sides += [Padding.RIGHT] if masks or lengths or (main.vocabulary and is_cheap(baseline)) else []
    for token in tokens:
        yield from (replace(brief, padding=side, padding_token=token) for side in sides)
    if loaded_model.rows and (masks or lengths):
        rows = max(2, loaded_model.rows)
        yield from (
            replace(brief, rows=rows, padding=side, padding_token=tokens[0]) for side in (*sides, Padding.UNSORTED)
        )
    if any(given.example is not None and given.example.shape == given.shape for given in (*masks, *lengths)):
        yield Scenario(padding=Padding.EXAMPLE)


def _draws(loaded_model: LoadedModel, baseline: Baseline, scenarios: list[Scenario]) -> Iterator[Scenario]:
    """Yields variants with other seeds of each scenario that has more sources of randomness than any before it."""
    most_sources = 0
    for scenario in scenarios:
        path = baseline.runs.path(loaded_model.under(scenario))
        if isinstance(path, Path) and len(path.draws) > most_sources:
            most_sources = len(path.draws)
            yield from (replace(scenario, seed=seed) for seed in _extreme_seeds())


@cache
def _extreme_seeds() -> list[int]:
    """Returns the seeds with the lowest and the highest first random number, in Python, numpy and PyTorch."""
    firsts = (
        lambda seed: random.Random(seed).random(),
        lambda seed: np.random.RandomState(seed).random(),
        lambda seed: np.random.default_rng(seed).random(),
        first_torch_draw,
    )
    return [
        seed for draw in firsts for ranked in [sorted(range(1, _SEEDS), key=draw)] for seed in (ranked[0], ranked[-1])
    ]


def _later_calls(loaded_model: LoadedModel, brief: Scenario, lengths: list[Scenario]) -> Iterator[Planned]:
    """Yields second calls if a call changes the model's state. A cache may be too short or too long for them."""
    why: str | None = "a second call"
    for first in (loaded_model.under(scenario).runnable for scenario in (brief, *lengths)):
        if attempted(partial(changes_its_state, first)) is not False:
            yield Planned(replace(brief, earlier_length=first.length or 1), why)
            why = None


def _other_device(
    loaded_model: LoadedModel, baseline: Baseline, brief: Scenario, others: list[Scenario]
) -> Iterator[Scenario]:
    """Yields the scenarios on the other device: the brief one, and each other one in which the model may branch."""
    device = "cpu" if loaded_model.runnable.device.type == "cuda" else "cuda"

    def call_in(scenario: Scenario) -> LoadedModel:
        return loaded_model.under(replace(scenario, device=device))

    def queries(scenario: Scenario) -> set[Query]:
        path = baseline.runs.path(call_in(scenario))
        return path.queries if isinstance(path, Path) else {Query.BRANCH}

    taken = [scenario for scenario in others if isinstance(baseline.runs.path(loaded_model.under(scenario)), Path)]
    taken.sort(key=lambda scenario: scenario.length or loaded_model.length)
    is_gpu_code = loaded_model.gpu.cuda.is_seen
    # Most models never branch on their device. The ends of the ladder tell, and spare a costly one the runs in between.
    samples = (brief, *taken[:1], *taken[-1:], *(scenario for scenario in taken if not scenario.length))
    ends, rungs = [call_in(scenario) for scenario in samples], [call_in(scenario) for scenario in taken]
    sampled = {Query.BRANCH} if is_gpu_code else _sampled_queries(baseline, ends, rungs)
    if not sampled:
        return
    for scenario in (brief, *(taken if Query.BRANCH in sampled else ())):
        asked = queries(scenario)
        if Query.BRANCH in asked or (asked & {Query.DEVICE, Query.BESIDE_A_BRANCH} and scenario == brief):
            yield replace(scenario, device=device)
        if Query.AUTOCAST in asked and is_gpu_code:
            yield replace(scenario, device=device, has_autocast=True)


def _sampled_queries(baseline: Baseline, ends: list[LoadedModel], rungs: list[LoadedModel]) -> set[Query]:
    """Returns what calls ask about their device, up to the first that may branch on it. One that fails may.

    `length % 64 == 0 and x.is_cuda` asks at some `rungs` only. These run if they are cheap, or the `ends` give a hint.
    """
    sampled: set[Query] = set()
    at_the_ends = {call.length for call in ends}
    for length, call in {call.length: call for call in (*ends, *rungs)}.items():
        if not (length in at_the_ends or is_cheap(baseline) or Query.BESIDE_A_BRANCH in sampled):
            break
        with baseline.runs.threads_as_needed():
            asked = attempted(partial(queries_of, call.runnable))
        sampled |= asked if isinstance(asked, set) else {Query.BRANCH}
        if Query.BRANCH in sampled:
            break
    return sampled
