"""The tracer's dispatch: every operator that a running model calls passes through `follow_operator`.

An operator is answered without running, split into simpler ones, or run whole. For one that runs whole, the rules in
`trackers.py` then work out all that follows for its results.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from rfcli.frontends.pytorch.trace import graph_breaks, separators
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint
from rfcli.frontends.pytorch.trace.constants.propagation import VARIABLE, Origin
from rfcli.frontends.pytorch.trace.custom import apply_custom, custom_rule
from rfcli.frontends.pytorch.trace.moe_routing import PRETENDED
from rfcli.frontends.pytorch.trace.ops import OperatorRule, rule_of
from rfcli.frontends.pytorch.trace.ops.decompositions import REWRITTEN, rewritten
from rfcli.frontends.pytorch.trace.ops.quantized import is_quantized
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.rule_results import apply, as_a_bug
from rfcli.frontends.pytorch.trace.spectra import TRANSFORMS
from rfcli.frontends.pytorch.trace.trackers import TRACKERS, Arguments, TrackedCall, is_numpy_memory
from rfcli.model.operators import SHAPE_ONLY, Invocation, shares, tensors_in
from rfcli.model.places import current_place, current_site
from rfcli.model.process import numpy_draws
from rfcli.network import Role
from rfcli.progress import is_progress_due, show_progress

_GIVE_NO_VALUE = (
    "sym_",
    "is_contiguous",
    "is_same_size",
    "is_pinned",
    "is_set_to",
    "_has_compatible",
    "_assert",
    "q_scale",
    "q_zero_point",
    "qscheme",
)
_CHOOSES_A_FAST_PATH = "_nested_tensor_from_mask_left_aligned"
"""A transformer encoder asks this only to choose its fast path, which it never takes while it is traced."""


def follow_operator(recorder: Recorder, invoked: Invocation, mode: AbstractContextManager[Any]) -> Any:
    """Returns the operator's result, and records what it depends on. `mode` hooks the operators of a decomposition."""
    if recorder.pauses:
        return _run_untraced(recorder, invoked)
    if is_progress_due():
        where, count = recorder.calls[-1].path or "the model", len(recorder.operations)
        show_progress(f"tracing{' in training mode' * recorder.is_training}, at operation {count:,}, in {where}")
    place = recorder.place = current_place()
    lineage, known = recorder.lineage if recorder.composite is None else None, len(recorder.operations)
    if lineage:
        lineage.before(invoked, place, lambda tensor: recorder.dep_map_of(tensor, recorder.operation("operand", ())))
    result = _dispatch(recorder, invoked, mode)
    recorder.place = None
    if invoked.name in TRANSFORMS and not recorder.builder.follows_rows:
        _note_fourier_transform(recorder, invoked, result)
    if lineage and recorder.operations[known:]:
        results, operation = tensors_in([result]) or invoked.written, recorder.operations[-1]
        with as_a_bug():
            lineage.note(invoked.inputs, results, operation, in_place=bool(invoked.written))
    if recorder.time is not None and recorder.composite is None and not recorder.is_foreign:
        recorder.hook_points.note_call(invoked.func, place, () if invoked.written else invoked.inputs)
    return result


def _dispatch(recorder: Recorder, invoked: Invocation, mode: AbstractContextManager[Any]) -> Any:
    _note_arguments(recorder, invoked)
    if "inplace_view" in invoked.tags and invoked.name != "set":
        return invoked.run()
    if invoked.name in graph_breaks.MAY_GIVE_TRUTH and (truth := graph_breaks.truth(recorder, invoked)) is not None:
        return truth
    if separators.is_searched_for(recorder.constants, invoked):
        return _run_as_constant(recorder, invoked)
    arguments = Arguments.of(recorder, invoked)
    rule = _rule_for(invoked, arguments)
    if decomposition := _decomposition(recorder, invoked, arguments, rule):
        return _run_decomposed(recorder, invoked, decomposition, mode)
    if invoked.is_view and not arguments.have_labels and (views := _views_made(invoked)):
        # All that is kept by storage holds for a view as it is. Without a rule, so does the dependency map.
        if rule and arguments.traced:
            with as_a_bug():
                apply(recorder.call_of(invoked, views), rule)
        return invoked.result
    return _run_whole(recorder, invoked, arguments, rule)


def _run_untraced(recorder: Recorder, invoked: Invocation) -> Any:
    """Runs an operator while tracing is paused, as it is inside a module that has a user's rule."""
    fingerprint, result = recorder.fingerprints.of_call(invoked), invoked.run()
    recorder.fingerprints.note(fingerprint, invoked.changed(tensors_in([result])))
    recorder.unseen.forget(invoked.inputs)
    recorder.constants.record(VARIABLE, invoked.written)
    return result


def _run_as_constant(recorder: Recorder, invoked: Invocation) -> Any:
    """Runs an operator whose result is the same for every input, though its arguments are not."""
    result = _run_untraced(recorder, invoked)
    recorder.constants.mark(result, Origin())
    return result


def _note_arguments(recorder: Recorder, invoked: Invocation) -> None:
    """Notes what an operator shows of its arguments: a new literal, a tensor of unknown origin, or tokens."""
    name, inputs = invoked.name, invoked.inputs
    if name == "lift_fresh" and not recorder.constants.knows(inputs[0]):  # The numbers of torch.tensor(), or of numpy.
        is_drawn = is_numpy_memory(inputs[0]) and numpy_draws() != recorder.first_numpy_draws
        recorder.constants.mark(inputs[0], Origin(is_drawn))
        recorder.fingerprints.name_by_value(inputs[0])
    read = [] if name in SHAPE_ONLY else inputs
    graph_breaks.note_read(recorder, read, values=not invoked.is_view or invoked.has_decomposition)
    if name == "embedding":
        recorder.inputs.looked_up(invoked.named["indices"], len(invoked.named["weight"]))


def _rule_for(invoked: Invocation, arguments: Arguments) -> OperatorRule | None:
    if custom := custom_rule(invoked.func):
        return OperatorRule(lambda call: apply_custom(call, custom(*invoked.args, **invoked.kwargs)))
    rule = rule_of(invoked)
    if rule and rule.only_if and (arguments.have_labels or not rule.only_if(invoked)):
        return None
    return rule


def _decomposition(
    recorder: Recorder, invoked: Invocation, arguments: Arguments, rule: OperatorRule | None
) -> Callable[[], Any] | None:
    """Returns a function that runs the operator as simpler ones, if the tracer needs those."""
    if invoked.name in REWRITTEN and not custom_rule(invoked.func):
        rewrite = rewritten(invoked, recorder.constants, partial(_may_select_by, recorder))
        if rewrite:
            return rewrite
    if rule is None and is_quantized(invoked):
        return recorder.float_forms.of(invoked)
    # No constant comes through a recurrence, so one on an input that is not followed runs whole too.
    if not invoked.has_decomposition or (rule and Role.of(rule.type or "") is Role.RECURRENCE):
        return None
    if invoked.name == "_pad_packed_sequence":  # Its parts write the lengths straight to memory.
        return None
    is_needed = (
        rule is None if arguments.traced or arguments.have_spectra else recorder.constants.needs_decomposition(invoked)
    )
    return invoked.run_decomposed if is_needed else None


def _may_select_by(recorder: Recorder, mask: torch.Tensor) -> bool:
    """Whether indexing by this mask may be followed as a routing of rows."""
    is_allowed = recorder.dep_maps.has(mask) and not recorder.settings.literal
    return is_allowed and current_site() not in recorder.conditions.distrusted


def _run_decomposed(
    recorder: Recorder, invoked: Invocation, decomposition: Callable[[], Any], mode: AbstractContextManager[Any]
) -> Any:
    """Runs an operator as simpler ones. Unless rows are routed, its fingerprint is the one that it has whole."""
    fingerprints, orders = recorder.fingerprints, recorder.routing.orders
    whole = None if any(map(orders.has, invoked.inputs)) else fingerprints.of_call(invoked)
    draws, work_done = fingerprints.draws, orders.work_done
    outer, recorder.composite = recorder.composite, recorder.composite or invoked.name
    try:
        with mode:
            result = decomposition()
    finally:
        recorder.composite = outer
    if whole and orders.work_done == work_done and not any(map(orders.has, results := tensors_in([result]))):
        fingerprints.note(whole, invoked.changed(results))
        fingerprints.draws = draws
    return result


def _views_made(invoked: Invocation) -> list[torch.Tensor]:
    """Runs an operator that may make views, and returns them; none if it has made a copy, as `reshape` may."""
    results = tensors_in([invoked.result])
    return results if all(shares(result, invoked.inputs[0]) for result in results) else []


def _run_whole(recorder: Recorder, invoked: Invocation, arguments: Arguments, rule: OperatorRule | None) -> Any:
    """Runs an operator as it is, and lets each tracker note what follows for its results."""
    name, orders = invoked.name, recorder.routing.orders
    with as_a_bug():
        is_routed = arguments.have_routed_rows and name not in SHAPE_ONLY
        fingerprint = recorder.fingerprints.of_call(invoked, orders.has if is_routed else None)
        if (forced := _forced_routing(recorder, invoked, fingerprint)) is not None:
            return forced
        tracked = TrackedCall.before_running(recorder, invoked, arguments, rule, fingerprint, is_routed=is_routed)
    try:
        result = invoked.result
    except RuntimeError as error:
        # If the model catches one of these, it has branched on a value.
        if name.startswith("_assert") or isinstance(error, torch.linalg.LinAlgError):
            graph_breaks.graph_break(recorder, name, invoked.inputs)
        raise

    results = tracked.results = tensors_in([result]) or invoked.written
    is_untraceable = arguments.traced and any(tensor.layout != torch.strided or tensor.is_nested for tensor in results)
    if is_untraceable or (not results and not name.startswith((*_GIVE_NO_VALUE, _CHOOSES_A_FAST_PATH))):
        graph_breaks.graph_break(recorder, recorder.composite or name, invoked.inputs, values=result is not None)
    elif results and (arguments.traced or arguments.have_spectra) and (rule or not invoked.is_view):
        tracked.call = recorder.call_of(invoked, results)
        tracked.call.written, tracked.call.outs = invoked.written, invoked.outs
        if tracked.constant_part and tracked.constant_part.shape == tracked.call.shape:
            tracked.call.result_part = tracked.constant_part
    with as_a_bug():
        tracked.changed = invoked.changed(results)
        for tracker in TRACKERS:
            tracker(recorder, tracked)
    return result


def _forced_routing(recorder: Recorder, invoked: Invocation, fingerprint: Fingerprint) -> Any:
    """Returns the result that a sort or a selection of routed rows is made to give; None for any other call."""
    if invoked.name not in PRETENDED or recorder.settings.literal:
        return None
    key, routing = invoked.inputs[0], recorder.routing
    result = routing.pretended(invoked, lambda: recorder.operation(invoked.name, key.shape))
    if routed := list(filter(routing.orders.has, tensors_in([result]))):
        recorder.constants.record(VARIABLE, changed := invoked.changed(routed))
        recorder.fingerprints.note(fingerprint, changed)
        routing.tallies.hand_on(key, routed)
    return result


def _note_fourier_transform(recorder: Recorder, invoked: Invocation, result: torch.Tensor) -> None:
    if not recorder.routing.orders.has(invoked.inputs[0]):
        with as_a_bug():
            call = recorder.call(invoked.func, invoked.name, invoked.named, [result])
            recorder.spectra.transformed(call, invoked.name)
