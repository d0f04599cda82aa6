"""onnxruntime's own operators for attention and rotary positions."""

from collections.abc import Sequence
from typing import Any

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.attention import after_past, all_of, attended, band, by_head, heads_joined, rotary
from rfcli.frontends.onnx.converters.quantization import dequantized
from rfcli.frontends.onnx.converters.table import converter, ints, require, with_attributes_of

_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
_SETTLED_WINDOWS = (1, 28)
"""Earlier releases may read other keys for a window, which the audit misses if that is longer than its input."""


def _padding_bias(mask: Tensor | None, rows: int, keys: int, fill: float, dtype: torch.dtype) -> Tensor | None:
    """Turns a padding mask into a bias for the scores. It has a flag for each key, or each row's end and then start."""
    if mask is None:
        return None
    if mask.dim() == 1:
        require(len(mask) in (rows, 2 * rows), "a mask with the offsets of packed rows")
        places, (ends, *starts) = torch.arange(keys), mask.reshape(-1, rows, 1)
        is_open = (places < ends) & (places >= starts[0]) if starts else places < ends
    else:
        require(mask.dim() <= 3, "a mask with four dimensions")
        is_open = mask > 0
    return torch.where(is_open, 0, fill).to(dtype).reshape(len(is_open), 1, -1, is_open.shape[-1])


@converter("com.microsoft.MultiHeadAttention", 3, like="Attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -1e4,
    scale: float = 0,
    unidirectional: int = 0,
) -> Sequence[Tensor]:
    require(key is not None and value is not None, "packed queries, keys or values")
    assert key is not None and value is not None
    if bias is not None:
        width = query.shape[-1]
        query = query + bias[:width]
        if key.dim() == 3:  # Keys and values that come by head have their bias already.
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    queries = by_head(query, num_heads)
    keys, values = after_past(past_key, by_head(key, num_heads)), after_past(past_value, by_head(value, num_heads))
    mask = all_of(score_bias, _padding_bias(padding, len(query), keys.shape[2], mask_filter_value, query.dtype))
    past = 0 if past_key is None else past_key.shape[2]
    require(not unidirectional or past + queries.shape[2] == keys.shape[2], "causal attention to another sequence")
    result = attended(queries, keys, values, mask, causal_from=past if unidirectional else None, scale=scale or None)
    return heads_joined(result), keys, values


@converter("com.microsoft.Attention", 1, 2)
def self_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -1e4,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
    outputs: int,
) -> Sequence[Tensor]:
    require(not (do_rotary or past_present_share_buffer), "rotary positions, or a past of a fixed size")
    query, key, value = torch.split(F.linear(x, weight.t(), bias), list(qkv_hidden_sizes) or weight.shape[1] // 3, -1)
    past_key, past_value = (None, None) if past is None else past.unbind()
    result, *present = multi_head_attention(
        *(query, key, value, None, padding, score_bias, past_key, past_value),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [result, torch.stack(present)] if outputs > 1 else [result]


@converter("com.microsoft.QAttention", 1, 2, 4, like="Attention", is_quantized=True)
@with_attributes_of(self_attention)
def quantized_self_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    padding: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> Sequence[Tensor]:
    x, weight = dequantized(x, x_scale, x_zero), dequantized(weight, weight_scale, weight_zero)
    return self_attention(x, weight, bias, padding, past, **attributes)


@converter("com.microsoft.GroupQueryAttention", 11, like="Attention", lengths=5)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor | None,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> Sequence[Tensor]:
    """`last_keys` holds the index of each row's last real key, and `total` the length with the past."""
    if key is None or value is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        queries, keys, values = torch.split(by_head(query, sum(heads)), heads, 1)
    else:
        queries, keys, values = by_head(query, num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    steps, past = queries.shape[2], 0 if past_key is None else past_key.shape[2]
    require(keys.shape[2] == steps and local_window_size, "keys of another length, or an empty window")
    require(local_window_size < 0 or _RUNTIME >= _SETTLED_WINDOWS, "a window, before onnxruntime 1.28")
    require(int(total) == past + steps, "a past of a fixed size")
    # Without a past the lengths only mask, so they may be variable. With one, they say where the new keys go.
    require(not past or set(ints(last_keys)) == {past + steps - 1}, "a past with padding")
    if do_rotary and cos is not None and sin is not None:
        if positions is None or not past:  # Of a prompt's positions, onnxruntime reads only the first.
            positions = torch.arange(steps)[None] + (past if positions is None else positions[:1, :1])
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.shape[-1]}
        queries, keys = rotary(queries, cos, sin, positions, **options), rotary(keys, cos, sin, positions, **options)
    keys, values = after_past(past_key, keys), after_past(past_value, values)
    is_real = None if last_keys is None else torch.arange(past + steps) <= last_keys.reshape(-1, 1, 1, 1)
    mask = all_of(score_bias, is_real, band(steps, past + steps, past, left=local_window_size - 1))
    sinks = query.new_zeros(num_heads) if sinks is None and smooth_softmax == 1 else sinks
    causal_from = past if causal else None
    result = attended(
        queries, keys, values, mask, causal_from=causal_from, scale=scale or None, softcap=softcap, sinks=sinks
    )
    return heads_joined(result), keys, values


@converter("com.microsoft.RotaryEmbedding")
def rotary_from_tables(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    require(scale == 1 and not is_packed_batching, "a scale, or packed rows")
    if positions.dim() < 2:  # Only the first position is given.
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2])
    width = rotary_embedding_dim or 2 * cos.shape[-1]
    heads = num_heads or x.shape[-1] // width
    return rotary(x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width)
