"""Runs the untraced model as inference does, and catches the tensors that are asked for."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from rfcli.errors import Place, RfcliError
from rfcli.model.foreign import Foreign, as_twin
from rfcli.model.isolation import running
from rfcli.model.operators import Invocation, OperatorHook, constructing_bias_objects, uncompiled, with_whole_operators
from rfcli.model.outputs import first_tensor, named_tensors
from rfcli.model.places import current_place, first_line, place_of
from rfcli.model.sandbox import quietly
from rfcli.model.subject import Subject


class ModelRaised(RfcliError):
    pass


@dataclass(frozen=True)
class Returned:
    """One of the model's outputs."""

    name: str


@dataclass(frozen=True)
class ModuleResult:
    """What a module gives when it is first called."""

    path: str


@dataclass(frozen=True)
class Operand:
    """An operator's argument, for a tensor that no module returns."""

    func: Any
    place: Place | None
    turn: int
    """1 for the first call of this operator at this place."""
    index: int
    """Among the call's tensors."""


Outlet = Returned | ModuleResult | Operand
"""Where a tensor can be had without tracing."""


class _AllCaught(BaseException):
    """Ends a run early. Not an `Exception`, so that the model does not catch it."""


def run_untraced(
    subject: Subject,
    tensors: Sequence[torch.Tensor],
    outlets: Sequence[Outlet],
    seed: int = 0,
    backward: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None,
) -> list[torch.Tensor]:
    """Runs the model for the tensor at each outlet. Every run starts from the same state.

    `backward` turns them into gradients. It runs before the weights are put back, since a model may mask them in place.
    """
    model, caught = subject.model, dict[Outlet, torch.Tensor]()
    modules = {id(model.get_submodule(one.path)): one for one in outlets if isinstance(one, ModuleResult)}
    operands = [one for one in outlets if isinstance(one, Operand)]
    turns: Counter[tuple[Any, Place | None]] = Counter()

    def catch(outlet: Outlet, tensor: torch.Tensor | None) -> None:
        if tensor is not None and outlet not in caught:
            caught[outlet] = tensor.clone()
        if caught.keys() >= set(outlets):
            raise _AllCaught

    def after_module(module: torch.nn.Module, args: Any, output: Any) -> None:
        if id(module) in modules:
            catch(modules[id(module)], first_tensor(output))

    def at_operator(invoked: Invocation) -> Any:
        if any(one.func is invoked.func for one in operands):
            turns[site := (invoked.func, current_place())] += 1
            for one in (one for one in operands if (one.func, one.place) == site and one.turn == turns[site]):
                catch(one, invoked.inputs[one.index])
        return invoked.run()

    with (
        quietly(),
        running(model, seed=seed),
        uncompiled(),
        torch.set_grad_enabled(bool(backward)),
        as_twin() if backward else nullcontext(),
        ExitStack() as hooks,
    ):
        if modules:  # A hook on the module itself would take a transformer layer off its fast path.
            hooks.enter_context(register_module_forward_hook(after_module))
        if operands:  # Operators must arrive as they did when the outlet was chosen.
            hooks.enter_context(with_whole_operators())
        if operands or subject.is_weightless:
            hooks.enter_context(OperatorHook(at_operator))
            hooks.enter_context(constructing_bias_objects())
        try:
            if isinstance(model, Foreign) and modules and not backward:
                for one, tensor in zip(
                    modules.values(), model.tapped(list(tensors), [one.path for one in modules.values()])
                ):
                    catch(one, tensor)
            for name, tensor in named_tensors(subject.run([tensor.clone() for tensor in tensors])).items():
                if Returned(name) in outlets:
                    catch(Returned(name), tensor)
        except _AllCaught:
            found = [caught[outlet] for outlet in outlets]
            return backward(found) if backward else found
        except (Exception, SystemExit) as error:
            raise ModelRaised(f"{subject.name} raised {first_line(error)}", place_of(error)) from None
    raise ModelRaised(f"{subject.name} does not make the reported tensor when it runs untraced")
