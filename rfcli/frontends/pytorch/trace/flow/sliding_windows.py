"""Applies steps along a tensor's dimensions: a convolution, a pad, a resize, a scan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rfcli.frontends.pytorch.trace.flow import terms as on_terms
from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, varying
from rfcli.frontends.pytorch.trace.flow.call_tables import TableBuilder
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape, combined
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder, distinct_parts
from rfcli.frontends.pytorch.trace.flow.layer_plan import Urgency
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.positions import runs_of
from rfcli.frontends.pytorch.trace.flow.terms import Term
from rfcli.network import SAME, Edge, Reach, Step, Window
from rfcli.network.tables import source_table

SHORTEST_PIECE = 16
"""A window over fewer positions than this, cut from a longer axis, is taken for one iteration of a loop."""


def apply_steps(
    builder: LayerBuilder, dep_map: DependencyMap, steps: Mapping[int, Step], shape: Shape, operation: Operation
) -> DependencyMap:
    """Returns the map after applying `steps`, which are keyed by dimension.

    Where those dimensions are a layer's axes, this makes a layer. Otherwise it tracks single elements.
    """
    steps = _by_dim_from_the_start(steps, dep_map.rank)
    if builder.follows_rows:
        return _elementwise(dep_map, steps, shape)
    if not builder.makes_layers:
        boxes = (_by_dim_from_the_start(box, dep_map.rank) for box in operation.boxes or [steps])
        return combined((_elementwise(dep_map, box, shape, is_exact=True) for box in boxes), shape)
    if isinstance(builder, TableBuilder):
        operation.is_body |= any(
            step.slides and not dep_map.differs_along(dim) for dim, step in steps.items() if dep_map.shape[dim] > 1
        )
        return builder.after_steps(dep_map, _elementwise(dep_map, steps, shape, is_exact=True), steps, operation)
    owners = _dims_by_axis(builder, dep_map, steps)
    moving = [dim for dim in steps if dep_map.varies_along(dim)]
    operation.is_body |= not moving and any(dep_map.shape[dim] > 1 and step.slides for dim, step in steps.items())
    if owners is None and moving and not _pads_a_batch(dep_map, steps):
        long_enough = min(dep_map.shape[dim] for dim in moving) >= SHORTEST_PIECE
        cause = dep_map.trail[-1] if dep_map.trail else operation
        dep_map = (
            builder.as_layer(dep_map, cause, Urgency.EVEN_A_PIECE if long_enough else Urgency.ON_A_GRID) or dep_map
        )
        owners = _dims_by_axis(builder, dep_map, steps)
    if not owners:
        operation.slides |= bool(moving) and any(getattr(steps[dim], "kernel", 2) > 1 for dim in moving)
        result = _elementwise(dep_map, steps, shape)
        is_a_scan = all(step.reach != Reach.LOCAL and step.local == SAME for step in steps.values())
        if is_a_scan and builder.pending.fitting.scans and dep_map.is_layer_output and dep_map.shape == shape:
            return combined([result, dep_map], shape)  # Each element reads its own position, which labels it.
        return result.mapped(shape, on_terms.irregular) if operation.boxes else result

    others = {dim: step for dim, step in steps.items() if dim not in owners.values()}
    dep_map = _elementwise(dep_map, others, tuple(shape[d] if d in others else n for d, n in enumerate(dep_map.shape)))
    whole = _add_layer(builder, dep_map, owners, steps, shape, operation, operation.boxes)
    parts = distinct_parts(dep_map.parts or (), dep_map.terms[0]) or ()
    slid_parts = [
        _slid_part(builder, DependencyMap(dep_map.shape, (part,)), owners, steps, shape, operation) for part in parts
    ]
    return DependencyMap(shape, (whole,), tuple(filter(None, slid_parts)) if parts and all(slid_parts) else None)


def _by_dim_from_the_start(steps: Mapping[int, Step], rank: int) -> dict[int, Step]:
    return {dim % rank: step for dim, step in steps.items() if step != SAME}


def _pads_a_batch(dep_map: DependencyMap, steps: Mapping[int, Step]) -> bool:
    """Whether the steps only pad, while an axis is folded into the batch. That skews a matrix, and is no layer."""
    if not dep_map.is_layer_output or any(
        step.slides or not step.local or step.local.rate != 1 for step in steps.values()
    ):
        return False
    (term,) = dep_map.terms
    runs = (runs_of(codes.ravel(), book.length) for codes, book in zip(term.codes, term.books) if book.length > 1)
    return any(run and run[1] > 1 for run in runs) and len(term.codes) > 1


def _dims_by_axis(builder: LayerBuilder, dep_map: DependencyMap, steps: Mapping[int, Step]) -> dict[int, int] | None:
    """Returns the dimension of each axis that the steps run along; None if those are not plain axes of one layer."""
    if not dep_map.is_layer_output:
        return None
    (term,) = dep_map.terms
    owners: dict[int, int] = {}
    for axis, codes in enumerate(term.codes):
        if set(varying(codes)) & steps.keys():
            dim = term.grid_dim(axis)
            if dim is None or dim in owners.values():
                return None
            owners[axis] = dim
    # An axis of one position no longer shows its dimension, so such axes are matched to size-1 dimensions in order.
    shrunk = [axis for axis, size in enumerate(builder.pending.layers[term.layer].size) if size == 1]
    if shrunk and any(dep_map.shape[dim] == 1 for dim in steps):
        unclaimed = [dim for dim in range(min(2, dep_map.rank - 1), dep_map.rank) if dep_map.shape[dim] == 1]
        owners |= {axis: dim for axis, dim in zip(reversed(shrunk), reversed(unclaimed)) if dim in steps}
    return owners


def _add_layer(
    builder: LayerBuilder,
    dep_map: DependencyMap,
    owners: Mapping[int, int],
    steps: Mapping[int, Step],
    shape: Shape,
    operation: Operation | None,
    boxes: Sequence[Mapping[int, Step]],
) -> Term:
    """Adds a layer that applies the steps to the axes in `owners`, and returns the term of its output."""
    (term,) = dep_map.terms
    codes, size = list(term.codes), list(builder.pending.layers[term.layer].size)
    for axis, dim in owners.items():
        size[axis] = shape[dim] if steps[dim].local else None
        codes[axis] = along_dim(np.arange(size[axis] or 1, dtype=np.int32), dim, len(shape))
    dims = [owners.get(axis) for axis in range(len(codes))]

    def by_axis(by_dim: Mapping[int, Step]) -> tuple[Step, ...]:
        counted_up = {dim % len(shape): step for dim, step in by_dim.items()}
        return tuple(SAME if dim is None else counted_up[dim] for dim in dims)

    edge = Edge(term.layer, by_axis(steps), tuple(dict.fromkeys(map(by_axis, boxes))))
    layer = builder.pending.add([edge], tuple(size), operation, uncounted(dep_map.trail))
    builder.pending.layers[layer].dims = tuple(None if dim is None else dim - len(shape) for dim in dims)
    return Term(layer, builder.pending.books(layer), tuple(codes), term.present)


def _slid_part(
    builder: LayerBuilder,
    part: DependencyMap,
    owners: Mapping[int, int],
    steps: Mapping[int, Step],
    shape: Shape,
    operation: Operation,
) -> Term | None:
    """Applies the steps to one branch of a concatenation, as a helper layer; None if that is not possible."""
    (term,) = part.terms
    pooled = {axis for axis in owners if builder.pending.layers[term.layer].size[axis] is None}
    if not part.is_layer_output or any(
        term.grid_dim(a) != owners[a] for a in owners if a not in pooled and part.shape[owners[a]] > 1
    ):
        part = builder.as_layer(part, None, Urgency.EVEN_A_PIECE) or replace(part, terms=())
        if not part.terms:
            return None
        pooled = {axis for axis in owners if builder.pending.layers[part.terms[0].layer].size[axis] is None}
    # A part that has lost an axis may still fill only a band of it. That band moves as the steps say.
    banded = {dim: steps[dim] for axis, dim in owners.items() if axis in pooled and part.differs_along(dim)}
    part = _elementwise(part, banded, tuple(shape[dim] if dim in banded else n for dim, n in enumerate(part.shape)))
    kept = {axis: dim for axis, dim in owners.items() if axis not in pooled}
    if len(part.terms) != 1 or any(part.terms[0].present.shape[dim] > 1 for dim in kept.values()):
        return None
    return _add_layer(builder, part, kept, steps, shape, None, operation.boxes)


def _is_pooled(dep_map: DependencyMap) -> bool:
    return all(codes.size == 1 for term in dep_map.terms for codes in term.codes)


def _elementwise(
    dep_map: DependencyMap, steps: Mapping[int, Step], shape: Shape, *, is_exact: bool = False
) -> DependencyMap:
    """Applies the steps to each element's dependencies, without making a layer.

    Unless `is_exact` is set, padding around elements that all have the same dependencies may get those too.
    """
    for dim, step in steps.items():
        after = (*dep_map.shape[:dim], shape[dim], *dep_map.shape[dim + 1 :])
        uniform = not any(t.varies_along(dim) or t.present.shape[dim] > 1 for t in dep_map.parts or dep_map.terms)
        # Zeros beside a single element are the initial state of a one-chunk scan, and must still read nothing.
        pads_one = dep_map.shape[dim] == 1 and isinstance(step, Window) and step.kernel == 1 and _is_pooled(dep_map)
        if (
            step.local is None
            or step.reach == Reach.GLOBAL
            or (uniform and not (dep_map.trail or pads_one or is_exact))
        ):
            dep_map = dep_map.reduced([dim]).broadcast(after)
            continue
        if step.reach == Reach.PAST:
            dep_map = dep_map.mapped(dep_map.shape, partial(on_terms.scanned, dim=dim), ("scan", dim))
        table = source_table(step.local, dep_map.shape[dim], shape[dim])
        dep_map = dep_map.mapped(after, partial(on_terms.gathered, dim=dim, table=table), (step.local, dim))
    return dep_map.broadcast(shape)
