"""Keeps shadows by storage, so that a write through a view reaches every tensor that shares it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from rfcli.frontends.pytorch.trace.by_storage import ByStorage
from rfcli.frontends.pytorch.trace.flow.drafts import Operation
from rfcli.frontends.pytorch.trace.flow.joining import merged
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.terms import Term, tidied


class Reinterpreted(Exception):
    """A storage is read or written as another element type, which its shadow cannot follow."""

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
        return as_strided(flat[self.offset :], self.shape, [stride * flat.itemsize for stride in self.strides])


@dataclass(slots=True)
class _Contents:
    elements: int
    element_size: int
    writes: list[tuple[_View, Shadow]] = field(default_factory=list)
    """Not yet spread into `flat`: most storages are written once and read through the same view."""
    flat: list[Term] = field(default_factory=list)
    trail: tuple[Operation, ...] = ()
    held: bool = False
    views: dict[_View, Shadow] = field(default_factory=dict)

    def derive(self, view: _View) -> Shadow:
        if any(other.element_size != self.element_size for other in (view, *(at for at, _ in self.writes))):
            raise Reinterpreted
        for written, shadow in self.writes:
            self._spread(written, shadow)
        self.writes.clear()
        terms = merged(tidied(term.mapped(view.into)) for term in self.flat)
        return Shadow(view.shape, terms, trail=self.trail, held=self.held, untried=True)

    def _spread(self, view: _View, shadow: Shadow) -> None:
        for term in self.flat:
            view.into(term.present)[...] = False
        for term in shadow.parts or shadow.terms:
            alike = (old for old in self.flat if old.layer == term.layer and old.stencil == term.stencil)
            free = (old for old in alike if not view.into(old.present).any())
            target = next(free, None)
            if target is None:
                target = term.mapped(lambda array: np.zeros(self.elements, array.dtype))
                self.flat.append(target)
            for flat, values in zip((*target.codes, target.present), (*term.codes, term.present)):
                view.into(flat)[...] = values


class Shadows:
    def __init__(self) -> None:
        self._stored: ByStorage[_Contents] = ByStorage()

    def has(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and hash(tensor.untyped_storage()) in self._stored and tensor.numel() > 0

    def _contents(self, tensor: torch.Tensor) -> _Contents | None:
        has_elements = tensor.layout == torch.strided and tensor.numel()
        return self._stored.get(hash(tensor.untyped_storage())) if has_elements else None

    def get(self, tensor: torch.Tensor) -> Shadow:
        if (contents := self._contents(tensor)) is None:
            return Shadow(tuple(tensor.shape))
        view = _View.of(tensor)
        return contents.views.get(view) or contents.views.setdefault(view, contents.derive(view))

    def known(self, tensor: torch.Tensor) -> Shadow | None:
        """Gives the shadow, if it is at hand without further work."""
        return contents.views.get(_View.of(tensor)) if (contents := self._contents(tensor)) else None

    def forget(self, tensor: torch.Tensor) -> None:
        """Drops all that is known of the tensor's storage."""
        self._stored.pop(hash(tensor.untyped_storage()), None)

    def anywhere_in(self, tensor: torch.Tensor) -> list[Shadow]:
        """Gives all that was ever put into the tensor's storage."""
        contents = self._stored[hash(tensor.untyped_storage())]
        return [Shadow((), tuple(contents.flat)), *(shadow for _, shadow in contents.writes)]

    def note(self, tensor: torch.Tensor, shadow: Shadow) -> None:
        """Records the shadow of a new tensor, or of a new view of an old one: no element changes."""
        if contents := self._contents(tensor):
            contents.views[_View.of(tensor)] = shadow
        elif shadow.terms:
            self.write(tensor, shadow)

    def write(self, tensor: torch.Tensor, shadow: Shadow, operation: Operation | None = None) -> None:
        if not tensor.numel():
            return
        storage, view = tensor.untyped_storage(), _View.of(tensor)
        elements = storage.nbytes() // view.element_size
        if hash(storage) not in self._stored or (tensor.numel() == elements and 0 not in view.strides):
            self._stored.put(storage, _Contents(elements, view.element_size))
        contents = self._stored[hash(storage)]
        if operation and tensor.numel() < elements:
            # Whatever is made of the whole tensor later is this write's doing.
            earlier = (*contents.trail, *shadow.trail)
            contents.trail = (replace(operation, earlier=earlier, shape=(), params=0, macs=0, counted=False),)
        else:
            contents.trail = shadow.trail
        contents.held = shadow.held
        contents.writes.append((view, shadow))
        contents.views = {view: shadow}
