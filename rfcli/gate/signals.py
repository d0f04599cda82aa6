"""Settles which of a model's inputs are its signals, and gives each of several its own figures."""

from collections.abc import Iterator
from dataclasses import replace

from rfcli.errors import RfcliError, listing
from rfcli.gate.encoder_inputs import encoder_inputs
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.loader import NO_SIGNAL
from rfcli.model.signals import with_encoder_inputs, with_first, with_tokens_in_time
from rfcli.model.stepwise import Stepwise
from rfcli.network import TIME


def with_settled_signals(loaded_model: LoadedModel) -> LoadedModel:
    """Takes an encoder's inputs out of time, so that the decoder is judged."""
    if isinstance(loaded_model.model, Stepwise):
        _require_one_signal(loaded_model)
        return loaded_model
    if (with_tokens := with_tokens_in_time(loaded_model)).inputs != loaded_model.inputs:
        encoded = encoder_inputs(with_tokens)
        notes = tuple(note for note in loaded_model.notes if NO_SIGNAL not in note)
        loaded_model = _as_a_decoder(replace(with_tokens, notes=notes), encoded) if 0 in encoded else loaded_model
    while not loaded_model.segments and (encoded := encoder_inputs(loaded_model)):
        loaded_model = _as_a_decoder(loaded_model, encoded)
    return loaded_model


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
