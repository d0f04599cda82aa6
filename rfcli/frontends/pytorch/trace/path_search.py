"""Runs a model until one run has the result of every path that the input could make it take."""

from dataclasses import replace
from functools import partial

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.branches.conditions import Answers, BranchConditions, EndlessLoop, Forcing
from rfcli.frontends.pytorch.trace.branches.paths import BranchPath, settled
from rfcli.frontends.pytorch.trace.input_maps import WrongInputs
from rfcli.frontends.pytorch.trace.recording import Recording, TraceRaised, run_traced
from rfcli.frontends.pytorch.trace.rule_results import RuleCrashed
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import has_compiler
from rfcli.model.places import Site
from rfcli.model.sandbox import Stopped, quietly


def record(loaded_model: LoadedModel, settings: Settings, *, follows_rows: bool = False) -> Recording:
    had_compiler = has_compiler()
    try:
        try:
            recording = _every_path(loaded_model, settings, follows_rows)
        except TraceRaised:
            if has_compiler() == had_compiler:
                raise
        # A model that first imports the compiler as it runs has not been kept from using it.
        return recording if has_compiler() == had_compiler else _every_path(loaded_model, settings, follows_rows)
    except WrongInputs as wrong:
        return record(replace(loaded_model, inputs=wrong.inputs), settings, follows_rows=follows_rows)
    except RuleCrashed as crash:
        raise RuntimeError(f"while tracing {loaded_model.name}") from crash.__cause__


def _every_path(loaded_model: LoadedModel, settings: Settings, follows_rows: bool) -> Recording:
    lessons = settings.lessons
    known = {**lessons.harmless[loaded_model.scenario.training], **settings.answers}
    try:
        first = _as_a_path(
            run_traced(loaded_model, settings, follows_rows, BranchConditions(Forcing(known), lessons.distrusted))
        )
    except TraceRaised as error:
        if error.is_literal or settings.answers:
            raise
        if not (error.conditions.is_invented and error.is_refusal):
            return _literally(loaded_model, settings, follows_rows)
        first = BranchPath(error.conditions.asked, None, is_refusal=True)
    found = settled(first, known, partial(_other_path, loaded_model, settings, follows_rows))
    matter = _counted_at(found, known, settings, follows_rows) if isinstance(found, BranchPath) else found
    if isinstance(found, BranchPath) and found.result and not matter:
        lessons.harmless[loaded_model.scenario.training] |= found.answers
        return found.result
    if matter <= lessons.distrusted:
        return _literally(loaded_model, settings, follows_rows)
    lessons.distrusted |= matter
    with quietly():
        return _every_path(loaded_model, settings, follows_rows)


def _other_path(
    loaded_model: LoadedModel, settings: Settings, follows_rows: bool, forcing: Forcing
) -> BranchPath[Recording]:
    conditions = BranchConditions(forcing, settings.lessons.distrusted)
    try:
        with quietly():
            return _as_a_path(run_traced(loaded_model, settings, follows_rows, conditions))
    except TraceRaised as error:
        return BranchPath(error.conditions.asked, None, error.is_refusal)
    except (RfcliError, EndlessLoop):
        return BranchPath(conditions.asked, None)
    except Stopped as stop:
        if conditions.last_forced is not None:
            settings.lessons.stopped[conditions.last_forced] = stop.action + f" ({stop.place})" * bool(stop.place)
        return BranchPath(conditions.asked, None)


def _counted_at(path: BranchPath[Recording], known: Answers, settings: Settings, follows_rows: bool) -> set[Site]:
    """Gives the sites of the routing whose result may depend on how many rows there are."""
    assert path.result is not None
    training = path.result.loaded_model.scenario.training
    routing, checked = path.result.recorder.routing, settings.lessons.ignores_counts
    matter = routing.unaccounted([dep_map for dep_map, _ in path.result.results.values()])
    matter |= routing.asked_about_other_rows & path.skips_at
    if matter or not routing.counted_at or training in checked:
        return matter
    checked.add(training)
    for parity in (0, 1):
        forcing = Forcing({**known, **path.answers}, few=parity)
        few = _other_path(path.result.loaded_model, settings, follows_rows, forcing)
        # With one row, `squeeze()` gives a plain number, and the run tells nothing.
        if few.result and few.result.recorder.pending.graph_break is None and _sizeless(few) != _sizeless(path):
            return routing.counted_at
    return set()


def _sizeless(path: BranchPath[Recording]) -> dict[str, int]:
    return {name: fingerprint.sizeless for name, fingerprint in path.outputs.items()}


def _literally(loaded_model: LoadedModel, settings: Settings, follows_rows: bool) -> Recording:
    with quietly():
        return run_traced(loaded_model, replace(settings, literal=True), follows_rows, BranchConditions(Forcing(), ()))


def _as_a_path(recording: Recording) -> BranchPath[Recording]:
    recorder = recording.recorder
    return BranchPath(
        recorder.conditions.asked, recording, outputs=recorder.returned, routed=recorder.routing.orders.work_done
    )
