"""Recurrent layers."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch

from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, combined
from rfcli.frontends.pytorch.trace.ops.call import Call, rule
from rfcli.network import Global, Scan


def _states(call: Call) -> list[torch.Tensor]:
    return [call["hx"]] if isinstance(call["hx"], torch.Tensor) else list(call["hx"])


_SETTINGS = "has_biases num_layers dropout train"


@rule("lstm.input", type="lstm", harmless=_SETTINGS)
@rule("gru.input", type="gru", harmless=_SETTINGS)
@rule("rnn_tanh.input rnn_relu.input", type="rnn", harmless=_SETTINGS)
def recurrent(call: Call) -> Sequence[Shadow]:
    steps = int(call["batch_first"])
    call.operation.learned = True
    call.operation.macs = prod(call.shape[:2]) * sum(w.numel() for w in call["params"] if w.dim() == 2)
    call.operation.is_body = call.shape[steps] > 1 and not call.shadow(call["input"]).varies_along(steps)
    features = call.shadow(call["input"]).reduced([2]).broadcast(call.shape)
    both_ways = Global(keeps_positions=True, learned=True)
    output = call.along(features, {steps: both_ways if call["bidirectional"] else Scan()})
    swapped = (1, 0, 2) if steps else (0, 1, 2)
    starts = [call.shadow(state).reduced([0, 2]).permuted(swapped) for state in _states(call)]
    if any(start.terms for start in starts):
        output = call.layer(combined([output, *starts], call.shape))
    # The last state becomes a layer only if something reads it. Its stacked layers are all features.
    last = output.reduced([steps]).reduced([2]).permuted(swapped)
    ending = call.forked(call.results[1])
    ending.operation.name, ending.operation.weighted = "last_state", False
    ending.operation.shape = (call.shape[1 - steps], call.results[1].numel() // call.shape[1 - steps])
    last = replace(ending.pending(last), untried=True)
    return [output, *(last.broadcast(state.shape) for state in call.results[1:])]


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", harmless="b_ih b_hh")
def cell(call: Call) -> Shadow:
    call.operation.learned = True
    call.operation.macs = call.shape[0] * (call["w_ih"].numel() + call["w_hh"].numel())
    return call.layer(combined([call.shadow(t).reduced([-1]) for t in (call["input"], *_states(call))], call.shape))
