"""Runs a model under the recorder, again if the first run shows that it was set up wrongly."""

import dis
from dataclasses import dataclass, replace
from types import CodeType

from rfcli.errors import ModelRaised, RfcliError
from rfcli.frontends.pytorch.trace import graph_breaks
from rfcli.frontends.pytorch.trace.branches.conditions import BranchConditions
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.hooks import intercepted
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.foreign import as_lowered
from rfcli.model.inputs import other_layout
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import with_whole_operators
from rfcli.model.outputs import caches, closed_parts, named_tensors
from rfcli.model.places import BUILT_AT, is_rfclis_file, place_of
from rfcli.model.runner import in_its_scenario
from rfcli.model.sandbox import quietly
from rfcli.progress import clear_progress


@dataclass(frozen=True)
class Recording:
    loaded_model: LoadedModel
    """With the inputs that worked."""
    recorder: Recorder
    results: dict[str, tuple[DependencyMap, Operation]]
    """By output."""
    caches: list[str]
    """The parts of its result that are not judged."""


class TraceRaised(ModelRaised):
    """The model raised while it was traced."""

    conditions: BranchConditions
    is_refusal = False
    """It raised on purpose, in answer to a forced truth value."""
    is_literal = True
    """Nothing in the run was forced or pretended."""


def run_traced(
    loaded_model: LoadedModel, settings: Settings, follows_rows: bool, conditions: BranchConditions
) -> Recording:
    """Runs the model, and again if that showed a tensor to be something else than it was taken for."""
    lessons = settings.lessons
    recording = _run(loaded_model, settings, follows_rows, conditions)
    recorder = recording.recorder
    constants, strangers = recorder.constants, recorder.unseen.strangers
    news = constants.updated - lessons.updated_buffers
    lessons.updated_buffers |= news
    lessons.strangers |= strangers
    lessons.read_in_eval |= set() if recorder.is_training else constants.read
    with quietly():
        if strangers or news & constants.relied_on or (news and recorder.statistics.has_met_moments):
            recording = _run(recording.loaded_model, settings, follows_rows, conditions.afresh())
        if recording.recorder.statistics.untracked:
            lessons.plain_moments |= recording.recorder.statistics.untracked
            recording = _run(recording.loaded_model, settings, follows_rows, conditions.afresh())
    if recording.recorder.statistics.untracked:
        raise RfcliError(f"{loaded_model.name} takes other statistics over time in each run")
    return recording


def _run(loaded_model: LoadedModel, settings: Settings, follows_rows: bool, conditions: BranchConditions) -> Recording:
    with in_its_scenario(loaded_model) as sandbox:
        recorder = Recorder(loaded_model, settings, conditions, follows_rows=follows_rows)
        tensors = recorder.feed.tensors(settings.scale, settings.state_dims or {})
        try:
            with intercepted(recorder, sandbox), as_lowered():
                result = loaded_model.run(tensors)
        except RfcliError:
            raise
        except (Exception, SystemExit) as error:
            raise _model_error(loaded_model, recorder, error) from None
        except BaseException as error:
            if not (conditions.is_forced and _raising_code(error)):
                raise
            raise _model_error(loaded_model, recorder, error) from None  # A guard may end training as Ctrl-C would.
        finally:
            clear_progress()
        recorder.constants.note_replaced_buffers()
        recorder.statistics.note_tracked()
        for name, part in closed_parts(result).items():
            graph_breaks.give_up(
                recorder, "output", f"{name} is a {type(part).__name__}, which cannot be searched for tensors"
            )
        with with_whole_operators():
            results = {
                name: graph_breaks.returned(recorder, name, tensor) for name, tensor in named_tensors(result).items()
            }
        loaded_model = replace(loaded_model, inputs=tuple(recorder.feed.inputs))
        return Recording(loaded_model, recorder, results, caches(result))


def _model_error(loaded_model: LoadedModel, recorder: Recorder, error: BaseException) -> TraceRaised:
    call = recorder.failed_in
    where = f"module {call.path} ({type(call.module).__name__})" if call and call.path else loaded_model.name
    shapes = " and ".join(map(str, loaded_model.inputs))
    what = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}" if str(error).strip() else repr(error)
    message = f"{where} raised {what}\nThe input's shape was {shapes}."
    if loaded_model.guessed_from:
        message += f" That was a guess from {loaded_model.guessed_from}; give the real one with --shape."
    elif (
        loaded_model.layout_is_guessed
        and len(recorder.pending.layers) == 1
        and isinstance(error, RuntimeError | AssertionError)
    ):
        message += f" {other_layout(loaded_model.inputs[0])}".rstrip()
    raised = TraceRaised(message, place_of(error) or (BUILT_AT.get(call.module) if call else None))
    raised.conditions, raised.is_refusal = recorder.conditions, _is_refusal(recorder, error)
    raised.is_literal = not (recorder.conditions.is_invented or recorder.conditions.last or recorder.has_stood_in)
    return raised


def _is_refusal(recorder: Recorder, error: BaseException) -> bool:
    """Whether the error is a `raise`, an `assert` or an exit that follows straight from an answer."""
    code = _raising_code(error)
    asked_here = any(code is asking_code for site in recorder.conditions.asked for asking_code, _ in site)
    at_once = recorder.conditions.last is not None and recorder.conditions.last[1] == len(recorder.operations)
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
