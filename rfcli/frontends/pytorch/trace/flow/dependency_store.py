"""Stores dependency maps by storage, so that a write through a view reaches every tensor that shares the storage."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from rfcli.frontends.pytorch.trace.by_storage import ByStorage
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.flow.terms import Term, merged, tidied


class Reinterpreted(Exception):
    """A storage is read or written as another dtype, which its dependency map cannot follow."""

    def __init__(self) -> None:
        super().__init__("it reads memory that was written as another type")


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    element_size: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_View":
        return tuple.__new__(
            cls, (tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.element_size())
        )

    def into(self, flat: Any) -> Any:
        """Returns this view of an array that has one element for each element of the storage."""
        return as_strided(flat[self.offset :], self.shape, [stride * flat.itemsize for stride in self.strides])


@dataclass(slots=True)
class _Contents:
    """The dependencies of one storage."""

    elements: int
    element_size: int
    writes: list[tuple[_View, DependencyMap]] = field(default_factory=list)
    """The writes not yet applied to `flat`. Most storages are written once and read through the same view."""
    flat: list[Term] = field(default_factory=list)
    """Terms whose arrays have one element for each element of the storage."""
    trail: tuple[Operation, ...] = ()
    held: bool = False
    views: dict[_View, DependencyMap] = field(default_factory=dict)

    def derive(self, view: _View) -> DependencyMap:
        """Applies the pending writes to `flat`, and returns the dependency map of a view."""
        if any(other.element_size != self.element_size for other in (view, *(at for at, _ in self.writes))):
            raise Reinterpreted
        for written, dep_map in self.writes:
            self._spread(written, dep_map)
        self.writes.clear()
        terms = merged(tidied(term.mapped(view.into)) for term in self.flat)
        return DependencyMap(view.shape, terms, trail=self.trail, held=self.held, untried=True)

    def _spread(self, view: _View, dep_map: DependencyMap) -> None:
        for term in self.flat:
            view.into(term.present)[...] = False
        for term in dep_map.parts or dep_map.terms:
            alike = (old for old in self.flat if old.layer == term.layer and old.stencil == term.stencil)
            unused = (old for old in alike if not view.into(old.present).any())
            target = next(unused, None)
            if target is None:
                target = term.mapped(lambda array: np.zeros(self.elements, array.dtype))
                self.flat.append(target)
            for flat, values in zip((*target.codes, target.present), (*term.codes, term.present)):
                view.into(flat)[...] = values


class DependencyStore:
    """The dependency map of every tensor that depends on the input."""

    def __init__(self) -> None:
        self._stored: ByStorage[_Contents] = ByStorage()

    def has(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and hash(tensor.untyped_storage()) in self._stored and tensor.numel() > 0

    def _contents(self, tensor: torch.Tensor) -> _Contents | None:
        has_elements = tensor.layout == torch.strided and tensor.numel()
        return self._stored.get(hash(tensor.untyped_storage())) if has_elements else None

    def get(self, tensor: torch.Tensor) -> DependencyMap:
        if (contents := self._contents(tensor)) is None:
            return DependencyMap(tuple(tensor.shape))
        view = _View.of(tensor)
        return contents.views.get(view) or contents.views.setdefault(view, contents.derive(view))

    def known(self, tensor: torch.Tensor) -> DependencyMap | None:
        """Returns the tensor's dependency map if it is cached for this view; otherwise None."""
        return contents.views.get(_View.of(tensor)) if (contents := self._contents(tensor)) else None

    def forget(self, tensor: torch.Tensor) -> None:
        """Drops all that is known of the tensor's storage."""
        self._stored.pop(hash(tensor.untyped_storage()), None)

    def anywhere_in(self, tensor: torch.Tensor) -> list[DependencyMap]:
        """Returns maps that together cover every element of the tensor's storage, whatever the view."""
        contents = self._stored[hash(tensor.untyped_storage())]
        return [DependencyMap((), tuple(contents.flat)), *(dep_map for _, dep_map in contents.writes)]

    def note(self, tensor: torch.Tensor, dep_map: DependencyMap) -> None:
        """Records the dependency map of a new tensor, or of a new view of an old one: no element changes."""
        if contents := self._contents(tensor):
            contents.views[_View.of(tensor)] = dep_map
        elif dep_map.terms:
            self.write(tensor, dep_map)

    def write(self, tensor: torch.Tensor, dep_map: DependencyMap, operation: Operation | None = None) -> None:
        """Records that the tensor's elements are overwritten. `operation` is the one that writes them."""
        if not tensor.numel():
            return
        storage, view = tensor.untyped_storage(), _View.of(tensor)
        elements = storage.nbytes() // view.element_size
        if hash(storage) not in self._stored or (tensor.numel() == elements and 0 not in view.strides):
            self._stored.put(storage, _Contents(elements, view.element_size))
        contents = self._stored[hash(storage)]
        if operation and tensor.numel() < elements:
            # A layer that is later made of the whole tensor is attributed to this partial write.
            earlier = (*contents.trail, *dep_map.trail)
            contents.trail = (replace(operation, earlier=earlier, shape=(), params=0, macs=0, counted=False),)
        else:
            contents.trail = dep_map.trail
        contents.held = dep_map.held
        contents.writes.append((view, dep_map))
        contents.views = {view: dep_map}
