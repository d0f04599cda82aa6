"""Follows labels through the operators' own rules, beside the positions and without making layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rfcli.frontends.pytorch.trace.applying import by_rule, keep
from rfcli.frontends.pytorch.trace.flow.arrays import everywhere, varying
from rfcli.frontends.pytorch.trace.flow.drafts import Draft, Drafts
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.frontends.pytorch.trace.flow.rows import RowFollower, rows_read
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.storage import Reinterpreted, Shadows
from rfcli.frontends.pytorch.trace.flow.terms import Term
from rfcli.frontends.pytorch.trace.ops import Call, OperatorRule, Unmodelled


class Follower:
    """A label is a routed row, or a frequency bin. Each term stands for one source of labelled values."""

    def __init__(self, *, allows_noise: bool) -> None:
        """Starts with no labels. `allows_noise` lets a random draw, such as dropout's, differ from label to label."""
        self._allows_noise = allows_noise
        self.shadows = Shadows()
        self._maker = RowFollower(Drafts([]))

    def new_source(self, labels: int) -> int:
        self._maker.drafts.layers.append(Draft((), (labels,), None, repeats=(1,)))
        return len(self._maker.drafts.layers) - 1

    def term(self, source: int, labels: Codes) -> Term:
        return Term(source, self._maker.drafts.books(source), (labels,), everywhere(labels.ndim))

    def get(self, tensor: torch.Tensor) -> Shadow | None:
        """Gives the tensor's labels; None if it has none, or is read as another type than it was written."""
        try:
            shadow = self.shadows.get(tensor)
        except Reinterpreted:
            return None
        return shadow if shadow.terms else None

    def through(self, call: Call, rule: OperatorRule | None) -> Sequence[Shadow] | None:
        """Gives the labels of the call's results; None if the call does not treat every label apart and alike."""
        try:
            shadows = by_rule(self._own(call), rule)
        except (Unmodelled, Reinterpreted):
            return None
        labels = [rows_read(shadow) for shadow in shadows]
        if any(label is None for label in labels) or (labels[0] is not None and self._varies(call, varying(labels[0]))):
            return None
        return shadows

    def keep(self, call: Call, shadows: Sequence[Shadow]) -> None:
        keep(self._own(call), shadows)

    def _own(self, call: Call) -> Call:
        return replace(call, maker=self._maker, shadows=self.shadows, seen=set(), read=set(), afterwards=[])

    def _varies(self, call: Call, dims: list[int]) -> bool:
        """Whether an argument without labels differs along these dimensions of the result, as a place code does."""
        kind, rank = call.operation.type, len(call.shape)
        for name, tensor in call.tensors():
            origin = call.ledger.origin(tensor)
            is_noise = self._allows_noise and origin.free and not origin.parameters and not call.shadows.has(tensor)
            is_table = name in ("weight", *call.outs) or (name == "self" and kind in ("index", "copy"))
            if self.shadows.has(tensor) or is_table or is_noise or kind == "grouped_matmul":
                continue
            last = tensor.dim() - 2 if kind == "matmul" and name != "bias" else tensor.dim()
            aligned = [
                aligned_dim
                for aligned_dim in range(last)
                if aligned_dim + rank - tensor.dim() in dims and tensor.shape[aligned_dim] > 1
            ]
            is_fixed = call.ledger.is_fixed(tensor) if aligned else False
            if any(not is_fixed or (tensor != tensor.narrow(aligned_dim, 0, 1)).any() for aligned_dim in aligned):
                return True
        return False
