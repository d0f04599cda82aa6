"""Cuts the elements that a mask decides off from the input."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.flow.arrays import Mask, varying
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.ops.call import Call, as_mask
from rfcli.frontends.pytorch.trace.values import is_soft, masked
from rfcli.network import Gather

_FEWEST_REPEATS = 4


def without(shadow: Shadow, mask: Mask | None) -> Shadow:
    return shadow if mask is None else shadow.except_where(mask[(None,) * (shadow.rank - mask.ndim)])


def is_structure(call: Call, mask: Mask | None, shadow: Shadow) -> bool:
    """Whether a constant shapes what is read. Along one dimension it is mostly a gain per channel, or per step."""
    if mask is None:
        return False
    if not shadow.is_placed or call.maker.drafts.fitting.exact:
        return bool(varying(mask) or call.maker.drafts.fitting.exact)
    dims = [dim + shadow.rank - mask.ndim for dim in varying(mask)]
    axes = map(shadow.terms[0].grid_dim, range(len(shadow.terms[0].codes)))
    return len(dims) > 1 or any(shadow.varies_along(dim) for dim in set(dims) - set(axes))


def layer_under_mask(call: Call, shadow: Shadow) -> Shadow:
    """Gives the result of a computation whose fixed elements read nothing."""
    fixed = as_mask(~call.result_part.free) if call.result_part else None
    if fixed is None or not shadow.terms:
        return call.layer(shadow)
    if is_structure(call, fixed, shadow):
        return call.layer(without(shadow, fixed))
    fixed = fixed[(None,) * (shadow.rank - fixed.ndim)]
    dims = [dim for dim in varying(fixed) if shadow.varies_along(dim) and shadow.is_placed]
    has_copies = call.maker.drafts.layers[shadow.terms[0].layer].has_copies
    steps = {
        dim: step for dim in dims if (step := _comb(fixed.ravel()) or (has_copies and _blank_start(fixed.ravel())))
    }
    return call.along(shadow, steps) if steps else call.layer(shadow)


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
    call: Call, tensor: object, dims: Sequence[int], scores: Callable[[], torch.Tensor] | None = None
) -> Mask | None:
    """Gives the elements that a softmax along `dims`, or else an exp, gives no weight.

    `scores` computes what a mask is added to, if the tensor does not hold that already.
    """
    part = call.ledger.fixed_part(tensor) if isinstance(tensor, torch.Tensor) else None
    if part is None or not isinstance(tensor, torch.Tensor):
        return None
    hidden, fill = masked(part, dims)
    if is_soft(fill):
        values = torch.zeros(1) if tensor.is_meta else scores() if scores else (tensor.cpu() - part.value) * part.free
        call.operation.soft_mask = fill, float(values.nan_to_num(0, 0, 0).abs().max())
    return as_mask(hidden)
