"""Cuts the elements that a mask decides off from the input."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.constants import is_soft, masked
from rfcli.frontends.pytorch.trace.flow.arrays import Mask, varying
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, as_mask
from rfcli.frontends.pytorch.trace.ops.faint_masks import counts_faint_masks
from rfcli.network import Gather

_FEWEST_REPEATS = 4


def without(dep_map: DependencyMap, mask: Mask | None) -> DependencyMap:
    return dep_map if mask is None else dep_map.except_where(mask[(None,) * (dep_map.rank - mask.ndim)])


def is_structure(call: OperatorCall, mask: Mask | None, dep_map: DependencyMap) -> bool:
    """Whether a constant shapes what is read. Along one dimension it is mostly a gain per channel, or per step."""
    if mask is None:
        return False
    if not dep_map.is_layer_output or call.builder.pending.fitting.exact:
        return bool(varying(mask) or call.builder.pending.fitting.exact)
    dims = [dim + dep_map.rank - mask.ndim for dim in varying(mask)]
    axes = map(dep_map.terms[0].grid_dim, range(len(dep_map.terms[0].codes)))
    return len(dims) > 1 or any(dep_map.varies_along(dim) for dim in set(dims) - set(axes))


def layer_under_mask(call: OperatorCall, dep_map: DependencyMap) -> DependencyMap:
    """Returns the result of a computation whose constant elements read nothing."""
    constant = as_mask(~call.result_part.variable) if call.result_part else None
    if constant is None or not dep_map.terms:
        return call.layer(dep_map)
    if is_structure(call, constant, dep_map):
        return call.layer(without(dep_map, constant))
    constant = constant[(None,) * (dep_map.rank - constant.ndim)]
    dims = [dim for dim in varying(constant) if dep_map.varies_along(dim) and dep_map.is_layer_output]
    has_copies = call.builder.pending.layers[dep_map.terms[0].layer].has_copies
    steps = {
        dim: step
        for dim in dims
        if (step := _comb(constant.ravel()) or (has_copies and _blank_start(constant.ravel())))
    }
    return call.along(dep_map, steps) if steps else call.layer(dep_map)


def _blank_start(hidden: Mask) -> Gather | None:
    """Finds the step for a mask over the first positions, such as those to which a roll has brought the last."""
    count = int(hidden.argmin())
    return Gather(((0,),), 1, (len(hidden), len(hidden)), blank=count) if count else None


def _comb(hidden: Mask) -> Gather | None:
    """Finds the step for a mask that repeats along an axis. Any other leaves some outputs their whole window."""
    length = len(hidden)
    starts = np.flatnonzero(hidden[1:] != hidden[:-1])
    for period in (starts[2::2] - starts[:1]).tolist():
        if period * _FEWEST_REPEATS <= length and np.array_equal(hidden[period:], hidden[:-period]):
            return Gather(tuple(() if hidden[n] else (n,) for n in range(period)), period, (length, length))
    return None


def masked_scores(
    call: OperatorCall, tensor: object, dims: Sequence[int], scores: Callable[[], torch.Tensor] | None = None
) -> Mask | None:
    """Returns the elements that a softmax along `dims`, or else an exp, gives no weight.

    `scores` computes what a mask is added to, if the tensor does not hold that already.
    """
    part = call.constants.constant_part(tensor) if isinstance(tensor, torch.Tensor) else None
    if part is None or not isinstance(tensor, torch.Tensor):
        return None
    hidden, fill = masked(part, dims)
    if is_soft(fill):
        values = (
            torch.zeros(1) if tensor.is_meta else scores() if scores else (tensor.cpu() - part.value) * part.variable
        )
        values = values.nan_to_num(0, 0, 0)
        score = _excess(values, hidden, dims) if counts_faint_masks() and dims else values.abs().max()
        call.operation.soft_mask = fill, float(score)
    return as_mask(hidden)


def _excess(scores: torch.Tensor, hidden: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """Returns the most by which a masked score, without its fill, exceeds all the open scores of its row."""
    best_masked, best_open = (torch.where(among, scores, -torch.inf).amax(tuple(dims)) for among in (hidden, ~hidden))
    return (best_masked - best_open).max()
