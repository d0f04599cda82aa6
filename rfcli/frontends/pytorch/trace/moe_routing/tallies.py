"""Recognises the tensors that count routed rows, or say whether there are any."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprints
from rfcli.frontends.pytorch.trace.by_storage import ByStorage
from rfcli.frontends.pytorch.trace.ops import OperatorCall
from rfcli.model.operators import shares

_COPIES = ("to", "_to_copy", "clone", "contiguous", "reshape", "flatten")
_COUNT_BY_VALUE = ("bincount", "histc")
_AGAINST_ZERO = {"eq": 0, "ne": 0, "gt": 0, "le": 0, "greater": 0, "ge": 1, "lt": 1}


class Holds(Enum):
    """What a tensor says about the routing: the chosen experts, their counts, offsets, or whether a count is zero."""

    CHOICES = auto()
    COUNTS = auto()
    OFFSETS = auto()
    """Sums and differences of counts."""
    EMPTINESS = auto()


class Spread(Enum):
    """How the pretended counts distribute the rows among the groups."""

    EVEN = auto()
    LOPSIDED = auto()
    ONE_EACH = auto()

    def ends(self, total: int, groups: int) -> list[int]:
        """Returns the index at which each group's rows end."""
        if self is Spread.EVEN:
            return [total * (n + 1) // groups for n in range(groups)]
        return [min(n + 1, total) if self is Spread.ONE_EACH else total for n in range(groups - 1)] + [total]


@dataclass(frozen=True)
class Tally:
    """The role of one tensor in the routing."""

    root: int
    """The fingerprint of the first integer or boolean tensor that it derives from, such as a router's top indices."""
    holds: Holds = Holds.CHOICES
    is_pretended: bool = False
    """The tensor holds made-up counts in place of the true ones, so Python may read them without a graph break."""
    rows: int | None = None
    """The true number of rows, if the tensor is a single number."""


class Tallies:
    """The `Tally` of each storage in one run."""

    def __init__(self, spread: Spread) -> None:
        self.borders: dict[int, set[int]] = {}
        """By root, the rows at which the pretended counts start a new group."""
        self._known: ByStorage[Tally] = ByStorage()
        self._spread = spread

    def of(self, tensor: torch.Tensor) -> Tally | None:
        return self._known.get(hash(tensor.untyped_storage())) if tensor.layout == torch.strided else None

    def hand_on(self, key: torch.Tensor, results: Sequence[torch.Tensor]) -> None:
        """Records that `results` derive from the same routing choices as `key`."""
        if tally := self.of(key):
            for result in results:
                self._known.put(result.untyped_storage(), Tally(tally.root))

    def note(self, call: OperatorCall, name: str, sources: Sequence[torch.Tensor], prints: Fingerprints) -> None:
        """Notes what a call's results hold. `sources` are its arguments that depend on the input."""
        if not self._known and all(result.is_floating_point() for result in call.results):
            return
        given = list(map(self.of, sources))
        first = (
            given[0] if given and all(tally and given[0] and tally.root == given[0].root for tally in given) else None
        )
        for result in call.results:
            if not any(result is target for target in call.written) and any(
                shares(result, source) for source in sources
            ):
                continue
            is_integer = not (result.is_floating_point() or result.is_complex())
            if first and (is_integer or name in (*_COPIES, *_COUNT_BY_VALUE, "scatter", "cumsum")):
                self._known.put(result.untyped_storage(), self._derived(call, name, first, given))
            elif is_integer:
                self._known.put(result.untyped_storage(), Tally(prints.of_storage(result).strict))
            elif call.written:
                self._known.pop(hash(result.untyped_storage()), None)

    def _derived(self, call: OperatorCall, name: str, first: Tally, given: Sequence[Tally | None]) -> Tally:
        kinds = {tally and tally.holds for tally in given}
        others_are_constant = all(self.of(tensor) or call.constants.is_constant(tensor) for _, tensor in call.tensors())
        if name in _COPIES or (name in ("logical_not", "bitwise_not") and first.holds is Holds.EMPTINESS):
            return first
        reads = call.dep_maps.known(call.results[0])
        if reads and any(map(reads.varies_along, range(reads.rank))):
            return Tally(first.root)  # The result is per row, so it is no count over the rows.
        if kinds == {Holds.CHOICES} and name in ("sum", "count_nonzero", *_COUNT_BY_VALUE):
            return Tally(first.root, Holds.COUNTS, self._pretend(call.results[0], first.root), _true_count(call))
        against = call.get("other") if name in _AGAINST_ZERO else None
        is_test = first.holds is Holds.COUNTS and isinstance(against, int) and against == _AGAINST_ZERO[name]
        if is_test or (name == "any" and first.holds is Holds.CHOICES):
            return Tally(first.root, Holds.EMPTINESS, rows=first.rows if is_test else _true_count(call))
        adds_up = name in ("cumsum", "add", "sub", "cat", "pad", "constant_pad_nd") and others_are_constant
        if adds_up and kinds <= {Holds.COUNTS, Holds.OFFSETS}:
            return replace(
                first, holds=Holds.OFFSETS, is_pretended=all(tally and tally.is_pretended for tally in given)
            )
        return Tally(first.root)

    def _pretend(self, counts: torch.Tensor, root: int) -> bool:
        """Overwrites per-group counts, so that which experts run does not depend on this input. True if it did."""
        if counts.dim() != 1 or len(counts) < 2 or counts.is_meta:
            return False
        ends = self._spread.ends(int(counts.sum()), len(counts))
        counts.copy_(torch.tensor(ends).diff(prepend=torch.zeros(1, dtype=torch.long)))
        self.borders.setdefault(root, {0}).update(ends)
        return True


def _true_count(call: OperatorCall) -> int | None:
    return None if call.results[0].numel() > 1 or call.first.is_meta else int(call.first.count_nonzero())
