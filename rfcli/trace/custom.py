"""Rules that users register for operations of their own."""

from collections.abc import Callable, Sequence
from inspect import getattr_static
from typing import Any

from rfcli.errors import RfcliError
from rfcli.network import Gather, Step, Unknown, local_part
from rfcli.registry import CUSTOM_RULES
from rfcli.trace.flow.shadow import Shadow, combined
from rfcli.trace.ops import Call, Unmodelled


def custom_rule(subject: Any) -> Callable[..., Step | Sequence[Step]] | None:
    """For a module or an operator. A subclass with another `forward` is another operation."""
    if not CUSTOM_RULES:
        return None
    if hasattr(subject, "overloadpacket"):
        return CUSTOM_RULES.get(subject) or CUSTOM_RULES.get(subject.overloadpacket)
    forward = getattr_static(type(subject), "forward")
    kinds = (kind for kind in type(subject).__mro__ if getattr_static(kind, "forward", None) is forward)
    return next(filter(None, map(CUSTOM_RULES.get, kinds)), None)


def apply_custom(call: Call, answer: Step | Sequence[Step]) -> Shadow:
    """Each output reads all channels of the first input, and along each axis what its step says."""
    first, *others = (call.shadow(value) for value in call.args.values() if call.is_traced(value))
    shadow = combined([first, *others], first.shape) if all(o.shape == first.shape for o in others) else None
    if shadow is None or not first.is_placed or first.rank != len(call.shape):
        raise Unmodelled("its rule needs inputs of one shape, with axes in order, and a result of the same rank")
    (term,) = first.terms
    steps = list(answer) if isinstance(answer, Sequence) else [answer] * len(term.codes)
    if len(steps) != len(term.codes) or not all(isinstance(step, Step) for step in steps):
        raise _refusal(call, f"must return a step, or a list of {len(term.codes)}; it returned {answer!r}")
    by_dim: dict[int, Step] = {}
    for axis, step in enumerate(steps):
        if isinstance(step, Unknown):
            raise Unmodelled(step.reason)
        dim, local = term.grid_dim(axis), local_part(step)
        if dim is None and term.books[axis].length > 1:
            raise Unmodelled("its rule needs each axis along a dimension of its own")
        if dim is not None:
            by_dim[dim] = step
            expected = None if local is None or isinstance(local, Gather) else local.length(first.shape[dim])
            if expected not in (None, call.shape[dim]):
                raise _refusal(call, f"gives a length of {expected}, but the result has {call.shape[dim]}")
    channels = [dim for dim in range(first.rank) if dim not in by_dim]
    mixed = shadow.reduced(channels).broadcast([first.shape[d] if d in by_dim else n for d, n in enumerate(call.shape)])
    return call.along(mixed, by_dim)


def _refusal(call: Call, problem: str) -> RfcliError:
    return RfcliError(f"the rule for {call.operation.name} {problem}", call.operation.place)
