"""Tests a tiling on the running model. The layer list does not show a constant that depends on the position."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from math import lcm

from rfcli.frontends.models import load_model
from rfcli.gate import Baseline
from rfcli.gate.hook_points import arrangement
from rfcli.gate.runs import Failure, attempted
from rfcli.model.loaded_model import LoadedModel
from rfcli.network import INPUT, aligned
from rfcli.probe.searches import Signal
from rfcli.probe.tiles import Kept, Tile, TileError, tile_errors, without_uniform_weights
from rfcli.project.jobs import Job
from rfcli.project.targets import is_stock
from rfcli.tools.tile.plan import Tiling
from rfcli.tools.tile.record import TileCheck

_SPARE_HOPS = 3
"""The whole is longer than a tile by this many alignments, so that tiles at its two ends and in between all differ."""
_MOST_MACS, _MOST_ELEMENTS = 5e10, 5e8
"""The budget for one run: its multiply-adds, and the outputs of all its layers. Either takes a few seconds."""
_AFFORDABLE_GROWTH = 2
"""A model that was traced with its weights has run at the given size, and can afford this many times as much."""
_MOST_PARAMS = 2e8
"""A larger stock model is not built again with weights."""


@dataclass(frozen=True)
class _Trial:
    """The length of a whole input, and the start and length of each tile that is compared with it."""

    length: int
    spans: tuple[tuple[int, int], ...]


def tile_checks(
    job: Job, baseline: Baseline, tilings: Mapping[tuple[int, int], Tiling], tile: Sequence[int] | None
) -> dict[tuple[int, int], TileCheck]:
    """Tests each tiling. The keys are a reported layer and an axis, and `tile` is the largest tile on each axis."""
    checks: dict[tuple[int, int], TileCheck] = {}
    with ExitStack() as scope:
        runnable = _with_weights(job, baseline, scope) if tilings else None
        if runnable is None:
            return dict.fromkeys(tilings, TileCheck(skipped="the model is too large to run"))
        scope.enter_context(without_uniform_weights(runnable))
        for axis in sorted({axis for _, axis in tilings}):
            along = {layer: tiling for (layer, other), tiling in tilings.items() if other == axis}
            found = _along(baseline, runnable, axis, along, tile[axis] if tile else 0)
            checks |= {(layer, axis): check for layer, check in found.items()}
    return checks


def _with_weights(job: Job, baseline: Baseline, scope: ExitStack) -> LoadedModel | None:
    """Returns a model that runs on values. A stock model was traced without weights, and is built again."""
    runnable = baseline.trace.loaded_model.runnable
    if not runnable.is_weightless:
        return runnable
    if not is_stock(job.model) or (baseline.trace.network.params or 0) > _MOST_PARAMS:
        return None
    return replace(runnable, model=scope.enter_context(load_model(job.model, job.tracing, weightless=False)).model)


def _along(
    baseline: Baseline, runnable: LoadedModel, axis: int, tilings: Mapping[int, Tiling], tile: int
) -> dict[int, TileCheck]:
    """Makes the first trial that the model accepts. All the reported layers share its runs."""
    network = baseline.trace.network
    name, given = network.axes[axis], network.layers[INPUT].size[axis] or 1
    signals = [signal for layer in tilings if (signal := _signal(baseline, layer, axis))]
    checks = dict.fromkeys(tilings, TileCheck(skipped="the layer's positions were not found in the running model"))
    if not signals:
        return checks
    watched = [tilings[signal.layer] for signal in signals]
    obstacle = "the runs would take too long"
    for trial in _trials(watched, given, tile):
        if not _is_affordable(baseline, trial.length / given):
            continue
        tiles = [
            Tile(start, length, tuple(_kept(tiling, start, length, trial.length) for tiling in watched))
            for start, length in trial.spans
        ]
        errors = attempted(partial(tile_errors, runnable.resized({name: trial.length}), signals, name, tiles))
        if not isinstance(errors, Failure):
            return checks | {signal.layer: _check(error, trial) for signal, error in zip(signals, errors)}
        obstacle = "the model refuses the sizes that two tiles need" if errors.is_refusal else errors.reason
    return checks | {signal.layer: TileCheck(skipped=obstacle) for signal in signals}


def _signal(baseline: Baseline, layer: int, axis: int) -> Signal | None:
    """Finds the layer's own tensor. One that is a pointwise layer away may lack the embedding."""
    hook_point, codes = baseline.trace.hook_points.get(layer, (None, None))
    size = baseline.trace.network.layers[layer].size[axis]
    if not (hook_point and codes and size and (found := arrangement(codes[axis], size))):
        return None
    dim, inner, outer = found
    return Signal(layer, hook_point, dim, inner=inner, outer=outer)


def _trials(tilings: Sequence[Tiling], given: int, tile: int) -> Iterator[_Trial]:
    """Yields the trials, the most telling first. The later ones are for a model with a largest size, or only one."""
    align = lcm(*(tiling.align for tiling in tilings))
    shortest = max(tiling.before + tiling.after for tiling in tilings) + align
    planned = shortest + max(0, tile - shortest) // align * align

    def tiled(length: int, short: int) -> _Trial:
        # A shift by one alignment shows any other period. That tile is long, to meet a hard-coded position too.
        longest = short + (length - align - short) // align * align
        # Reflected padding at the input's end reads back, so the last tile gets more context than the least.
        last = max(align, (length - short - shortest) // align * align)
        return _Trial(length, tuple(dict.fromkeys([(0, short), (align, longest), (last, length - last)])))

    for short in dict.fromkeys([planned, shortest]):
        yield tiled(aligned(max(given + align, short + _SPARE_HOPS * align), given, align), short)
    if given >= shortest + align:
        yield tiled(given, shortest)
        furthest = (given - shortest) // align * align
        yield _Trial(given, tuple((start, given) for start in dict.fromkeys([align, furthest])))


def _kept(tiling: Tiling, start: int, length: int, whole: int) -> Kept:
    """Returns the outputs that the plan keeps of this tile, as far as the whole has them too."""
    offset, first = start // tiling.align * tiling.per_align, tiling.crop_before if start else 0
    if start + length == whole:
        return Kept(offset, first, None)
    between = min(length, whole - start) - tiling.before - tiling.after
    return Kept(offset, first, tiling.crop_before + between // tiling.align * tiling.per_align)


def _is_affordable(baseline: Baseline, growth: float) -> bool:
    """Whether a run on an input this many times as large as the traced one is within the budget."""
    if growth <= _AFFORDABLE_GROWTH and not baseline.trace.loaded_model.is_weightless:
        return True
    layers = baseline.trace.network.layers
    macs, elements = sum(layer.macs or 0 for layer in layers), sum(layer.elements or 0 for layer in layers)
    return growth * macs <= _MOST_MACS and growth * elements <= _MOST_ELEMENTS


def _check(found: TileError, trial: _Trial) -> TileCheck:
    if found.differs:
        return TileCheck(trial.length, differs=True)
    if not found.is_clear:
        return TileCheck(skipped="its output overflows on noise, or moves too little against its rounding")
    return TileCheck(trial.length, at_one_size=all(length == trial.length for _, length in trial.spans))
