"""Follows labels through the operators' own rules, beside the positions and without making layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rfcli.frontends.pytorch.trace.flow.arrays import everywhere, varying
from rfcli.frontends.pytorch.trace.flow.batch_rows import RowFollower, rows_read
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore, Reinterpreted
from rfcli.frontends.pytorch.trace.flow.pending_layers import PendingLayer, PendingNetwork
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.frontends.pytorch.trace.flow.terms import Term
from rfcli.frontends.pytorch.trace.ops import OperatorCall, OperatorRule, Unmodelled
from rfcli.frontends.pytorch.trace.rule_results import by_rule, keep


class Follower:
    """A label is a routed row, or a frequency bin. Each term stands for one source of labelled values."""

    def __init__(self, *, allows_noise: bool) -> None:
        """Starts with no labels. `allows_noise` lets a random draw, such as dropout's, differ from label to label."""
        self._allows_noise = allows_noise
        self.dep_maps = DependencyStore()
        self._builder = RowFollower(PendingNetwork([]))

    def new_source(self, labels: int) -> int:
        self._builder.pending.layers.append(PendingLayer((), (labels,), None, repeats=(1,)))
        return len(self._builder.pending.layers) - 1

    def term(self, source: int, labels: Codes) -> Term:
        return Term(source, self._builder.pending.books(source), (labels,), everywhere(labels.ndim))

    def get(self, tensor: torch.Tensor) -> DependencyMap | None:
        """Returns the tensor's labels; None if it has none, or is read as another type than it was written."""
        try:
            dep_map = self.dep_maps.get(tensor)
        except Reinterpreted:
            return None
        return dep_map if dep_map.terms else None

    def through(self, call: OperatorCall, rule: OperatorRule | None) -> Sequence[DependencyMap] | None:
        """Returns the labels of the call's results; None if the call does not treat every label apart and alike."""
        try:
            dep_maps = by_rule(self._own(call), rule)
        except (Unmodelled, Reinterpreted):
            return None
        labels = [rows_read(dep_map) for dep_map in dep_maps]
        if any(label is None for label in labels) or (labels[0] is not None and self._varies(call, varying(labels[0]))):
            return None
        return dep_maps

    def keep(self, call: OperatorCall, dep_maps: Sequence[DependencyMap]) -> None:
        keep(self._own(call), dep_maps)

    def _own(self, call: OperatorCall) -> OperatorCall:
        return replace(call, builder=self._builder, dep_maps=self.dep_maps, seen=set(), read=set(), afterwards=[])

    def _varies(self, call: OperatorCall, dims: list[int]) -> bool:
        """Whether an argument without labels differs along these dimensions of the result, as a place code does."""
        kind, rank = call.operation.type, len(call.shape)
        for name, tensor in call.tensors():
            origin = call.constants.origin(tensor)
            is_noise = (
                self._allows_noise and origin.variable and not origin.parameters and not call.dep_maps.has(tensor)
            )
            is_table = name in ("weight", *call.outs) or (name == "self" and kind in ("index", "copy"))
            if self.dep_maps.has(tensor) or is_table or is_noise or kind == "grouped_matmul":
                continue
            last = tensor.dim() - 2 if kind == "matmul" and name != "bias" else tensor.dim()
            aligned = [
                aligned_dim
                for aligned_dim in range(last)
                if aligned_dim + rank - tensor.dim() in dims and tensor.shape[aligned_dim] > 1
            ]
            is_constant = call.constants.is_constant(tensor) if aligned else False
            if any(not is_constant or (tensor != tensor.narrow(aligned_dim, 0, 1)).any() for aligned_dim in aligned):
                return True
        return False
