"""Refuses a check that would check nothing."""

from rfcli.analysis import Analysis
from rfcli.errors import RfcliError
from rfcli.examine.timed import Timed
from rfcli.model.inputs import other_layout
from rfcli.network import SAME


def require_something_to_check(timed: Timed, analysis: Analysis, *, causal: bool, asks_nothing: bool) -> None:
    subject, network = timed.trace.subject, analysis.network
    main, time = subject.at(timed.given_length).inputs[0], network.time_axis
    if causal and subject.length == 1:
        problem = "its input has one step in time, and it takes no longer one, so there is no future to read"
        raise RfcliError(f"{network.name}: {problem}. Check the model that runs on a whole sequence")
    if not subject.layout_is_guessed:
        return
    guess = f"{network.name}: nothing was checked. Without --layout, the input was taken as {main}"
    if time is None and asks_nothing:
        advice = f"Name its time axis with a T, as in --layout {main.layout[:-1]}T, or give --layout {main.layout}"
        raise RfcliError(f"{guess}, which has no time axis. {advice} for images")
    is_short = time is not None and timed.given_length < max(main.shape)
    if is_short and all(edge.steps[time or 0] == SAME for layer in network.layers for edge in layer.edges):
        advice = f"{other_layout(main)} If the guess is right, add --layout {main.layout}".lstrip()
        raise RfcliError(f"{guess}, but that time axis is short and no layer acts along it. {advice}")
