"""Runs operators as simpler ones that the tracer can follow, where PyTorch has no such form of them."""

from collections.abc import Callable
from typing import Any

import torch

from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.frontends.pytorch.trace.ops.faint_masks import FILLS, with_stronger_fills
from rfcli.model.operators import Invocation, call_by_name, indexing_under_vmap

_FUSED: dict[str, Callable[..., torch.Tensor]] = {
    "addcmul": lambda self, tensor1, tensor2, value: self + tensor1 * tensor2 * value,
    "addcdiv": lambda self, tensor1, tensor2, value: self + tensor1 / tensor2 * value,
    "lerp": lambda self, end, weight: self * (1 - weight) + end * weight,
}
"""A mask among their arguments hides only one of the others."""
RESTATED: dict[str, Callable[..., torch.Tensor]] = {
    "take": lambda self, index: self.flatten()[index],
    "masked_select": lambda self, mask: (both := torch.broadcast_tensors(self, mask))[0][both[1]],
    "masked_scatter": lambda self, mask, source: _scattered(self, mask.expand(self.shape), source.flatten()),
}


_MASKABLE = ("index", "index_put", "_index_put_impl")
REWRITTEN = {*_FUSED, *RESTATED, *_MASKABLE, *FILLS}


def _scattered(target: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, source[mask.flatten().cumsum(0).sub(1).clamp(min=0)].view(mask.shape), target)


def rewritten(
    invoked: Invocation, constants: ConstantPropagation, may_select: Callable[[torch.Tensor], bool]
) -> Callable[[], Any] | None:
    """Returns a function that does the call's work with other operators; None if the call is to run as it is."""
    name, named = invoked.name, invoked.named
    if name in FILLS:
        return with_stronger_fills(invoked, constants)
    if name in _MASKABLE:
        masks = [index for index in named["indices"] if index is not None and index.dtype == torch.bool]
        is_a_fill = "values" in named and named["values"].numel() == 1 and len(masks) == len(invoked.inputs) - 2
        if masks and all(map(may_select, masks)) and all(mask.numel() > 1 for mask in masks) and not is_a_fill:
            return lambda: call_by_name(invoked.func, named | {"indices": _as_numbers(named["indices"])})
    has_mask = name in _FUSED and any(
        constants.has_part(given) or constants.is_constant(given) for given in invoked.inputs
    )
    if not (has_mask or name in RESTATED) or invoked.func.namespace != "aten":
        return None
    if not all(tensor.numel() for tensor in invoked.inputs):
        return None

    def run() -> torch.Tensor:
        result = (_FUSED | RESTATED)[name](**{key: value for key, value in named.items() if key not in invoked.outs})
        return invoked.written[0].resize_(result.shape).copy_(result) if invoked.outs else _into(invoked, result)

    return run


def _into(invoked: Invocation, result: torch.Tensor) -> torch.Tensor:
    return invoked.written[0].copy_(result) if invoked.written else result


def _as_numbers(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    each = (
        index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index] for index in indices
    )
    return [index for group in each for index in group]


def _over_scores(function: Callable[..., torch.Tensor], leading: int, captured: int) -> Callable[..., torch.Tensor]:
    """Maps a function of so many leading scores, then batch, head, query and key, over all four."""
    for position in (3, 2, 1, 0):
        dims = (*(0,) * leading, *(0 if other == position else None for other in range(4)), *(None,) * captured)
        function = torch.vmap(function, in_dims=dims)
    return function


def _flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., torch.Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: Any,
    score_tensors: tuple[Any, ...] = (),
    mask_tensors: tuple[Any, ...] = (),
) -> tuple[torch.Tensor, ...]:
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * scale
    places = [torch.arange(size, device=scores.device) for size in scores.shape]
    with indexing_under_vmap():
        scores = _over_scores(score_mod, 1, len(score_tensors))(scores, *places, *score_tensors)
        allowed = _over_scores(block_mask[-1], 0, len(mask_tensors))(*places, *mask_tensors)
    scores = scores.masked_fill(~(allowed | _in_full_blocks(block_mask, scores)), -torch.inf)
    with_weights = scores.softmax(-1).to(value.dtype) @ value
    statistics = scores.new_empty(0)
    wanted = [kernel_options.get(name) for name in ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")]
    return with_weights, *(
        reduce(-1) if asked else statistics for reduce, asked in zip((scores.logsumexp, scores.amax), wanted)
    )


def _in_full_blocks(block_mask: tuple[Any, ...], scores: torch.Tensor) -> torch.Tensor:
    """Returns the scores in the blocks that the mask lists as full. The compiled kernel does not mask those."""
    counts, indices = block_mask[4:6]
    if counts is None:
        return torch.zeros((), dtype=torch.bool, device=scores.device)
    rows, columns = [size for size in block_mask[2:] if type(size) is int][-2:]
    blocks = torch.arange(-(-scores.shape[-1] // columns), device=scores.device)
    listed = torch.arange(indices.shape[-1], device=scores.device) < counts[..., None]
    full = ((indices[..., None] == blocks) & listed[..., None]).any(-2)
    each: torch.Tensor = full.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return each[..., : scores.shape[-2], : scores.shape[-1]]


def _cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any) -> Any:
    return if_true(*operands) if pred else if_false(*operands)


WRITTEN_OUT: dict[str, Callable[..., Any]] = {"flex_attention": _flex_attention, "cond": _cond}
