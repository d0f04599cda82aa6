"""Runs a model until one run has the result of every path that the input could make it take.

A run may show that the trace was set up wrongly: a buffer is no constant, an input has the wrong type, or a branch that
was forced changes the result. Whatever finds that out notes it in the `Lessons` and raises `Retrace`. `record` is the
one loop that then starts over.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.branches.conditions import Answers, BranchConditions, EndlessLoop, Forcing
from rfcli.frontends.pytorch.trace.branches.paths import BranchPath, common_path
from rfcli.frontends.pytorch.trace.recorder import Following
from rfcli.frontends.pytorch.trace.recording import Recording, TraceRaised, run_traced
from rfcli.frontends.pytorch.trace.rule_results import RuleCrashed
from rfcli.frontends.pytorch.trace.settings import Reason, Retrace, Settings
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import has_compiler
from rfcli.model.places import Site
from rfcli.model.sandbox import Stopped, quietly

_MOST_ATTEMPTS = 50
"""After so many attempts nothing is forced any more, so every branch is a graph break."""


def record(loaded_model: LoadedModel, settings: Settings, following: Following | None = None) -> Recording:
    """Returns a recording that holds for every path, or one in which the branches that matter are graph breaks."""
    search, is_quiet, attempt = _Search(loaded_model, settings, following), False, 0
    while True:
        attempt += 1
        try:
            with quietly() if is_quiet else nullcontext():
                return search.recording()
        except Retrace as retrace:
            search = search.after(retrace, is_out_of_attempts=attempt >= _MOST_ATTEMPTS)
            # The user sees what the model prints in its first run with the right inputs.
            is_quiet = is_quiet or retrace.reason is not Reason.WRONG_INPUTS
        except RuleCrashed as crash:
            raise RuntimeError(f"while tracing {loaded_model.name}") from crash.__cause__


@dataclass
class _Search:
    """One attempt at running every path."""

    loaded_model: LoadedModel
    settings: Settings
    following: Following | None
    repeated: list[tuple[Reason, Forcing]] = field(default_factory=list)
    """The runs that have been repeated, each with why. A second repetition for that reason would show nothing more."""
    makes_unseen_tensors: bool = False
    """A repeated run has met new tensors that no operator made, so they are results, and no constants."""

    def after(self, retrace: Retrace, *, is_out_of_attempts: bool) -> "_Search":
        """Returns the next attempt."""
        is_literal = self.settings.literal or retrace.reason is Reason.CANNOT_FORCE or is_out_of_attempts
        # With other paths or other variable buffers, a run that was repeated may show something new.
        is_changed = retrace.reason in (Reason.BRANCH_MATTERS, Reason.BUFFER_UPDATED)
        return replace(
            self,
            loaded_model=replace(self.loaded_model, inputs=retrace.inputs) if retrace.inputs else self.loaded_model,
            settings=replace(self.settings, literal=is_literal),
            repeated=[] if is_changed or is_literal != self.settings.literal else self.repeated,
        )

    def recording(self) -> Recording:
        if self.settings.literal:
            return self._run(BranchConditions(Forcing(), ()))
        lessons, training = self.settings.lessons, self.loaded_model.scenario.training
        known = {**lessons.harmless[training], **self.settings.answers}
        found = common_path(self._first_path(known), known, self._other_path)
        sites_that_matter = self._sites_that_count_rows(found, known) if isinstance(found, BranchPath) else found
        if isinstance(found, BranchPath) and found.result and not sites_that_matter:
            lessons.harmless[training] |= found.answers
            return found.result
        if sites_that_matter <= lessons.distrusted:
            raise Retrace(Reason.CANNOT_FORCE)
        lessons.distrusted |= sites_that_matter
        raise Retrace(Reason.BRANCH_MATTERS)

    def _first_path(self, known: Answers) -> BranchPath[Recording]:
        try:
            return _as_a_path(self._run(BranchConditions(Forcing(known), self.settings.lessons.distrusted)))
        except TraceRaised as error:
            if error.is_literal or self.settings.answers:
                raise
            if not (error.conditions.is_invented and error.is_refusal):
                raise Retrace(Reason.CANNOT_FORCE) from None
            return BranchPath(error.conditions.asked, None, is_refusal=True)

    def _other_path(self, forcing: Forcing) -> BranchPath[Recording]:
        conditions = BranchConditions(forcing, self.settings.lessons.distrusted)
        try:
            with quietly():
                return _as_a_path(self._run(conditions))
        except TraceRaised as error:
            return BranchPath(error.conditions.asked, None, error.is_refusal)
        except (RfcliError, EndlessLoop):
            return BranchPath(conditions.asked, None)
        except Stopped as stop:
            if conditions.last_forced is not None:
                place = f" ({stop.place})" if stop.place else ""
                self.settings.lessons.stopped[conditions.last_forced] = stop.action + place
            return BranchPath(conditions.asked, None)

    def _sites_that_count_rows(self, path: BranchPath[Recording], known: Answers) -> set[Site]:
        """Returns the sites of the routing whose result may depend on how many rows an expert gets."""
        assert path.result is not None
        training = self.loaded_model.scenario.training
        routing, checked = path.result.recorder.routing, self.settings.lessons.ignores_counts
        sites = routing.unaccounted([dep_map for dep_map, _ in path.result.results.values()])
        sites |= routing.asked_about_other_rows & path.skips_at
        if sites or not routing.counted_at or training in checked:
            return sites
        with_its_inputs = replace(self, loaded_model=path.result.loaded_model)
        for parity in (0, 1):
            few = with_its_inputs._other_path(Forcing({**known, **path.answers}, few=parity))
            # With one row, `squeeze()` gives a plain number, and the run tells nothing.
            if few.result and few.result.recorder.pending.graph_break is None and _sizeless(few) != _sizeless(path):
                sites = routing.counted_at
                break
        checked.add(training)
        return sites

    def _run(self, conditions: BranchConditions) -> Recording:
        """Runs the model once, and raises `Retrace` if that run cannot be trusted."""
        # A model that first imports the compiler as it runs has not been kept from using it.
        had_compiler = has_compiler()
        try:
            recording = run_traced(self.loaded_model, self.settings, self.following, conditions)
        except TraceRaised:
            if has_compiler() == had_compiler:
                raise
            raise Retrace(Reason.COMPILED) from None
        if has_compiler() != had_compiler:
            raise Retrace(Reason.COMPILED)
        if reason := self._learn_from(recording, conditions.forcing):
            self.repeated.append((reason, conditions.forcing))
            raise Retrace(reason, recording.loaded_model.inputs)
        return recording

    def _learn_from(self, recording: Recording, forcing: Forcing) -> Reason | None:
        """Adds to the lessons, and returns why the run has to be repeated with them, if it has to."""
        lessons, recorder = self.settings.lessons, recording.recorder
        updated = recorder.constants.updated - lessons.updated_buffers
        lessons.updated_buffers |= updated
        lessons.unseen_storages |= recorder.unseen.storages
        if not recorder.is_training:
            lessons.read_in_eval |= recorder.constants.read

        if recorder.unseen.storages:
            self.makes_unseen_tensors |= (Reason.UNSEEN_TENSOR, forcing) in self.repeated
            if not self.makes_unseen_tensors:
                return Reason.UNSEEN_TENSOR
        if updated & recorder.constants.relied_on or (updated and recorder.statistics.has_met_moments):
            return Reason.BUFFER_UPDATED
        if recorder.statistics.untracked:
            if (Reason.NO_NORM, forcing) in self.repeated:
                raise RfcliError(f"{self.loaded_model.name} takes other statistics over time in each run")
            lessons.plain_moments |= recorder.statistics.untracked
            return Reason.NO_NORM
        return None


def _sizeless(path: BranchPath[Recording]) -> dict[str, int]:
    return {name: fingerprint.sizeless for name, fingerprint in path.outputs.items()}


def _as_a_path(recording: Recording) -> BranchPath[Recording]:
    recorder = recording.recorder
    return BranchPath(
        recorder.conditions.asked, recording, outputs=recorder.returned, routed=recorder.routing.orders.work_done
    )
