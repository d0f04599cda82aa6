"""Stand-ins in plain PyTorch for flash-attn. Names, arguments and layouts are those that the package documents."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rfcli.model.kernels import refuse_arguments

Window = tuple[int, int]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,  # It is about the order of sums in the backward pass.
    return_attn_probs: bool = False,
) -> Tensor:
    """Attention on (batch, steps, heads, channels). The last query is aligned with the last key."""
    refuse_arguments(return_attn_probs=return_attn_probs)
    queries, keys = (torch.arange(part.shape[1], device=q.device) for part in (q, k))
    ahead = keys - (queries[:, None] + len(keys) - len(queries))
    is_open = _within(ahead, causal, window_size)
    return _attention(q, k, v, is_open, ahead, dropout_p, softmax_scale, softcap, alibi_slopes)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """Attention within each of the sequences that lie end to end in (steps, heads, channels)."""
    by_sequence = alibi_slopes is not None and alibi_slopes.dim() > 1
    refuse_arguments(return_attn_probs=return_attn_probs, block_table=block_table, alibi_slopes=by_sequence)
    query_sequence, queries = _sequence_and_step(len(q), cu_seqlens_q, max_seqlen_q)
    key_sequence, keys = _sequence_and_step(len(k), cu_seqlens_k, max_seqlen_k)
    ahead = keys - queries[:, None]
    is_open, in_window = key_sequence == query_sequence[:, None], _within(ahead, causal, window_size)
    is_open = is_open if in_window is None else is_open & in_window
    return _attention(q[None], k[None], v[None], is_open, ahead, dropout_p, softmax_scale, softcap, alibi_slopes)[0]


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _sequence_and_step(total: int, borders: Tensor, longest: int | Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sequence of each step, and the step's position counted from the end of that sequence."""
    # Outside these limits, the kernel leaves part of its result unwritten.
    if borders[0] != 0 or borders[-1] != total or (borders.diff() > longest).any():
        raise ValueError(f"cu_seqlens must run from 0 to {total}, in steps of at most max_seqlen")
    steps = torch.arange(total, device=borders.device)
    sequence = (steps[:, None] >= borders[1:]).sum(-1)
    return sequence, steps - borders[1:][sequence]


def _within(ahead: Tensor, causal: bool, window: Window) -> Tensor | None:
    """Returns which keys a query reads, given how far each is ahead of it; None for all. Below 0 is no limit."""
    left, right = window[0], 0 if causal else window[1]
    if left < 0:
        return None if right < 0 else ahead <= right
    return ahead >= -left if right < 0 else (ahead >= -left) & (ahead <= right)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_open: Tensor | None,
    ahead: Tensor,
    dropout: float,
    scale: float | None,
    softcap: float,
    slopes: Tensor | None,
) -> Tensor:
    """A query that may read no key gives zeros."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if softcap <= 0 and slopes is None:
        return F.scaled_dot_product_attention(q, k, v, is_open, dropout, scale=scale).transpose(1, 2).contiguous()
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    if slopes is not None:
        scores = scores - slopes[..., None, None] * ahead.abs()
    if is_open is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(~is_open, -torch.inf).softmax(-1).masked_fill(~is_open, 0)
    return (F.dropout(weights, dropout).to(v.dtype) @ v).transpose(1, 2).contiguous()


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Any, Tensor]:
    """Returns the real steps end to end, their indices, the rows' borders, the longest row and each row's length."""
    lengths, indices = attention_mask.sum(-1, dtype=torch.int32), attention_mask.flatten().nonzero().flatten()
    borders = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, borders, lengths.max().item(), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates pairs of the first channels of (batch, steps, heads, channels), by the angles of each step."""
    refuse_arguments(cu_seqlens=cu_seqlens, max_seqlen=max_seqlen, seqlen_offsets=torch.is_tensor(seqlen_offsets))
    pairs = cos.shape[-1]
    cos, sin = (table.narrow(0, seqlen_offsets, x.shape[1])[:, None] for table in (cos, sin))
    turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    result = torch.cat([turned.flatten(-2).to(x.dtype), rest], -1)
    return x.copy_(result) if inplace else result


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Adds the residual, and normalises the last dimension. With `prenorm`, returns the sum as well."""
    total = (F.dropout(x, dropout_p) if dropout_p else x).to(torch.promote_types(x.dtype, torch.float32))
    total = total if residual is None else total + residual
    result = (F.rms_norm if is_rms_norm else F.layer_norm)(total, x.shape[-1:], eps=eps) * weight
    result = (result if bias is None else result + bias).to(x.dtype)
    kept_as = residual.dtype if residual is not None else total.dtype if residual_in_fp32 else x.dtype
    return (result, total.to(kept_as)) if prenorm else result


def rms_norm_fn(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor]:
    return layer_norm_fn(*args, **kwargs, is_rms_norm=True)


class RMSNorm(nn.Module):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.eps, self.drop = eps, nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        x = self.drop(x) if self.drop else x
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32
        )
