"""Notes the modules that a running model calls, and applies the rules that users give for them."""

from typing import Any

import torch
from torch import nn

from rfcli.frontends.pytorch.trace import graph_breaks
from rfcli.frontends.pytorch.trace.custom import apply_custom, custom_rule, module_answer
from rfcli.frontends.pytorch.trace.flow.output_layers import module_output_layer
from rfcli.frontends.pytorch.trace.flow.pending_layers import ModuleCall
from rfcli.frontends.pytorch.trace.ops import OperatorRule
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.rule_results import apply, as_a_bug
from rfcli.model.operators import tensors_in, unwrapped
from rfcli.model.outputs import first_tensor, named_tensors
from rfcli.model.runner import ModuleResult
from rfcli.network import INPUT


def enter(recorder: Recorder, module: nn.Module, args: Any) -> None:
    if (path := recorder.paths.get(id(module))) is not None:
        recorder.turns[path] += 1
        recorder.calls.append(ModuleCall(module, path, recorder.turns[path], _alias(recorder, module, path)))
    if custom_rule(module):
        graph_breaks.note_read(recorder, list(map(unwrapped, tensors_in(args))))
        recorder.pauses += 1


def _alias(recorder: Recorder, module: nn.Module, path: str) -> ModuleCall | None:
    """Names a shared module after the block that calls it, if its first path lies in another block."""
    aliases = recorder.aliases.get(id(module))
    if not aliases or path.startswith(block := f"{recorder.calls[-1].named.path}.".lstrip(".")):
        return None
    alias = next((alias for alias in aliases if alias.startswith(block)), None)
    if alias is None:
        return None
    recorder.turns[alias] += 1
    return ModuleCall(module, alias, recorder.turns[alias])


def _under_each_name(call: ModuleCall) -> list[ModuleCall]:
    return [call, call.alias] if call.alias else [call]


def leave(recorder: Recorder, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if custom_rule(module):
        recorder.pauses -= 1
        if not recorder.pauses:
            _apply_rule(recorder, module, args, kwargs, output)
    if id(module) not in recorder.paths:
        return
    if (swap := recorder.swap_ahead) and (swap.path, swap.turn) == (recorder.calls[-1].path, recorder.calls[-1].turn):
        recorder.swap_ahead = None
    # Behind a graph break, a tensor that seems constant may depend on the input.
    for call in _under_each_name(recorder.calls[-1]):
        recorder.module_calls.setdefault(call.path, []).append(INPUT if recorder.pending.graph_break is None else None)
    if not recorder.pauses and (result := first_tensor(output)) is not None and result is unwrapped(result):
        with as_a_bug():
            _note_output(recorder, result)
    left = recorder.calls.pop()
    if output is None:
        recorder.failed_in = recorder.failed_in or left


def _apply_rule(recorder: Recorder, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    rule, results = custom_rule(module), list(named_tensors(output).values())
    named = {str(index): value for index, value in enumerate(args)} | kwargs
    if any(tensor is not unwrapped(tensor) for tensor in results):
        graph_breaks.give_up(recorder, type(module).__name__, "its rule cannot be applied under vmap")
        return
    recorder.unseen.forget(results)
    for tensor in (tensor for tensor in results if not recorder.constants.knows(tensor)):
        recorder.constants.mark(tensor)
        recorder.fingerprints.name(tensor, id(module), *named.values())
    if not (rule and results):
        return
    call = recorder.call(None, type(module).__name__, named, results)
    if any(recorder.routing.orders.has(tensor) for _, tensor in call.tensors()):
        graph_breaks.give_up(recorder, type(module).__name__, "its rule cannot tell what it does with routed rows")
        return
    if not call.traced:
        if any(isinstance(value, dict) for value in named.values()):
            graph_breaks.give_up(
                recorder, type(module).__name__, "its rule cannot tell which of the tensors in a dict is its input"
            )
        return
    call.operation.params = recorder.constants.first_use(frozenset(module.parameters()))
    call.operation.weighted = call.operation.whole_module = True
    with recorder.paused(), as_a_bug():
        handler = OperatorRule(lambda call: apply_custom(call, module_answer(rule, module, args, kwargs, call)))
        apply(call, handler)
        if recorder.lineage:
            recorder.lineage.note(call.traced, results, call.operation, in_place=False)


def _note_output(recorder: Recorder, tensor: torch.Tensor) -> None:
    if not (recorder.lineage or recorder.dep_maps.has(tensor)):
        return
    operation, caller = recorder.operation("output", tensor.shape, locate=False), recorder.calls[-1]
    if recorder.lineage:
        recorder.lineage.capture(ModuleResult(caller.path, caller.turn), tensor, recorder.dep_map_of(tensor, operation))
        return
    dep_map, layer = module_output_layer(recorder.builder, recorder.dep_map_of(tensor, operation), operation)
    recorder.dep_maps.note(tensor, dep_map)
    if recorder.builder.follows_rows:
        recorder.module_dep_maps.setdefault(caller.path, dep_map)
    elif caller.path:
        if layer is not None:
            recorder.hook_points.note_module(ModuleResult(caller.path, caller.turn), dep_map)
        for call in _under_each_name(caller):
            recorder.module_calls[call.path][-1] = layer
            if layer is not None and call.turn == 1:
                recorder.module_outputs[call.path] = layer
