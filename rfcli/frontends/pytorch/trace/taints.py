"""Traces which input positions reach each element of a model's tensors, exactly, at one size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.batch import first_unknown
from rfcli.frontends.pytorch.trace.branches.conditions import Answers
from rfcli.frontends.pytorch.trace.flow.taint_follower import TaintFollower
from rfcli.frontends.pytorch.trace.layer_names import layer_for
from rfcli.frontends.pytorch.trace.path_search import record
from rfcli.frontends.pytorch.trace.recorder import Following
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.network import Layer
from rfcli.network.taint import Node, Taint


@dataclass(frozen=True)
class TaintTrace:
    ends: Mapping[HookPoint, Node]
    """The tensor at each hook point that the run has reached."""
    unknown: tuple[Layer, str] | None
    """A layer on the way to one of them that cannot be modelled, and why."""
    incidental_answers: Answers
    training_statistics: tuple[Layer, ...]
    written_out_norms: frozenset[tuple[str, Place | None]]
    """These three are as in `Trace`."""
    soft_masks: tuple[Layer, ...]
    """The operations whose mask holds only while the scores are small."""


def trace_taints(
    loaded_model: LoadedModel, taints: Sequence[Taint], hook_points: Sequence[HookPoint], settings: Settings
) -> TaintTrace:
    recorder = record(loaded_model, settings, Following(partial(TaintFollower, taints), hook_points)).recorder
    follower, lineage, unknown, ends = recorder.builder, recorder.lineage, recorder.pending.graph_break, {}
    assert isinstance(follower, TaintFollower) and lineage is not None
    for hook_point, (dep_map, node) in lineage.captured.items():
        unknown = unknown or follower.unknown_layer(dep_map)
        layer = node.layer if node else partial(layer_for, recorder.operation("output", dep_map.shape, locate=False))
        ends[hook_point] = Node(layer, (node,) if node else (), dep_map.shape, follower.reads(dep_map), computes=False)
    return TaintTrace(
        ends,
        None if unknown is None else first_unknown(recorder.pending, unknown),
        recorder.conditions.incidental_answers,
        tuple(map(layer_for, recorder.statistics.found)),
        frozenset(recorder.statistics.written_out),
        tuple(layer_for(operation) for operation in recorder.operations if operation.soft_mask),
    )
