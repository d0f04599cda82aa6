"""All that is known during one traced run, and where in the model the run is."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.branches.conditions import BranchConditions
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint, Fingerprints
from rfcli.frontends.pytorch.trace.constants import ConstantPropagation
from rfcli.frontends.pytorch.trace.flow.call_tables import TableBuilder
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.dependency_store import DependencyStore
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.pending_layers import ModuleCall, Operation, PendingLayer, PendingNetwork
from rfcli.frontends.pytorch.trace.flow.taint_follower import TaintFollower
from rfcli.frontends.pytorch.trace.hook_points import HookPoints
from rfcli.frontends.pytorch.trace.input_maps import TracedInputs
from rfcli.frontends.pytorch.trace.lineage import Lineage
from rfcli.frontends.pytorch.trace.moe_routing import Routing
from rfcli.frontends.pytorch.trace.ops import OperatorCall
from rfcli.frontends.pytorch.trace.ops.quantized import FloatForms
from rfcli.frontends.pytorch.trace.rule_results import dep_map_or_unknown
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.spectra import Spectra
from rfcli.frontends.pytorch.trace.statistics import TrainingStatistics
from rfcli.frontends.pytorch.trace.unseen import Unseen
from rfcli.model.foreign import Foreign
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import Invocation
from rfcli.model.places import current_place
from rfcli.model.process import numpy_draws
from rfcli.model.runner import HookPoint
from rfcli.network import TIME


@dataclass(frozen=True)
class Following:
    """What a run follows in place of the positions on the axes."""

    builder: Callable[[PendingNetwork], LayerBuilder]
    hook_points: Collection[HookPoint] = ()
    """The tensors to keep, where taints are followed."""


class Recorder:
    """Holds each tracker's tables for one run. The hooks report to it, through `dispatch.py` and `modules.py`."""

    def __init__(
        self, loaded_model: LoadedModel, settings: Settings, conditions: BranchConditions, following: Following | None
    ) -> None:
        model, main = loaded_model.model, loaded_model.inputs[0]
        size = tuple(main.axes.values())
        self.pending = PendingNetwork(
            [PendingLayer((), size, None, repeats=(1,) * len(size))], settings.fitting, main.batch or 1, len(size)
        )
        builder = following.builder if following else LayerBuilder if settings.state_dims is None else TableBuilder
        self.builder = builder(self.pending)
        self.dep_maps, self.constants = DependencyStore(), ConstantPropagation(model, settings.lessons.updated_buffers)
        self.unseen = Unseen(self.constants, settings.lessons.unseen_storages)
        self.fingerprints, self.conditions = Fingerprints(), conditions
        self.inputs = TracedInputs(loaded_model, self.builder, self.dep_maps, self.constants, self.fingerprints)
        self.routing = Routing(self.builder, self.dep_maps, self.constants, self.fingerprints, conditions)
        self.spectra = Spectra(self.builder, self.dep_maps, self.constants)
        self.float_forms = FloatForms(self.constants)
        self.returned: dict[str, Fingerprint] = {}
        """The fingerprint of each output, and of each value that has left PyTorch at a graph break."""
        self.has_stood_in, self.is_foreign = False, isinstance(model, Foreign)
        self.module_outputs: dict[str, int] = {}
        """For each module, the pending layer that its first call returns."""
        self.module_calls: dict[str, list[int | None]] = {}
        """For each module, the pending layer that each call returns: see `Network.module_calls`."""
        self.module_dep_maps: dict[str, DependencyMap] = {}
        """What each module first returned; kept only while rows are followed."""
        self.hook_points = HookPoints(self.dep_maps, self.pending)
        self.lineage = None
        if following and isinstance(self.builder, TaintFollower):
            self.lineage = Lineage(self.builder, self.dep_maps, following.hook_points)
        self.operations: list[Operation] = []
        self.statistics = TrainingStatistics(self.constants, self.fingerprints, settings.lessons)
        self.swap_ahead = loaded_model.swap
        """The swap of --from, until the run reaches it. Nothing before that can depend on what is followed."""
        self.failed_in: ModuleCall | None = None
        self.settings, self.is_training = settings, loaded_model.scenario.training
        self.time = list(main.axes).index(TIME) if TIME in main.axes and not following else None
        """The time axis, if positions along one are followed."""
        if settings.may_give_up and self.time not in settings.fitting.lists:
            self.pending.gives_up_on = self.time
            is_an_image = len(size) > 1 and TIME not in main.axes and not following
            self.pending.gives_up_on_scans = is_an_image and not (settings.fitting.scans or settings.fitting.lists)
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.aliases: dict[int, list[str]] = {}
        """The further paths of each module that is registered more than once."""
        for path, module in model.named_modules(remove_duplicate=False):
            if path != self.paths[id(module)]:
                self.aliases.setdefault(id(module), []).append(path)
        self.calls = [ModuleCall(model, "", 1)]
        self.turns: Counter[str] = Counter()
        self._order = count()
        self.pauses = 0
        self.open_scripts = 0
        """The number of scripted functions and methods that are running."""
        self.place: Place | None = None
        """The source line of the operator that is running."""
        self.first_numpy_draws = numpy_draws()
        self.composite: str | None = None
        """The operator that the model called, while the simpler ones that it is split into run."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def depends_on_input(self, tensor: torch.Tensor) -> bool:
        return self.dep_maps.has(tensor) or self.routing.orders.has(tensor)

    def dep_map_of(self, tensor: torch.Tensor, operation: Operation) -> DependencyMap:
        return dep_map_or_unknown(tensor, self.dep_maps, self.builder, operation)

    def call(self, func: Any, name: str, named: dict[str, Any], results: Sequence[torch.Tensor]) -> OperatorCall:
        """Records an operation, and returns the call as its rule sees it."""
        operation = self.operation(name, results[0].shape)
        self.operations.append(operation)
        return OperatorCall(func, named, results, operation, self.builder, self.dep_maps, self.constants)

    def call_of(self, invoked: Invocation, results: Sequence[torch.Tensor]) -> OperatorCall:
        call = self.call(invoked.func, invoked.name, invoked.named, results)
        call.defaults = invoked.defaults
        return call

    def operation(self, name: str, shape: Sequence[int], *, locate: bool = True) -> Operation:
        name = (self.composite or name).lstrip("_")
        place = (self.place or current_place()) if locate else None
        return Operation(name, name, self.calls[-1], place, next(self._order), tuple(shape))
