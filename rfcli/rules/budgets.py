"""The rules for the budgets of lookahead and latency."""

from collections.abc import Iterator

from rfcli.analysis import Analysis
from rfcli.analysis.latency import SIGNAL_WAIT
from rfcli.network import Reach
from rfcli.rules.phrases import latency_shares, length_on
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule

_PADDING_HELP = (
    "move padding from the right of these layers to the left, pad those that have none, or shorten their windows"
)
_STREAM_HELP = "let the stream take shorter chunks, and give each output as soon as it can be had"


def _long_lookahead(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    assert analysis.timing is not None
    network, time, ahead = analysis.network, analysis.timing.axis, analysis.lookahead_in_eval
    is_unknown = any(analysis.timing.fields[end.layer].reach == Reach.UNKNOWN for end in analysis.reported)
    if not is_unknown and (ahead is None or ahead > gate.max_lookahead):  # An unknown layer has its own error.
        figure = "has no bound" if ahead is None else f"is {length_on(network, time, ahead)}"
        figure = "grows with the input's length" if analysis.lookahead_grows else figure
        message = f"the lookahead {figure}, over the budget of {length_on(network, time, gate.max_lookahead)}"
        help = "raise the budget, or mend the layers that `rfcli analyze` shows to read ahead"
        yield Fault(analysis.reported[0].layer, message, Fix(help))


def _long_latency(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    assert analysis.timing is not None and gate.max_latency is not None
    network, time, first = analysis.network, analysis.timing.axis, analysis.reported[0].layer
    budget = f"the budget of {length_on(network, time, gate.max_latency)}"
    if latency := analysis.worst_latency:
        is_over = latency.samples > gate.max_latency
        when = f"{latency.when}, " if latency.when else ""
        figure = f"{length_on(network, time, latency.samples)}, {'over' if is_over else 'within'} {budget}"
        largest = max(latency.shares[1:] or latency.shares, key=lambda share: share.samples).layer
        if latency.shares[1:]:
            message = f"{when}the latency is {figure}: {latency_shares(latency)}"
            is_of_a_stream = largest not in network.layers and largest.type != SIGNAL_WAIT and not latency.when
            help = _STREAM_HELP if is_of_a_stream else _PADDING_HELP
            yield Fault(first, message, Fix(help), None if is_over else "note", largest)
        return
    fields = [analysis.timing.fields[end.layer] for end in analysis.reported]
    if any(field.reach == Reach.UNKNOWN for field in fields):
        return  # An unknown layer has its own error.
    causes = [field.reach_from for field in fields if field.reach == Reach.GLOBAL]
    causes += [leak.layer for leaks in analysis.border_leaks.values() for leak in leaks if leak.ahead is None]
    cause = next(filter(None, causes), None)
    # The causal rules name the cause, but each of them can be ignored, and this budget must still hold.
    culprit = "the model" if cause is None else network.layers[cause].name
    message = f"{culprit} may wait for the end of the input, so {budget} cannot hold"
    yield Fault(cause or first, message, Fix("mend what `rfcli check --causal` reports"))


LONG_LATENCY = Rule(
    "long-latency",
    "error",
    when="with --max-latency; a note within the budget",
    what="An output waits longer for its newest sample than the budget allows.",
    why="A network without padding is causal, yet each output comes a whole window late. A listener hears that delay.",
    example=Example(failing="- {kernel: 9}", fixed="- {kernel: 9, padding: causal}", options="--max-latency 4"),
    applies=lambda gate: gate.max_latency,
    find=_long_latency,
    is_budget=True,
)
LONG_LOOKAHEAD = Rule(
    "long-lookahead",
    "error",
    when="with --max-lookahead, if no layer has an error for it",
    what="The outputs read further ahead than the budget allows.",
    why="An ignore accepts that a layer reads ahead. How far the whole network may do so, the budget alone says.",
    example=Example(
        failing="- {name: front, kernel: 9, padding: same}",
        fixed="- {name: front, kernel: 5, padding: same}",
        options="--max-lookahead 2 --no-causal",
    ),
    applies=lambda gate: gate.states_lookahead,
    find=_long_lookahead,
    is_budget=True,
)
