"""Narrows the config of a transformers model: fewer channels, heads, experts and tokens.

Its depth, its kinds of layer, its windows and its chunks stay, so it reads along time what the full model reads.
"""

import re
from collections.abc import Iterator
from typing import Any

from rfcli.model.subject import FEW_TOKENS

_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": FEW_TOKENS,
    r"hidden_size|d_model|n_embd|embed_dim|embedding_size|word_embed_proj_dim|emb_dim|dim": 64,
    r".*intermediate_size(_mlp)?|(.*_)?ffn_(dim|hidden_size)|n_inner|d_inner|d_ff|dff|hidden_dim": 64,
    r"(num|decoder|encoder)_attention_heads|n_heads?|attention_heads|num_query_groups|linear_num_key_heads": 2,
    r"num_heads|mamba_(n|num)_heads|n_mamba_heads|linear_num_value_heads": 4,
    r"(.*_)?lora_rank|rotary_dim|adapter_rank|linear_(key|value)_head_dim": 16,
    r"(ssm_)?state_size|mamba_d_state|num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|n_group": 2,
    r"topk_group|(mamba_)?n_?groups": 1,
}
"""By the key's name, the most that it may hold."""
_HEADS = {r"(.*_)?head_?dim|mamba_d_head|d_kv|kv_channels": 32, r"mamba_d_ssm|attention_hidden_size": 128}
"""These must match the others exactly. In some configs they stand for something else, and have to stay."""


def narrowings(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields ways to narrow a config, the likeliest to build first."""
    yield _narrowed(settings, with_heads=True)
    yield _narrowed(settings, with_heads=False)


def _narrowed(settings: dict[str, Any], *, with_heads: bool) -> dict[str, Any]:
    found = {key: _value(str(key), value, with_heads) for key, value in settings.items()}
    if isinstance(shared := settings.get("num_key_value_heads"), int):  # Heads that share their keys still do.
        found["num_key_value_heads"] = 2 if shared == settings.get("num_attention_heads") else 1
    return found


def _value(key: str, value: Any, with_heads: bool) -> Any:
    if isinstance(value, dict):
        return _narrowed(value, with_heads=with_heads)
    if isinstance(value, list):
        return [_value(key, part, with_heads) for part in value]
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)|_index$", key) and value >= FEW_TOKENS:
        return FEW_TOKENS - 1 - value % (FEW_TOKENS // 8)  # Special tokens stay clear of those that are drawn.
    exact = (size for pattern, size in _HEADS.items() if with_heads and re.fullmatch(pattern, key))
    most = (min(size, value) for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
    return next(exact, next(most, value))
