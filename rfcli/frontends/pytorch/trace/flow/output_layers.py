"""Finds or makes the layer that a tensor is the output of, at the end of a module or of the model."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import compact, varying
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape
from rfcli.frontends.pytorch.trace.flow.flattened_scans import has_a_labelled_scan
from rfcli.frontends.pytorch.trace.flow.flattened_windows import by_rows_and_columns
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.layer_plan import GaveUp, Urgency
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, PendingNetwork, likeliest_cause, uncounted
from rfcli.frontends.pytorch.trace.flow.positions import Codes, runs_of
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing
from rfcli.network import INPUT, SAME, Edge, NoPattern, Unknown

_MOST_LEVELS = 16
"""No detector has more feature maps. A concatenation of more parts is treated as one output."""


@dataclass(frozen=True)
class Reversed(Unknown):
    """A map without a pattern, behind a flip. That may also be the backward half of a scan."""

    reason: str = "it reverses an axis, so the first outputs read the last inputs"


def in_order(dep_map: DependencyMap) -> bool:
    """Whether the map is one layer's output with every axis in order, even if flattened or folded into the batch."""
    return dep_map.is_layer_output and all(
        _counts_up(dep_map.terms[0], axis) for axis in range(len(dep_map.terms[0].codes))
    )


def _counts_up(term: Term, axis: int) -> bool:
    codes = term.present_codes(axis).ravel()
    return len(varying(term.codes[axis])) < 2 and runs_of(codes[codes >= 0], term.books[axis].length) is not None


def spreads_steps(dep_map: DependencyMap) -> bool:
    """Whether a reshape has put several elements per step along one dimension, as sub-pixel upsampling does."""
    if not dep_map.trail or not dep_map.is_layer_output:
        return False
    (term,) = dep_map.terms
    dims = [varying(codes) for codes in term.codes]
    if any(len(along) > 1 for along in dims) or len({along[0] for along in dims if along}) < sum(map(bool, dims)):
        return False
    return any(
        codes.size > book.length > 1 and bool((np.diff(codes.ravel()) >= 0).all())
        for codes, book in zip(term.codes, term.books)
    )


def unspread(dep_map: DependencyMap, pending: PendingNetwork) -> DependencyMap | None:
    """Returns the map with one position per step, if a reshape has moved each step's copies to their own dimension."""
    if not dep_map.is_layer_output:
        return None
    (term,) = dep_map.terms
    features: set[int] = set()
    for codes, repeats in zip(term.codes, pending.layers[term.layer].repeats):
        if repeats > 1 and len(varying(codes)) > 1:
            features |= set(varying(codes)) - set(varying(compact(codes // repeats)))
    return replace(dep_map.reduced(features), shape=dep_map.shape) if features else None


def module_output_layer(
    builder: LayerBuilder, dep_map: DependencyMap, fallback: Operation
) -> tuple[DependencyMap, int | None]:
    """Returns the map of a module's output and its layer, if any. Work left pending in the module is tried first."""
    if dep_map.untried and dep_map.trail and dep_map.trail[-1].name != "last_state":
        dep_map = builder.tried(dep_map, fallback)
    elif dep_map.rank >= 3 and spreads_steps(dep_map):
        dep_map = builder.as_layer(dep_map, dep_map.trail[-1], Urgency.ON_A_GRID) or dep_map
    return dep_map, dep_map.terms[0].layer if in_order(dep_map) and not spreads_steps(dep_map) else None


def output_layer(
    builder: LayerBuilder, dep_map: DependencyMap, fallback: Operation, time: tuple[int, int] | None
) -> tuple[int, tuple[Codes, ...]]:
    """Returns the layer of a model's output, and each element's position in it. Without a pattern it is unknown.

    `time` is the time axis and the output's dimension for it, if the positions do not lie along that dimension yet.
    """
    operation = dep_map.trail[-1] if dep_map.trail else fallback
    rearranged_only = not any(step.type in ("concat", "repeat") for step in dep_map.trail)
    if time is not None:
        axis, dim = time
        others = {other for term in dep_map.terms for other in varying(term.codes[axis])} - {dim}
        along_dim = replace(dep_map.reduced(others), shape=dep_map.shape)
        layer_map = builder.as_layer(along_dim, operation, Urgency.EVEN_A_PICK) if others else None
        if layer_map is None or layer_map.terms[0].grid_dim(axis) != dim:
            reason = f"dimension {dim} of the output stands for time, but the steps do not lie along it in order"
            layer_map = builder.unknown([dep_map], dep_map.shape, operation, Unknown(reason))
        (term,) = layer_map.terms
    elif in_order(dep_map) and not spreads_steps(dep_map) and rearranged_only and not dep_map.untried:
        (term,) = dep_map.terms
    elif builder.pending.gives_up_on_scans and not dep_map.is_layer_output and has_a_labelled_scan(dep_map.terms):
        raise GaveUp  # Its columns would be taken for features.
    else:
        by_axis = _one_dim_per_axis(by_rows_and_columns(dep_map) or dep_map)
        layer_map = builder.as_layer(by_axis, operation, Urgency.EVEN_A_PICK)
        if layer_map is None or not in_order(layer_map):
            cause = likeliest_cause(uncounted(dep_map.trail)) or operation
            layer_map = builder.unknown([dep_map], dep_map.shape, cause, _unknown_step(dep_map))
        (term,) = layer_map.terms
    pending, pending_layer = builder.pending, builder.pending.layers[term.layer]
    # A pooled value that is broadcast again is no classifier's result, and only its shape shows that.
    spread = not any(pending_layer.size) and (
        prod(dep_map.shape) > prod(pending_layer.shape) or _is_unflattened(dep_map.shape, pending_layer.shape, pending)
    )
    if not spread and term.layer != INPUT and (pending.graph_break is None or pending_layer.unknown):
        return term.layer, term.codes
    return pending.add([Edge(term.layer, (SAME,) * len(pending_layer.size))], pending_layer.size, fallback), term.codes


def _is_unflattened(shape: Shape, flat: Shape, pending: PendingNetwork) -> bool:
    """Whether a dense layer's result has been given the input's axes again."""
    axes = Counter(pending.layers[INPUT].size)
    return axes <= Counter(shape) and not axes <= Counter(flat)


def joined_levels(dep_map: DependencyMap) -> dict[str, DependencyMap]:
    """Splits a detector's concatenation of flattened feature maps by level. Returns {} for any other tensor."""
    terms = dep_map.terms
    dims = {dim for term in terms for dim in varying(term.present)}
    flattened = (dim for dim in dims if any(sum(codes.shape[dim] > 1 for codes in term.codes) > 1 for term in terms))
    dim = next(flattened, None)
    if dim is None or len(terms) < 2:
        return {}
    size, others = dep_map.shape[dim], tuple(other for other in range(dep_map.rank) if other != dim)
    present = np.stack([np.broadcast_to(term.present.any(others), size) for term in terms])
    borders = [0, *(np.flatnonzero((present[:, 1:] != present[:, :-1]).any(0)) + 1).tolist(), size]
    levels = {}
    for start, stop in pairwise(borders if len(borders) <= _MOST_LEVELS + 1 else ()):
        index, shape = (
            (*(slice(None),) * dim, slice(start, stop)),
            (*dep_map.shape[:dim], stop - start, *dep_map.shape[dim + 1 :]),
        )
        level = replace(dep_map, parts=None).moved(shape, lambda array: array[index])  # noqa: B023
        levels[f"{start}:{stop}"] = replace(level, trail=()) if in_order(level) else level
    levels = {span: level for span, level in levels.items() if level.terms}
    is_whole = (all(all(term.labels_axis) for term in level.terms) for level in levels.values())
    return levels if len(levels) > 1 and all(is_whole) else {}


def _one_dim_per_axis(dep_map: DependencyMap) -> DependencyMap:
    """Keeps, for each axis, the dimension that spans most of it: the frames, and not the samples in a frame."""
    features: set[int] = set()
    kept: set[int] = set()
    for axis in range(len(dep_map.terms[0].codes)):
        spans: dict[int, int] = {}
        for term in dep_map.terms:
            for dim in varying(term.codes[axis]):
                spans[dim] = max(spans.get(dim, 0), _span_along(term, axis, dim))
        ranked = sorted(spans, key=lambda dim: (-spans[dim], dim))
        kept.update(ranked[:1])
        features.update(ranked[1:])
    features -= kept
    return replace(dep_map.reduced(features), shape=dep_map.shape) if features else dep_map


def _span_along(term: Term, axis: int, dim: int) -> int:
    """Returns the largest distance on the axis between the newest positions that elements along `dim` read."""
    codes = absent_as_nothing(term, axis)
    distinct, inverse = np.unique(codes, return_inverse=True)
    newest = np.array([term.books[axis].positions(code).last for code in distinct.tolist()])[inverse]
    return int(np.ma.masked_less(newest.reshape(codes.shape), 0).ptp(dim).max())


def _unknown_step(dep_map: DependencyMap) -> Unknown:
    """Returns the unknown step that says why the map has no pattern."""
    if any(step.name in ("flip", "rot90") for step in (*dep_map.trail, *uncounted(dep_map.trail))):
        return Reversed()
    return NoPattern()
