"""Gives each tensor a hash of how it was computed, so that two runs can be compared."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch

from rfcli.frontends.pytorch.trace.by_storage import ByStorage
from rfcli.model.memory import has_memory
from rfcli.model.operators import Invocation

IsRouted = Callable[[torch.Tensor], bool]
_MAY_COPY = ("reshape", "flatten", "contiguous", "clone")
_NUMBERS = count()


class Fingerprint(NamedTuple):
    """Three hashes of the operators and arguments that made a tensor. `strict` leaves nothing out."""

    strict: int
    lenient: int
    """Leaves out the work on routed rows, which a model may skip for an expert that gets no rows."""
    sizeless: int
    """Leaves out how many routed rows there are."""


_NO_STORAGE = Fingerprint(0, 0, 0)
_FROM_OUTSIDE: ByStorage[Fingerprint] = ByStorage()
"""The fingerprints of the storages that no run made, such as weights. They are the same in all runs."""


class Fingerprints:
    """The fingerprint of each storage in one run."""

    def __init__(self) -> None:
        self._made: ByStorage[Fingerprint] = ByStorage()
        self.draws = 0

    def of(self, value: Any) -> Fingerprint:
        return self._of_all("value", [value], None)

    def of_storage(self, tensor: torch.Tensor) -> Fingerprint:
        key = hash(storage := tensor.untyped_storage())
        known = self._made.get(key) or _FROM_OUTSIDE.get(key)
        return known or _FROM_OUTSIDE.put(storage, Fingerprint(number := next(_NUMBERS), number, number))

    def of_call(self, invoked: Invocation, is_routed: IsRouted | None = None) -> Fingerprint:
        """Returns the fingerprint of an operator call. Call this before the operator runs: it may write in place."""
        draws = "nondeterministic_seeded" in invoked.tags and not is_routed
        self.draws += draws
        fingerprint = self._of_all((id(invoked.func), draws and self.draws), invoked.named.values(), is_routed)
        if is_routed and invoked.name in _MAY_COPY:  # Whether these return a view or a copy depends on the size.
            return fingerprint._replace(sizeless=self.of_storage(invoked.inputs[0]).sizeless)
        return fingerprint

    def _of_all(self, label: object, values: Collection[Any], is_routed: IsRouted | None) -> Fingerprint:
        wholes = [_NO_STORAGE]
        form = hash((label, self._form(values, wholes, None)))
        sizeless_form = hash((label, self._form(values, [], is_routed))) if is_routed else form
        strict, lenient, sizeless = zip(*wholes)
        return Fingerprint(hash((form, strict)), hash((form, lenient)), hash((sizeless_form, sizeless)))

    def _form(self, values: Iterable[Any], wholes: list[Fingerprint], is_routed: IsRouted | None) -> tuple[Any, ...]:
        """Returns the values in hashable form, each tensor as its layout, and adds its storage's hash to `wholes`.

        With `is_routed`, it leaves out the layouts and integer lists that may hold the number of routed rows.
        """
        form: list[Any] = []
        for value in values:
            if not isinstance(value, torch.Tensor):
                if not isinstance(value, list | tuple):
                    form.append(repr(value))  # As numbers, -1 and -2 have the same hash.
                elif not (is_routed and all(isinstance(item, int) for item in value)):
                    form.append(self._form(value, wholes, is_routed))
            elif value.layout != torch.strided or value.is_nested:
                form.append(next(_NUMBERS))
            elif not value.numel():
                form.append((value.shape, value.dtype))
            else:
                wholes.append(self.of_storage(value))
                view = value.shape, value.stride(), value.storage_offset(), value.dtype, value.is_conj()
                form.append(None if is_routed and is_routed(value) else view)
        return tuple(form)

    def note(self, call: Fingerprint, changed: Sequence[torch.Tensor]) -> None:
        """Gives each tensor that a call made or wrote to a fingerprint that is derived from the call's."""
        for index, tensor in enumerate(changed):
            self.put(tensor, Fingerprint(*(hash((index, part)) for part in call)) if index else call)

    def name(self, tensor: torch.Tensor, *parts: Any) -> None:
        """Sets the fingerprint of a tensor that no operator made to the fingerprint of `parts`."""
        self.put(tensor, self.of(parts))

    def name_by_value(self, tensor: torch.Tensor) -> None:
        """Sets the tensor's fingerprint to a hash of its values, if they can be read."""
        if has_memory(tensor) and not tensor.is_quantized:
            flat = tensor.new_empty(tensor.numel(), device="cpu").copy_(tensor.flatten())
            self.name(tensor, hash(flat.view(torch.uint8).numpy().tobytes()))

    def put(self, tensor: torch.Tensor, fingerprint: Fingerprint) -> None:
        if tensor.layout == torch.strided and not tensor.is_nested:
            self._made.put(tensor.untyped_storage(), fingerprint)
