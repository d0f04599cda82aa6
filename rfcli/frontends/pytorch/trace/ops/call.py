"""One operator call as its rule sees it, and the table that holds the rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

import torch

from rfcli.frontends.pytorch.trace.flow.arrays import Mask, compact_view
from rfcli.frontends.pytorch.trace.flow.drafts import Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.layering import LayerMaker
from rfcli.frontends.pytorch.trace.flow.planning import GaveUp, Urge, is_hopeless
from rfcli.frontends.pytorch.trace.flow.positions import EVERYTHING
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, Shape
from rfcli.frontends.pytorch.trace.flow.sliding import slid
from rfcli.frontends.pytorch.trace.flow.storage import Shadows
from rfcli.frontends.pytorch.trace.values import FixedPart, Ledger
from rfcli.model.operators import Invocation, shares, tensors_in
from rfcli.model.places import current_site
from rfcli.network import SAME, Edge, Global, Step

_ALWAYS_HARMLESS = {"dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_PATIENCE = 4


class Unmodelled(Exception):
    """The operator has a rule, but not for this use of it."""


@dataclass(slots=True)
class Call:
    func: Any
    _args: dict[str, Any]
    """By the names in the operator's schema, defaults included."""
    results: Sequence[torch.Tensor]
    operation: Operation
    maker: LayerMaker
    shadows: Shadows
    ledger: Ledger
    defaults: Mapping[str, Any] = field(default_factory=dict)
    result_part: FixedPart | None = None
    """What is fixed in the first result."""
    written: Sequence[torch.Tensor] = ()
    outs: Sequence[str] = ()
    """The arguments that only receive a result."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    """What to do once the ledger knows the results."""
    seen: set[int] = field(default_factory=set)
    """Ids of the tensors whose shadows the rule has accounted for."""
    read: set[str] = field(default_factory=set)
    """Names of the arguments that the rule has looked at."""

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return self._args[name]

    def __contains__(self, name: str) -> bool:
        return name in self._args

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - this is that method

    def leading(self, count: int | None = None) -> dict[str, Any]:
        """Gives the first so many arguments, or all of them."""
        given = dict(islice(self._args.items(), count))
        self.read.update(given)
        return given

    @property
    def traced(self) -> list[torch.Tensor]:
        return list(filter(self.shadows.has, tensors_in(self._args.values())))

    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """Gives each tensor among the arguments, with the argument's name."""
        return [(name, tensor) for name, value in self._args.items() for tensor in tensors_in([value])]

    @property
    def only_views(self) -> bool:
        """Whether its results are views of its first argument, so that it has computed nothing."""
        first = next(iter(self._args.values()))
        return (
            not self.written
            and isinstance(first, torch.Tensor)
            and all(shares(result, first) for result in self.results)
        )

    def note(self, tensor: torch.Tensor, fact: object) -> None:
        """Leaves a fact about a result for a later rule. It holds until the tensor is written to."""
        self.afterwards.append(lambda: self.ledger.note(tensor, fact))

    def overlooked(self, rule: "OperatorRule") -> str | None:
        """Says why the answer cannot be trusted, if the rule passed over an argument that may bear on it."""
        for name, value in self._args.items():
            if id(value) in self.seen or name in self.outs or not (tensors := tensors_in([value])):
                continue
            if any(id(tensor) not in self.seen and self.shadows.has(tensor) for tensor in tensors):
                return f"its `{name}` depends on the input"
        for name, default in self.defaults.items():
            if name in self.read or name in rule.harmless or name in _ALWAYS_HARMLESS or name in self.outs:
                continue
            value = self._args[name]
            if value is not None and (tensors_in([value]) or value != default):
                return f"its rule does not cover the argument `{name}`"
        return None

    @property
    def shape(self) -> Shape:
        return tuple(self.results[0].shape)

    @property
    def first(self) -> torch.Tensor:
        return self[next(iter(self._args))]  # type: ignore[no-any-return]

    def forked(self, result: torch.Tensor) -> "Call":
        """Gives the call as it concerns one of several results, each of which may become a layer."""
        operation = replace(self.operation, shape=tuple(result.shape), params=0, macs=0, held=0, counted=False)
        return replace(self, results=[result], operation=operation)

    def holds(self, *tensors: torch.Tensor) -> None:
        """Notes the tensors of which a live version of the operator keeps a part."""
        self.operation.held = sum(tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors)

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and self.shadows.has(value)

    def viewed(self, tensor: torch.Tensor) -> Shadow:
        """Gives the shadow as it stands, for an operation that computes nothing."""
        self.seen.add(id(tensor))
        return self.shadows.get(tensor)

    def shadow(self, tensor: Any) -> Shadow:
        """Gives a value's shadow, as a layer's output if it can be one by now. Numbers and None are constants."""
        if not isinstance(tensor, torch.Tensor):
            return Shadow(())
        shadow = self.viewed(tensor)
        if shadow.untried or any(term.is_slanted for term in shadow.terms):  # A term can hold only one stencil.
            shadow = self.maker.tried(shadow, self.operation)
            self.shadows.note(tensor, shadow)
        return shadow

    def fixed_where(self, tensor: Any, test: Callable[[torch.Tensor], torch.Tensor]) -> Mask | None:
        """Finds the elements that pass the test whatever the input and the weights are; None if there are none."""
        part = self.ledger.fixed_part(tensor) if isinstance(tensor, torch.Tensor) else None
        return as_mask(part.fixed_where(test)) if part else None

    def layer(self, shadow: Shadow, urge: Urge = Urge.ANY_ARRANGEMENT) -> Shadow:
        """Makes a computation's result a new layer if it can be one, and otherwise a step on the trail."""
        if made := self._unless_in_a_loop(shadow, urge):
            return self._flattened(made)
        # Weights that work on stretches of an axis belong to a body, even if no pattern shows in them.
        stretches = (codes.size > 1 and codes.min() < EVERYTHING for term in shadow.terms for codes in term.codes)
        self.operation.slides |= bool(self.operation.macs) and any(stretches)
        self.maker.drafts.weights_waiting += self.operation.params > 0
        if is_hopeless(shadow, self.maker.drafts):
            raise GaveUp
        return self.pending(shadow)

    def _unless_in_a_loop(self, shadow: Shadow, urge: Urge) -> Shadow | None:
        """Tries to make a layer, unless this very line has failed to in turn after turn of a loop."""
        if (
            len(shadow.terms) == 1
            and shadow.terms[0].is_a_pick
            and urge < Urge.EVEN_A_PICK
            and self.maker.fits_patterns
        ):
            return None
        failures, kind = self.maker.drafts.failures, (self.operation.caller, self.operation.name)
        site = (*kind, current_site()) if failures[kind] >= _PATIENCE and self.maker.fits_patterns else kind
        if site is not kind and failures[site] >= _PATIENCE and urge == Urge.ANY_ARRANGEMENT:
            return None
        made = self.maker.as_layer(shadow, self.operation, urge)
        failures[site] += made is None and len(shadow.terms) > 1
        return made

    def view(self, shadow: Shadow) -> Shadow:
        """Passes on the result of a rearrangement, which becomes a layer only if it has to."""
        if shadow.is_placed and shadow.terms[0].on_grid:
            return self._flattened(Shadow(shadow.shape, shadow.terms, shadow.parts, held=shadow.held))
        if shadow.trail or not shadow.terms:
            return shadow
        self.operation.shape = ()
        return self.pending(shadow)

    def pending(self, shadow: Shadow) -> Shadow:
        self.operation.earlier = shadow.trail
        self.operation.waited = 1 + max((step.waited for step in shadow.trail), default=0)
        self.operation.learned |= any(step.learned for step in shadow.trail) and not shadow.is_placed
        return Shadow(shadow.shape, shadow.terms, shadow.parts, (self.operation,), shadow.held, shadow.untried)

    def along(self, shadow: Shadow, steps: Mapping[int, Step], shape: Shape | None = None) -> Shadow:
        """Runs steps along dimensions of a shadow."""
        layers = self.maker.drafts.layers
        result = slid(self.maker, shadow, steps, shape or self.shape, self.operation)
        made = result.is_placed and layers[result.terms[0].layer].operation is self.operation
        return result if made else self.layer(result)

    def _flattened(self, shadow: Shadow) -> Shadow:
        """Drops the axes of a map with one position, once it is only a batch of features."""
        layer, drafts = shadow.terms[0].layer, self.maker.drafts
        size = drafts.layers[layer].size
        if shadow.rank > 2 or set(size) - {None} != {1} or not self.maker.fits_patterns:
            return shadow
        edge = Edge(layer, tuple(Global(keeps_positions=False) if length else SAME for length in size))
        pooled = drafts.add([edge], (None,) * len(size), self.operation, uncounted(shadow.trail))
        return self.maker.spread(pooled, shadow.shape)


def as_mask(flags: torch.Tensor) -> Mask | None:
    """Gives the flags as a mask, which shares their memory; None if none is set."""
    mask = flags.numpy()
    return compact_view(mask) if mask.any() else None


Handler = Callable[[Call], Shadow | Sequence[Shadow]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class OperatorRule:
    handler: Handler
    type: str | None = None
    """The layer's type in reports; by default the operator's name."""
    harmless: frozenset[str] = frozenset()
    """The arguments that it need not read: they change only values, or show in the result's shape."""
    only_if: Callable[[Invocation], bool] | None = None
    """Makes it a short cut for these calls. Others, and those on routed rows or on spectra, run in pieces."""


OPERATOR_RULES: dict[str, OperatorRule] = {}
"""By ATen name, or by `name.overload` where overloads differ. In-place forms share the plain form's rule."""


def rule(
    names: str, type: str | None = None, harmless: str = "", only_if: Callable[[Invocation], bool] | None = None
) -> Callable[[H], H]:
    """Registers a handler for these operators. `{n}` in a name stands for 1, 2 and 3."""

    def register(handler: H) -> H:
        for name in {name.format(n=n) for name in names.split() for n in (1, 2, 3)}:
            assert name not in OPERATOR_RULES, f"two rules for {name}"
            OPERATOR_RULES[name] = OperatorRule(handler, type, frozenset(harmless.split()), only_if)
        return handler

    return register
