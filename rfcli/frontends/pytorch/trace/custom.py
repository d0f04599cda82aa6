"""Rules that users register for operations of their own."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from inspect import Parameter, getattr_static, signature
from numbers import Integral
from typing import Any

from torch import nn

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.registry import CUSTOM_RULES
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.ops import OperatorCall, Unmodelled
from rfcli.network import Step

UserRule = Callable[..., Step | Sequence[Step]]


def custom_rule(target: Any) -> UserRule | None:
    """Finds the user's rule for a module or an operator. A subclass with another `forward` has none."""
    if not CUSTOM_RULES:
        return None
    if hasattr(target, "overloadpacket"):
        return CUSTOM_RULES.get(target) or CUSTOM_RULES.get(target.overloadpacket)
    forward = getattr_static(type(target), "forward")
    kinds = (kind for kind in type(target).__mro__ if getattr_static(kind, "forward", None) is forward)
    return next(filter(None, map(CUSTOM_RULES.get, kinds)), None)


def module_answer(rule: UserRule, module: nn.Module, args: Any, kwargs: dict[str, Any], call: OperatorCall) -> Any:
    """Asks a module's rule about this call.

    The rule must name all the arguments of `forward` that were given, but for the signals that come by position.
    """
    bound = signature(module.forward).bind(*args, **kwargs)
    wanted = list(signature(rule).parameters)[1:]
    for position, (name, value) in enumerate(bound.arguments.items()):
        parameter = bound.signature.parameters[name]
        each = value if parameter.kind is Parameter.VAR_POSITIONAL else [value]
        is_signal = all(map(call.is_traced, each)) and (position == 0 or name not in kwargs)
        at_default = value is parameter.default or (isinstance(value, int | float | str) and value == parameter.default)
        if not (is_signal or at_default or name in wanted):
            name = next(iter(value)) if parameter.kind is Parameter.VAR_KEYWORD else name
            raise Unmodelled(f"its rule does not read the argument `{name}`; give the rule a parameter of that name")
    bound.apply_defaults()
    return rule(module, **{name: value for name, value in bound.arguments.items() if name in wanted})


def apply_custom(call: OperatorCall, answer: Step | Sequence[Step]) -> DependencyMap:
    """Applies a user's steps. Each output reads all channels of the traced inputs, and what its steps say."""
    if isinstance(answer, Step) and answer.unknown_because:
        raise Unmodelled(answer.unknown_because)
    _require_whole_numbers(call, answer if isinstance(answer, list | tuple) else [answer])
    signals = [value for value in call.leading().values() if call.is_traced(value)]
    if not signals:
        raise Unmodelled("its rule cannot tell which of the tensors in a list is its input")
    first, *others = map(call.dep_map, signals)
    dep_map = combined([first, *others], first.shape) if all(o.shape == first.shape for o in others) else None
    follows_taints = not (call.builder.makes_layers or call.builder.follows_rows)
    if dep_map is None or not (first.is_layer_output or follows_taints) or first.rank != len(call.shape):
        raise Unmodelled("its rule needs inputs of one shape, with axes in order, and a result of the same rank")
    if follows_taints:
        by_dim = _steps_by_varying_dim(dep_map, answer, call.builder.pending.axes)
    else:
        by_dim = _steps_by_dim(call, first, answer) if not call.builder.follows_rows else {}
    kept = [dim for dim in range(first.rank) if dim in by_dim or dep_map.varies_along(dim)]
    mixed = dep_map.reduced(set(range(first.rank)) - set(kept))
    return call.along(mixed.broadcast([first.shape[d] if d in kept else n for d, n in enumerate(call.shape)]), by_dim)


def _steps_by_dim(call: OperatorCall, first: DependencyMap, answer: Step | Sequence[Step]) -> dict[int, Step]:
    (term,) = first.terms
    steps = list(answer) if isinstance(answer, Sequence) else [answer] * len(term.codes)
    if len(steps) != len(term.codes) or not all(isinstance(step, Step) for step in steps):
        raise _refusal(call, f"must return a step, or a list of {len(term.codes)}; it returned {answer!r}")
    by_dim: dict[int, Step] = {}
    for axis, step in enumerate(steps):
        if step.unknown_because:
            raise Unmodelled(step.unknown_because)
        dim, local = term.grid_dim(axis), step.local
        if dim is None and term.books[axis].length > 1:
            raise Unmodelled("its rule needs each axis along a dimension of its own")
        if dim is not None:
            by_dim[dim] = step
            expected = local.length(first.shape[dim]) if local else None
            if expected not in (None, call.shape[dim]):
                raise _refusal(call, f"gives a length of {expected}, but the result has {call.shape[dim]}")
    return by_dim


def _steps_by_varying_dim(dep_map: DependencyMap, answer: Step | Sequence[Step], axes: int) -> dict[int, Step]:
    """Places the steps where taints are followed. Those do not tell the axes apart, so all must have one step."""
    steps = set(answer) if isinstance(answer, Sequence) else {answer}
    dims = [dim for dim in range(dep_map.rank) if dep_map.differs_along(dim)]
    if len(steps) > 1 or len(dims) > axes:
        raise Unmodelled("its rule does not tell along which dimension each step runs")
    step = steps.pop()
    if step.unknown_because:
        raise Unmodelled(step.unknown_because)
    return dict.fromkeys(dims, step)


def _require_whole_numbers(call: OperatorCall, steps: Sequence[object]) -> None:
    for step in steps:
        for field in fields(step) if is_dataclass(step) else ():
            if field.type is int and not isinstance(value := getattr(step, field.name), Integral):
                raise _refusal(call, f"gives {value!r} for `{field.name}`, which must be a whole number")


def _refusal(call: OperatorCall, problem: str) -> RfcliError:
    return RfcliError(f"the rule for {call.operation.name} {problem}", call.operation.place)
