"""The answers to the questions, and the figures of several signals, in plain words."""

from collections.abc import Iterator

from rfcli.analysis import Analysis, Answer
from rfcli.analysis.questions import BlindSpot, Horizon, MaxLookahead, Padded, Question, Segments
from rfcli.rules.phrases import Line
from rfcli.units import counted

_LABELS = {Horizon: "Horizon", BlindSpot: "Blind spot", Segments: "Segments", Padded: "Padding"}


def answer_lines(analysis: Analysis, *, after_the_layers: bool = False) -> Iterator[Line]:
    """Yields a labelled line for each answer, but for a leak that the verdict on the layer list has given already."""
    said: dict[Line, None] = {}
    for answer in analysis.evidence.answers:
        question = answer.question
        if isinstance(question, Segments | Padded) and _is_outranked(analysis, answer):
            continue
        if after_the_layers and question.input == 0 and isinstance(question, MaxLookahead) and (answer.ahead or 0) > 0:
            continue
        only_in_training = answer.scenario.training and answer.holds is False
        said[_label(question), "in training mode, " * only_in_training + _text(answer)] = None
    yield from said


def _is_outranked(analysis: Analysis, answer: Answer) -> bool:
    """Whether the other half of this question has more to say, since it does not hold."""
    halves = (other for other in analysis.evidence.answers if type(other.question) is type(answer.question))
    first_fault = next(
        (other for other in halves if other.question.input == answer.question.input and not other.holds), None
    )
    return first_fault not in (None, answer)


def _label(question: Question) -> str:
    if isinstance(question, MaxLookahead):
        return "Raster order" if question.is_raster else "Newest tap"
    return _LABELS[type(question)]


def _text(answer: Answer) -> str:
    question, holds = answer.question, answer.holds
    of, within = (f" {word} {question.name}" if question.name else "" for word in ("of", "in"))
    if isinstance(question, MaxLookahead):
        return _lookahead_text(answer, question, within)
    if holds is None:
        return f"{_label(question).lower()}{of} unknown"
    if isinstance(question, Horizon) and question.steps == 1:
        return f"{'does not read' if holds else 'reads'} the last step{of}"
    if isinstance(question, Horizon):
        return f"reads {'none' if holds else 'some'} of the last {counted(question.steps, 'step')}{of}"
    if isinstance(question, BlindSpot):
        return f"has {'a' if holds else 'no'} blind spot{within}"
    if isinstance(question, Padded):
        fault = "changes the real steps" if question.is_about_values else "changes the real steps unless it is zeros"
        return f"padding on the {question.side} {'changes nothing' if holds else fault}"
    return f"keeps the segments{of} apart" if holds else f"reads across the segments{of}"


def _lookahead_text(answer: Answer, question: MaxLookahead, within: str) -> str:
    where = within + " in raster order" * question.is_raster
    noun = "position" if question.is_raster else "step"
    if answer.holds is None:
        return f"causality unknown{where}"
    if answer.has_no_bound:
        return f"not causal{where}"
    if answer.breach and answer.breach.falls_short:
        return f"the newest tap{where} is older than it must be"
    if answer.breach and (not answer.breach.layer or answer.ahead is None):
        return f"over its budget{where}" if question.budget or question.shared_budget else f"not causal{where}"
    ahead = answer.ahead or 0
    if answer.holds and question.is_exact and ahead:
        return f"the newest tap{where} is exactly {counted(abs(ahead), noun)} {'ahead' if ahead > 0 else 'behind'}"
    if answer.holds and ahead <= 0:
        return f"{'strictly ' * question.is_strict}causal{where}"
    if ahead <= 0:
        return (
            f"reads its own {noun}{where}"
            if ahead == 0
            else f"the newest tap{where} is only {counted(-ahead, noun)} behind"
        )
    reads = f"reads {counted(ahead, noun)} ahead"
    if question.budget + question.shared_budget > 0:
        return f"{reads}{where}, {'within' if answer.holds else 'over'} its budget"
    return f"not causal{where}, {reads}"
