"""Finds the operator at which two runs of a model begin to differ, on the way to one output."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from rfcli.errors import ModelRaised, Place
from rfcli.model.foreign import as_lowered
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import Invocation, OperatorHook, constructing_bias_objects, tensors_in, with_whole_operators
from rfcli.model.places import current_place
from rfcli.model.runner import Around, HookPoint, run_untraced

Region = tuple[slice, ...]
Call = tuple[LoadedModel, Sequence[torch.Tensor]]

_DIFFERS = 1e-4
"""A tensor differs if an element does by more than this share of the largest one."""


@dataclass(frozen=True)
class Culprit:
    """An operator call, with the module that made it."""

    name: str
    place: Place | None
    module: nn.Module
    path: str
    turn: int
    """Which call of the module it is, counted from 1."""


@dataclass(eq=False)
class _Step:
    culprit: Culprit
    sources: tuple["_Step", ...]
    differs: bool | None
    """None if its result has no counterpart in the other run."""


def first_difference(
    part: Call,
    whole: Call,
    hook_point: HookPoint,
    region_of: Callable[[Sequence[int], Sequence[int]], Region | None],
    around: Around,
) -> Culprit | None:
    """Returns the operator whose result differs though its operands agree; None if there is no such one.

    `region_of` takes the shapes of a tensor in both calls, and gives the piece of the whole that the part must equal.
    A difference that a later operator cancels, as attention does for rotated positions, is not on the way.
    """
    expected: dict[object, torch.Tensor] = {}
    writers: dict[int, _Step] = {}
    steps: list[_Step] = []

    def remember(key: object, culprit: Culprit, invoked: Invocation, results: list[torch.Tensor]) -> None:
        expected[key] = results[0].clone()

    def compare(key: object, culprit: Culprit, invoked: Invocation, results: list[torch.Tensor]) -> None:
        sources = filter(None, (writers.get(hash(tensor.untyped_storage())) for tensor in invoked.inputs))
        region = region_of(results[0].shape, expected[key].shape) if key in expected else None
        differs = None if region is None else _differs(results[0][region], expected[key])
        steps.append(_Step(culprit, tuple(sources), differs))
        writers.update((hash(tensor.untyped_storage()), steps[-1]) for tensor in results)

    try:
        _watched(part, hook_point, remember, around)
        _watched(whole, hook_point, compare, around)
    except ModelRaised:
        return None
    step = steps[-1] if steps else None  # The run ends by copying the tensor at the hook point.
    while step and (earlier := _differing_source(step)):
        step = earlier
    return step.culprit if step and step is not steps[-1] else None


def _differs(result: torch.Tensor, expected: torch.Tensor) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return not torch.equal(result.reshape(expected.shape).to(expected), expected)
    tolerance = _DIFFERS * float(expected.abs().nan_to_num(0, 0, 0).max())
    return not torch.allclose(result.reshape(expected.shape).to(expected), expected, 0, tolerance, equal_nan=True)


def _differing_source(step: _Step) -> _Step | None:
    pending, seen = list(step.sources), set()
    while pending:
        source = pending.pop(0)
        if source.differs:
            return source
        if source.differs is None and source not in seen:
            seen.add(source)
            pending += source.sources
    return None


def _watched(
    call: Call,
    hook_point: HookPoint,
    note: Callable[[object, Culprit, Invocation, list[torch.Tensor]], None],
    around: Around,
) -> None:
    """Runs the model, and tells `note` of each operator that computes, with a key that is the same in both runs."""
    loaded_model, tensors = call
    paths = {id(module): path for path, module in loaded_model.model.named_modules()}
    callers, turns = [(loaded_model.model, "", 1)], Counter[object]()

    def enter(module: nn.Module, args: Any) -> None:
        turns[id(module)] += 1
        callers.append((module, paths[id(module)], turns[id(module)]) if id(module) in paths else callers[-1])

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        callers.pop()

    def at_operator(invoked: Invocation) -> Any:
        result = invoked.run()
        results = tensors_in([result]) or list(invoked.written)
        is_plain = all(
            tensor.layout == torch.strided and not tensor.is_nested for tensor in (*invoked.inputs, *results)
        )
        if results and is_plain and not (invoked.is_view and results[0]._is_view()):
            culprit = Culprit(invoked.name.lstrip("_"), current_place(), *callers[-1])
            turns[site := (invoked.func, culprit.place, culprit.path)] += 1
            note((site, turns[site]), culprit, invoked, results)
        return result

    @contextmanager
    def hooked() -> Iterator[None]:
        with around(), as_lowered(), with_whole_operators(), OperatorHook(at_operator), ExitStack() as hooks:
            hooks.enter_context(constructing_bias_objects())
            hooks.enter_context(register_module_forward_pre_hook(enter))
            hooks.enter_context(register_module_forward_hook(leave, always_call=True))
            yield

    run_untraced(loaded_model, tensors, [hook_point], hooked)
