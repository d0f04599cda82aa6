"""Runs a model under the recorder, again if the first run shows that it was set up wrongly."""

import random
from dataclasses import dataclass, replace

import torch

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.harness.inputs import other_layout
from rfcli.frontends.pytorch.harness.outputs import closed_parts, named_tensors
from rfcli.frontends.pytorch.harness.places import BUILT_AT, call_user, place_of
from rfcli.frontends.pytorch.harness.runner import ModelRaised, quietly
from rfcli.frontends.pytorch.harness.state import borrowed, numpy_draws
from rfcli.frontends.pytorch.harness.subject import Subject
from rfcli.frontends.pytorch.trace.feeding import WrongInputs
from rfcli.frontends.pytorch.trace.flow.drafts import Operation
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.intercept import intercepted
from rfcli.frontends.pytorch.trace.recorder import Recorder, RuleCrashed
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.statistics import MOMENTS


@dataclass(frozen=True)
class Recording:
    subject: Subject
    """With the inputs that worked."""
    recorder: Recorder
    results: dict[str, tuple[Shadow, Operation]]
    """By output."""
    draws_in_python: bool
    """It drew from `random` or numpy, whose numbers cannot be followed."""


def record(subject: Subject, settings: Settings, *, follows_rows: bool = False) -> Recording:
    lessons = settings.lessons
    try:
        first = _run(subject, settings, follows_rows)
        ledger, strangers = first.recorder.ledger, first.recorder.unseen.strangers
        news = ledger.updated - lessons.updated_buffers
        lessons.updated_buffers |= news
        lessons.strangers |= strangers
        if not (strangers or news & ledger.relied_on or (news and settings.training and _has_moments(first))):
            return first
        with quietly():
            return _run(first.subject, settings, follows_rows)
    except WrongInputs as wrong:
        return record(replace(subject, inputs=wrong.inputs), settings, follows_rows=follows_rows)
    except RuleCrashed as crash:
        raise RuntimeError(f"while tracing {subject.name}") from crash.__cause__


def _has_moments(recording: Recording) -> bool:
    """Whether the model has taken a mean or a variance. Then it matters which modules keep running statistics."""
    return any(operation.name in MOMENTS for operation in recording.recorder.operations)


def _run(subject: Subject, settings: Settings, follows_rows: bool) -> Recording:
    with borrowed(subject.model, training=settings.training, seed=settings.seed) as protect:
        recorder = Recorder(subject, settings, protect, follows_rows=follows_rows)
        tensors, before = recorder.feed.tensors(settings.scale), _python_random_state()
        try:
            with intercepted(recorder):
                result = call_user(subject.model, *tensors)
        except RfcliError:
            raise
        except (Exception, SystemExit) as error:
            raise _model_error(subject, recorder, error) from None
        recorder.ledger.note_replaced_buffers()
        for name, part in closed_parts(result).items():
            recorder.give_up("output", f"{name} is a {type(part).__name__}, which cannot be searched for tensors")
        with torch.inference_mode():
            results = {name: recorder.result(tensor) for name, tensor in named_tensors(result).items()}
        subject = replace(subject, inputs=tuple(recorder.feed.inputs))
        return Recording(subject, recorder, results, _python_random_state() != before)


def _python_random_state() -> object:
    return random.getstate(), numpy_draws()


def _model_error(subject: Subject, recorder: Recorder, error: BaseException) -> RfcliError:
    call = recorder.failed_in
    where = f"module {call.path} ({type(call.module).__name__})" if call and call.path else subject.name
    shapes = " and ".join(map(str, subject.inputs))
    what = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}" if str(error).strip() else repr(error)
    message = f"{where} raised {what}\nThe input's shape was {shapes}."
    if subject.guessed_from:
        message += f" That was a guess from {subject.guessed_from}; give the real one with --shape."
    elif len(recorder.drafts.layers) == 1 and isinstance(error, RuntimeError | AssertionError):
        message += f" {other_layout(subject.inputs[0])}".rstrip()
    return ModelRaised(message, place_of(error) or (BUILT_AT.get(call.module) if call else None))
