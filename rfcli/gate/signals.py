"""Settles which of a model's inputs are its signals, and gives each of several its own figures."""

from collections.abc import Iterator
from dataclasses import replace

from rfcli.errors import RfcliError, listing
from rfcli.gate.encoder_inputs import encoder_inputs
from rfcli.model.loaded_model import LoadedModel, Slot
from rfcli.model.loader import NO_SIGNAL
from rfcli.model.operators import map_only
from rfcli.model.signals import with_encoder_inputs, with_first, with_tokens_in_time
from rfcli.model.stepwise import Stepwise
from rfcli.network import TIME


def with_settled_signals(loaded_model: LoadedModel, *, may_guess: bool) -> LoadedModel:
    """Takes an encoder's inputs out of time, so that the decoder is judged."""
    if isinstance(loaded_model.model, Stepwise):
        _require_one_signal(loaded_model)
        return loaded_model
    if (with_tokens := with_tokens_in_time(loaded_model)).inputs != loaded_model.inputs:
        encoded = encoder_inputs(with_tokens, may_guess=may_guess)
        notes = tuple(note for note in loaded_model.notes if NO_SIGNAL not in note)
        loaded_model = _as_a_decoder(replace(with_tokens, notes=notes), encoded) if 0 in encoded else loaded_model
    while not loaded_model.segments and (encoded := encoder_inputs(loaded_model, may_guess=may_guess)):
        loaded_model = _as_a_decoder(loaded_model, encoded)
    return _with_a_judged_clock(loaded_model)


def _with_a_judged_clock(loaded_model: LoadedModel) -> LoadedModel:
    """Makes a faster signal the clock, if the first is free. Else its outputs would wait for a whole step of that."""
    faster = (
        index
        for index, given in enumerate(loaded_model.inputs)
        if given.is_signal and given.rate > 1 and not given.is_free
    )
    if not loaded_model.inputs[0].is_free or (clock := next(faster, None)) is None:
        return loaded_model
    note = f"Steps are counted along {loaded_model.inputs[clock].title(clock + 1)}, since the first input is free."
    return replace(with_first(loaded_model, clock), notes=(*loaded_model.notes, note))


def encoder_sides(as_given: LoadedModel, settled: LoadedModel) -> Iterator[tuple[str, LoadedModel]]:
    """Yields the name of each signal that was taken out of time, and the model with only that one along time."""
    as_given = with_tokens_in_time(as_given)
    now = dict(zip(_slots(as_given), (settled.inputs[index] for index in _slots(settled))))
    encoded = {index for index, given in enumerate(as_given.inputs) if now[index].is_given_mask and not now[index].axes}
    signals = [index for index, given in enumerate(as_given.inputs) if TIME in given.axes and not now[index].axes]
    for index in (index for index in signals if as_given.inputs[index].is_signal):
        signal = as_given.inputs[index]
        own = {index, *(other for other in encoded if as_given.inputs[other].rate == signal.rate)}
        along_time = {other for other, given in enumerate(as_given.inputs) if TIME in given.axes or given.is_length}
        yield signal.title(index + 1), with_first(with_encoder_inputs(as_given, along_time - own), index)


def _slots(loaded_model: LoadedModel) -> list[int]:
    """Lists the inputs in the order of the call."""
    indices: list[int] = []
    map_only(
        Slot,
        lambda slot: indices.append(slot.index),
        (loaded_model.arguments.args, dict(loaded_model.arguments.kwargs)),
    )
    return indices


def _require_one_signal(loaded_model: LoadedModel) -> None:
    for number, given in enumerate(loaded_model.inputs, 1):
        if given.is_separate:
            problem = f"the signals of a step graph share their axes and their rule, and {given.title(number)} does not"
            raise RfcliError(f"{loaded_model.name}: {problem}. Check the model that runs on a whole sequence")


def _as_a_decoder(loaded_model: LoadedModel, encoded: set[int]) -> LoadedModel:
    titles = {index: given.title(index + 1) for index, given in enumerate(loaded_model.inputs)}
    source = listing(titles[index] for index in sorted(encoded) if loaded_model.inputs[index].is_signal)
    decoder = with_encoder_inputs(loaded_model, encoded)
    first = next(index for index, given in enumerate(decoder.inputs) if given.is_signal and TIME in given.axes)
    return replace(
        with_first(decoder, first),
        notes=(*decoder.notes, f"The decoder is judged, along {titles[first]}. It may read all of {source}."),
        left_out=(*decoder.left_out, f"{source} read in full, as an encoder's input"),
    )


def notes_on_guesses(loaded_model: LoadedModel) -> Iterator[str]:
    """Yields a note on each guessed layout of a signal with axes of its own. Raises if it could go either way."""
    first = loaded_model.inputs[0]
    for number, given in enumerate(loaded_model.inputs, 1):
        if given.rates is None or not (given.role_is_guessed and given.is_signal) or given.is_free:
            continue
        if (TIME in first.axes) != (TIME in given.axes) or (len(given.shape) < 3 and not given.vocabulary):
            raise RfcliError(
                f"the inputs {first} and {given} differ in their axes. Give the later one a --layout: with a T if it "
                "is a signal at another rate, and of only N and C if it is none, as with a speaker embedding"
            )
        rate = f", at {given.rate} of the first input's rate" * (given.rate != 1)
        yield f"Input {number}{f' ({given.name})' * bool(given.name)} is taken as {given}{rate}; --layout sets that."
