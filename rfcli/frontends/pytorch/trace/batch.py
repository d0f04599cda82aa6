"""Traces a model across the rows of its batch, and tells whether they stay apart."""

from collections.abc import Mapping
from dataclasses import dataclass

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.flow.batch_rows import RowFollower, keeps_rows, where_rows_meet
from rfcli.frontends.pytorch.trace.flow.pending_layers import PendingNetwork
from rfcli.frontends.pytorch.trace.layer_names import layer_for
from rfcli.frontends.pytorch.trace.path_search import record
from rfcli.frontends.pytorch.trace.recorder import Following
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint, ModuleResult, Returned
from rfcli.network import INPUT, Layer


@dataclass(frozen=True)
class RowTrace:
    mixed_at: Layer | None = None
    unknown: tuple[Layer, str] | None = None
    """A layer that cannot be modelled, and why."""
    written_out_norms: frozenset[tuple[str, Place | None]] = frozenset()
    """As in `Trace`, but for the norms on any signal."""


def trace_rows(loaded_model: LoadedModel, settings: Settings, row_dims: Mapping[HookPoint, int]) -> RowTrace:
    """Traces whether rows read each other. `row_dims` holds the tensors to judge, each with its batch dimension."""
    recording = record(loaded_model, settings, Following(RowFollower))
    recorder, unknown = recording.recorder, recording.recorder.pending.graph_break
    for hook_point, dim in row_dims.items():
        dep_map, fallback = None, None
        if isinstance(hook_point, Returned) and hook_point.name in recording.results:
            dep_map, fallback = recording.results[hook_point.name]
        elif isinstance(hook_point, ModuleResult):
            dep_map = recorder.module_dep_maps.get(hook_point.path)
        if dep_map is None or dim >= dep_map.rank or dep_map.shape[dim] % (loaded_model.rows or 1):
            continue  # Training mode may return other things.
        if lost := [term.layer for term in dep_map.terms if term.layer != INPUT]:
            unknown = unknown or min(lost)
        elif not keeps_rows(dep_map, dim, loaded_model.rows or 1):
            return RowTrace(mixed_at=layer_for(where_rows_meet(dep_map) or fallback or recorder.operations[-1]))
    norms = frozenset(recorder.statistics.written_out)
    return RowTrace(None, None if unknown is None else first_unknown(recorder.pending, unknown), norms)


def first_unknown(pending: PendingNetwork, index: int) -> tuple[Layer, str]:
    """Returns the layer that made this pending layer unknown, and the reason."""
    while earlier := [edge.source for edge in pending.layers[index].edges if pending.layers[edge.source].unknown]:
        index = min(earlier)
    pending_layer = pending.layers[index]
    assert pending_layer.operation is not None
    return layer_for(pending_layer.operation), next(
        step.unknown_because for edge in pending_layer.edges for step in edge.steps if step.unknown_because
    )
