"""Recurrent layers and filters, and the packed sequences that they take."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.constants.propagation import Origin
from rfcli.frontends.pytorch.trace.flow.arrays import Mask, compact
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.movement import regridded
from rfcli.network import Global, Scan, Window


def _states(call: OperatorCall) -> list[torch.Tensor]:
    return [call["hx"]] if isinstance(call["hx"], torch.Tensor) else list(call["hx"])


_VARIABLE_LENGTHS = "the lengths of its sequences depend on the input's values"
_ONLY_CHANGE_VALUES = "params has_biases num_layers dropout train"


@rule("lstm.input", type="lstm", harmless=_ONLY_CHANGE_VALUES)
@rule("gru.input", type="gru", harmless=_ONLY_CHANGE_VALUES)
@rule("rnn_tanh.input rnn_relu.input", type="rnn", harmless=_ONLY_CHANGE_VALUES)
def recurrent(call: OperatorCall) -> Sequence[DependencyMap]:
    return _recurrence(call, call.dep_map(call["input"]), int(call["batch_first"]))


@rule("lstm.data", type="lstm", harmless=_ONLY_CHANGE_VALUES)
@rule("gru.data", type="gru", harmless=_ONLY_CHANGE_VALUES)
@rule("rnn_tanh.data rnn_relu.data", type="rnn", harmless=_ONLY_CHANGE_VALUES)
def recurrent_on_packed(call: OperatorCall) -> Sequence[DependencyMap]:
    kept = _steps_kept(call, call["batch_sizes"])
    output, *states = _recurrence(call, _unpacked(call.dep_map(call["data"]), kept), 0)
    return [_packed(output, kept), *states]


def _recurrence(call: OperatorCall, signal: DependencyMap, steps: int) -> Sequence[DependencyMap]:
    """Runs along the dimension `steps`, which is the first or the second of three."""
    shape = (*signal.shape[:2], call.shape[-1])
    both_ways = Global(keeps_positions=True, learned=True)
    output = call.along(
        signal.reduced([2]).broadcast(shape), {steps: both_ways if call["bidirectional"] else Scan()}, shape
    )
    swapped = (1, 0, 2) if steps else (0, 1, 2)
    starts = [call.dep_map(state).reduced([0, 2]).permuted(swapped) for state in _states(call)]
    if any(start.terms for start in starts):
        output = call.layer(combined([output, *starts], shape))
    # The last state becomes a layer only if something reads it. Its stacked layers are all features.
    last = output.reduced([steps]).reduced([2]).permuted(swapped)
    rows, state = shape[1 - steps], call.results[1]
    ending = call.forked(state, name="last_state", weighted=False, shape=(rows, state.numel() // rows))
    last = replace(ending.pending(last), untried=True)
    return [output, *(last.broadcast(state.shape) for state in call.results[1:])]


def _steps_kept(call: OperatorCall, batch_sizes: torch.Tensor) -> Mask:
    """Says by step and row what a packed sequence holds."""
    if not call.constants.is_constant(batch_sizes):
        raise Unmodelled(_VARIABLE_LENGTHS)
    return np.asarray(np.arange(int(batch_sizes[0])) < batch_sizes.numpy()[:, None])


def _packed(padded: DependencyMap, kept: Mask) -> DependencyMap:
    return padded.moved((int(kept.sum()), *padded.shape[2:]), lambda array: array[: len(kept)][kept])


def _unpacked(data: DependencyMap, kept: Mask) -> DependencyMap:
    places = (kept.cumsum() - 1).reshape(kept.shape)
    padded = data.moved((*kept.shape, *data.shape[1:]), lambda array: array[places])
    return padded.only_where(compact(kept.reshape(*kept.shape, *(1,) * (data.rank - 1))))


def _time_first(call: OperatorCall, dep_map: DependencyMap) -> DependencyMap:
    return dep_map.permuted([1, 0, *range(2, dep_map.rank)]) if call["batch_first"] else dep_map


def _with_constant_sizes(call: OperatorCall, dep_map: DependencyMap) -> Sequence[DependencyMap]:
    sizes = call.results[1]
    call.afterwards.append(lambda: call.constants.mark(sizes, Origin()))
    return [dep_map, DependencyMap(tuple(sizes.shape))]


@rule("_pack_padded_sequence")
def pack(call: OperatorCall) -> Sequence[DependencyMap]:
    if not call.constants.is_constant(lengths := call["lengths"]):
        raise Unmodelled(_VARIABLE_LENGTHS)
    kept = np.arange(int(lengths.max()))[:, None] < lengths.numpy()
    return _with_constant_sizes(call, call.view(_packed(_time_first(call, call.dep_map(call["input"])), kept)))


@rule("_pad_packed_sequence", harmless="padding_value total_length")
def unpack(call: OperatorCall) -> Sequence[DependencyMap]:
    kept = _steps_kept(call, call["batch_sizes"])
    kept = np.pad(kept, ((0, call.shape[int(call["batch_first"])] - len(kept)), (0, 0)))
    return _with_constant_sizes(call, regridded(call, _time_first(call, _unpacked(call.dep_map(call["data"]), kept))))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", harmless="w_ih w_hh b_ih b_hh")
def cell(call: OperatorCall) -> DependencyMap:
    return call.layer(combined([call.dep_map(t).reduced([-1]) for t in (call["input"], *_states(call))], call.shape))


@rule("torchaudio::_lfilter_core_loop", type="iir")
def feedback(call: OperatorCall) -> DependencyMap:
    """Follows the recursive half of `lfilter`. It writes behind some zeros, which are the filter's first state."""
    signal, coefficients, _ = call.leading().values()
    filtered = call.dep_map(signal)
    if not call.constants.is_constant(coefficients) or coefficients[:, :-1].any():
        filtered = call.forked(signal).along(filtered, {-1: Scan(learned=False)})
    return call.along(filtered, {-1: Window(before=coefficients.shape[-1] - 1)})
