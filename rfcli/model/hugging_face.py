"""A transformers model, built from its config alone. No weights are downloaded, and no code from the hub is run."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from rfcli.errors import RfcliError, suggest
from rfcli.model.built import Built
from rfcli.model.hugging_face_inputs import default_inputs
from rfcli.model.loaded_model import FEW_TOKENS
from rfcli.model.sandbox import patched, quietly
from rfcli.model.weights import without_weights

_MOST_REAL_PARAMETERS = 200_000_000
"""A larger model gets no weights, since the cross-check would take minutes and gigabytes."""
_FEW_PARAMETERS = 5_000_000
"""A model below this size runs about as fast as a narrowed copy would."""
_PREPROCESSOR_SUFFIXES = ("Tokenizer", "Processor", "FeatureExtractor")
_LAYER_COUNT = re.compile(r"(.*_)?(n|num)_(.*_)?layers?|(en|de)coder_layers|depths?")
_MOST_LAYERS = 1000
"""Far more than published models have. A larger number is a slip, and would seem to hang."""
_BUILT_IN_IMPLEMENTATIONS = {
    "attn_implementation": ("eager", "sdpa", "flex_attention"),
    "experts_implementation": ("eager", "batched_mm", "grouped_mm"),
}
"""The built-in choices. Any other may come from the hub, even `flash_attention_2` if its package is missing."""
_SIZE_LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?": FEW_TOKENS,
    r"hidden_size|d_model|n_embd|embed_dim|embedding_size|word_embed_proj_dim|emb_dim|dim": 64,
    r"cross_attention_hidden_size": 64,
    r".*intermediate_size(_mlp)?|(.*_)?ffn_(dim|hidden_size)|n_inner|d_inner|d_ff|dff|hidden_dim": 64,
    r"(num|decoder|encoder)_attention_heads|n_heads?|attention_heads|num_query_groups|linear_num_key_heads": 2,
    r"num_heads|mamba_(n|num)_heads|n_mamba_heads|linear_num_value_heads": 4,
    r"(.*_)?lora_rank|rotary_dim|adapter_rank|linear_(key|value)_head_dim": 16,
    r"(ssm_)?state_size|mamba_d_state|num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|n_group": 2,
    r"topk_group|(mamba_)?n_?groups": 1,
}
"""The largest value that a narrowed config may have for each key that matches the pattern."""
_HEAD_SIZES = {r"(.*_)?head_?dim|mamba_d_head|d_kv|kv_channels": 32, r"mamba_d_ssm|attention_hidden_size": 128}
"""Exact sizes, which must agree with the limits above. Some configs use these keys otherwise, and must keep them."""


def transformers_model(
    name: str, args: dict[str, Any], project: Path | None, *, is_packed: bool, padded: str | None, weightless: bool
) -> Built:
    """Builds the model that `hf:NAME` names, with its default inputs. `args` override keys of the config."""
    try:
        import transformers
    except ModuleNotFoundError:
        raise RfcliError(f"hf:{name} needs transformers: pip install transformers") from None
    config = _config(transformers, name, args, project)
    model_class = _model_class(transformers, name, config)
    notes = list(dict.fromkeys(_drop_hub_kernels(config)))
    with without_weights():
        model = _instantiate(model_class, config)
    in_full = partial(_instantiate, model_class, config) if _parameter_count(model) <= _MOST_REAL_PARAMETERS else None
    if in_full and not (weightless and _parameter_count(model) > _FEW_PARAMETERS):
        model, in_full = in_full(), None
    inputs, input_notes = default_inputs(model, is_packed=is_packed, padded=padded)
    call_args = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    narrowed = _narrowed_copies(model, config)
    return Built(model, tuple(inputs), (*notes, *input_notes), call_args=call_args, narrowed=narrowed, in_full=in_full)


def _model_class(transformers: Any, name: str, config: Any) -> Any:
    """Returns the class that the config names. Refuses custom code: a stock class would be judged in its name."""
    own_class = "Build it in a file of your own, as in `def build(): return MyModel(config)`, and check file.py:build"
    mapped = (getattr(config, "auto_map", None) or {}).items()
    if code := [value for key, value in mapped if not key.endswith(_PREPROCESSOR_SUFFIXES)]:
        stock = "To check the class of transformers instead, add --arg auto_map=None"
        problem = f"its config maps the model to code of its own, {code[0]}, and rfcli runs no code from the hub"
        raise RfcliError(f"hf:{name}: {problem}. {own_class}. {stock}")
    named = config.architectures or ()
    for unknown in (kind for kind in named if not hasattr(transformers, kind)):
        stock = "To check a class of transformers instead, name it with --arg architectures=CLASS"
        raise RfcliError(
            f"hf:{name}: transformers has no class {unknown}, which its config names. {own_class}. {stock}"
        )
    return getattr(transformers, named[0]) if named else transformers.MODEL_MAPPING[type(config)]


def _instantiate(kind: Any, config: Any) -> Any:
    # Some models fetch a kernel by themselves where there is a GPU, and do without it if that fails.
    with patched(import_module("transformers.integrations.hub_kernels"), "get_kernel_hub", _refuse_kernel):
        return kind(config)


def _parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _narrowed_copies(model: nn.Module, config: Any) -> Iterator[nn.Module]:
    """Yields the narrowed copies that can be built, and that have the same module classes as the model."""
    for settings in narrowings(config.to_dict()):
        try:
            with quietly():
                narrow = type(config).from_dict(settings)
                list(_drop_hub_kernels(narrow))
                _copy_implementations(narrow, config)
                with without_weights():
                    is_small = _parameter_count(_instantiate(type(model), narrow)) <= _MOST_REAL_PARAMETERS
                copy = _instantiate(type(model), narrow) if is_small else None
        except Exception:  # Each config has its own rules for which sizes go together.
            continue
        if copy is not None and set(map(type, copy.modules())) == set(map(type, model.modules())):
            yield copy


def _copy_implementations(narrow: Any, config: Any) -> None:
    """Copies the choice of attention and expert implementations, which `config.to_dict()` leaves out."""
    for name in (f"_{option}_internal" for option in _BUILT_IN_IMPLEMENTATIONS):
        setattr(narrow, name, getattr(config, name, None))
    for key, inner in vars(config).items():
        if hasattr(inner, "_attn_implementation") and hasattr(narrow, key):
            _copy_implementations(getattr(narrow, key), inner)


def _drop_hub_kernels(config: Any) -> Iterator[str]:
    """Removes each choice of a hub kernel from the config and its nested configs, and yields a note for each."""
    for option, plain in _BUILT_IN_IMPLEMENTATIONS.items():
        name = f"_{option}_internal"  # The property would set it in the inner configs as well.
        if (chosen := getattr(config, name, None)) is not None and chosen not in plain:
            setattr(config, name, None)
            yield f"The config's {option} is {chosen!r}. rfcli loads no kernel, so it checks the default in its place."
    for value in vars(config).values():
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
            if hasattr(inner, "_attn_implementation"):
                yield from _drop_hub_kernels(inner)


def _refuse_kernel(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise FileNotFoundError(f"rfcli runs no code from the hub, so it does not load the kernel {name}")


def _config(transformers: Any, name: str, args: dict[str, Any], project: Path | None) -> Any:
    local = next((path for path in ((project or Path()) / name, Path(name)) if path.exists()), None)
    if local and local.is_dir() and not (local / "config.json").is_file():
        raise RfcliError(f"hf:{name}: that folder has no config.json")
    try:
        settings, _ = transformers.PretrainedConfig.get_config_dict(str(local or name))
    except OSError as error:
        what = "its config cannot be read" if local else "it is no folder, and its config cannot be had from the hub"
        raise RfcliError(f"hf:{name}: {what}. {str(error).splitlines()[0]}") from None
    if (model_type := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        advice = "rfcli runs no code from the hub; build the model in a file of your own"
        raise RfcliError(f"hf:{name}: transformers has no model of the type {model_type!r}. {advice}")
    for key, count in _layer_counts(settings | args):
        if count > _MOST_LAYERS:
            raise RfcliError(f"hf:{name}: {key} is {count:,}, and rfcli builds at most {_MOST_LAYERS:,} layers")
    config_class, settings = transformers.CONFIG_MAPPING[model_type], _with_listed_classes(settings)
    config = config_class.from_dict(dict(settings))
    for key in (key for key in args if not hasattr(config, key)):
        raise RfcliError(f"hf:{name}: its config has no {key!r}.{suggest(key, config.to_dict(), 1)}")
    config = config_class.from_dict(settings | _with_listed_classes(args))
    config.dtype = torch.float32
    return config


def _layer_counts(settings: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yields each number of layers in a config and its nested configs, with its key."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif _LAYER_COUNT.fullmatch(str(key)):
            counts = value if isinstance(value, list | tuple) else [value]
            yield from ((key, count) for count in counts if isinstance(count, int))


def _with_listed_classes(settings: dict[str, Any]) -> dict[str, Any]:
    named = settings.get("architectures")
    return settings | {"architectures": [named]} if isinstance(named, str) else settings


def narrowings(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields configs with fewer channels, heads, experts and tokens, the likeliest to build first.

    Depth, layer types, windows and chunk sizes are kept, so each has the full model's dependencies along time.
    """
    yield _narrowed(settings, with_heads=True)
    yield _narrowed(settings, with_heads=False)


def _narrowed(settings: dict[str, Any], *, with_heads: bool) -> dict[str, Any]:
    narrow = {key: _narrowed_value(str(key), value, with_heads) for key, value in settings.items()}
    if isinstance(kv_heads := settings.get("num_key_value_heads"), int):  # Grouped-query attention is kept.
        narrow["num_key_value_heads"] = 2 if kv_heads == settings.get("num_attention_heads") else 1
    return narrow


def _narrowed_value(key: str, value: Any, with_heads: bool) -> Any:
    if isinstance(value, dict):
        return _narrowed(value, with_heads=with_heads)
    if isinstance(value, list):
        return [_narrowed_value(key, part, with_heads) for part in value]
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)|_index$", key) and value >= FEW_TOKENS:
        return FEW_TOKENS - 1 - value % (FEW_TOKENS // 8)  # Special tokens stay outside the sampled range.
    exact = (size for pattern, size in _HEAD_SIZES.items() if with_heads and re.fullmatch(pattern, key))
    capped = (min(size, value) for pattern, size in _SIZE_LIMITS.items() if re.fullmatch(pattern, key))
    return next(exact, next(capped, value))
