"""Chooses the signal and the chunks for a comparison, and sets the two models up for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from math import ceil
from typing import Any

import torch

from rfcli.analysis import Analysis, StreamCheck
from rfcli.errors import RfcliError
from rfcli.gate.baseline import Baseline
from rfcli.gate.lengths import hop_of
from rfcli.model.isolation import tensors_of
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import map_only, tensors_in
from rfcli.model.options import Against, TraceOptions
from rfcli.model.runner import Returned
from rfcli.network import TIME, aligned
from rfcli.probe.growth import Growth
from rfcli.probe.perturbation import unlike
from rfcli.stream.chunk_sizes import Caches, Chunks
from rfcli.stream.comparison import ComparedOutput, Comparison
from rfcli.stream.plan import StreamPlan, plan_of
from rfcli.stream.runs import Runs
from rfcli.stream.streamer import Streamer, streamer
from rfcli.stream.weights import Pairing, in_double_precision, widened
from rfcli.units import counted

_PEAK = 6
"""The height of a peak in the test signal, in standard deviations of the noise, so that it is the largest sample."""
_FEWEST_HOPS = 128
_MOST_HOPS_FOR_A_STATE = 2048
"""The signal has at least the first number of hops, and enough to fill each state twice, up to the second."""


@dataclass(frozen=True)
class _Timing:
    """The offline model's hop, latency and receptive field, in input samples."""

    hop: int
    latency: int
    window: int


def stream_check(
    baseline: Baseline, analysis: Analysis, against: Against, options: TraceOptions, chunk: int | None
) -> StreamCheck:
    """Compares the streaming model with the offline one. `Chunks` says in which ways it is called."""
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
        prompt = against.prompt or live.chunk  # A model that takes one size of chunk takes no longer first one.
        chunks = Chunks(needs.hop, needs.window + needs.latency, Caches.of(analysis.network, planned), chunk, prompt)
        is_untrained = (
            loaded_model.name.rpartition(":")[2] == type(loaded_model.model).__name__ and ":" in loaded_model.name
        )
        length, pairing = _length(growth, live, needs, chunks, analysis), Pairing(loaded_model.model, live.model)
        make = partial(_comparison, growth, outputs, needs, chunks, pairing)
        for note, same_weights in pairing.ways(is_untrained=is_untrained):
            with same_weights:
                runs = _most_precise_runs(partial(make, length, None), loaded_model.model, live, chunks)
                check = StreamCheck(live.name, length, runs.binding, (note,) if note else (), tolerated=runs.tolerated)
                for rows in (rows for rows in (2, 1) if loaded_model.rows not in (None, rows)):
                    if not check.failed and runs.agreeing and growth.shapes(growth.base, rows):
                        enough = _shortened(growth, length, needs, chunks) if runs.is_time_invariant else length
                        check = _with_other_rows(check, runs, partial(make, enough, rows), loaded_model, rows)
            if not _differs_throughout(check):
                break
    # The first output of a hop waits for the rest of it, and then for as long as the stream is behind.
    taken = [min(run.sizes) - live.overlap for run in check.runs if not run.refusal]
    behind, least = max(run.behind for run in check.runs), min(taken, default=0)
    wait = behind + least if behind or live.chunk or least > needs.hop else 0
    notes = (*check.notes, *(note for note in loaded_model.gpu.notes if note not in analysis.network.notes))
    return _require_conclusive(replace(check, wait=wait, notes=notes), pairing, loaded_model.name)


def _with_other_rows(
    check: StreamCheck, earlier: Runs, make: Callable[..., Comparison | None], loaded_model: LoadedModel, rows: int
) -> StreamCheck:
    """Repeats the last run that agreed at another batch size."""
    given = earlier.live.states
    states = (_with_rows(state, dim, loaded_model.rows or 1, rows) for dim in (0, 1) for state in given)
    live = replace(earlier.live, states=tuple(states))
    runs = _most_precise_runs(make, loaded_model.model, live, earlier.chunks, earlier).binding
    failed = [replace(run, rows=rows) for run in runs if run.mismatch and not run.mismatch.problem]
    if failed or all(run.agrees for run in runs):
        return replace(check, runs=(*check.runs, *failed))
    return replace(check, notes=(*check.notes, f"The streaming model takes no batch of {counted(rows, 'row')}."))


def _with_rows(state: tuple[Any, ...], dim: int, before: int, rows: int) -> tuple[Any, ...]:
    def resized(tensor: torch.Tensor) -> torch.Tensor:
        has_rows = tensor.dim() > dim and tensor.shape[dim] == before
        return tensor.index_select(dim, torch.arange(rows, device=tensor.device) % before) if has_rows else tensor

    return tuple(map_only(torch.Tensor, resized, state))


def _most_precise_runs(
    make: Callable[..., Comparison | None],
    offline: torch.nn.Module,
    live: Streamer,
    chunks: Chunks,
    earlier: Runs | None = None,
) -> Runs:
    """Runs in double precision, unless either model raises in that alone."""

    def set_up(*, is_wide: bool) -> Runs | None:
        like = earlier.comparison if earlier and earlier.comparison.is_wide == is_wide else None
        comparison = make(is_wide=is_wide, like=like)
        return Runs(comparison, live, chunks, earlier) if comparison else None

    with in_double_precision(offline, live.model):
        if wide := set_up(is_wide=True):
            wide.make()
    if wide and (wide.has_difference or (wide.agreeing and not wide.raising)):
        return wide
    narrow = set_up(is_wide=False)
    assert narrow is not None
    if wide and wide.agreeing and all(map(narrow.raises_too, wide.raising)):
        return wide
    narrow.make()
    return narrow


def _differs_throughout(check: StreamCheck) -> bool:
    """Whether the outputs differ from the first one on, as they would with different weights."""
    mismatch = check.failed and check.failed.mismatch
    if not mismatch or any(run.agrees for run in check.runs):
        return False
    return not (mismatch.output or mismatch.dies_out or mismatch.problem)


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


def _length(growth: Growth, live: Streamer, needs: _Timing, chunks: Chunks, analysis: Analysis) -> int:
    """Picks a signal length that fills every cache of both models, or a shorter one if the model refuses that."""
    given = growth.loaded_model.length
    held = [
        tensor
        for tensor in (*tensors_of(live.model), *tensors_in(live.states[0]))
        if not isinstance(tensor, torch.nn.Parameter)
    ]
    deepest = min(_MOST_HOPS_FOR_A_STATE, 2 * max((size for tensor in held for size in tensor.shape), default=0))
    for length in (max(chunks.least_length, max(_FEWEST_HOPS, deepest) * needs.hop), chunks.least_length):
        length = aligned(max(length, given), given, needs.hop)
        if growth.shapes(length):
            return length
    if given < chunks.stated_prompt + needs.window + 2 * needs.latency + 2 * max(map(max, chunks.cuts)):
        problem = f"it takes no input longer than {given}, which is too short to fill its caches"
        option = "--prompt" if chunks.stated_prompt else "--chunk"
        raise RfcliError(f"{analysis.network.name}: {problem}. Give a longer --shape, or a shorter {option}")
    return given


def _shortened(growth: Growth, length: int, needs: _Timing, chunks: Chunks) -> int:
    """Returns the least length that fills the offline model's caches twice, if the model takes it; else `length`."""
    least = aligned(chunks.least_length, length, needs.hop)
    return least if least < length and growth.shapes(least) else length


def _comparison(
    growth: Growth,
    outputs: Sequence[ComparedOutput],
    needs: _Timing,
    chunks: Chunks,
    pairing: Pairing,
    length: int,
    rows: int | None,
    *,
    is_wide: bool,
    like: Comparison | None = None,
) -> Comparison | None:
    """Sets up a comparison on a signal to which the offline model responds; None if it fails in double precision."""
    loaded_model = growth.loaded_model.at(length, rows)
    first, second = (
        [widened(tensor) if is_wide else tensor for tensor in loaded_model.samples(seed)] for seed in (0, 1)
    )
    peak = chunks.end_before(length // 3)
    second = list(map(unlike, loaded_model.inputs, first, second))
    for given, tensor in zip(loaded_model.inputs, first):  # A max-pool reads its oldest step only as a peak leaves it.
        if tensor.is_floating_point() and given.example is None and (dim := given.dim_of(TIME)) is not None:
            tensor.select(dim, peak).add_(_PEAK)
    slack = ceil(max(needs.window + needs.latency + needs.hop, length / 4))
    for form in (torch.clone, torch.abs):  # A model may take a logarithm of its input.
        signals = [
            [form(tensor) if tensor.is_floating_point() else tensor for tensor in signal] for signal in (first, second)
        ]
        fed = length - max(0, needs.latency - 1)
        comparison = Comparison(
            loaded_model, outputs, signals[0], signals[1], fed, slack, pairing.prefixes, peak, is_wide, like
        )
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


def _require_conclusive(check: StreamCheck, pairing: Pairing, name: str) -> StreamCheck:
    """Returns the check, or raises if it shows nothing about streaming: no chunk ran, or the weights differ."""
    if all(run.refusal for run in check.runs):
        first = check.runs[0]
        hint = "--chunk sets the chunk's size, and --state SHAPE gives each state that forward takes"
        raise RfcliError(f"{check.name} raised {first.refusal} on its first chunk, of {first.sizes[0]}. {hint}")
    if _differs_throughout(check) and pairing.problem:
        raise RfcliError(f"{name} and {check.name}: {pairing.problem}")
    return check
