"""Runs a model on tiles of an input, and measures how far they are from the result on all of it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import inf

import torch

from rfcli.model.inputs import Input
from rfcli.model.isolation import changed_once
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import run_untraced
from rfcli.model.weights import randomise_uniform_weights
from rfcli.probe.comparison import finite_probe, gap, largest
from rfcli.probe.perturbation import Probe, jittered
from rfcli.probe.rounding import most_rounding, precision_of, scaled_down
from rfcli.probe.searches import Signal

_CLEAR_RESPONSE = 1000
"""Tiles agree only if another input moves the result this many times further than they are from it.

An embedding may have a hundredth of the input's effect, which is less than the rounding in half precision.
"""
_NUDGE = 1 / _CLEAR_RESPONSE
"""A step of this share of the way to another input, forwards or backwards, tips each result that is nearly a tie."""


@dataclass(frozen=True)
class Kept:
    """The outputs that a tile keeps. Its output 0 stands for the whole's output `offset`."""

    offset: int
    first: int
    stop: int | None
    """None for the tile at the input's end, which keeps its last outputs."""


@dataclass(frozen=True)
class Tile:
    start: int
    length: int
    kept: tuple[Kept, ...]
    """One entry for each signal."""


@dataclass(frozen=True)
class TileError:
    """How far the tiles of one signal are from the whole."""

    error: float
    """The largest difference; infinite if the number of outputs, or which are finite, differs."""
    rounding: float
    response: float
    """The largest change of the whole's result on another input."""

    @property
    def differs(self) -> bool:
        return self.error > self.rounding

    @property
    def is_clear(self) -> bool:
        """Whether the result follows its input clearly enough to show a difference."""
        return self.response > _CLEAR_RESPONSE * self.error


def without_uniform_weights(loaded_model: LoadedModel) -> AbstractContextManager[None]:
    """Temporarily randomises the weights that have one value everywhere, as an untrained embedding may."""
    return changed_once(loaded_model.model, randomise_uniform_weights)


def tile_errors(whole: LoadedModel, signals: Sequence[Signal], axis: str, tiles: Sequence[Tile]) -> list[TileError]:
    """Compares the tiles with the whole, for each signal. A tile that passes the input's end goes on in other noise."""
    hook_points = [signal.hook_point for signal in signals]
    probe, changed = finite_probe(whole, hook_points)
    base, errors = probe.base, [0.0] * len(signals)
    nudged = _nudged(probe, changed)
    for tile in tiles:
        short = whole.resized({axis: tile.length})
        tensors = [_cut(*each, axis, tile) for each in zip(whole.inputs, base.inputs, changed, short.samples())]
        results = run_untraced(short, tensors, hook_points)
        errors = list(map(max, errors, map(_error, signals, base.results, nudged, results, tile.kept)))

    responses = list(map(gap, base.results, probe.on(changed).after.results))
    roundings = [_rounding(result, result, response) for result, response in zip(base.results, responses)]
    if any(error > rounding for error, rounding in zip(errors, roundings)):  # Only then is a further run worth it.
        roundings = list(map(_rounding, base.results, probe.on(jittered(base.inputs)).after.results, responses))
    return list(map(TileError, errors, roundings, responses))


def _cut(
    given: Input, tensor: torch.Tensor, further: torch.Tensor, fresh: torch.Tensor, axis: str, tile: Tile
) -> torch.Tensor:
    """Returns a tile's part of one input. Lengths and masks are `fresh`, since they describe the tile itself."""
    if given.is_length or given.is_given_mask or given.is_padding_mask:
        return fresh
    if (dim := given.dim_of(axis)) is None:
        return tensor
    if given.counts_steps:
        return fresh + tile.start
    return torch.cat([tensor, further], dim).narrow(dim, tile.start, tile.length).contiguous()


def _nudged(probe: Probe, changed: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Returns, for each result in whole numbers such as labels or PCM samples, its values on two nearby inputs.

    The least rounding can tip such a number, so a tile may give any value in between.
    """
    are_whole = list(map(_holds_whole_numbers, probe.base.results))
    nudged: list[list[torch.Tensor]] = [[] for _ in are_whole]
    for part in (_NUDGE, -_NUDGE) if any(are_whole) else ():
        inputs = scaled_down(probe.base.inputs, changed, part)
        for values, result, is_whole in zip(nudged, probe.on(inputs).after.results, are_whole):
            values += [result] * is_whole
    return nudged


def _holds_whole_numbers(result: torch.Tensor) -> bool:
    return torch.equal(result, result.round()) if result.is_floating_point() else not result.is_complex()


def _error(signal: Signal, whole: torch.Tensor, nudged: list[torch.Tensor], tile: torch.Tensor, kept: Kept) -> float:
    span = slice(kept.offset + kept.first, None if kept.stop is None else kept.offset + kept.stop)
    expected, *nearby = (_by_position(signal, result)[:, span] for result in (whole, *nudged))
    found = _by_position(signal, tile)[:, kept.first : kept.stop]
    if not torch.equal(expected.isfinite(), found.isfinite()):
        return inf
    if nearby:
        allowed, found = torch.stack([expected, *nearby]).double(), found.double()
        expected = found.clamp(allowed.amin(0), allowed.amax(0))
    return gap(expected, found)


def _by_position(signal: Signal, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view that has the positions along dimension 1."""
    assert signal.dim is not None
    return torch.unflatten(tensor.movedim(signal.dim, 0), 0, (signal.outer, -1, signal.inner))


def _rounding(result: torch.Tensor, on_jitter: torch.Tensor, response: float) -> float:
    precision = precision_of(result)
    return most_rounding(gap(result, on_jitter), response, precision * largest(result)) if precision else 0
