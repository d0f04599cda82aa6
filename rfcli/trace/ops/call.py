"""One operator call as its rule sees it, and the table that holds the rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from rfcli.network import SAME, Edge, Global, Step
from rfcli.trace.constants import Constants
from rfcli.trace.flow.drafts import Operation, uncounted
from rfcli.trace.flow.planning import Urge
from rfcli.trace.flow.settling import Settler
from rfcli.trace.flow.shadow import Shadow, Shape
from rfcli.trace.flow.sliding import slid
from rfcli.trace.flow.storage import Shadows
from rfcli.trace.flow.terms import Mask, compact, on_grid


class Unmodelled(Exception):
    """The operator has a rule, but not for this use of it."""


@dataclass
class Call:
    func: Any
    args: dict[str, Any]
    """By the names in the operator's schema, defaults included."""
    results: Sequence[torch.Tensor]
    operation: Operation
    settler: Settler
    shadows: Shadows
    constants: Constants
    overwritten: dict[int, torch.Tensor] = field(default_factory=dict)
    """By id, what the arguments that were written to held before."""
    seen: set[int] = field(default_factory=set)
    """Ids of the arguments that the rule has accounted for. Any other traced argument makes the call unknown."""

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def shape(self) -> Shape:
        return tuple(self.results[0].shape)

    @property
    def first(self) -> torch.Tensor:
        return next(iter(self.args.values()))  # type: ignore[no-any-return]

    def forked(self, result: torch.Tensor) -> "Call":
        """The call as it concerns one of several results, each of which may become a layer."""
        operation = replace(self.operation, shape=tuple(result.shape), params=0, macs=0, counted=False)
        return replace(self, results=[result], operation=operation)

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and self.shadows.has(value)

    def viewed(self, tensor: torch.Tensor) -> Shadow:
        """The shadow as it stands, for an operation that computes nothing."""
        self.seen.add(id(tensor))
        return self.shadows.get(tensor)

    def shadow(self, tensor: Any) -> Shadow:
        """The shadow, as a layer's output if it can be one by now. Numbers and None are constants."""
        if not isinstance(tensor, torch.Tensor):
            return Shadow(())
        shadow = self.viewed(tensor)
        if shadow.untried:
            shadow = self.settler.tried(shadow, self.operation)
            self.shadows.note(tensor, shadow)
        return shadow

    def fixed_where(
        self, tensor: Any, test: Callable[[torch.Tensor], torch.Tensor], *, trust_weights: bool = False
    ) -> Mask | None:
        """The elements that pass the test whatever the input and the weights are; None if there are none."""
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            return None
        shadow = self.viewed(tensor)
        constant = ~shadow.present
        values = tensor if shadow.terms or trust_weights else self.constants.structure(tensor)
        if values is None or not constant.any():
            return None
        values = self.overwritten.get(id(values), values)
        mask = compact(np.asarray(constant & compact(test(values).cpu().numpy())))
        return mask if mask.any() else None

    def layer(self, shadow: Shadow, urge: Urge = Urge.ANY_ARRANGEMENT) -> Shadow:
        """The result of a computation: a new layer if it can be one, otherwise a step on the trail."""
        settled = self.settler.settled(shadow, self.operation, urge)
        return self._flattened(settled) if settled else self.pending(shadow)

    def view(self, shadow: Shadow) -> Shadow:
        """The result of a rearrangement, which becomes a layer only if it has to."""
        if shadow.is_placed and on_grid(shadow.terms[0]):
            return self._flattened(replace(shadow, trail=(), untried=False))
        if shadow.trail or not shadow.terms:
            return shadow
        self.operation.shape = ()
        return self.pending(shadow)

    def pending(self, shadow: Shadow) -> Shadow:
        self.operation.earlier = shadow.trail
        self.operation.learned |= not shadow.is_placed and any(step.learned for step in shadow.trail)
        return replace(shadow, trail=(self.operation,))

    def along(self, shadow: Shadow, steps: Mapping[int, Step], shape: Shape | None = None) -> Shadow:
        """The result of running steps along dimensions."""
        layers = self.settler.drafts.layers
        result = slid(self.settler, shadow, steps, shape or self.shape, self.operation)
        made = result.is_placed and layers[result.terms[0].layer].operation is self.operation
        return result if made else self.layer(result)

    def _flattened(self, shadow: Shadow) -> Shadow:
        """A map of one position has lost its axes once it is only a batch of features."""
        layer, drafts = shadow.terms[0].layer, self.settler.drafts
        size = drafts.layers[layer].size
        if shadow.rank > 2 or set(size) - {None} != {1}:
            return shadow
        edge = Edge(layer, tuple(Global(keeps_positions=False) if length else SAME for length in size))
        pooled = drafts.add([edge], (None,) * len(size), self.operation, uncounted(shadow.trail))
        return self.settler.spread(pooled, shadow.shape)


Handler = Callable[[Call], Shadow | Sequence[Shadow]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class Rule:
    handler: Handler
    type: str | None = None
    """The layer's type in reports; by default the operator's name."""


RULES: dict[str, Rule] = {}
"""By ATen name, or by `name.overload` where overloads differ. In-place forms share the plain form's rule."""


def rule(names: str, type: str | None = None) -> Callable[[H], H]:
    """`{n}` in a name stands for 1, 2 and 3."""

    def register(handler: H) -> H:
        RULES.update({name.format(n=n): Rule(handler, type) for name in names.split() for n in (1, 2, 3)})
        return handler

    return register
