"""Refuses a check that would check nothing, since the model has no time or rfcli has guessed it wrong."""

from rfcli.analysis import Analysis
from rfcli.errors import RfcliError
from rfcli.gate.baseline import Baseline
from rfcli.model.inputs import other_layout
from rfcli.network import SAME


def require_time_is_right(baseline: Baseline, analysis: Analysis, *, causal: bool) -> None:
    subject, network = baseline.trace.subject, analysis.network
    main, time = subject.at(baseline.given_length).inputs[0], network.time_axis
    if causal and subject.length == 1:
        problem = "its input has one step in time, and it takes no longer one, so there is no future to read"
        raise RfcliError(f"{network.name}: {problem}. Check the model that runs on a whole sequence")
    if not subject.layout_is_guessed:
        return
    guess = f"{network.name}: nothing was checked. Without --layout, the input was taken as {main}"
    is_short = time is not None and baseline.given_length < max(main.shape)
    if is_short and all(edge.steps[time or 0] == SAME for layer in network.layers for edge in layer.edges):
        advice = f"{other_layout(main)} If the guess is right, add --layout {main.layout}".lstrip()
        raise RfcliError(f"{guess}, but that time axis is short and no layer acts along it. {advice}")


def require_known_frame(baseline: Baseline) -> None:
    """Refuses to count time in a step graph whose chunk may be one frame, or as many samples."""
    subject = baseline.trace.subject
    if values := subject.guessed_frame:
        raise RfcliError(
            f"{subject.name}: the graph does not show whether a call takes {values} samples, or one frame of "
            f"{values} values, and every duration depends on that. Give --layout, with a T on the samples or a C on "
            "the values, as in NT or NC"
        )
