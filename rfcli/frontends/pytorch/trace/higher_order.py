"""Runs the operators that take functions as plain operators, which the tracer can follow."""

from collections.abc import Callable
from typing import Any

import torch

from rfcli.model.operators import indexing_under_vmap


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
