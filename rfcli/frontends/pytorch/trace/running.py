"""Runs a model under the recorder, again if the first run shows that it was set up wrongly."""

import dis
from dataclasses import dataclass, replace
from types import CodeType

from rfcli.errors import ModelRaised, RfcliError
from rfcli.frontends.pytorch.trace import exits
from rfcli.frontends.pytorch.trace.branches.questions import Questions
from rfcli.frontends.pytorch.trace.flow.drafts import Operation
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.intercept import intercepted
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.foreign import as_twin
from rfcli.model.inputs import other_layout
from rfcli.model.operators import with_whole_operators
from rfcli.model.outputs import caches, closed_parts, named_tensors
from rfcli.model.places import BUILT_AT, is_rfclis_file, place_of
from rfcli.model.runner import in_its_scenario
from rfcli.model.sandbox import quietly
from rfcli.model.subject import Subject
from rfcli.progress import clear_progress


@dataclass(frozen=True)
class Recording:
    subject: Subject
    """With the inputs that worked."""
    recorder: Recorder
    results: dict[str, tuple[Shadow, Operation]]
    """By output."""
    caches: list[str]
    """The parts of its result that are not judged."""


class TraceRaised(ModelRaised):
    """The model raised while it was traced."""

    questions: Questions
    is_refusal = False
    """It raised on purpose, in answer to a forced truth value."""
    is_literal = True
    """Nothing in the run was forced or pretended."""


def run_traced(subject: Subject, settings: Settings, follows_rows: bool, questions: Questions) -> Recording:
    """Runs the model, and again if that showed a tensor to be something else than it was taken for."""
    lessons = settings.lessons
    recording = _run(subject, settings, follows_rows, questions)
    recorder = recording.recorder
    ledger, strangers = recorder.ledger, recorder.unseen.strangers
    news = ledger.updated - lessons.updated_buffers
    lessons.updated_buffers |= news
    lessons.strangers |= strangers
    lessons.read_in_eval |= set() if recorder.is_training else ledger.read
    with quietly():
        if strangers or news & ledger.relied_on or (news and recorder.statistics.has_met_moments):
            recording = _run(recording.subject, settings, follows_rows, questions.afresh())
        if recording.recorder.statistics.untracked:
            lessons.plain_moments |= recording.recorder.statistics.untracked
            recording = _run(recording.subject, settings, follows_rows, questions.afresh())
    if recording.recorder.statistics.untracked:
        raise RfcliError(f"{subject.name} takes other statistics over time in each run")
    return recording


def _run(subject: Subject, settings: Settings, follows_rows: bool, questions: Questions) -> Recording:
    with in_its_scenario(subject) as sandbox:
        recorder = Recorder(subject, settings, questions, follows_rows=follows_rows)
        tensors = recorder.feed.tensors(settings.scale, settings.state_dims or {})
        try:
            with intercepted(recorder, sandbox), as_twin():
                result = subject.run(tensors)
        except RfcliError:
            raise
        except (Exception, SystemExit) as error:
            raise _model_error(subject, recorder, error) from None
        except BaseException as error:
            if not (questions.is_forced and _raising_code(error)):
                raise
            raise _model_error(subject, recorder, error) from None  # A guard may end training as Ctrl-C would.
        finally:
            clear_progress()
        recorder.ledger.note_replaced_buffers()
        recorder.statistics.note_tracked()
        for name, part in closed_parts(result).items():
            exits.give_up(
                recorder, "output", f"{name} is a {type(part).__name__}, which cannot be searched for tensors"
            )
        with with_whole_operators():
            results = {name: exits.returned(recorder, name, tensor) for name, tensor in named_tensors(result).items()}
        subject = replace(subject, inputs=tuple(recorder.feed.inputs))
        return Recording(subject, recorder, results, caches(result))


def _model_error(subject: Subject, recorder: Recorder, error: BaseException) -> TraceRaised:
    call = recorder.failed_in
    where = f"module {call.path} ({type(call.module).__name__})" if call and call.path else subject.name
    shapes = " and ".join(map(str, subject.inputs))
    what = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}" if str(error).strip() else repr(error)
    message = f"{where} raised {what}\nThe input's shape was {shapes}."
    if subject.guessed_from:
        message += f" That was a guess from {subject.guessed_from}; give the real one with --shape."
    elif (
        subject.layout_is_guessed
        and len(recorder.drafts.layers) == 1
        and isinstance(error, RuntimeError | AssertionError)
    ):
        message += f" {other_layout(subject.inputs[0])}".rstrip()
    raised = TraceRaised(message, place_of(error) or (BUILT_AT.get(call.module) if call else None))
    raised.questions, raised.is_refusal = recorder.questions, _is_refusal(recorder, error)
    raised.is_literal = not (recorder.questions.is_invented or recorder.questions.last or recorder.has_stood_in)
    return raised


def _is_refusal(recorder: Recorder, error: BaseException) -> bool:
    """Whether the error is a `raise`, an `assert` or an exit that follows straight from an answer."""
    code = _raising_code(error)
    asked_here = any(code is asking_code for site in recorder.questions.asked for asking_code, _ in site)
    at_once = recorder.questions.last is not None and recorder.questions.last[1] == len(recorder.operations)
    return isinstance(error, SystemExit) or (code is not None and (asked_here or at_once))


def _raising_code(error: BaseException) -> CodeType | None:
    """Gives the function whose `raise` or `assert` this is; None for any other error, and for one of rfcli's."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    assert trace is not None
    code = trace.tb_frame.f_code
    is_raise = dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return code if is_raise and not is_rfclis_file(code.co_filename) else None
