"""Traces the taints of a scenario, along every branch that a padding mask or a random draw decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from rfcli.analysis import Remark
from rfcli.errors import Place
from rfcli.frontends.pytorch.trace import Settings, TaintTrace, trace_taints
from rfcli.gate.baseline import Baseline
from rfcli.gate.lengths import FEWEST_STEPS
from rfcli.gate.runs import LOG, Failure
from rfcli.gate.trace_witness import MOST_PATHS, TOO_MANY_PATHS, each_branch_path, is_on_the_path
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.network import Layer
from rfcli.network.taint import Taint
from rfcli.probe.paths import Path

_SOFT_MASK = "its mask has a finite fill, which large scores overcome; mask with `-torch.inf`"


@dataclass(frozen=True)
class TaintTraces:
    """The traces of one path."""

    traces: tuple[TaintTrace, ...] = ()
    unknown: Remark | None = None
    is_stopped: bool = False

    @property
    def written_out_norms(self) -> frozenset[tuple[str, Place | None]]:
        return frozenset(norm for trace in self.traces for norm in trace.written_out_norms)


class TaintWitness:
    def __init__(self, baseline: Baseline) -> None:
        self.training_statistics: dict[str, Layer] = {}
        self._baseline = baseline
        self._paths: list[tuple[LoadedModel, Path, TaintTraces]] = []

    def on_the_path_of(self, loaded_model: LoadedModel, path: Path) -> TaintTraces | None:
        """Returns the traces of an earlier scenario that ran the same operators, if there is one.

        A trace of a step or two shows no breach, whatever the operators do. So it stands for no longer input.
        """
        scenario, shortest = loaded_model.scenario, min(loaded_model.length, FEWEST_STEPS)
        earlier = (
            (taken, traces)
            for call, taken, traces in self._paths
            if call.scenario.training == scenario.training and call.length >= shortest
        )
        return next((traces for taken, traces in earlier if is_on_the_path(scenario, path, taken)), None)

    def trace(
        self, loaded_model: LoadedModel, path: Path, taints: Sequence[Taint], hook_points: Sequence[HookPoint]
    ) -> TaintTraces:
        LOG.info("tracing %s on %s: element by element", loaded_model.name, loaded_model.inputs[0])

        def traced(settings: Settings) -> TaintTrace | Failure:
            trace = partial(trace_taints, loaded_model.runnable, taints, hook_points, settings)
            return self._baseline.runs.traced(loaded_model, trace, bool(settings.answers))

        each = each_branch_path(traced, self._baseline.trace.settings)
        results, scenario = list(islice(each, MOST_PATHS)), loaded_model.scenario
        failures = [result for result in results[1:] if isinstance(result, Failure) and not result.is_refusal]
        failures = [results[0]] if isinstance(results[0], Failure) else failures
        failures += [TOO_MANY_PATHS] if next(each, None) else []
        traces = tuple(result for result in results if isinstance(result, TaintTrace))
        remarks = [Remark(*trace.unknown, scenario) for trace in traces if trace.unknown]
        # A mask on a line that the given call has too is measured on each path.
        measured = {self._baseline.trace.network.layers[index].place for index in self._baseline.trace.soft_masks}
        unmeasured = (layer for trace in traces for layer in trace.soft_masks if layer.place not in measured)
        remarks += [Remark(layer, _SOFT_MASK, scenario) for layer in unmeasured]
        remarks += [Remark(None, failure.reason, scenario, failure.place) for failure in failures]
        self.training_statistics |= {layer.name: layer for trace in traces for layer in trace.training_statistics}
        found = TaintTraces(traces, next(iter(remarks), None), any(failure.is_stop for failure in failures))
        self._paths.append((loaded_model, path, found))
        return found
