"""What the tracer tracks for each tensor, and the step that updates each of those things after an operator has run.

| Tracked | Says | Its rules |
|---|---|---|
| spectra | which frequency bin an element is | `spectra.py` |
| dependency maps | which positions an element depends on | `ops/` |
| routing labels | which routed row an element belongs to | `moe_routing/` |
| constants | which elements no input and no weight can change | `constants/parts.py` |
| fingerprints | which operators and arguments made a tensor | `branches/fingerprints.py` |
| separators | that the separators among some tokens lie at known places | `separators.py` |
| bounds | the range that an element's value lies in | `constants/bounds.py` |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from rfcli.frontends.pytorch.trace import graph_breaks, separators
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint
from rfcli.frontends.pytorch.trace.constants import ConstantPart
from rfcli.frontends.pytorch.trace.constants.bounds import Bounds, bounds_of_result, out_of_bounds
from rfcli.frontends.pytorch.trace.constants.propagation import VARIABLE, Origin
from rfcli.frontends.pytorch.trace.flow.layer_plan import is_a_piece
from rfcli.frontends.pytorch.trace.ops import OperatorCall, OperatorRule
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.rule_results import apply
from rfcli.model.operators import SHAPE_ONLY, Invocation


@dataclass(slots=True)
class Arguments:
    """What an operator's tensor arguments carry."""

    traced: list[torch.Tensor]
    """Those that depend on the input."""
    have_spectra: bool
    have_routed_rows: bool

    @classmethod
    def of(cls, recorder: Recorder, invoked: Invocation) -> "Arguments":
        inputs, orders = invoked.inputs, recorder.routing.orders
        return cls(
            traced=list(filter(recorder.depends_on_input, inputs)),
            have_spectra=recorder.spectra.is_among(inputs),
            have_routed_rows=bool(orders.all) and any(map(orders.has, inputs)),
        )

    @property
    def have_labels(self) -> bool:
        return self.have_spectra or self.have_routed_rows


@dataclass(slots=True)
class TrackedCall:
    """One operator call, with what the rules have worked out from its arguments before it could overwrite them."""

    invoked: Invocation
    rule: OperatorRule | None
    sources: list[torch.Tensor]
    """The arguments that depend on the input, and whose values are read."""
    has_spectra: bool
    is_routed: bool
    fingerprint: Fingerprint
    constant_part: ConstantPart | None
    """What is constant in the first result."""
    bounds: Bounds | None
    origin_of_arguments: Origin
    results: Sequence[torch.Tensor] = ()
    changed: Sequence[torch.Tensor] = ()
    """The tensors that the call has written to or made."""
    call: OperatorCall | None = None
    """The call as the rules for dependency maps see it; None if those have nothing to do."""

    @classmethod
    def before_running(
        cls,
        recorder: Recorder,
        invoked: Invocation,
        arguments: Arguments,
        rule: OperatorRule | None,
        fingerprint: Fingerprint,
        *,
        is_routed: bool,
    ) -> "TrackedCall":
        constants, reads_values = recorder.constants, invoked.name not in SHAPE_ONLY
        return cls(
            invoked,
            rule,
            sources=arguments.traced if reads_values else [],
            has_spectra=arguments.have_spectra,
            is_routed=is_routed,
            fingerprint=fingerprint,
            constant_part=constants.part_of_result(invoked) or out_of_bounds(constants, invoked),
            bounds=None if is_routed else bounds_of_result(constants, invoked),
            origin_of_arguments=constants.joint_origin(invoked, invoked.inputs if reads_values else []),
        )


def _track_spectra(recorder: Recorder, tracked: TrackedCall) -> None:
    if tracked.call and tracked.has_spectra:
        recorder.spectra.follow(tracked.call, tracked.invoked.name, tracked.rule)


def _track_routing_labels(recorder: Recorder, tracked: TrackedCall) -> None:
    if tracked.call and tracked.is_routed:
        _note_weights(recorder, tracked.call, tracked)
        recorder.routing.apply(tracked.call, tracked.invoked, tracked.rule)


def _track_dependency_maps(recorder: Recorder, tracked: TrackedCall) -> None:
    call, invoked = tracked.call, tracked.invoked
    if call is None or tracked.is_routed or not any(map(recorder.dep_maps.has, invoked.inputs)):
        return
    _note_weights(recorder, call, tracked)
    operation, first = call.operation, invoked.inputs[0]
    if operation.weighted and recorder.time is not None and (dep_map := recorder.dep_maps.known(first)):
        operation.on_a_piece = is_a_piece(dep_map, recorder.time, recorder.pending)
    if recorder.is_training:
        as_in_eval = recorder.statistics.without(invoked, call, recorder.dep_map_of(first, operation))
        if as_in_eval is None:
            return
        call = replace(call, _args=as_in_eval)
    apply(call, tracked.rule)
    if any(is_numpy_memory(tensor) and recorder.constants.origin(tensor) == Origin() for tensor in invoked.written):
        graph_breaks.graph_break(recorder, "numpy", invoked.written)


def _note_weights(recorder: Recorder, call: OperatorCall, tracked: TrackedCall) -> None:
    """Notes the parameters that the call uses, and whether it got a possible mask that holds no values."""
    operation, origin, constants = call.operation, tracked.origin_of_arguments, recorder.constants
    if origin.parameters:
        used = origin.parameters
        if origin.is_separate:  # The weights that another signal has passed belong to its layers, which have no rows.
            others = (given for given in tracked.invoked.inputs if not constants.origin(given).is_separate)
            used &= constants.parameters_in(others)
        operation.weighted, operation.params = True, constants.first_use(used)
    operation.unreadable = origin.unreadable and any(
        constants.origin(given).unreadable and given.numel() > 1 for given in tracked.invoked.inputs
    )


def _track_constants(recorder: Recorder, tracked: TrackedCall) -> None:
    origin, results = tracked.origin_of_arguments, tracked.results
    if tracked.sources:
        origin = Origin(True, is_incidental=True) if origin.is_incidental else VARIABLE
    first = results[0] if results else None
    recorder.constants.record(origin, tracked.changed, first, tracked.constant_part)


def _track_fingerprints(recorder: Recorder, tracked: TrackedCall) -> None:
    recorder.fingerprints.note(tracked.fingerprint, tracked.changed)


def _track_blank_tensors(recorder: Recorder, tracked: TrackedCall) -> None:
    recorder.unseen.made(tracked.invoked.name, tracked.invoked.result)


def _track_bounds(recorder: Recorder, tracked: TrackedCall) -> None:
    if tracked.bounds:
        recorder.constants.note(tracked.results[-1], tracked.bounds.of(tracked.results[-1]))


def _track_separators(recorder: Recorder, tracked: TrackedCall) -> None:
    if tracked.sources and (fact := separators.of_result(recorder.constants, tracked.invoked)):
        recorder.constants.note(tracked.results[0], fact)


def _keep_facts(recorder: Recorder, tracked: TrackedCall) -> None:
    """Keeps what a rule has found out about a result, now that the constant propagation knows that result."""
    for keep in tracked.call.afterwards if tracked.call else ():
        keep()


def _track_routing_counts(recorder: Recorder, tracked: TrackedCall) -> None:
    if tracked.call and tracked.sources and not recorder.settings.literal:
        recorder.routing.tallies.note(tracked.call, tracked.invoked.name, tracked.sources, recorder.fingerprints)


TRACKERS: tuple[Callable[[Recorder, TrackedCall], None], ...] = (
    _track_spectra,
    _track_routing_labels,
    _track_dependency_maps,
    _track_constants,
    _track_fingerprints,
    _track_blank_tensors,
    _track_bounds,
    _track_separators,
    _keep_facts,
    _track_routing_counts,
)
"""In this order: the first three ask which arguments are constant, which an in-place operator is about to change."""


def is_numpy_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.untyped_storage().resizable()
