"""Reading and writing at indices. Constant indices move elements; others could point anywhere within their bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.constants.bounds import bounds_of
from rfcli.frontends.pytorch.trace.flow.arrays import compact
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.flow.positions import EVERYTHING, solid
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.index_tables import GATHERS, SCATTERS, Addressing, values_of
from rfcli.frontends.pytorch.trace.ops.masks import layer_under_mask
from rfcli.frontends.pytorch.trace.ops.movement import regridded, rerun
from rfcli.model.operators import plain_name

_ARBITRARY = "its indices depend on the input, on weights or on chance"


@dataclass(frozen=True)
class _Renormed:
    """An embedding whose only change is that `max_norm` has shortened the rows which were looked up."""

    for_indices: torch.UntypedStorage


def _are_constant(call: OperatorCall) -> bool:
    given = call["indices"] if "indices" in call else [call["index"]]
    return all(call.constants.is_constant(index) for index in given if index is not None)


@rule("embedding one_hot", harmless="weight padding_idx scale_grad_by_freq sparse")
def embedding(call: OperatorCall) -> DependencyMap:
    if call.get("num_classes", 0) < 0:
        raise Unmodelled("without `num_classes`, its width depends on the largest value in the whole input")
    tokens = call["indices"] if "indices" in call else call["self"]
    renormed = call.constants.fact(call["weight"], _Renormed) if "weight" in call else None
    if renormed and renormed.for_indices is tokens.untyped_storage():
        call.seen.add(id(call["weight"]))  # Each row that is read was shortened, whatever the other tokens are.
    return call.layer(call.dep_map(tokens).unsqueezed(-1).broadcast(call.shape))


@rule("embedding_renorm", harmless="max_norm norm_type")
def renorm_rows(call: OperatorCall) -> DependencyMap:
    """Follows `max_norm`. Which rows it shortens depends on every token, and a tied output layer reads them all."""
    weight, tokens = call["self"], call.dep_map(call["indices"])
    earlier = call.constants.fact(weight, _Renormed)
    if earlier or not call.is_traced(weight):
        call.note(weight, _Renormed(call["indices"].untyped_storage()))
    every_token = tokens.reduced(range(tokens.rank)).reshaped(())
    return call.layer(combined([call.dep_map(weight), every_token], call.shape))


@rule("bincount histc", harmless="minlength bins min max")
def histogram(call: OperatorCall) -> DependencyMap:
    if call.get("minlength") is not None and call["minlength"] < call.shape[0]:
        raise Unmodelled("without `minlength`, its length depends on the largest value in the whole input")
    dep_maps = (call.dep_map(call.get(name)) for name in ("self", "weights"))
    return call.layer(combined((dep_map.reduced(range(dep_map.rank)).reshaped(()) for dep_map in dep_maps), call.shape))


def _index_dep_map(call: OperatorCall, addressing: Addressing) -> DependencyMap:
    return combined((call.dep_map(index).reshaped(shape) for index, shape in addressing.indices), addressing.dense)


def _is_covered(call: OperatorCall, moved: DependencyMap, dims: Sequence[int], index: DependencyMap) -> bool:
    """Whether the indices read all of each axis that lies along `dims`. Then where they point adds nothing."""
    layers = call.builder.pending.layers
    axes = {
        axis
        for term in moved.terms
        for axis, axis_codes in enumerate(term.codes)
        if any(axis_codes.shape[d] > 1 for d in dims)
    }
    return all(
        any(
            term.present.all() and (layers[term.layer].size[axis] is None or (term.codes[axis] == EVERYTHING).all())
            for term in index.terms
        )
        for axis in axes
    )


@rule(" ".join(GATHERS[:-1]), type="index")
@rule("gather", harmless="sparse_grad")
def gather(call: OperatorCall) -> DependencyMap:
    table = call.dep_map(call.first)
    if _are_constant(call):
        return regridded(call, rerun(call, table, "self"))
    if (addressing := Addressing.of(call, plain_name(call.func))) is None:
        raise Unmodelled(_ARBITRARY)
    index = _index_dep_map(call, addressing)
    variable = [
        dim
        for dim, (index, _) in zip(addressing.addressed, addressing.indices)
        if not call.constants.is_constant(index)
    ]
    taken = addressing.taken(table.reduced(variable))
    if not _is_covered(call, table, variable, index):
        taken = _within_bounds(call, addressing, table, variable)
    return call.layer(combined([taken, index], addressing.dense).reshaped(call.shape))


def _within_bounds(
    call: OperatorCall, addressing: Addressing, table: DependencyMap, variable: Sequence[int]
) -> DependencyMap:
    """Returns what is read along an axis at indices that have bounds."""
    index, shape = addressing.indices[addressing.addressed.index(variable[0])]
    bounds = bounds_of(call.constants, index)
    axes = [axis for axis in range(len(table.terms[0].codes)) if table.terms[0].grid_dim(axis) == variable[0]]
    if bounds is None or variable[1:] or not table.is_layer_output or len(axes) != 1 or bounds.least.min() < 0:
        raise Unmodelled(_ARBITRARY)
    (term,) = addressing.taken(replace(table, parts=None).reduced(variable)).terms
    book = term.books[axes[0]]
    ends = np.stack(
        np.broadcast_arrays(*(compact(bound.numpy().reshape(shape)) for bound in (bounds.hull.least, bounds.hull.most)))
    )
    spans, inverse = np.unique(ends.reshape(2, -1), axis=1, return_inverse=True)
    known = [book.code(solid(first, last - first + 1).clipped(book.length)) for first, last in spans.T.tolist()]
    codes = np.array(known, np.int32)[inverse].reshape(ends.shape[1:])
    return DependencyMap(
        addressing.dense, (replace(term, codes=(*term.codes[: axes[0]], codes, *term.codes[axes[0] + 1 :])),)
    )


def _written_over(call: OperatorCall, values_name: str) -> DependencyMap:
    """Returns the elements of `self` that stay, and the new ones where they land."""

    def blank(name: str) -> object:
        given = call[name]
        return torch.zeros(given.shape, dtype=torch.float64) if isinstance(given, torch.Tensor) else 0

    staying = rerun(call, call.dep_map(call.first), "self", **{values_name: blank(values_name)})
    landing = rerun(call, call.dep_map(call[values_name]), values_name, self=blank("self"))
    return regridded(call, combined([staying, landing], call.shape))


@rule("slice_scatter select_scatter diagonal_scatter")
def scatter_view(call: OperatorCall) -> DependencyMap:
    return _written_over(call, "src")


@rule(" ".join(SCATTERS[:2]), type="index_put", harmless="unsafe")
@rule(" ".join(SCATTERS[2:]), harmless="reduce include_self alpha")
def scatter(call: OperatorCall) -> DependencyMap:
    name = plain_name(call.func)
    accumulates = "reduce" in call or "add" in name or call.get("accumulate")
    if _are_constant(call) and not accumulates:
        return _written_over(call, next(name for name in ("src", "source", "value", "values") if name in call))
    target, values = call.dep_map(call.first), call.dep_map(values_of(call))
    if (addressing := Addressing.of(call, name)) is None:
        return _filled_where(call, target, values)
    values, index = addressing.fitted(values), _index_dep_map(call, addressing)
    moved, dims = combined([values, index], addressing.dense), addressing.spread_dims
    if _are_constant(call) and any(map(moved.varies_along, dims)):
        return regridded(call, combined([target, addressing.put(moved)], call.shape))
    if not _is_covered(call, moved, dims, index):
        raise Unmodelled(_ARBITRARY)
    return layer_under_mask(call, combined([target, addressing.put_anywhere(moved)], call.shape))


def _filled_where(call: OperatorCall, target: DependencyMap, value: DependencyMap) -> DependencyMap:
    """Follows `x[mask] = number`."""
    *skipped, mask = call["indices"]
    if any(index is not None for index in skipped) or call["values"].numel() != 1:
        raise Unmodelled(_ARBITRARY)
    trailing = (1,) * (len(call.shape) - len(skipped) - mask.dim())
    where = call.dep_map(mask).reshaped((*mask.shape, *trailing))
    return call.layer(combined([target, where, value.reshaped(())], call.shape))
