"""The default inputs of a transformers model, from the names in its `forward` and the sizes in its config."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import nn

from rfcli.model.inputs import Input
from rfcli.network import TIME

_TOKENS = 128
_SAMPLES = 16_000
_FRAMES = 200
"""Unlike 128, this is no usual number of features, so a model that wants them the other way round raises."""
_IMAGE_SIZE = 224
_POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def default_inputs(model: Any, *, is_packed: bool, padded: str | None) -> tuple[list[Input], list[str]]:
    """Returns the inputs, the signal first, and notes on them. There are none if the config does not give a shape."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        return _for_an_encoder_decoder(model, parameters if padded else ())
    signal = _input(model.main_input_name, model, config)
    if signal is None:
        return [], []
    inputs, notes = [signal, *_masks_and_positions(signal, parameters, is_packed, padded)], []
    # A contrastive model needs the inputs of both its towers. One that generates text runs without an image.
    is_contrastive = "return_loss" in parameters and hasattr(config, "vision_config")
    if is_contrastive and signal.name == "input_ids" and "pixel_values" in parameters:
        inputs.append(_as_context(_image("pixel_values", config.vision_config)))
        notes.append(
            "The text is judged, along `input_ids`, and may read all of `pixel_values`. The similarities mix the rows "
            "of a batch; `--pick text_model_output.last_hidden_state` leaves them out."
        )
    return inputs, notes


def _for_an_encoder_decoder(model: Any, masks: Collection[str]) -> tuple[list[Input], list[str]]:
    """A model that is put together from two others has a config for each. Any other has one for both.

    `masks` holds the names of the padding masks that may be passed.
    """
    name, config = model.main_input_name, model.config
    if "encoder" in config.sub_configs:
        encoded = _input(model.get_encoder().main_input_name, model.get_encoder(), config.encoder)
    else:
        encoded = _input(name, model, config)
    if encoded is None:
        return [], []
    has_own_config = "decoder" in config.sub_configs
    tokens = _tokens("decoder_input_ids", model.get_decoder(), config.decoder if has_own_config else config)
    own_mask = [replace(tokens, name="decoder_attention_mask")] * ("decoder_attention_mask" in masks)
    if masks and TIME in encoded.axes:  # The gate takes it out of time by itself, and then pads it too.
        its_mask = [Input((1, encoded.axes[TIME]), "NT", name="attention_mask")] * (name == "input_ids")
        return [tokens, replace(encoded, name=name), *own_mask, *its_mask], []
    note = f"The decoder is judged, along `decoder_input_ids`. It may read all of `{name}`."
    return [tokens, _as_context(replace(encoded, name=name)), *own_mask], [note]


def _masks_and_positions(
    signal: Input, parameters: Collection[str], is_packed: bool, padded: str | None
) -> list[Input]:
    names = []
    if is_packed and "position_ids" in parameters:
        names = ["position_ids"]
    elif padded and "attention_mask" in parameters:
        names = ["attention_mask", *["position_ids"] * (padded == "left" and "position_ids" in parameters)]
    return [Input((1, signal.axes.get(TIME, 1)), "NT", name=name) for name in names]


def _as_context(given: Input) -> Input:
    """Returns the input with no axes, so that any output may read all of it."""
    return replace(given, layout="N".ljust(len(given.shape), "C"))


def _input(name: str, model: nn.Module, config: Any) -> Input | None:
    """Returns the usual input for this argument name; None if the config does not determine its shape."""

    def has(*keys: str) -> bool:
        return all(isinstance(getattr(config, key, None), int) for key in keys)

    match name:
        case "input_ids":
            return _tokens(name, model, getattr(config, "text_config", None) or config)
        case "pixel_values" | "pixel_values_videos":
            return _image(name, getattr(config, "vision_config", None) or config)
        case "input_values" if has("max_length", "num_mel_bins"):
            return Input((1, config.max_length, config.num_mel_bins), "NTF", name=name)
        case "input_values" if has("audio_channels"):
            return Input((1, config.audio_channels, _SAMPLES), "NCT", name=name)
        case "input_values":
            return Input((1, _SAMPLES), "NT", name=name)
        case "input_features" if has("num_mel_bins", "max_source_positions"):
            return Input((1, config.num_mel_bins, 2 * config.max_source_positions), "NCT", name=name)
        case "input_features" if has("feature_projection_input_dim"):
            return Input((1, _FRAMES, config.feature_projection_input_dim), "NTC", name=name)
        case "input_features" if has("input_feat_per_channel", "input_channels"):
            return Input((1, _FRAMES, config.input_feat_per_channel * config.input_channels), "NTC", name=name)
        case "past_values" if has("context_length", "num_input_channels"):
            return Input((1, config.context_length, config.num_input_channels), "NTC", name=name)
    return None


def _tokens(name: str, model: nn.Module, config: Any) -> Input:
    limits = [limit for key in _POSITIONS if isinstance(limit := getattr(config, key, None), int) and limit > 0]
    # RoBERTa and its kind number the positions from just after the padding token.
    limits += [
        table.num_embeddings - table.padding_idx - 1
        for path, table in model.named_modules()
        if isinstance(table, nn.Embedding) and "position" in path and table.padding_idx is not None
        if table.num_embeddings in limits
    ]
    return Input((1, min([_TOKENS, *limits])), "NT", name=name)


def _image(name: str, config: Any) -> Input:
    """Returns an image, or a video if the config has a number of frames."""
    size = getattr(config, "image_size", None) or getattr(config, "crop_size", _IMAGE_SIZE)
    image = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if frames := getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None):
        return Input((1, frames, *image), "NTCHW", name=name)
    return Input((1, *image), "NCHW", name=name)
