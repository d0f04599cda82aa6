"""Finds the inputs of an encoder-decoder's encoder. The decoder may read all of those."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import combinations, starmap

from rfcli.analysis.questions import MaxLookahead
from rfcli.errors import ModelRaised
from rfcli.frontends.pytorch.trace import Settings, trace_taints
from rfcli.gate.runs import Failure, attempted
from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import Returned, run_whole
from rfcli.model.signals import with_encoder_inputs
from rfcli.network import TIME
from rfcli.network.taint import Taint
from rfcli.probe.searches import positions_of

_ENCODER_NAME = re.compile(r"(src|source|memory|enc|encoder)(_.*)?")
_DECODER_NAME = re.compile(r"(tgt|trg|dec|decoder)(_.*)?")
_MOST_COMPANIONS = 4


def encoder_inputs(loaded_model: LoadedModel, *, may_guess: bool) -> set[int]:
    """Returns the indices of a signal that only an encoder takes, and of its masks and lengths; empty if there is none.

    The output's length must follow another signal and not this one. Unless the user has freed it, every output must
    also read its last step, and the other signal must be tokens, or one of the two be named as such an input is.
    """
    signals = {
        index: given for index, given in enumerate(loaded_model.inputs) if given.is_signal and TIME in given.axes
    }
    for index, given in signals.items():
        others = [other for other in signals.values() if other is not given and not other.is_free]
        is_likely = _is_named(given, _ENCODER_NAME) or any(_looks_like_its_decoders(other, given) for other in others)
        if not others or not (given.is_free or (may_guess and is_likely and given.option_name is None)):
            continue
        for group in _with_companions(loaded_model, index):
            output = _independent_output(loaded_model, group)
            if output and (given.is_free or _is_read_in_full(loaded_model, group, index, output)):
                return group
    return set()


def _looks_like_its_decoders(other: Input, given: Input) -> bool:
    """Whether the other input is named so, or holds tokens. Features with one step for each token go with those."""
    is_aligned = not given.is_whole and given.rate == other.rate
    return _is_named(other, _DECODER_NAME) or (other.is_whole and not is_aligned)


def _is_named(given: Input, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch((given.name or "").lower()))


def _with_companions(loaded_model: LoadedModel, index: int) -> Iterator[set[int]]:
    """Yields the signal with each choice of the masks and lengths that may belong to it, the largest choice first."""
    signal = loaded_model.inputs[index]

    def may_belong(given: Input) -> bool:
        has_its_length = given.rate == signal.rate and (given.is_length or TIME in given.axes)
        is_the_decoders = _is_named(given, _DECODER_NAME) or given.counts_steps
        return has_its_length and not given.is_signal and not is_the_decoders

    candidates = [other for other, given in enumerate(loaded_model.inputs) if may_belong(given)][:_MOST_COMPANIONS]
    for count in reversed(range(len(candidates) + 1)):
        yield from ({index, *chosen} for chosen in combinations(candidates, count))


def _independent_output(loaded_model: LoadedModel, group: Collection[int]) -> Returned | None:
    """Returns the first output, if its length follows the other inputs and not those in `group`."""
    others = set(range(len(loaded_model.inputs))) - set(group)
    usual = _first_shape(loaded_model, ())
    shorter, with_others_shorter = _first_shape(loaded_model, group), _first_shape(loaded_model, others)
    if usual is None or shorter not in (None, usual) or with_others_shorter == usual:
        return None
    if shorter is None and _first_shape(loaded_model, group, Fraction(5, 4)):
        return None  # It is cropped to the length of the others, which an encoder's input of a fixed size is not.
    return Returned(usual[0]) if shorter or with_others_shorter else None


def _first_shape(
    loaded_model: LoadedModel, changed: Collection[int], factor: Fraction = Fraction(3, 4)
) -> tuple[str, tuple[int, ...]] | None:
    """Returns the first output's name and shape, once these inputs have another length; None if that is refused."""

    def resized(index: int, given: Input) -> Input:
        length = max(1, int(loaded_model.length * given.rate))
        length = (int(length * factor) or 2) if index in changed else length
        if given.is_length:
            return given.holding(length)
        shape = tuple(length if letter == "T" else size for letter, size in zip(given.layout, given.shape))
        return replace(given, shape=shape).hiding_nothing()

    inputs = tuple(starmap(resized, enumerate(loaded_model.inputs)))
    try:
        return next(iter(run_whole(replace(loaded_model, inputs=inputs).runnable).items()), None)
    except ModelRaised:
        return None


def _is_read_in_full(loaded_model: LoadedModel, group: Collection[int], index: int, output: Returned) -> bool:
    """Whether the trace shows that every element of the output reads the last step of this input."""
    inputs = tuple(map(Input.hiding_nothing, with_encoder_inputs(loaded_model, set(group) - {index}).inputs))
    positions = positions_of(inputs[index], MaxLookahead())
    runnable = replace(loaded_model, inputs=inputs).runnable
    trace = attempted(partial(trace_taints, runnable, [Taint(index, positions)], [output], Settings()))
    reads = None if isinstance(trace, Failure) or trace.unknown else trace.ends[output].reads.get(0)
    return reads is not None and bool(reads.highest.min() == positions.max())
