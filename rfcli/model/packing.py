"""Tells a model where the segments of a packed input lie."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rfcli.errors import RfcliError
from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel

_SEGMENT_ID_NAMES = ("seq_idx", "segment_ids", "document_ids", "doc_ids")


def packed(loaded_model: LoadedModel, segments: Sequence[int]) -> LoadedModel:
    """Returns the model with its further integer inputs made constant, since they describe the packing."""
    if loaded_model.length and sum(segments) != loaded_model.length:
        raise RfcliError(
            f"{loaded_model.name}: --segments add up to {sum(segments)}, but time is {loaded_model.length} long"
        )
    main, *others = loaded_model.inputs
    inputs = (main, *(_with_segments(given, segments) for given in others))
    constants = [given.name or f"input {n}" for n, given in enumerate(inputs, 1) if given.is_given_mask]
    notes = [f"`{name}` is taken to describe the segments, and counts as fixed." for name in constants]
    return replace(loaded_model, inputs=inputs, segments=tuple(segments), notes=(*loaded_model.notes, *notes))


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
