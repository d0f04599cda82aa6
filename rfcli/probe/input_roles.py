"""Measures the roles of a model's other inputs: which are padding masks, and which run along time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from rfcli.errors import ModelRaised
from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.network import TIME
from rfcli.probe.perturbation import Noise, PerturbationRefused, Probe, spliced
from rfcli.probe.searches import Signal

_MIN_LATER_SHARE = 1 / 4
"""An input runs along time if its end first affects the output later than its start, by this share of the length."""
_MAX_MOVED_SHARE = 0.9
"""A mask value hides steps if under this share of the outputs that depended on them still does."""


def with_padding_masks(loaded_model: LoadedModel, hook_points: Sequence[HookPoint]) -> LoadedModel:
    """Marks each padding mask with the value that it has at real steps. In some models True means padding."""
    inputs = list(loaded_model.inputs)
    for index, given in enumerate(inputs):
        if given.fill is not None:
            inputs[index] = replace(given, real_flag=0)
        elif index and given.holds_flags and TIME in given.axes and _is_binary(given):
            flags: list[int] = []
            # The model may refuse a gap in its mask. Then the name decides.
            with suppress(ModelRaised, PerturbationRefused):
                flags = (
                    []
                    if loaded_model.runnable.is_weightless
                    else _real_flags(loaded_model.runnable, index, hook_points)
                )
            by_name = given.real_flag_by_name if given.is_padding_mask else None
            inputs[index] = replace(given, real_flag=flags[0] if len(flags) == 1 else by_name)
    return replace(loaded_model, inputs=tuple(inputs))


def _is_binary(given: Input) -> bool:
    return given.example is None or given.example.is_meta or bool(((given.example == 0) | (given.example == 1)).all())


def _real_flags(loaded_model: LoadedModel, index: int, hook_points: Sequence[HookPoint]) -> list[int]:
    """Returns each mask value that means a real step: steps that are given the other value affect fewer outputs."""
    inputs = loaded_model.inputs
    length = inputs[index].axes[TIME]
    masked = next((n for n, given in enumerate(inputs) if n != index and given.axes.get(TIME) == length), None)
    if masked is None:
        return []
    dim, mask = inputs[masked].layout.index("T"), inputs[index].layout.index("T")
    tensors, others = Noise().drawn(loaded_model)

    def moved(around: int, inside: int, span: slice) -> int:
        background, gap = (torch.full_like(tensors[index], flag) for flag in (around, inside))
        tensors[index] = spliced(background, gap, mask, span)
        changed = [*tensors[:masked], spliced(tensors[masked], others[masked], dim, span), *tensors[masked + 1 :]]
        difference = Probe(loaded_model, hook_points, list(tensors)).on(changed)
        return sum(int(difference.change(number).count_nonzero()) for number in range(len(hook_points)))

    def hides(flag: int, span: slice) -> bool:
        return moved(flag, 1 - flag, span) < _MAX_MOVED_SHARE * moved(flag, flag, span)

    flags = [flag for flag in (0, 1) if hides(flag, slice(length // 4, length // 2))]
    # A model that only counts the real steps takes a gap for padding at the end, whichever value the gap has.
    return [0, 1] if len(flags) == 1 and hides(1 - flags[0], slice(length // 2, None)) else flags


def dim_along_time(loaded_model: LoadedModel, index: int, signal: Signal) -> int | None:
    """Finds a dimension of an input whose end reaches only later outputs than its start does."""
    tensors, others = Noise().drawn(loaded_model)
    probe = Probe(loaded_model, [signal.hook_point], tensors)
    steps = signal.steps(probe.base.results[0]).expand(probe.base.results[0].shape)

    def first_moved(dim: int, span: slice) -> int | None:
        changed = [*tensors[:index], spliced(tensors[index], others[index], dim, span), *tensors[index + 1 :]]
        try:
            moved = steps[probe.on(changed).change(0) > 0]
        except PerturbationRefused:  # The verdict still names the input as taken for no signal.
            return None
        return int(moved.min()) if moved.numel() else None

    for dim, (size, letter) in enumerate(zip(loaded_model.inputs[index].shape, loaded_model.inputs[index].layout)):
        if letter == "C" and size > 1:
            start, end = first_moved(dim, slice(size // 2)), first_moved(dim, slice(-1, None))
            if start is not None and end is not None and end - start > _MIN_LATER_SHARE * int(steps.max()):
                return dim
    return None
