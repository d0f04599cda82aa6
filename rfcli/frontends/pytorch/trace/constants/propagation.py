"""Tracks where each tensor's values come from. It is keyed by storage, so views and writes through them are covered."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from rfcli.frontends.pytorch.trace.by_storage import ByStorage
from rfcli.frontends.pytorch.trace.constants.parts import DERIVATIONS, MAKE_PARTS, ConstantPart, of_any_pointwise
from rfcli.frontends.pytorch.trace.constants.views import seen_through
from rfcli.model.isolation import tensors_of
from rfcli.model.operators import (
    Invocation,
    call_by_name,
    map_only,
    out_of_place,
    plain_name,
    tags_of,
    tensors_in,
    whole_storage,
)

T = TypeVar("T")


class Origin(NamedTuple):
    """What a tensor's values were computed from."""

    variable: bool = False
    """The tensor depends on a weight, an input, a random draw or a running statistic."""
    parameters: frozenset[nn.Parameter] = frozenset()
    rests_on: frozenset[str] = frozenset()
    """The buffers and lengths that the tensor depends on. They count as constant until shown otherwise."""
    unreadable: bool = False
    """The tensor depends on a constant on the meta device, whose values cannot be read."""
    is_incidental: bool = False
    """The tensor is variable only through a padding mask or a random draw, not through the signal or a weight."""
    is_separate: bool = False
    """The tensor depends on a signal that the layer list leaves out."""


VARIABLE, _CONSTANT = Origin(variable=True), Origin()


class _StoredPart:
    """A storage's constant part. It is expanded to the whole storage only once another view needs it."""

    def __init__(self, tensor: torch.Tensor, part: ConstantPart) -> None:
        self.layout, self.part, self.dtype = _layout(tensor), part, tensor.dtype
        self.elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.flat: tuple[torch.Tensor, torch.Tensor] | None = None

    def read(self, tensor: torch.Tensor) -> ConstantPart:
        if self.flat is None and _layout(tensor) == self.layout:
            return self.part
        if self.flat is None and (part := seen_through(self.part, self.layout, _layout(tensor))):
            return part
        return self._read_expanded(tensor)

    def _read_expanded(self, tensor: torch.Tensor) -> ConstantPart:
        if self.flat is None:
            self.flat = torch.zeros(self.elements, dtype=self.dtype), torch.ones(self.elements, dtype=torch.bool)
            self._put(self.layout, self.part)
        value, variable = (flat.as_strided(*_layout(tensor)) for flat in self.flat)
        return ConstantPart(tuple(tensor.shape), value, variable)

    def write(self, tensor: torch.Tensor, part: ConstantPart) -> None:
        self._read_expanded(tensor)
        self._put(_layout(tensor), ConstantPart(part.shape, part.value.clone(), part.variable.clone()))

    def _put(self, layout: Any, part: ConstantPart) -> None:
        for flat, values in zip(self.flat or (), (part.value, part.variable)):
            flat.as_strided(*layout).copy_(values)


def _layout(tensor: torch.Tensor) -> Any:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


class ConstantPropagation:
    """The origins and constant parts of the tensors of one run, and the buffers that the run reads and updates."""

    def __init__(self, model: nn.Module, changing: Collection[str]) -> None:
        """Starts a constant propagation. `changing` names the buffers that the model is known to update."""
        self.relied_on: set[str] = set()
        """The buffers whose values have been taken as constant."""
        self.updated: set[str] = set()
        self.read: set[str] = set()
        self._origins: ByStorage[Origin] = ByStorage()
        self._parts: ByStorage[_StoredPart] = ByStorage()
        self._facts: ByStorage[object] = ByStorage()
        self._counted: set[nn.Parameter] = set()
        self._model, self._buffers = model, _buffers_of(model)
        self._storages = {name: tensor.untyped_storage() for name, tensor in self._buffers.items()}
        self._names = {storage: name for name, storage in self._storages.items()}
        for tensor in tensors_of(model):
            self.admit(tensor)
        for name, tensor in self._buffers.items():
            is_variable = name in changing or tensor.requires_grad or name.rpartition(".")[2].startswith("running_")
            self.mark(tensor, VARIABLE if is_variable else Origin(rests_on=frozenset([name])))
        for parameter in model.parameters():
            self.mark(parameter, Origin(True, self.parameters_in([parameter]) | {parameter}))

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor.layout != torch.strided or not tensor.numel() or hash(tensor.untyped_storage()) in self._origins

    def admit(self, tensor: torch.Tensor) -> None:
        """Registers a tensor that existed before the run: as variable if it can be trained, otherwise as constant."""
        self.mark(tensor, VARIABLE if tensor.requires_grad or isinstance(tensor, nn.Parameter) else Origin())

    def mark(self, tensor: torch.Tensor, origin: Origin = VARIABLE) -> None:
        """Sets the origin of the tensor's storage, and drops its constant part and its fact."""
        if tensor.layout == torch.strided:
            storage, unreadable = tensor.untyped_storage(), not origin.variable and tensor.is_meta
            self._origins.put(storage, origin._replace(unreadable=True) if unreadable else origin)
            self._parts.pop(hash(storage), None)
            self._facts.pop(hash(storage), None)

    def note(self, tensor: torch.Tensor, fact: object) -> None:
        """Stores a fact about the tensor's storage, such as its bounds, until the storage is written to."""
        self._facts.put(tensor.untyped_storage(), fact)

    @property
    def has_facts(self) -> bool:
        return bool(self._facts)

    def fact(self, tensor: torch.Tensor, kind: type[T]) -> T | None:
        stored = self._facts.get(hash(tensor.untyped_storage())) if tensor.layout == torch.strided else None
        return stored if isinstance(stored, kind) else None

    def origin(self, tensor: torch.Tensor) -> Origin:
        if tensor.layout != torch.strided:
            return VARIABLE
        return self._origins.get(hash(tensor.untyped_storage()), VARIABLE) if tensor.numel() else _CONSTANT

    def is_constant(self, tensor: torch.Tensor) -> bool:
        """Whether all the tensor's values are constant and readable. If so, its buffers are added to `relied_on`."""
        origin = self.origin(tensor)
        if origin.variable or origin.unreadable or tensor.is_meta:
            return False
        self.relied_on |= origin.rests_on
        return True

    def has_part(self, tensor: torch.Tensor) -> bool:
        stored = self._parts.get(hash(tensor.untyped_storage())) if tensor.layout == torch.strided else None
        return stored is not None and stored.dtype == tensor.dtype

    def constant_part(self, tensor: torch.Tensor) -> ConstantPart | None:
        if self.has_part(tensor):
            return self._parts[hash(tensor.untyped_storage())].read(tensor)
        return ConstantPart.all_of(tensor) if self.is_constant(tensor) and not tensor.is_quantized else None

    def parameters_in(self, tensors: Iterable[torch.Tensor]) -> frozenset[nn.Parameter]:
        return frozenset().union(*[self.origin(tensor).parameters for tensor in tensors])

    def first_use(self, parameters: frozenset[nn.Parameter]) -> int:
        """Marks the parameters as used, and returns the number of elements in those that were not used before."""
        unused = parameters - self._counted
        self._counted |= unused
        return sum(parameter.numel() for parameter in unused)

    def needs_decomposition(self, invoked: Invocation) -> bool:
        """Whether constants could get lost unless the operator is decomposed, as in `mask.type_as(weight)`."""
        is_mixed = len({self.origin(tensor).variable for tensor in invoked.inputs}) > 1
        return (is_mixed or any(map(self.has_part, invoked.inputs))) and _derivation(invoked.func) is None

    def part_of_result(self, invoked: Invocation) -> ConstantPart | None:
        """Returns the constant part of the operator's first result. Call this before it runs: it may write in place."""
        func, named = invoked.func, invoked.named
        given = (value for name, value in named.items() if name not in invoked.outs)
        inputs = tensors_in(given) if invoked.outs else invoked.inputs
        derive = _derivation(func)
        has_parts = derive and self._parts and any(map(self.has_part, inputs))
        if not (invoked.written or has_parts or (derive and invoked.name in MAKE_PARTS)):
            return None
        if not any(self.origin(tensor).variable for tensor in inputs) and "nondeterministic_seeded" not in invoked.tags:
            return None
        part = None
        if has_parts or (derive and self._may_make_part(invoked.name, named, inputs)):
            args = map_only(torch.Tensor, self._part_or_nothing, named)
            try:
                part = derive(lambda plain: call_by_name(out_of_place(func), plain), args)
            except (RuntimeError, IndexError):  # The operator is about to raise, or has no kernel for a stand-in.
                part = None
        for tensor in invoked.written:
            # The elements that a write through a view does not touch stay constant.
            if not _is_whole(tensor) and not self.has_part(tensor) and self.is_constant(tensor):
                whole = whole_storage(tensor)
                self._parts.put(tensor.untyped_storage(), _StoredPart(whole, ConstantPart.all_of(whole.clone())))
        return part

    def _may_make_part(self, name: str, named: dict[str, Any], inputs: list[torch.Tensor]) -> bool:
        if name in ("pad", "constant_pad_nd"):  # A signal's padding is a step, and not worth an array of its size.
            return bool(self.parameters_in(inputs) or named["value"])
        by_itself = name in ("tril", "triu", "diag_embed", "fill", "zero")
        return name in MAKE_PARTS and (by_itself or any(map(self.is_constant, inputs)))

    def _part_or_nothing(self, tensor: torch.Tensor) -> ConstantPart:
        return self.constant_part(tensor) or ConstantPart.none_of(tensor)

    def joint_origin(self, invoked: Invocation, inputs: Sequence[torch.Tensor]) -> Origin:
        """Returns the origin of a result that is computed from `inputs`, and records the buffers among them as read."""
        storages = (tensor.untyped_storage() for tensor in inputs if tensor.layout == torch.strided)
        self.read.update(filter(None, map(self._names.get, storages)) if self._names else ())
        draw = [Origin(variable=True, is_incidental=True)] if "nondeterministic_seeded" in invoked.tags else []
        return _joined([*map(self.origin, inputs), *draw])

    def record(
        self,
        origin: Origin,
        changed: Sequence[torch.Tensor],
        first: torch.Tensor | None = None,
        part: ConstantPart | None = None,
    ) -> None:
        """Records the tensors that an operator made or wrote to. `part` is the constant part of its `first` result."""
        for tensor in changed:
            if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
                continue
            storage, fitted = tensor.untyped_storage(), _fitted(part, tensor) if part and tensor is first else None
            if storage in self._names:
                self.updated.add(self._names[storage])
            if _is_whole(tensor) or hash(storage) not in self._origins:
                self.mark(tensor, origin)
                if fitted and fitted.tells_something:
                    self._parts.put(storage, _StoredPart(tensor, fitted))
            else:
                self._record_in_view(tensor, origin, fitted)

    def _record_in_view(self, tensor: torch.Tensor, origin: Origin, part: ConstantPart | None) -> None:
        storage, before = tensor.untyped_storage(), self.origin(tensor)
        stored = self._parts[hash(storage)] if self.has_part(tensor) else None
        self.mark(tensor, _joined([before, origin]))
        if stored:
            stored.write(tensor, part or ConstantPart.none_of(tensor))
            self._parts.put(storage, stored)
        elif part and part.tells_something:
            self._parts.put(storage, _StoredPart(tensor, part))

    def buffers(self) -> dict[str, torch.Tensor]:
        """Returns the model's current buffers, with its plain tensor attributes."""
        return _buffers_of(self._model)

    def note_replaced_buffers(self) -> None:
        """Marks the buffers that the run replaced as updated, unless they were rebuilt from literals and shapes."""
        for name, tensor in self.buffers().items():
            origin = self.origin(tensor)
            is_replaced = name in self._storages and tensor.untyped_storage() is not self._storages[name]
            if is_replaced and (origin.variable or origin.rests_on):
                self.updated.update([name] if origin.variable else origin.rests_on & {name})


def _joined(origins: Sequence[Origin]) -> Origin:
    if origins and origins.count(origins[0]) == len(origins) and (origins[0].variable or not origins[0].is_incidental):
        return origins[0]
    variable, parameters, rests_on, unreadable, is_incidental, is_separate = zip(_CONSTANT, *origins)
    return Origin(
        any(variable),
        frozenset().union(*parameters),
        frozenset().union(*rests_on),
        any(unreadable),
        any(variable) and all(compress(is_incidental, variable)),
        any(is_separate),
    )


def _buffers_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Lists a model's buffers, with the tensors that are plain attributes, which serve as buffers too."""
    plain = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return {
        name: buffer for name, buffer in (plain | dict(model.named_buffers())).items() if buffer.layout == torch.strided
    }


@cache
def _derivation(func: Any) -> Any:
    if func.namespace != "aten" or out_of_place(func) is None:
        return None
    is_pointwise = "pointwise" in tags_of(func) and "nondeterministic_seeded" not in tags_of(func)
    return DERIVATIONS.get(plain_name(func), of_any_pointwise if is_pointwise else None)


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size() and 0 not in tensor.stride()


def _fitted(part: ConstantPart, tensor: torch.Tensor) -> ConstantPart | None:
    """Converts the part to the tensor's dtype and rank; None if it does not fit the tensor."""
    if part.shape != tuple(tensor.shape) or tensor.is_quantized or part.value.is_complex():
        return None
    value = (
        part.value if tensor.is_floating_point() else torch.where(part.variable, part.value.new_zeros(()), part.value)
    )
    value, variable = (
        array[(None,) * (tensor.dim() - array.dim())]
        for array in (value.to(tensor.dtype, copy=not part.is_fresh), part.variable)
    )
    return ConstantPart(part.shape, value, variable if part.is_fresh else variable.clone())
