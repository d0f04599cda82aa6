"""Finds the lookups by which a step graph reads other steps in its first calls than in all later ones.

Padding that copies steps is such a lookup: the row of its table is the count of the input so far, up to the last row.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from rfcli.frontends.onnx.data_flow import DataFlow
from rfcli.frontends.onnx.lowered_model import Node
from rfcli.frontends.onnx.model import StepGraph
from rfcli.network import ceil_div

_UPPER_BOUND = {"Clip": 2, "Min": 1}
"""The position of the upper bound among each operator's inputs."""


def settle_lookups(step: StepGraph) -> int:
    """Notes in `step` the row at which each lookup stays, and returns the number of calls before all are there."""
    flow, calls = DataFlow(step.call.graph), 0
    counters = {state.input for state in step.states if state.is_counter}
    of_signals = {name for port in step.call.ports if port.name not in counters for name in flow.distances(port.name)}
    of_counters = {name for counter in counters for name in flow.distances(counter)}
    lookups = (node for node in step.call.graph.each_node() if node.operator == "Gather")
    indices = {node.inputs[1] for node in lookups if node.inputs[0] in of_signals} - of_signals
    increments = dict(_increments(step))
    for node in step.call.graph.each_node():
        last = _whole_constant(node, _UPPER_BOUND[node.operator]) if node.operator in _UPPER_BOUND else None
        if last is None or indices.isdisjoint(flow.distances(node.outputs[0])):
            continue
        if (count := node.inputs[0]) in increments:
            step.settled_work[node] = partial(_filled, last)
            calls = max(calls, ceil_div(last, increments[count]))
        elif count not in of_counters:  # The length of a cache that grows, which is long by the time of a trace.
            calls = max(calls, last)
    return calls


def _increments(step: StepGraph) -> Iterator[tuple[str, int]]:
    """Yields each state that every call raises by a constant, with that constant."""
    pairs = {(state.input, state.output) for state in step.states}
    for node in step.call.graph.each_node():
        if node.operator == "Add" and (node.inputs[0], node.outputs[0]) in pairs:
            increment = _whole_constant(node, 1)
            if increment is not None and increment > 0:
                yield node.inputs[0], increment


def _whole_constant(node: Node, position: int) -> int | None:
    """Returns a node's last input, if it is at this position and is one constant int64."""
    value = node.constant(position) if len(node.inputs) == position + 1 else None
    return int(value) if value is not None and value.numel() == 1 and value.dtype == torch.int64 else None


def _filled(value: int, like: Tensor, *bounds: Tensor | None) -> Tensor:
    return torch.full(like.shape, value)
