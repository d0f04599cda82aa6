"""Tells a model where the segments of a packed input lie."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from rfcli.errors import RfcliError
from rfcli.model.border_inputs import BorderInput, separator_of
from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.network import TIME

_SEGMENT_ID_NAMES = ("seq_idx", "segment_ids", "document_ids", "doc_ids")
_FLAG_NAME = re.compile("start|first|done|reset|termin|mask", re.IGNORECASE)


def packed(loaded_model: LoadedModel, segments: Sequence[int]) -> LoadedModel:
    """Returns the model with its further integer inputs made constant, since they describe the packing."""
    if loaded_model.length and sum(segments) != loaded_model.length:
        raise RfcliError(
            f"{loaded_model.name}: --segments add up to {sum(segments)}, but time is {loaded_model.length} long"
        )
    main, *others = loaded_model.inputs
    inputs = _with_float_flags(
        [_with_separator(main, segments), *(_with_segments(given, segments) for given in others)], segments
    )
    constants = [given.name or f"input {n}" for n, given in enumerate(inputs, 1) if given.is_given_mask]
    notes = [f"`{name}` is taken to describe the segments, and counts as fixed." for name in constants]
    if (separator := separator_of(inputs[0])) is not None:
        notes.append(f"Token {separator} is taken to separate the segments, and to stand nowhere else.")
    return replace(loaded_model, inputs=inputs, segments=tuple(segments), notes=(*loaded_model.notes, *notes))


def _by_step(given: Input) -> torch.Tensor | None:
    """Returns the input's example with one line along time for each row; None if it has no example of its length."""
    dim, example = given.dim_of(TIME), given.example
    if dim is None or example is None or example.is_meta or example.shape[dim] != given.shape[dim]:
        return None
    return example.detach().cpu().movedim(dim, -1).reshape(-1, given.shape[dim])


def _are_borders(flags: torch.Tensor, segments: Sequence[int]) -> bool:
    """Whether every line flags the first step of each segment, or else the last. The two ends of a line may differ."""
    is_start = torch.cat([torch.arange(length) == 0 for length in segments])
    inner_starts = is_start[1:]
    return len(segments) > 1 and any(bool((inner == inner_starts).all()) for inner in (flags[:, 1:], flags[:, :-1]))


def _with_separator(tokens: Input, segments: Sequence[int]) -> Input:
    """Finds the token that the example has at each border and nowhere else."""
    lines = _by_step(tokens)
    if lines is None or not tokens.is_whole or len(segments) < 2:
        return tokens
    for token in lines[0, segments[0] - 1 : segments[0] + 1].tolist():
        if _are_borders(lines == token, segments):
            return BorderInput(**vars(tokens), separator=token)
    return tokens


def _with_float_flags(inputs: list[Input], segments: Sequence[int]) -> tuple[Input, ...]:
    """Makes float flags constant. A sparse reward looks the same, so beside other marks their name must tell."""
    flags = [
        index
        for index, given in enumerate(inputs)
        if index and not given.is_whole and _flags_the_borders(given, segments)
    ]
    is_marked = any(given.is_given_mask or separator_of(given) is not None for given in inputs)
    if is_marked or flags[1:]:
        flags = [index for index in flags if _FLAG_NAME.search(inputs[index].name or "")]
    for index in flags:
        inputs[index] = replace(BorderInput(**vars(inputs[index])), is_given_mask=True, is_float_mask=False)
    return tuple(inputs)


def _flags_the_borders(given: Input, segments: Sequence[int]) -> bool:
    """Whether the example holds ones at the borders and zeros elsewhere, or the other way round."""
    lines = _by_step(given)
    if lines is None or not ((lines == 0) | (lines == 1)).all():
        return False
    return any(_are_borders(lines == flag, segments) for flag in (0, 1))


def _with_segments(given: Input, segments: Sequence[int]) -> Input:
    """Makes an input constant if it describes the segments. Without an example, it gets position or segment ids."""
    if given.example is not None:
        return replace(given, is_given_mask=True, is_length=False, counts_steps=False) if given.is_whole else given
    if given.name not in ("position_ids", *_SEGMENT_ID_NAMES) or "T" not in given.layout:
        return given
    if given.name == "position_ids":
        values = torch.cat([torch.arange(length) for length in segments])
    else:
        values = torch.arange(len(segments)).repeat_interleave(torch.tensor(segments))
    example = values.reshape([-1 if letter == "T" else 1 for letter in given.layout]).expand(given.shape)
    return replace(given, example=example, is_given_mask=True, counts_steps=False)
