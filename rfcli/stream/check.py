"""Chooses the signal and the chunks for a comparison, and sets the two models up for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from math import ceil
from typing import Any

import torch

from rfcli.analysis import Analysis, StreamCheck, StreamRun
from rfcli.errors import RfcliError
from rfcli.gate.baseline import Baseline
from rfcli.gate.lengths import hop_of
from rfcli.model.chunks import spans_of
from rfcli.model.isolation import tensors_of
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import map_only, tensors_in
from rfcli.model.options import Against, TraceOptions
from rfcli.model.runner import Returned
from rfcli.network import TIME, aligned
from rfcli.probe.growth import Growth
from rfcli.probe.perturbation import unlike
from rfcli.stream.comparison import ComparedOutput, Comparison
from rfcli.stream.feeder import Feeder
from rfcli.stream.plan import StreamPlan, plan_of
from rfcli.stream.streamer import Streamer, streamer
from rfcli.stream.weights import Pairing, in_double_precision, widened
from rfcli.units import counted

_PEAK = 6
"""The height of a peak in the test signal, in standard deviations of the noise, so that it is the largest sample."""
_SEVERAL = 5
_UNEVEN = (3, 1, 7, 2, 1, 5, 4)
"""Chunk sizes, in hops: `_SEVERAL` is one constant size, and `_UNEVEN` a cycle of mixed sizes."""
_FEWEST_HOPS = 128
_MOST_HOPS_FOR_A_STATE = 2048
"""The signal has at least the first number of hops, and enough to fill each state twice, up to the second."""
_ROUNDS = 4
"""The cycle of chunk sizes repeats at least this often after the caches are full."""


@dataclass(frozen=True)
class _Timing:
    """The offline model's hop, latency and receptive field, in input samples."""

    hop: int
    latency: int
    window: int


def stream_check(
    baseline: Baseline, analysis: Analysis, against: Against, options: TraceOptions, chunk: int | None
) -> StreamCheck:
    """Compares the streaming model with the offline one. Without `chunk`, tries one hop, several, and mixed sizes."""
    loaded_model, plan = baseline.trace.loaded_model, plan_of(analysis)
    if loaded_model.is_weightless:
        raise RfcliError(f"{loaded_model.name} has no weights in memory, so it cannot be run")
    planned, latency = plan if isinstance(plan, StreamPlan) else None, analysis.worst_latency
    window = max(analysis.fields[end.layer][analysis.network.time_axis or 0].rf or 0 for end in analysis.reported)
    needs = _Timing(planned.hop if planned else hop_of(analysis), latency.samples if latency else 0, window)
    growth = baseline.growth or Growth(
        loaded_model, [hook_point for hook_point, _ in baseline.trace.returned], loaded_model.length, needs.hop
    )
    outputs = list(_outputs(baseline, growth, planned))
    if not outputs:
        raise RfcliError(f"{loaded_model.name} has no output that runs along time, so there is no stream to compare")
    with streamer(against, loaded_model, options) as live:
        chunk = chunk or live.chunk
        if options.hop and not (chunk and options.hop <= chunk):
            raise RfcliError(f"--hop {options.hop} needs the length of a whole chunk, which is no less, as --chunk")
        live = replace(live, overlap=(chunk or 0) - options.hop if options.hop else 0)
        cuts = [(chunk,)] if chunk else [tuple(n * needs.hop for n in hops) for hops in ((1,), (_SEVERAL,), _UNEVEN)]
        is_untrained = (
            loaded_model.name.rpartition(":")[2] == type(loaded_model.model).__name__ and ":" in loaded_model.name
        )
        length, pairing = _length(growth, live, needs, cuts, analysis), Pairing(loaded_model.model, live.model)
        make = partial(_comparison, growth, length, outputs, needs, pairing)
        for note, same_weights in pairing.ways(is_untrained=is_untrained):
            with same_weights:
                runs = _most_precise_runs(partial(make, None), loaded_model.model, live, cuts)
                check = StreamCheck(live.name, length, tuple(runs), (note,) if note else ())
                for rows in (rows for rows in (2, 1) if loaded_model.rows not in (None, rows)):
                    if not check.failed and growth.shapes(growth.base, rows):
                        check = _with_other_rows(check, partial(make, rows), loaded_model, live, rows)
            if not _differs_throughout(check):
                break
    # The first output of a hop waits for the rest of it, and then for as long as the stream is behind.
    taken = [min(run.sizes) - live.overlap for run in check.runs if not run.refusal]
    behind, least = max(run.behind for run in check.runs), min(taken, default=0)
    wait = behind + least if behind or live.chunk or least > needs.hop else 0
    return _require_conclusive(replace(check, wait=wait), pairing, loaded_model.name)


def _with_other_rows(
    check: StreamCheck, make: Callable[..., Comparison | None], loaded_model: LoadedModel, live: Streamer, rows: int
) -> StreamCheck:
    """Repeats the comparison at another batch size, with the last chunk sizes that the streaming model accepted."""
    cuts = [run.sizes for run in check.runs if not run.refusal][-1:]
    states = (_with_rows(state, dim, loaded_model.rows or 1, rows) for dim in (0, 1) for state in live.states)
    runs = _most_precise_runs(make, loaded_model.model, replace(live, states=tuple(states)), cuts) if cuts else []
    failed = [replace(run, rows=rows) for run in runs if run.mismatch and not run.mismatch.problem]
    if failed or not any(run.refusal or run.mismatch for run in runs):
        return replace(check, runs=(*check.runs, *failed))
    return replace(check, notes=(*check.notes, f"The streaming model takes no batch of {counted(rows, 'row')}."))


def _with_rows(state: tuple[Any, ...], dim: int, before: int, rows: int) -> tuple[Any, ...]:
    def resized(tensor: torch.Tensor) -> torch.Tensor:
        has_rows = tensor.dim() > dim and tensor.shape[dim] == before
        return tensor.index_select(dim, torch.arange(rows, device=tensor.device) % before) if has_rows else tensor

    return tuple(map_only(torch.Tensor, resized, state))


def _most_precise_runs(
    make: Callable[..., Comparison | None], offline: torch.nn.Module, live: Streamer, cuts: Sequence[Sequence[int]]
) -> list[StreamRun]:
    """Runs in double precision, unless either model raises in that."""
    with in_double_precision(offline, live.model):
        comparison = make(is_wide=True)
        runs = _runs(comparison, live, cuts) if comparison else []
    if runs and not all(run.refusal or (run.mismatch and run.mismatch.problem) for run in runs):
        return runs
    comparison = make(is_wide=False)
    assert comparison is not None
    return _runs(comparison, live, cuts)


def _differs_throughout(check: StreamCheck) -> bool:
    """Whether the outputs differ from the first one on, as they would with different weights."""
    mismatch = check.failed and check.failed.mismatch
    return bool(mismatch and not (mismatch.output or mismatch.dies_out or mismatch.problem))


def _outputs(baseline: Baseline, growth: Growth, plan: StreamPlan | None) -> Iterator[ComparedOutput]:
    for output, (hook_point, _) in zip(baseline.trace.network.outputs, baseline.trace.returned):
        signal = baseline.signals.get(output.layer)
        dims = growth.growing_dims(hook_point)
        if dims is None:  # The model accepts only one length.
            dims = [signal.dim] if signal and signal.dim is not None else []
        if len(dims) == 1 and isinstance(hook_point, Returned):
            figures = (
                (plan.delay[output.layer], plan.warm_up[output.layer]) if plan and output.layer in plan.delay else ()
            )
            size = (growth.shape(hook_point, growth.base) or ())[dims[0]]
            jump = signal.length_fn.jump / signal.inner if signal and signal.length_fn else Fraction(growth.base, size)
            yield ComparedOutput(hook_point.name, dims[0], jump, *figures)


def _length(growth: Growth, live: Streamer, needs: _Timing, cuts: Sequence[Sequence[int]], analysis: Analysis) -> int:
    """Picks a signal length that fills every cache of both models, or a shorter one if the model refuses that."""
    given, settled = growth.loaded_model.length, 2 * (needs.window + needs.latency)
    held = [
        tensor
        for tensor in (*tensors_of(live.model), *tensors_in(live.states[0]))
        if not isinstance(tensor, torch.nn.Parameter)
    ]
    deepest = min(_MOST_HOPS_FOR_A_STATE, 2 * max((size for tensor in held for size in tensor.shape), default=0))
    wanted = settled + _ROUNDS * max(map(sum, cuts))
    for length in (max(wanted, max(_FEWEST_HOPS, deepest) * needs.hop), wanted):
        length = aligned(max(length, given), given, needs.hop)
        if growth.shapes(length):
            return length
    if given < needs.window + 2 * needs.latency + 2 * max(map(max, cuts)):
        problem = f"it takes no input longer than {given}, which is too short to fill its caches"
        raise RfcliError(f"{analysis.network.name}: {problem}. Give a longer --shape, or a shorter --chunk")
    return given


def _comparison(
    growth: Growth,
    length: int,
    outputs: Sequence[ComparedOutput],
    needs: _Timing,
    pairing: Pairing,
    rows: int | None,
    *,
    is_wide: bool,
) -> Comparison | None:
    """Sets up a comparison on a signal to which the offline model responds; None if it fails in double precision."""
    loaded_model = growth.loaded_model.at(length, rows)
    first, second = (
        [widened(tensor) if is_wide else tensor for tensor in loaded_model.samples(seed)] for seed in (0, 1)
    )
    second = list(map(unlike, loaded_model.inputs, first, second))
    for given, tensor in zip(loaded_model.inputs, first):  # A max-pool reads its oldest step only as a peak leaves it.
        if tensor.is_floating_point() and given.example is None and (dim := given.dim_of(TIME)) is not None:
            tensor.select(dim, length // 3).add_(_PEAK)
    slack = ceil(max(needs.window + needs.latency + needs.hop, length / 4))
    for form in (torch.clone, torch.abs):  # A model may take a logarithm of its input.
        signals = [
            [form(tensor) if tensor.is_floating_point() else tensor for tensor in signal] for signal in (first, second)
        ]
        fed = length - max(0, needs.latency - 1)
        comparison = Comparison(loaded_model, outputs, signals[0], signals[1], fed, slack, pairing.prefixes)
        try:
            if all(
                reference.response and reference.steps.isfinite().any(1).all() for reference in comparison.references
            ):
                return comparison
        except Exception as error:
            if is_wide:
                return None
            raise RfcliError(f"{loaded_model.name} raised {type(error).__name__}: {error}") from None
    raise RfcliError(
        f"{loaded_model.name}: its output overflows on noise, or does not move, so nothing can be compared"
    )


def _runs(comparison: Comparison, live: Streamer, cuts: Sequence[Sequence[int]]) -> list[StreamRun]:
    feeders = [Feeder(live, comparison.loaded_model, state, len(comparison.outputs)) for state in live.states]
    starts = [spans_of(sizes, comparison.fed, live.overlap)[:1] for sizes in cuts]
    working = (feeder for feeder in feeders if any(feeder.run(comparison.signal, start).results for start in starts))
    feeder, runs = next(working, feeders[0]), list[StreamRun]()
    for sizes in cuts:
        if len(sizes) == 1 or not any(run.refusal for run in runs):
            runs.append(comparison.run(feeder, sizes))
        if runs[-1].mismatch:
            break
    return runs


def _require_conclusive(check: StreamCheck, pairing: Pairing, name: str) -> StreamCheck:
    """Returns the check, or raises if it shows nothing about streaming: no chunk ran, or the weights differ."""
    if all(run.refusal for run in check.runs):
        first = check.runs[0]
        hint = "--chunk sets the chunk's size, and --state SHAPE gives each state that forward takes"
        raise RfcliError(f"{check.name} raised {first.refusal} on its first chunk, of {first.sizes[0]}. {hint}")
    if _differs_throughout(check) and pairing.problem:
        raise RfcliError(f"{name} and {check.name}: {pairing.problem}")
    return check
