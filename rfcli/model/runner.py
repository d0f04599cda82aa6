"""Runs the untraced model in its scenario, and catches the tensors that are asked for."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_hook

from rfcli.errors import ModelRaised, Place, RfcliError
from rfcli.model.foreign import Foreign, as_lowered
from rfcli.model.isolation import running
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import Invocation, OperatorHook, constructing_bias_objects, uncompiled, with_whole_operators
from rfcli.model.outputs import first_tensor, named_tensors
from rfcli.model.places import current_place, first_line, place_of
from rfcli.model.sandbox import Sandbox, quietly

T = TypeVar("T")
Around = Callable[[], AbstractContextManager[object]]
"""Surrounds the model's call, inside its sandbox."""
_EARLIER_SEED = 1000
"""Of the input of an earlier call, which no other run draws."""


class TensorMissing(ModelRaised):
    """The model ran, but did not make a tensor that was asked for."""


class OutOfMemory(RfcliError):
    """It tells of this machine, and so is no refusal by the model."""


@dataclass(frozen=True)
class Returned:
    """One of the model's outputs."""

    name: str


@dataclass(frozen=True)
class ModuleResult:
    """What a module gives when it is called."""

    path: str
    turn: int = 1
    """1 for its first call."""


@dataclass(frozen=True)
class Operand:
    """An operator's argument, for a tensor that no module returns."""

    func: Any
    place: Place | None
    turn: int
    """1 for the first call of this operator at this place."""
    index: int
    """Among the call's tensors."""


HookPoint = Returned | ModuleResult | Operand
"""Where a tensor can be had without tracing."""


class _AllCaught(BaseException):
    """Ends a run early. Not an `Exception`, so that the model does not catch it."""


@contextmanager
def in_its_scenario(loaded_model: LoadedModel) -> Iterator[Sandbox]:
    """Surrounds one call, traced or not, with the mode, the draws and the earlier call of its scenario."""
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
    with quietly(), uncompiled(), ExitStack() as hooks:
        if at_operator:
            hooks.enter_context(OperatorHook(at_operator))
            hooks.enter_context(constructing_bias_objects())
        try:
            yield
        except (Exception, SystemExit) as error:
            is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
            kind = OutOfMemory if is_memory else ModelRaised
            raise kind(f"{loaded_model.name} raised {first_line(error)}", place_of(error)) from None


def _twice(run: Callable[[], T]) -> T:
    """Every run starts from the same state, so a refusal repeats. An error that does not must drop no check."""
    try:
        return run()
    except ModelRaised:
        return run()


def run_whole(
    loaded_model: LoadedModel, at_operator: Callable[[Invocation], Any] | None = None, around: Around = nullcontext
) -> dict[str, tuple[int, ...]]:
    """Runs the model to its end on noise, for the shape of each output. `at_operator` gets each operator whole."""

    def run() -> dict[str, tuple[int, ...]]:
        with in_its_scenario(loaded_model):
            tensors, hook = (
                loaded_model.samples(),
                at_operator or (Invocation.run if loaded_model.is_weightless else None),
            )
            with around(), with_whole_operators() if hook else nullcontext(), _untraced(loaded_model, hook):
                return {name: tuple(tensor.shape) for name, tensor in named_tensors(loaded_model.run(tensors)).items()}

    return run() if at_operator else _twice(run)


def run_untraced(
    loaded_model: LoadedModel,
    tensors: Sequence[torch.Tensor],
    hook_points: Sequence[HookPoint],
    around: Around = nullcontext,
    backward: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None,
) -> list[torch.Tensor]:
    """Runs the model for the tensor at each hook point.

    `backward` turns them into gradients. It runs before the weights are put back, since a model may mask them in place.
    """
    return _twice(lambda: _run_for(loaded_model, tensors, hook_points, around, backward))


def _run_for(
    loaded_model: LoadedModel,
    tensors: Sequence[torch.Tensor],
    hook_points: Sequence[HookPoint],
    around: Around,
    backward: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None,
) -> list[torch.Tensor]:
    model, caught = loaded_model.model, dict[HookPoint, torch.Tensor]()
    modules = {
        (id(model.get_submodule(one.path)), one.turn): one for one in hook_points if isinstance(one, ModuleResult)
    }
    calls: Counter[int] = Counter()
    operands = [one for one in hook_points if isinstance(one, Operand)]
    turns: Counter[tuple[Any, Place | None]] = Counter()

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
        if any(one.func is invoked.func for one in operands):
            turns[site := (invoked.func, current_place())] += 1
            for one in (one for one in operands if (one.func, one.place) == site and one.turn == turns[site]):
                catch(one, invoked.inputs[one.index])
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
                    paths = [one.path for one in modules.values()]
                    for one, tensor in zip(modules.values(), model.tapped(list(tensors), paths)):
                        catch(one, tensor)
                for name, tensor in named_tensors(loaded_model.run([tensor.clone() for tensor in tensors])).items():
                    if Returned(name) in hook_points:
                        catch(Returned(name), tensor)
        except _AllCaught:
            found = [caught[hook_point] for hook_point in hook_points]
            return backward(found) if backward else found
    raise TensorMissing(f"{loaded_model.name} does not make the reported tensor when it runs untraced")
