"""One operator call as its rule sees it, the table of rules, and the operators that have none on purpose."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

import torch

from rfcli.frontends.pytorch.trace.constants import ConstantPart, ConstantPropagation
from rfcli.frontends.pytorch.trace.flow.arrays import Mask, compact_view
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.layer_plan import GaveUp, Urgency, is_hopeless
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.positions import EVERYTHING
from rfcli.frontends.pytorch.trace.flow.sliding_windows import apply_steps
from rfcli.model.operators import Invocation, plain_name, shares, tensors_in
from rfcli.model.places import current_site
from rfcli.network import SAME, Edge, Global, Step

_ALWAYS_HARMLESS = {"dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_PATIENCE = 4
"""How often a source line may fail to make a layer before it is taken for a loop, whose results are joined later."""
_BY_REASON = {
    "the size of its result depends on the input's values": "nonzero _unique2 unique_dim unique_consecutive",
    "a model that takes gradients as it runs is not followed": (
        "_adaptive_avg_pool2d_backward avg_pool2d_backward convolution_backward embedding_dense_backward "
        "max_pool2d_with_indices_backward native_group_norm_backward native_layer_norm_backward"
    ),
    "its offsets cut the input into bags of any size": "_embedding_bag _embedding_bag_forward_only",
    "it pairs every row with every other in one flat list": "_pdist_forward",
}
REASONS = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}


class Unmodelled(Exception):
    """The operator has a rule, but not for this use of it."""


@dataclass(slots=True)
class OperatorCall:
    """One operator call. `call[name]` reads an argument, and notes that the rule has covered it."""

    func: Any
    _args: dict[str, Any]
    """The arguments, by their names in the operator's schema, defaults included."""
    results: Sequence[torch.Tensor]
    operation: Operation
    builder: LayerBuilder
    dep_maps: DependencyStore
    constants: ConstantPropagation
    defaults: Mapping[str, Any] = field(default_factory=dict)
    result_part: ConstantPart | None = None
    """What is constant in the first result."""
    written: Sequence[torch.Tensor] = ()
    outs: Sequence[str] = ()
    """The arguments that only receive a result."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    """What to do once the constant propagation knows the results."""
    seen: set[int] = field(default_factory=set)
    """Ids of the tensors whose dependency maps the rule has accounted for."""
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
        """Returns the first so many arguments, or all of them."""
        given = dict(islice(self._args.items(), count))
        self.read.update(given)
        return given

    @property
    def arguments(self) -> Mapping[str, Any]:
        """All the arguments. To read them here does not count as the rule's having covered them."""
        return self._args

    @property
    def traced(self) -> list[torch.Tensor]:
        return list(filter(self.dep_maps.has, tensors_in(self._args.values())))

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
        self.afterwards.append(lambda: self.constants.note(tensor, fact))

    def overlooked(self, rule: "OperatorRule") -> str | None:
        """Says why the answer cannot be trusted, if the rule passed over an argument that may bear on it."""
        for name, value in self._args.items():
            if id(value) in self.seen or name in self.outs or not (tensors := tensors_in([value])):
                continue
            if any(id(tensor) not in self.seen and self.dep_maps.has(tensor) for tensor in tensors):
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

    def forked(self, result: torch.Tensor, **changes: Any) -> "OperatorCall":
        """Returns the call for a result that may become a layer of its own. `changes` apply to its operation."""
        operation = replace(self.operation, shape=tuple(result.shape), params=0, macs=0, held=0, counted=False)
        return replace(self, results=[result], operation=replace(operation, **changes))

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and self.dep_maps.has(value)

    def viewed(self, tensor: torch.Tensor) -> DependencyMap:
        """Returns the dependency map as it stands, for an operation that computes nothing."""
        self.seen.add(id(tensor))
        return self.dep_maps.get(tensor)

    def dep_map(self, tensor: Any) -> DependencyMap:
        """Returns a value's map, as a layer's output if it can be one by now. Numbers and None are constants."""
        if not isinstance(tensor, torch.Tensor):
            return DependencyMap(())
        dep_map = self.viewed(tensor)
        if dep_map.untried or any(term.has_stencil for term in dep_map.terms):  # A term can hold only one stencil.
            dep_map = self.builder.tried(dep_map, self.operation)
            self.dep_maps.note(tensor, dep_map)
        return dep_map

    def constant_where(self, tensor: Any, test: Callable[[torch.Tensor], torch.Tensor]) -> Mask | None:
        """Finds the elements that pass the test whatever the input and the weights are; None if there are none."""
        part = self.constants.constant_part(tensor) if isinstance(tensor, torch.Tensor) else None
        return as_mask(part.constant_where(test)) if part else None

    def layer(self, dep_map: DependencyMap, urgency: Urgency = Urgency.ANY_ARRANGEMENT) -> DependencyMap:
        """Makes a new layer of a result if it shows a pattern. If not, a later layer will take this operation in."""
        if made := self._unless_in_a_loop(dep_map, urgency):
            return self._flattened(made)
        # Weights that work on stretches of an axis belong to a body, even if no pattern shows in them.
        stretches = (codes.size > 1 and codes.min() < EVERYTHING for term in dep_map.terms for codes in term.codes)
        self.operation.slides |= bool(self.operation.macs) and any(stretches)
        self.builder.pending.weights_waiting += self.operation.params > 0
        if is_hopeless(dep_map, self.builder.pending):
            raise GaveUp
        return self.pending(dep_map)

    def _unless_in_a_loop(self, dep_map: DependencyMap, urgency: Urgency) -> DependencyMap | None:
        """Tries to make a layer, unless this very line has failed to in each iteration of a loop."""
        if (
            len(dep_map.terms) == 1
            and dep_map.terms[0].is_a_pick
            and urgency < Urgency.EVEN_A_PICK
            and self.builder.fits_patterns
        ):
            return None
        failures, kind = self.builder.pending.failures, (self.operation.caller, self.operation.name)
        may_be_a_loop = failures[kind] >= _PATIENCE and self.builder.fits_patterns
        site = (*kind, hash(current_site(within_the_module=True))) if may_be_a_loop else kind
        if site is not kind and failures[site] >= _PATIENCE and urgency == Urgency.ANY_ARRANGEMENT:
            return None
        made = self.builder.as_layer(dep_map, self.operation, urgency)
        failures[site] += made is None and len(dep_map.terms) > 1
        return made

    def view(self, dep_map: DependencyMap) -> DependencyMap:
        """Passes on the result of a rearrangement, which becomes a layer only if it has to."""
        if dep_map.is_layer_output and dep_map.terms[0].on_grid:
            return self._flattened(DependencyMap(dep_map.shape, dep_map.terms, dep_map.parts, held=dep_map.held))
        if dep_map.trail or not dep_map.terms:
            return dep_map
        self.operation.shape = ()
        return self.pending(dep_map)

    def pending(self, dep_map: DependencyMap) -> DependencyMap:
        """Returns the map with this operation noted as one that has made no layer yet."""
        self.operation.earlier = dep_map.trail
        self.operation.waited = 1 + max((step.waited for step in dep_map.trail), default=0)
        self.operation.learned |= any(step.learned for step in dep_map.trail) and not dep_map.is_layer_output
        return DependencyMap(
            dep_map.shape, dep_map.terms, dep_map.parts, (self.operation,), dep_map.held, dep_map.untried
        )

    def along(self, dep_map: DependencyMap, steps: Mapping[int, Step], shape: Shape | None = None) -> DependencyMap:
        """Runs steps along dimensions of a dependency map."""
        layers = self.builder.pending.layers
        result = apply_steps(self.builder, dep_map, steps, shape or self.shape, self.operation)
        made = result.is_layer_output and layers[result.terms[0].layer].operation is self.operation
        return result if made else self.layer(result)

    def _flattened(self, dep_map: DependencyMap) -> DependencyMap:
        """Drops the axes of a map with one position, once it is only a batch of features."""
        layer, pending = dep_map.terms[0].layer, self.builder.pending
        size = pending.layers[layer].size
        if dep_map.rank > 2 or set(size) - {None} != {1} or not self.builder.fits_patterns:
            return dep_map
        edge = Edge(layer, tuple(Global(keeps_positions=False) if length else SAME for length in size))
        pooled = pending.add([edge], (None,) * len(size), self.operation, uncounted(dep_map.trail))
        return self.builder.spread(pooled, dep_map.shape)


def as_mask(flags: torch.Tensor) -> Mask | None:
    """Returns the flags as a mask, which shares their memory; None if none is set."""
    mask = flags.numpy()
    return compact_view(mask) if mask.any() else None


Handler = Callable[[OperatorCall], DependencyMap | Sequence[DependencyMap]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class OperatorRule:
    """How an operator's results depend on its arguments. The handler returns the dependency map of each result."""

    handler: Handler
    type: str | None = None
    """The layer's type in reports; by default the operator's name."""
    harmless: frozenset[str] = frozenset()
    """The arguments that it need not read: they change only values, or show in the result's shape."""
    only_if: Callable[[Invocation], bool] | None = None
    """Limits the rule to these calls. Others, and those on routed rows or on spectra, are decomposed."""


OPERATOR_RULES: dict[str, OperatorRule] = {}
"""By ATen name, or by `name.overload` where overloads differ. In-place forms share the plain form's rule.

Any other operator goes by `namespace::name`.
"""


def expand_names(names: str) -> set[str]:
    """Splits a list of operators, in which `{n}` stands for 1, 2 and 3.

    >>> sorted(expand_names("conv{n}d linear"))
    ['conv1d', 'conv2d', 'conv3d', 'linear']
    """
    return {name.format(n=n) for name in names.split() for n in (1, 2, 3)}


def rule(
    names: str, type: str | None = None, harmless: str = "", only_if: Callable[[Invocation], bool] | None = None
) -> Callable[[H], H]:
    """Registers a handler for these operators. The other arguments are those of `OperatorRule`."""

    def register(handler: H) -> H:
        for name in expand_names(names):
            assert name not in OPERATOR_RULES, f"two rules for {name}"
            OPERATOR_RULES[name] = OperatorRule(handler, type, frozenset(harmless.split()), only_if)
        return handler

    return register


def why_no_rule(func: Any) -> str:
    return REASONS.get(plain_name(func), f"it has no rule for {func}")
