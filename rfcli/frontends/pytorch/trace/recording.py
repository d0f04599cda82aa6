"""Runs a model once under the recorder."""

import dis
from dataclasses import dataclass, replace
from types import CodeType

from rfcli.errors import ModelRaised, RfcliError
from rfcli.frontends.pytorch.trace import graph_breaks
from rfcli.frontends.pytorch.trace.branches.conditions import BranchConditions
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.hooks import intercepted
from rfcli.frontends.pytorch.trace.recorder import Following, Recorder
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.foreign import as_lowered
from rfcli.model.inputs import other_layout
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import with_whole_operators
from rfcli.model.outputs import caches, named_tensors, opaque_parts
from rfcli.model.places import BUILT_AT, is_rfclis_file, place_of
from rfcli.model.runner import in_its_scenario
from rfcli.progress import clear_progress


@dataclass(frozen=True)
class Recording:
    loaded_model: LoadedModel
    """The model, with its inputs as the run has shown them to be."""
    recorder: Recorder
    results: dict[str, tuple[DependencyMap, Operation]]
    """For each output, its dependency map, and an operation to blame if no other is."""
    caches: list[str]
    """The parts of its result that are not judged."""


class TraceRaised(ModelRaised):
    """The model raised while it was traced."""

    conditions: BranchConditions
    is_refusal = False
    """Whether the model raised on purpose, in a branch that was forced."""
    is_literal = True
    """Whether the run had no forced branch and no forced routing."""


def run_traced(
    loaded_model: LoadedModel, settings: Settings, following: Following | None, conditions: BranchConditions
) -> Recording:
    """Runs the model once under the hooks."""
    with in_its_scenario(loaded_model) as sandbox:
        recorder = Recorder(loaded_model, settings, conditions, following)
        tensors = recorder.inputs.tensors(settings.scale, settings.state_dims or {})
        if recorder.lineage:
            recorder.lineage.note_inputs(tensors, recorder.operation("input", (), locate=False))
        untouched = recorder.fingerprints.of(tensors[0])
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
        for name, part in opaque_parts(result).items():
            graph_breaks.give_up(
                recorder, "output", f"{name} is a {type(part).__name__}, which cannot be searched for tensors"
            )
        # A model may return the swapped tensor beside what it makes of it, unless that was done in place.
        swapped = tensors[0] if loaded_model.swap and recorder.fingerprints.of(tensors[0]) == untouched else None
        outputs = {name: tensor for name, tensor in named_tensors(result).items() if tensor is not swapped}
        with with_whole_operators():
            results = {name: graph_breaks.returned(recorder, name, tensor) for name, tensor in outputs.items()}
        loaded_model = replace(loaded_model, inputs=tuple(recorder.inputs.described))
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
    """Returns the function whose `raise` or `assert` this is; None for any other error, and for one of rfcli's."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    assert trace is not None
    code = trace.tb_frame.f_code
    is_raise = dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return code if is_raise and not is_rfclis_file(code.co_filename) else None
