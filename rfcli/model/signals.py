"""How a model's inputs relate to its first signal, which is the clock for all of them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import takewhile

import torch

from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel, Slot
from rfcli.model.operators import map_only
from rfcli.network import TIME

_SHORTEST_STEM = 3
"""Two names belong together if they start with this many letters in common, as `lips` and `lip_lengths` do."""


def related(inputs: Sequence[Input]) -> tuple[Input, ...]:
    """Gives each further input its rates.

    A signal is separate if it has other axes than the first input, or if an option names any input.
    """
    first, *others = inputs
    signals = [given for given in inputs if TIME in given.axes and given.is_signal]

    def with_rates(given: Input) -> Input:
        axes = _owner_of(given, signals).axes if given.is_length and signals else given.axes
        if not axes or axes == first.axes:
            is_own = bool(given.axes) and (given.is_signal or given.option_name is not None)
            return replace(given, is_separate=is_own and any(other.option_name for other in inputs), rates=None)
        rates = tuple((axis, Fraction(size, first.axes[axis])) for axis, size in axes.items() if axis in first.axes)
        return replace(given, is_separate=not given.is_length, rates=rates)

    return (replace(first, is_separate=False, rates=None), *map(with_rates, others))


def _owner_of(lengths: Input, signals: Sequence[Input]) -> Input:
    """Returns the signal whose lengths an input holds: by its name, by its example, or else the first."""

    def evidence(signal: Input) -> tuple[int, bool]:
        stem = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(lengths.name or "", signal.name or ""))))
        is_named = stem >= min(_SHORTEST_STEM, len(signal.name or "") or _SHORTEST_STEM)
        has_values = lengths.example is not None and not lengths.example.is_meta
        return stem * is_named, has_values and int(torch.as_tensor(lengths.example).max()) == signal.axes[TIME]

    return max(signals, key=evidence)


def separated(loaded_model: LoadedModel) -> LoadedModel:
    """Returns the model with each further signal separate, so that a trace follows the first one alone."""
    first, *others = loaded_model.inputs
    inputs = (replace(given, is_separate=True, role_is_guessed=False) if given.is_signal else given for given in others)
    return replace(loaded_model, inputs=(first, *inputs))


def with_first(loaded_model: LoadedModel, index: int) -> LoadedModel:
    """Returns the model with this input as its first signal. It is called in the same way as before."""
    order = [index, *(other for other in range(len(loaded_model.inputs)) if other != index)]
    arguments = loaded_model.arguments
    args, kwargs = map_only(Slot, lambda slot: Slot(order.index(slot.index)), (arguments.args, dict(arguments.kwargs)))
    length = loaded_model.inputs[index].axes.get(TIME)
    inputs = related([_along_time_if_it_fits(loaded_model.inputs[other], length) for other in order])
    return replace(loaded_model, inputs=inputs, arguments=replace(arguments, args=args, kwargs=kwargs))


def _along_time_if_it_fits(given: Input, length: int | None) -> Input:
    """Lets a square attention mask follow a signal of its length."""
    if given.is_given_mask and given.shape[-2:] == (length, length) and given.layout.endswith("CC"):
        return replace(given, layout=given.layout[:-2] + "TT")
    return given


def with_tokens_in_time(loaded_model: LoadedModel) -> LoadedModel:
    """Returns the model with each row of tokens that was guessed to be no signal as one, at a rate of its own."""

    def in_time(given: Input) -> Input:
        is_a_row = given.role_is_guessed and given.vocabulary and given.layout == "NC" and given.shape[1] > 1
        return replace(given, layout="NT") if is_a_row else given

    return replace(loaded_model, inputs=related(list(map(in_time, loaded_model.inputs))))


def with_encoder_inputs(loaded_model: LoadedModel, indices: Collection[int]) -> LoadedModel:
    """Returns the model with these inputs outside of time: they keep their size, and masks among them hide nothing."""

    def outside_of_time(given: Input) -> Input:
        layout = "".join(letter if letter == "N" else "C" for letter in given.layout)
        constant = given.holding(int(given.rate * loaded_model.length)) if given.is_length else given.hiding_nothing()
        return replace(constant, layout=layout, role_is_guessed=False, is_separate=False, rates=None)

    inputs = (outside_of_time(given) if index in indices else given for index, given in enumerate(loaded_model.inputs))
    return replace(loaded_model, inputs=tuple(inputs))
