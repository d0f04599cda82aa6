"""The registry of users' rules for their own operations. It is separate from the tracer, so that it needs no torch."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rfcli.errors import RfcliError
from rfcli.network import Step

F = TypeVar("F", bound=Callable[..., Step | Sequence[Step]])
CUSTOM_RULES: dict[object, Callable[..., Step | Sequence[Step]]] = {}


def rule_for(operation: object) -> Callable[[F], F]:
    """Decorates a function that says what a module class, or an operator in `torch.ops`, reads.

    The function gets the module, or the operator's arguments, and returns a step or one step per axis.
    """
    if not callable(operation):
        raise RfcliError(f"rule_for takes a module class, or an operator in torch.ops; got {operation!r}")

    def register(rule: F) -> F:
        CUSTOM_RULES[operation] = rule
        return rule

    return register
