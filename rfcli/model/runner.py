"""Runs a model in its scenario without tracing it, and captures the requested tensors."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_hook

from rfcli.errors import KernelMissing, ModelRaised, Place, RfcliError
from rfcli.model.foreign import Foreign, as_lowered
from rfcli.model.isolation import running
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import Invocation, OperatorHook, constructing_bias_objects, uncompiled, with_whole_operators
from rfcli.model.outputs import first_tensor, named_tensors
from rfcli.model.places import current_place, first_line, place_of
from rfcli.model.sandbox import Sandbox, quietly

T = TypeVar("T")
Around = Callable[[], AbstractContextManager[object]]
"""Makes a context manager that wraps the model's call, inside its sandbox."""
_EARLIER_SEED = 1000
"""The seed for the input of a scenario's earlier call. No other run uses it."""


class TensorMissing(ModelRaised):
    """The model ran, but did not make a tensor that was asked for."""


class OutOfMemory(RfcliError):
    """A run exhausted the memory. Not a `ModelRaised`, since it does not show that the model rejects the input."""


@dataclass(frozen=True)
class Returned:
    """A hook point at one of the model's outputs."""

    name: str


@dataclass(frozen=True)
class ModuleResult:
    """A hook point at the first tensor that a module returns."""

    path: str
    turn: int = 1
    """Which call of the module it is, counted from 1."""


@dataclass(frozen=True)
class Operand:
    """A hook point at an operator's argument, for a tensor that no module returns."""

    func: Any
    place: Place | None
    turn: int
    """Which call of this operator at this line it is, counted from 1."""
    index: int
    """The argument's position among the call's tensors."""


HookPoint = Returned | ModuleResult | Operand
"""A point at which a tensor can be captured without tracing."""


class _AllCaught(BaseException):
    """Ends a run early. Not an `Exception`, so that the model does not catch it."""


@contextmanager
def in_its_scenario(loaded_model: LoadedModel) -> Iterator[Sandbox]:
    """Isolates one call, traced or not, and applies its scenario: the mode, the seed and any earlier call."""
    scenario = loaded_model.scenario
    with (
        running(loaded_model.model, training=scenario.training, seed=scenario.seed) as sandbox,
        torch.set_grad_enabled(scenario.training),
    ):
        if scenario.training and not loaded_model.keeps_graph:
            loaded_model.model.requires_grad_(False)
        if scenario.earlier_length:
            earlier = loaded_model.at(scenario.earlier_length)
            with _untraced(earlier, Invocation.run if loaded_model.is_weightless else None):
                earlier.run(earlier.samples(_EARLIER_SEED))
        yield sandbox


@contextmanager
def _untraced(loaded_model: LoadedModel, at_operator: Callable[[Invocation], Any] | None) -> Iterator[None]:
    """Silences a run, hooks its operators if asked, and turns its errors into `ModelRaised` or `OutOfMemory`."""
    with quietly(), uncompiled(), ExitStack() as hooks:
        if at_operator:
            hooks.enter_context(OperatorHook(at_operator))
            hooks.enter_context(constructing_bias_objects())
        try:
            yield
        except KernelMissing:
            raise
        except (Exception, SystemExit) as error:
            is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
            kind = OutOfMemory if is_memory else ModelRaised
            raise kind(f"{loaded_model.name} raised {first_line(error)}", place_of(error)) from None


def _with_one_retry(run: Callable[[], T]) -> T:
    """Retries a failed run once. A real rejection of the input repeats, and a transient error must drop no check."""
    try:
        return run()
    except ModelRaised:
        return run()


def run_whole(
    loaded_model: LoadedModel, at_operator: Callable[[Invocation], Any] | None = None, around: Around = nullcontext
) -> dict[str, tuple[int, ...]]:
    """Runs a full forward pass on noise, and returns the outputs' shapes. `at_operator` gets operators undecomposed."""

    def run() -> dict[str, tuple[int, ...]]:
        with in_its_scenario(loaded_model):
            tensors, hook = (
                loaded_model.samples(),
                at_operator or (Invocation.run if loaded_model.is_weightless else None),
            )
            with around(), with_whole_operators() if hook else nullcontext(), _untraced(loaded_model, hook):
                return {name: tuple(tensor.shape) for name, tensor in named_tensors(loaded_model.run(tensors)).items()}

    return run() if at_operator else _with_one_retry(run)


def calls_of(loaded_model: LoadedModel, path: str) -> int:
    """Runs the model, and counts the calls of the module at this path."""
    module, calls = dict(loaded_model.model.named_modules())[path], list[None]()

    def counting() -> AbstractContextManager[object]:
        calls.clear()
        return torch.nn.Module.register_forward_hook(module, lambda *_: calls.append(None))

    run_whole(loaded_model, around=counting)
    return len(calls)


def run_on(
    loaded_model: LoadedModel, tensors: Sequence[torch.Tensor], around: Around = nullcontext
) -> dict[str, torch.Tensor]:
    """Runs a full forward pass on these inputs, which it may write to, and returns the outputs by name."""
    with in_its_scenario(loaded_model), _untraced(loaded_model, None), constructing_bias_objects(), around():
        return named_tensors(loaded_model.run(tensors))


def run_untraced(
    loaded_model: LoadedModel,
    tensors: Sequence[torch.Tensor],
    hook_points: Sequence[HookPoint],
    around: Around = nullcontext,
    backward: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None,
) -> list[torch.Tensor]:
    """Runs the model, and returns the tensor at each hook point.

    `backward` turns those tensors into gradients. It runs before the weights are restored, since a model may mask them
    in place.
    """
    return _with_one_retry(lambda: _capture(loaded_model, tensors, hook_points, around, backward))


def _capture(
    loaded_model: LoadedModel,
    tensors: Sequence[torch.Tensor],
    hook_points: Sequence[HookPoint],
    around: Around,
    backward: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None,
) -> list[torch.Tensor]:
    model, caught = loaded_model.model, dict[HookPoint, torch.Tensor]()
    modules = {
        (id(model.get_submodule(point.path)), point.turn): point
        for point in hook_points
        if isinstance(point, ModuleResult)
    }
    calls: Counter[int] = Counter()
    operands = [point for point in hook_points if isinstance(point, Operand)]
    operator_calls: Counter[tuple[Any, Place | None]] = Counter()

    def catch(hook_point: HookPoint, tensor: torch.Tensor | None) -> None:
        if tensor is not None and hook_point not in caught:
            caught[hook_point] = (tensor if backward else tensor.detach()).clone()
        if caught.keys() >= set(hook_points):
            raise _AllCaught

    def after_module(module: torch.nn.Module, args: Any, output: Any) -> None:
        calls[id(module)] += 1
        if wanted := modules.get((id(module), calls[id(module)])):
            catch(wanted, first_tensor(output))

    def at_operator(invoked: Invocation) -> Any:
        if any(point.func is invoked.func for point in operands):
            operator_calls[site := (invoked.func, current_place())] += 1
            for point in (
                point for point in operands if (point.func, point.place) == site and point.turn == operator_calls[site]
            ):
                catch(point, invoked.inputs[point.index])
        return invoked.run()

    with in_its_scenario(loaded_model), around(), ExitStack() as hooks:
        if backward:
            hooks.enter_context(torch.enable_grad())
            hooks.enter_context(as_lowered())
        if modules:  # A hook on the module itself would take a transformer layer off its fast path.
            hooks.enter_context(register_module_forward_hook(after_module))
        if operands:  # Operators must arrive as they did when the hook point was chosen.
            hooks.enter_context(with_whole_operators())
        try:
            with _untraced(loaded_model, at_operator if operands or loaded_model.is_weightless else None):
                if isinstance(model, Foreign) and modules and not backward:
                    paths = [point.path for point in modules.values()]
                    for point, tensor in zip(modules.values(), loaded_model.tapped(tensors, paths)):
                        catch(point, tensor)
                for name, tensor in named_tensors(loaded_model.run([tensor.clone() for tensor in tensors])).items():
                    if Returned(name) in hook_points:
                        catch(Returned(name), tensor)
        except _AllCaught:
            captured = [caught[hook_point] for hook_point in hook_points]
            return backward(captured) if backward else captured
    raise TensorMissing(f"{loaded_model.name} does not make the reported tensor when it runs untraced")
