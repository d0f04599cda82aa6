"""Pairs the states that a step graph takes with those that it returns: by name, then by what the graph does."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.frontends.onnx.data_flow import DataFlow
from rfcli.frontends.onnx.metadata import StreamMetadata, misfit
from rfcli.frontends.onnx.model import GraphCall, StepGraph
from rfcli.frontends.onnx.ports import Port
from rfcli.model.stepwise import State

_NAMED_AS_A_STATE = re.compile(
    r"state|cache|past|hidden|mem|buf|context|history|carry|prev|tail|(^|[\W_])[hc]\d*($|[\W_])", re.IGNORECASE
)
_NAMED_AS_A_COUNTER = re.compile(r"offset|pos|step|processed|count|index", re.IGNORECASE)
_NAMED_AS_A_CONDITION = re.compile(r"speaker|spk|style|(^|_)cond", re.IGNORECASE)
_DIRECTION_WORDS = {
    *("in", "input", "i", "old", "prev", "previous", "past", "init", "initial"),
    *("out", "output", "o", "new", "next", "present", "updated", "final", "n", "r"),
}
"""The words in which a state's input name and output name may differ."""
_INDEXED_BY_NUMBERS = ("Slice", "Range")


def paired(
    call: GraphCall,
    tensors: Sequence[Tensor],
    results: Mapping[str, object],
    asked: Sequence[str],
    signal: int,
    metadata: StreamMetadata | None,
) -> list[State]:
    """Returns the graph's states. `asked` holds the --state options, each INPUT=OUTPUT or INPUT=none."""
    pairing = _Pairing(call, tensors, results, signal)
    pairing.take(asked)
    if metadata:
        pairing.take_stated(metadata.states, asked)
        return pairing.states()
    flow = pairing.flow
    for is_pair in (pairing.share_a_name, flow.is_recurrent_state, flow.is_cache, flow.is_overlap):
        pairing.settle(is_pair)
    pairing.settle_by_distance()
    pairing.require_no_doubt()
    return pairing.states()


class _Pairing:
    """Matches inputs with outputs, one test after another, and tracks which are still unpaired."""

    def __init__(self, call: GraphCall, tensors: Sequence[Tensor], results: Mapping[str, object], signal: int) -> None:
        self.flow, self._place = DataFlow(call.graph), Place(call.runtime().file.name)
        self._ports = {port.name: port for port in call.ports}
        self._tensors, self._results = dict(zip(self._ports, tensors)), results
        self._signal = call.ports[signal].name
        self._pairs: dict[str, str] = {}
        self._open = [name for name in self._ports if name != self._signal and self._may_be_a_state(name)]
        """The inputs that may be states, and are still unpaired."""
        self._free = list(results)
        """The outputs that are still unpaired."""

    def _may_be_a_state(self, name: str) -> bool:
        """Whether the input could be a state. Integers are tokens, masks or lengths, unless named otherwise."""
        is_named = _NAMED_AS_A_STATE.search(name) or _NAMED_AS_A_COUNTER.search(name)
        return self._tensors[name].is_floating_point() or bool(is_named)

    def take(self, asked: Sequence[str]) -> None:
        """Applies the user's --state options."""
        for name, output in dict(text.rpartition("=")[::2] for text in asked).items():
            for given, known, what in ((name, [*self._ports], "input"), (output, [*self._results, "none"], "output")):
                if given not in known:
                    hint = suggest(given, known, 1) or f" It has {listing(known)}."
                    raise RfcliError(f"--state {name}={output}: the graph has no {what} {given!r}.{hint}")
            self._open = [other for other in self._open if other != name]
            if output == "none":
                continue
            if not self._fits(name, output):
                raise RfcliError(f"--state {name}={output}: that output does not fit the input {self._ports[name]}")
            self._pairs[name], self._free = output, [other for other in self._free if other != output]

    def take_stated(self, pairs: Mapping[str, str], asked: Sequence[str]) -> None:
        """Applies the pairs of the file's metadata, but for those whose input or output the user has given a role."""
        decided = {text.rpartition("=")[0] for text in asked}
        for name, output in pairs.items():
            if name not in self._ports or name in decided or output not in self._free:
                continue
            if not self._fits(name, output):
                raise misfit(f"the output {output!r} cannot be the next value of {self._ports[name]}", self._place)
            self._pairs[name] = output

    def _fits(self, name: str, output: str) -> bool:
        """Whether the output could be the input's next value. A dynamic chunk length excuses an undeclared shape."""
        tensor, result = self._tensors[name], self._results[output]
        if not isinstance(result, Tensor) or result.dtype != tensor.dtype or result.dim() != tensor.dim():
            return False
        is_open = bool(self._ports[self._signal].open_lengths)
        may_fit = self._ports[name].takes(result.shape) or (is_open and self._is_named_as_one(name, output))
        return may_fit and sum(old != new for old, new in zip(tensor.shape, result.shape)) <= 1

    def _candidates(self, name: str) -> list[str]:
        """Returns the unpaired outputs that fit the input.

        The last unpaired output is kept as the result, unless it is named as the input's state, as in a bare RNN cell.
        """
        fitting = [output for output in self._free if self._fits(name, output)]
        is_a_cell = _NAMED_AS_A_STATE.search(name) and any(self._is_named_as_one(name, output) for output in fitting)
        return fitting if self._free[1:] or is_a_cell else []

    def _pair(self, name: str, output: str) -> None:
        self._pairs[name] = output
        self._open.remove(name)
        self._free.remove(output)

    def settle(self, is_pair: Callable[[str, str], bool]) -> None:
        """Pairs each input and output that pass the test with each other, where the match is unambiguous."""
        matches = {name: [output for output in self._candidates(name) if is_pair(name, output)] for name in self._open}
        sole = [outputs[0] for outputs in matches.values() if len(outputs) == 1]
        new = [(name, outputs[0]) for name, outputs in matches.items() if len(outputs) == 1 == sole.count(outputs[0])]
        for name, output in (pair for pair in new if self._candidates(pair[0])):
            self._pair(name, output)
        if new and any(matches[name] for name in self._open) and self._free[1:]:
            self.settle(is_pair)

    def _is_named_as_one(self, name: str, output: str) -> bool:
        return name == f"{output}.1" or (_stem(name) == _stem(output) and any(map(str.isalpha, _stem(name))))

    def share_a_name(self, name: str, output: str) -> bool:
        """Whether the two are named as one state, and are not a second signal such as `right_in` and `right_out`."""
        is_a_state = _NAMED_AS_A_STATE.search(name) or not self._is_like_the_signal(name)
        is_a_next_value = self._is_fed(name, output) or name in self.flow.copied_from(output)
        return bool(is_a_state) and self._is_named_as_one(name, output) and is_a_next_value

    def _is_like_the_signal(self, name: str) -> bool:
        """Whether the input shares a dynamic length with the signal, or has its rank and a length that may be time."""
        shape, signal = self._tensors[name].shape, self._tensors[self._signal].shape
        is_as_long = any(size == other > 1 for size, other in zip(shape[1:], signal[1:]))
        return self._grows_with_the_signal(name) or shape == signal or (len(shape) == len(signal) and is_as_long)

    def _is_fed(self, name: str, output: str) -> bool:
        """Whether another input reaches the output, or the input is one number per row, as a counter is.

        Otherwise the output is the result of a second signal.
        """
        others = (other for other in self._ports if other != name)
        return self._tensors[name].numel() == self._tensors[name].shape[:1].numel() or any(
            output in self.flow.distances(other) for other in others
        )

    def settle_by_distance(self) -> None:
        """Pairs the states of RNN cells made of basic operators: each is nearest in the graph to its next value."""

        def distance(name: str, output: str) -> float:
            is_named = _NAMED_AS_A_STATE.search(name) or not self._tensors[name].is_floating_point()
            is_used = any(self.flow.feeds(output, other) for other in self._results if other != output)
            is_likely = (is_named and is_used) if self._is_like_the_signal(name) else (is_named or is_used)
            is_likely = is_likely and self._is_fed(name, output) and not self._grows_with_the_signal(name)
            return self.flow.distances(name).get(output, float("inf")) if is_likely else float("inf")

        while True:
            pairs = sorted(
                (distance(name, output), name, output) for name in self._open for output in self._candidates(name)
            )
            if not pairs or pairs[0][0] == float("inf"):
                return
            (least, name, output), *others = pairs
            if any(other[0] == least and (other[1] == name or other[2] == output) for other in others):
                return
            self._pair(name, output)

    def require_no_doubt(self) -> None:
        """Raises if an unpaired input could still be a state, since only the user can decide that."""
        for name in self._open:
            outputs = [output for output in self._candidates(name) if not self._grows_with_the_signal(name)]
            if outputs:
                which = listing(outputs[:3], "or")
                raise RfcliError(
                    f"the graph does not show whether its input {name} is a state, whose next value is {which}. "
                    f"If it is, add --state {name}={outputs[-1]}; if not, --state {name}=none",
                    self._place,
                )

    def _grows_with_the_signal(self, name: str) -> bool:
        signal = self._ports[self._signal]
        lengths = {(signal.dims or ())[dim] for dim in signal.open_lengths} - {""}
        return not lengths.isdisjoint(self._ports[name].dims or ())

    def states(self) -> list[State]:
        """Returns the paired states. A state that no signal reaches is marked as a counter."""
        signal_dependent = {name for name in self._ports if name not in self._pairs and self._ports[name].dims != ()}
        while fed := {
            name
            for name, output in self._pairs.items()
            if name not in signal_dependent
            and any(output in self.flow.distances(source) for source in sorted(signal_dependent))
        }:
            signal_dependent |= fed
        return [
            replace(self._state(name), is_counter=name not in signal_dependent)
            for name in self._ports
            if name in self._pairs
        ]

    def _state(self, name: str) -> State:
        """Describes one state.

        A dynamic dimension that has grown holds the past, and starts empty. Any other is the batch, if its size fits.
        """
        port, tensor, output = self._ports[name], self._tensors[name], self._pairs[name]
        result = self._results[output]
        assert isinstance(result, Tensor)
        grown = [dim for dim in port.open_dims if result.shape[dim] != tensor.shape[dim]]
        signal, sizes = self._ports[self._signal], self._tensors[self._signal].shape
        rows = {1, *(sizes[dim] for dim in signal.open_dims if dim == signal.batch_dim)}
        batch_dims = tuple(dim for dim in port.open_dims if dim not in grown and tensor.shape[dim] in rows)
        shape = tuple(0 if dim in grown else 1 if dim in batch_dims else size for dim, size in enumerate(tensor.shape))
        dim = self.flow.joined_along(name) if self.flow.is_cache(name, output) else None
        return State(name, output, shape, batch_dims, port.dtype, None if dim is None else dim % len(shape))


def _stem(name: str) -> tuple[str, ...]:
    """Returns the words of a name, without those that tell an input from an output.

    >>> _stem("past_key_values.0.key") == _stem("present.0.key"), _stem("h0") == _stem("hn"), _stem("stateN")
    (True, True, ('state',))
    """
    name = re.sub(r"^([hc])_?[0n]$", r"\1", name).replace("past_key_values", "past")
    words = map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name))
    return tuple(word for word in words if word not in _DIRECTION_WORDS)


def first_signal(ports: Sequence[Port], outputs: Sequence[str], asked: Sequence[str], stated: Sequence[str]) -> int:
    """Returns the index of the signal: the first input that is `stated` to be one, or that looks least like a state."""
    states = {text.rpartition("=")[0] for text in asked if not text.endswith("=none")}
    candidates = [index for index, port in enumerate(ports) if port.name not in states]
    if not candidates:
        raise RfcliError("--state leaves no input for the signal")
    if known := [index for index in candidates if ports[index].name in stated]:
        return known[0]
    candidates.sort(key=lambda index: (bool(_NAMED_AS_A_CONDITION.search(ports[index].name)), ports[index].is_encoded))
    candidates.sort(key=lambda index: ports[index].name != "decoder_input_ids")
    returned = {stem for stem in map(_stem, outputs) if any(map(str.isalpha, stem))}

    def signs_of_a_state(index: int) -> int:
        port = ports[index]
        is_a_state = _NAMED_AS_A_STATE.search(port.name) and not port.name.startswith("hidden_states")
        is_named = bool(is_a_state or _NAMED_AS_A_CONDITION.search(port.name))
        return is_named + (_stem(port.name) in returned) + 2 * (len(port.dims or "??") < 2)

    # A name that an output shares is no sign by itself, as with `audio_in` and `audio_out` beside a `speaker`.
    return (
        candidates[0]
        if not _NAMED_AS_A_STATE.search(ports[candidates[0]].name) and signs_of_a_state(candidates[0]) < 2
        else min(candidates, key=signs_of_a_state)
    )


def caches_among(step: StepGraph) -> set[str]:
    """Returns the input names of the states that are caches of past steps."""
    flow = DataFlow(step.call.graph)
    return {state.input for state in step.states if flow.is_cache(state.input, state.output)}


def hide_counters(step: StepGraph) -> None:
    """Makes each Slice or Range that a counter drives, and no signal, opaque, so that its values count as variable."""
    flow, counters = DataFlow(step.call.graph), {state.input for state in step.states if state.is_counter}
    if not counters:
        return
    counter_dependent = {name for counter in counters for name in flow.distances(counter)}
    signal_dependent = {
        name for port in step.call.ports if port.name not in counters for name in flow.distances(port.name)
    }
    for node in step.call.graph.each_node():
        if node.operator in _INDEXED_BY_NUMBERS and node.outputs[0] in counter_dependent - signal_dependent:
            node.give_up("it is looked up by a counter")
