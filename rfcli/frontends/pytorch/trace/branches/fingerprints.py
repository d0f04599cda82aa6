"""Gives each tensor a number that stands for how it was computed, so that two runs can be compared."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from rfcli.frontends.pytorch.harness.operators import Invocation, fresh
from rfcli.frontends.pytorch.harness.state import has_memory

IsRouted = Callable[[torch.Tensor], bool]
_MAY_COPY = ("reshape", "flatten", "contiguous", "clone")
_NUMBERS = count()
_FROM_OUTSIDE: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
"""What no run has made, such as a weight, has one number in all runs."""


class Fingerprint(NamedTuple):
    strict: int
    lenient: int
    """Leaves out the work on routed rows, which a model may skip where there are none."""
    sizeless: int
    """Leaves out how many routed rows there are."""


class Fingerprints:
    def __init__(self) -> None:
        self._made: WeakKeyDictionary[torch.UntypedStorage, Fingerprint] = WeakKeyDictionary()
        self.draws = 0

    def of(self, value: Any, is_routed: IsRouted | None = None) -> Fingerprint:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                return _joined(next(_NUMBERS), [])
            if not value.numel():
                return _joined((value.shape, value.dtype), [])
            view = value.shape, value.stride(), value.storage_offset(), value.dtype, value.is_conj()
            whole = self.of_storage(value)
            number = hash(view)
            sizeless = whole.sizeless if is_routed and is_routed(value) else hash((number, whole.sizeless))
            return Fingerprint(hash((number, whole.strict)), hash((number, whole.lenient)), sizeless)
        if isinstance(value, list | tuple):
            own = _joined("list", [self.of(item, is_routed) for item in value])
            return own._replace(sizeless=0) if is_routed and all(isinstance(item, int) for item in value) else own
        return _joined(repr(value), [])  # As numbers, -1 and -2 have the same hash.

    def of_storage(self, tensor: torch.Tensor) -> Fingerprint:
        storage = tensor.untyped_storage()
        return self._made.get(storage) or _joined(_FROM_OUTSIDE.setdefault(storage, next(_NUMBERS)), [])

    def of_call(self, invoked: Invocation, is_routed: IsRouted | None = None) -> Fingerprint:
        """Gives the fingerprint of an operator's call. Ask before it runs: it may write in place."""
        draws = "nondeterministic_seeded" in invoked.tags and not is_routed
        self.draws += draws
        parts = [self.of(value, is_routed) for value in invoked.named.values()]
        own = _joined((invoked.func, draws and self.draws), parts)
        # Whether these give a view or a copy depends on the size.
        return own._replace(sizeless=parts[0].sizeless) if is_routed and invoked.name in _MAY_COPY else own

    def note(self, call: Fingerprint, invoked: Invocation, results: Sequence[torch.Tensor]) -> None:
        for index, tensor in enumerate((*invoked.written, *fresh(results, invoked.inputs))):
            self.put(tensor, _joined(index, [call]) if index else call)

    def name(self, tensor: torch.Tensor, *parts: Any) -> None:
        """Gives a tensor that no operator has made the fingerprint of these parts."""
        self.put(tensor, self.of(parts))

    def name_by_value(self, tensor: torch.Tensor) -> None:
        if has_memory(tensor) and not tensor.is_quantized:
            flat = tensor.new_empty(tensor.numel(), device="cpu").copy_(tensor.flatten())
            self.name(tensor, hash(flat.view(torch.uint8).numpy().tobytes()))

    def put(self, tensor: torch.Tensor, fingerprint: Fingerprint) -> None:
        if tensor.layout == torch.strided and not tensor.is_nested:
            self._made[tensor.untyped_storage()] = fingerprint


def _joined(label: object, parts: list[Fingerprint]) -> Fingerprint:
    if not parts:
        return Fingerprint(number := hash(label), number, number)
    number, (strict, lenient, sizeless) = hash(label), zip(*parts)
    return Fingerprint(hash((number, strict)), hash((number, lenient)), hash((number, sizeless)))
