"""Applies the rule of each operator that a running model calls."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rfcli.frontends.pytorch.trace import graph_breaks
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint
from rfcli.frontends.pytorch.trace.constants.bounds import bounds_of_result, out_of_bounds
from rfcli.frontends.pytorch.trace.constants.propagation import VARIABLE, Origin
from rfcli.frontends.pytorch.trace.custom import apply_custom, custom_rule
from rfcli.frontends.pytorch.trace.flow.layer_plan import is_a_piece
from rfcli.frontends.pytorch.trace.moe_routing import PRETENDED
from rfcli.frontends.pytorch.trace.ops import OperatorCall, OperatorRule, rule_of
from rfcli.frontends.pytorch.trace.ops.rewrites import REWRITTEN, rewritten
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.rule_results import apply, as_a_bug
from rfcli.frontends.pytorch.trace.spectra import TRANSFORMS
from rfcli.model.operators import SHAPE_ONLY, Invocation, shares, tensors_in
from rfcli.model.places import current_place, current_site
from rfcli.model.process import numpy_draws
from rfcli.progress import is_progress_due, show_progress

_GIVE_NO_VALUE = ("sym_", "is_contiguous", "is_same_size", "is_pinned", "is_set_to", "_has_compatible", "_assert")


def follow_operator(recorder: Recorder, invoked: Invocation, mode: AbstractContextManager[Any]) -> Any:
    if recorder.pauses:
        fingerprint, result = recorder.prints.of_call(invoked), invoked.run()
        recorder.prints.note(fingerprint, invoked.changed(tensors_in([result])))
        recorder.unseen.forget(invoked.inputs)
        recorder.constants.record(VARIABLE, invoked.written)
        return result
    if is_progress_due():
        where, count = recorder.calls[-1].path or "the model", len(recorder.operations)
        show_progress(f"tracing{' in training mode' * recorder.is_training}, at operation {count:,}, in {where}")
    place = recorder.place = current_place()
    result = _follow(recorder, invoked, mode)
    recorder.place = None
    if invoked.name in TRANSFORMS and not recorder.builder.follows_rows:
        _note_transform(recorder, invoked, result)
    if recorder.time is not None and recorder.composite is None and not recorder.is_foreign:
        recorder.hook_points.note_call(invoked.func, place, () if invoked.written else invoked.inputs)
    return result


def _note_transform(recorder: Recorder, invoked: Invocation, result: torch.Tensor) -> None:
    if not recorder.routing.orders.has(invoked.inputs[0]):
        with as_a_bug():
            call = recorder.call(invoked.func, invoked.name, invoked.named, [result])
            recorder.spectra.transformed(call, invoked.name)


def _follow(recorder: Recorder, invoked: Invocation, mode: AbstractContextManager[Any]) -> Any:
    name, inputs = invoked.name, invoked.inputs
    if name == "lift_fresh" and not recorder.constants.knows(inputs[0]):  # The numbers of torch.tensor(), or of numpy.
        is_drawn = _is_numpy_memory(inputs[0]) and numpy_draws() != recorder.first_numpy_draws
        recorder.constants.mark(inputs[0], Origin(is_drawn))
        recorder.prints.name_by_value(inputs[0])
    graph_breaks.note_read(
        recorder, [] if name in SHAPE_ONLY else inputs, values=not invoked.is_view or invoked.has_pieces
    )
    if "inplace_view" in invoked.tags and name != "set":
        return invoked.run()
    if name == "embedding":
        recorder.feed.looked_up(invoked.named["indices"], len(invoked.named["weight"]))
    if name in graph_breaks.MAY_GIVE_TRUTH and (truth := graph_breaks.truth(recorder, invoked)) is not None:
        return truth

    sources, rule = list(filter(recorder.depends_on_input, inputs)), rule_of(invoked)
    has_spectra = recorder.spectra.is_among(inputs)
    if rule and rule.only_if and (has_spectra or _has_rows(recorder, inputs) or not rule.only_if(invoked)):
        rule = None
    if custom := custom_rule(invoked.func):
        rule = OperatorRule(lambda call: apply_custom(call, custom(*invoked.args, **invoked.kwargs)))
    pieces = (
        None
        if custom or name not in REWRITTEN
        else rewritten(invoked, recorder.constants, partial(_may_select, recorder))
    )
    if invoked.has_pieces and (rule is None if sources or has_spectra else recorder.constants.needs_pieces(invoked)):
        pieces = pieces or invoked.run_in_pieces
    if pieces:
        return _in_pieces(recorder, invoked, pieces, mode)
    if invoked.is_view and not (has_spectra or _has_rows(recorder, inputs)):
        results = tensors_in([invoked.result])
        if results and all(shares(result, inputs[0]) for result in results):
            _follow_view(recorder, invoked, rule if sources else None, results)
            return invoked.result
    return _run(recorder, invoked, rule, sources, has_spectra=has_spectra)


def _follow_view(recorder: Recorder, invoked: Invocation, rule: OperatorRule | None, views: list[torch.Tensor]) -> None:
    """Follows a call that gave only views. All that is kept by storage holds for them as it is."""
    if rule:  # Without one, a view's dependency map is worked out from its storage when it is needed.
        call = recorder.call(invoked.func, invoked.name, invoked.named, views)
        call.defaults = invoked.defaults
        with as_a_bug():
            apply(call, rule)


def _has_rows(recorder: Recorder, tensors: Sequence[torch.Tensor]) -> bool:
    return bool(recorder.routing.orders.all) and any(map(recorder.routing.orders.has, tensors))


def _in_pieces(
    recorder: Recorder, invoked: Invocation, pieces: Callable[[], Any], mode: AbstractContextManager[Any]
) -> Any:
    """Runs an operator as simpler ones. Unless rows are routed, its fingerprint is the one that it has whole."""
    prints, orders = recorder.prints, recorder.routing.orders
    whole = None if any(map(orders.has, invoked.inputs)) else prints.of_call(invoked)
    draws, work_done = prints.draws, orders.work_done
    outer, recorder.composite = recorder.composite, recorder.composite or invoked.name
    try:
        with mode:
            result = pieces()
    finally:
        recorder.composite = outer
    if whole and orders.work_done == work_done and not any(map(orders.has, results := tensors_in([result]))):
        prints.note(whole, invoked.changed(results))
        prints.draws = draws
    return result


def _run(
    recorder: Recorder, invoked: Invocation, rule: OperatorRule | None, traced: list[torch.Tensor], *, has_spectra: bool
) -> Any:
    """Runs an operator whole, and notes all that follows for its results. `traced` depend on the input."""
    name, inputs, constants, routing = invoked.name, invoked.inputs, recorder.constants, recorder.routing
    read, sources = ([], []) if name in SHAPE_ONLY else (inputs, traced)
    is_routed = _has_rows(recorder, read)
    with as_a_bug():
        fingerprint = recorder.prints.of_call(invoked, routing.orders.has if is_routed else None)
        if (pretended := _pretended(recorder, invoked, fingerprint)) is not None:
            return pretended
        part = constants.part_of_result(invoked) or out_of_bounds(constants, invoked)
        bounds = None if is_routed else bounds_of_result(constants, invoked)
        joint = constants.joint_origin(invoked, read)
        origin = (Origin(True, is_incidental=True) if joint.is_incidental else VARIABLE) if sources else joint
    try:
        result = invoked.result
    except RuntimeError:
        if name.startswith("_assert"):  # If the model catches this, it has branched on a value.
            graph_breaks.graph_break(recorder, name, inputs)
        raise
    results, call = tensors_in([result]) or invoked.written, None
    untraceable = traced and any(tensor.layout != torch.strided or tensor.is_nested for tensor in results)
    if untraceable or (not results and not name.startswith(_GIVE_NO_VALUE)):
        graph_breaks.graph_break(recorder, recorder.composite or name, inputs, values=result is not None)
    elif results and (traced or has_spectra) and (rule or not invoked.is_view):
        call = recorder.call(
            invoked.func, name, invoked.named, results
        )  # Any view's dependency map follows from its storage.
        call.defaults, call.result_part = invoked.defaults, part if part and part.shape == call.shape else None
        call.written, call.outs = invoked.written, invoked.outs
        with as_a_bug():
            if has_spectra:
                recorder.spectra.follow(call, name, rule)
            if is_routed or any(map(recorder.dep_maps.has, inputs)):
                _apply_rule(recorder, call, rule, invoked, joint, is_routed=is_routed)
    with as_a_bug():
        constants.record(origin, changed := invoked.changed(results), results[0] if results else None, part)
        recorder.prints.note(fingerprint, changed)
        recorder.unseen.made(name, result)
        if bounds:
            constants.note(results[-1], bounds.of(results[-1]))
        for finish in call.afterwards if call else ():
            finish()
        if call and sources and not recorder.settings.literal:
            routing.tallies.note(call, name, sources, recorder.prints)
    return result


def _pretended(recorder: Recorder, invoked: Invocation, fingerprint: Fingerprint) -> Any:
    """Gives the pretended result of a sort or a selection that routes rows; None for any other call."""
    if invoked.name not in PRETENDED or recorder.settings.literal:
        return None
    key, routing = invoked.inputs[0], recorder.routing
    result = routing.pretended(invoked, lambda: recorder.operation(invoked.name, key.shape))
    if routed := list(filter(routing.orders.has, tensors_in([result]))):
        recorder.constants.record(VARIABLE, changed := invoked.changed(routed))
        recorder.prints.note(fingerprint, changed)
        routing.tallies.hand_on(key, routed)
    return result


def _may_select(recorder: Recorder, mask: torch.Tensor) -> bool:
    is_allowed = recorder.dep_maps.has(mask) and not recorder.settings.literal
    return is_allowed and current_site() not in recorder.conditions.distrusted


def _apply_rule(
    recorder: Recorder,
    call: OperatorCall,
    rule: OperatorRule | None,
    invoked: Invocation,
    origin: Origin,
    *,
    is_routed: bool,
) -> None:
    operation, inputs, constants = call.operation, invoked.inputs, recorder.constants
    if origin.parameters:
        operation.weighted, operation.params = True, constants.first_use(origin.parameters)
    operation.unreadable = origin.unreadable and any(
        constants.origin(given).unreadable and given.numel() > 1 for given in inputs
    )
    if is_routed:
        recorder.routing.apply(call, invoked, rule)
        return
    if operation.weighted and recorder.time is not None and (given := recorder.dep_maps.known(inputs[0])):
        operation.on_a_piece = is_a_piece(given, recorder.time, recorder.pending)
    if recorder.is_training:
        if (frozen := recorder.statistics.without(invoked, call, recorder.dep_map_of(inputs[0], operation))) is None:
            return
        call = replace(call, _args=frozen)
    apply(call, rule)
    if any(_is_numpy_memory(tensor) and constants.origin(tensor) == Origin() for tensor in invoked.written):
        graph_breaks.graph_break(recorder, "numpy", invoked.written)


def _is_numpy_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.untyped_storage().resizable()
