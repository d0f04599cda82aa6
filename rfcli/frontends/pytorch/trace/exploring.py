"""Runs a model as often as it takes to find one run that stands for every way that it could go."""

from dataclasses import replace
from functools import partial

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.applying import RuleCrashed
from rfcli.frontends.pytorch.trace.branches.questions import Answers, EndlessLoop, Forcing, Questions
from rfcli.frontends.pytorch.trace.branches.ways import Way, settled
from rfcli.frontends.pytorch.trace.feeding import WrongInputs
from rfcli.frontends.pytorch.trace.running import Recording, TraceRaised, run_traced
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.operators import has_compiler
from rfcli.model.places import Site
from rfcli.model.sandbox import Stopped, quietly
from rfcli.model.subject import Subject


def record(subject: Subject, settings: Settings, *, follows_rows: bool = False) -> Recording:
    had_compiler = has_compiler()
    try:
        try:
            recording = _every_way(subject, settings, follows_rows)
        except TraceRaised:
            if has_compiler() == had_compiler:
                raise
        # A model that first imports the compiler as it runs has not been kept from using it.
        return recording if has_compiler() == had_compiler else _every_way(subject, settings, follows_rows)
    except WrongInputs as wrong:
        return record(replace(subject, inputs=wrong.inputs), settings, follows_rows=follows_rows)
    except RuleCrashed as crash:
        raise RuntimeError(f"while tracing {subject.name}") from crash.__cause__


def _every_way(subject: Subject, settings: Settings, follows_rows: bool) -> Recording:
    lessons = settings.lessons
    known = {**lessons.harmless[subject.scenario.training], **settings.answers}
    try:
        first = _as_a_way(run_traced(subject, settings, follows_rows, Questions(Forcing(known), lessons.distrusted)))
    except TraceRaised as error:
        if error.is_literal or settings.answers:
            raise
        if not (error.questions.is_invented and error.is_refusal):
            return _literally(subject, settings, follows_rows)
        first = Way(error.questions.asked, None, is_refusal=True)
    found = settled(first, known, partial(_other_way, subject, settings, follows_rows))
    matter = _counted_at(found, known, settings, follows_rows) if isinstance(found, Way) else found
    if isinstance(found, Way) and found.result and not matter:
        lessons.harmless[subject.scenario.training] |= found.answers
        return found.result
    if matter <= lessons.distrusted:
        return _literally(subject, settings, follows_rows)
    lessons.distrusted |= matter
    with quietly():
        return _every_way(subject, settings, follows_rows)


def _other_way(subject: Subject, settings: Settings, follows_rows: bool, forcing: Forcing) -> Way[Recording]:
    questions = Questions(forcing, settings.lessons.distrusted)
    try:
        with quietly():
            return _as_a_way(run_traced(subject, settings, follows_rows, questions))
    except TraceRaised as error:
        return Way(error.questions.asked, None, error.is_refusal)
    except (RfcliError, EndlessLoop):
        return Way(questions.asked, None)
    except Stopped as stop:
        if questions.last_forced is not None:
            settings.lessons.stopped[questions.last_forced] = stop.action + f" ({stop.place})" * bool(stop.place)
        return Way(questions.asked, None)


def _counted_at(way: Way[Recording], known: Answers, settings: Settings, follows_rows: bool) -> set[Site]:
    """Gives the sites of the routing whose result may depend on how many rows there are."""
    assert way.result is not None
    training = way.result.subject.scenario.training
    routing, checked = way.result.recorder.routing, settings.lessons.ignores_counts
    matter = routing.unaccounted([shadow for shadow, _ in way.result.results.values()])
    matter |= routing.asked_about_other_rows & way.skips_at
    if matter or not routing.counted_at or training in checked:
        return matter
    checked.add(training)
    for parity in (0, 1):
        forcing = Forcing({**known, **way.answers}, few=parity)
        few = _other_way(way.result.subject, settings, follows_rows, forcing)
        # With one row, `squeeze()` gives a plain number, and the run tells nothing.
        if few.result and few.result.recorder.drafts.escape is None and _sizeless(few) != _sizeless(way):
            return routing.counted_at
    return set()


def _sizeless(way: Way[Recording]) -> dict[str, int]:
    return {name: fingerprint.sizeless for name, fingerprint in way.outputs.items()}


def _literally(subject: Subject, settings: Settings, follows_rows: bool) -> Recording:
    with quietly():
        return run_traced(subject, replace(settings, literal=True), follows_rows, Questions(Forcing(), ()))


def _as_a_way(recording: Recording) -> Way[Recording]:
    recorder = recording.recorder
    return Way(recorder.questions.asked, recording, outputs=recorder.returned, routed=recorder.routing.orders.work_done)
