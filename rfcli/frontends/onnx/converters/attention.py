"""The standard operators for attention and rotary positions, and the parts that onnxruntime's own share with them."""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import converter, require


def by_head(x: Tensor, heads: int | None) -> Tensor:
    """Returns `x` as (batch, heads, time, head size)."""
    return x if x.dim() == 4 else x.unflatten(-1, (heads or 1, -1)).transpose(1, 2)


def heads_joined(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def after_past(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else torch.cat([past, new], 2)


def band(queries: int, keys: int, offset: int | Tensor, left: int = -1, right: int = -1) -> Tensor | None:
    """Returns which keys each query may read, if the first query is at key `offset`. A side of -1 has no bound.

    >>> band(2, 4, 1, left=1, right=0).int().tolist()
    [[1, 1, 0, 0], [0, 1, 1, 0]]
    """
    if left < 0 and right < 0:
        return None
    own, others = torch.arange(queries)[:, None] + offset, torch.arange(keys)
    return all_of(others >= own - left if left >= 0 else None, others <= own + right if right >= 0 else None)


def all_of(*masks: Tensor | None) -> Tensor | None:
    """Joins masks. One of flags is True where a key may be read, and one of floats is added to the scores."""
    given = [mask for mask in masks if mask is not None]
    flags = [mask for mask in given if not mask.is_floating_point()]
    biases = [mask for mask in given if mask.is_floating_point()]
    allowed = reduce(torch.logical_and, flags) if flags else None
    if not biases:
        return allowed
    bias = reduce(torch.add, biases)
    return bias if allowed is None else bias.where(allowed, -torch.inf)


def attended(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    *,
    causal_from: int | None = None,
    scale: float | None = None,
    softcap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes attention, by head.

    `causal_from` makes it causal, and is the key at which the first query lies. `sinks` holds a further score for each
    head, which takes weight in the softmax but has no value.
    """
    is_plain = not softcap and sinks is None
    uses_causal_flag = is_plain and causal_from == 0 and mask is None
    if causal_from is not None and not uses_causal_flag:
        mask = all_of(mask, band(queries.shape[2], keys.shape[2], causal_from, right=0))
    sharing = queries.shape[1] // keys.shape[1]
    if is_plain:
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, 0, uses_causal_flag, scale=scale, enable_gqa=sharing > 1
        )
    keys, values = keys.repeat_interleave(sharing, 1), values.repeat_interleave(sharing, 1)
    scores = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.reshape(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]]
    return weights.nan_to_num() @ values  # A query with no key to read gives zeros.


@converter("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int | None = None,
) -> Sequence[Tensor]:
    require(lengths is None or past_key is None, "lengths of keys together with a past")
    queries = by_head(query, q_num_heads)
    keys, values = (
        after_past(past_key, by_head(key, kv_num_heads)),
        after_past(past_value, by_head(value, kv_num_heads)),
    )
    steps, total = queries.shape[2], keys.shape[2]
    if mask is not None:
        require(mask.is_floating_point() or mask.dtype == torch.bool, "a mask of integers")
        fill = -torch.inf if mask.is_floating_point() else 0
        mask = F.pad(mask, (0, total - mask.shape[-1]), value=fill) if mask.shape[-1] < total else mask
    if lengths is None:
        latest = 0 if past_key is None else past_key.shape[2]
        mask = all_of(mask, band(steps, total, latest, left_window_size, right_window_size))
    else:
        # The queries are the last real keys. Whatever the lengths are, they lie no later than the last keys of all.
        ends, latest = lengths.reshape(-1, 1, 1, 1), total - steps
        own = band(steps, total, ends - steps, left_window_size, 0 if is_causal else right_window_size)
        mask = all_of(mask, torch.arange(total) < ends, own, band(steps, total, latest, right=right_window_size))
    causal_from = latest if is_causal else None
    result = attended(queries, keys, values, mask, causal_from=causal_from, scale=scale, softcap=softcap)
    return result if query.dim() == 4 else heads_joined(result), keys, values


@converter("RotaryEmbedding")
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    tables = (table if positions is None else F.embedding(positions, table) for table in (cos, sin))
    cos, sin = (table[:, None, :, : width // 2] for table in tables)
    first, second = (
        heads[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(-1 if interleaved else -2)
    )
    rotated = torch.stack([cos * first - sin * second, sin * first + cos * second], -1 if interleaved else -2)
    result = torch.cat([rotated.flatten(-2), heads[..., width:]], -1)
    return result if x.dim() == 4 else heads_joined(result)
