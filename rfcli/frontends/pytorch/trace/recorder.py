"""All that is known during one traced run, and where in the model the run is."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.applying import shadow_or_unknown
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint, Fingerprints
from rfcli.frontends.pytorch.trace.branches.questions import Questions
from rfcli.frontends.pytorch.trace.feeding import Feed
from rfcli.frontends.pytorch.trace.flow.call_tables import TableMaker
from rfcli.frontends.pytorch.trace.flow.drafts import Draft, Drafts, ModuleCall, Operation
from rfcli.frontends.pytorch.trace.flow.layering import LayerMaker
from rfcli.frontends.pytorch.trace.flow.rows import RowFollower
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.storage import Shadows
from rfcli.frontends.pytorch.trace.ops import Call
from rfcli.frontends.pytorch.trace.outlets import Outlets
from rfcli.frontends.pytorch.trace.routing import Routing
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.spectra import Spectra
from rfcli.frontends.pytorch.trace.statistics import TrainingStatistics
from rfcli.frontends.pytorch.trace.unseen import Unseen
from rfcli.frontends.pytorch.trace.values import Ledger
from rfcli.model.foreign import Foreign
from rfcli.model.places import current_place
from rfcli.model.process import numpy_draws
from rfcli.model.subject import Subject
from rfcli.network import TIME


class Recorder:
    def __init__(self, subject: Subject, settings: Settings, questions: Questions, *, follows_rows: bool) -> None:
        model, main = subject.model, subject.inputs[0]
        size = (main.batch,) if follows_rows else tuple(main.axes.values())
        self.drafts = Drafts([Draft((), size, None, repeats=(1,) * len(size))], settings.fitting, main.batch or 1)
        maker = RowFollower if follows_rows else LayerMaker if settings.state_dims is None else TableMaker
        self.maker = maker(self.drafts)
        self.shadows, self.ledger = Shadows(), Ledger(model, settings.lessons.updated_buffers)
        self.unseen = Unseen(self.ledger, settings.lessons.strangers)
        self.prints, self.questions = Fingerprints(), questions
        self.feed = Feed(subject, self.maker, self.shadows, self.ledger, self.prints)
        self.routing = Routing(self.maker, self.shadows, self.ledger, self.prints, questions)
        self.spectra = Spectra(self.maker, self.shadows, self.ledger)
        self.returned: dict[str, Fingerprint] = {}
        """By output, and for each value that has escaped."""
        self.has_stood_in, self.is_foreign = False, isinstance(model, Foreign)
        self.module_outputs: dict[str, int] = {}
        """What each module's first call gives."""
        self.module_calls: dict[str, list[int | None]] = {}
        """What each of its calls on the signal gives; None where that is no layer."""
        self.module_shadows: dict[str, Shadow] = {}
        """What each module first returned; kept only while rows are followed."""
        self.outlets = Outlets(self.shadows, self.drafts)
        self.operations: list[Operation] = []
        self.statistics = TrainingStatistics(self.ledger, self.prints, settings.lessons)
        self.failed_in: ModuleCall | None = None
        self.settings, self.is_training = settings, subject.scenario.training
        self.time = list(main.axes).index(TIME) if TIME in main.axes and not follows_rows else None
        """The time axis, if positions along one are followed."""
        if settings.may_give_up and self.time not in settings.fitting.lists:
            self.drafts.gives_up_on = self.time
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.calls = [ModuleCall(model, "", 1)]
        self.turns: Counter[str] = Counter()
        self._order = count()
        self.pauses = 0
        self.place: Place | None = None
        """Of the operator that is running."""
        self.first_numpy_draws = numpy_draws()
        self.composite: str | None = None
        """The operator that the model called, while its pieces run."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def depends_on_input(self, tensor: torch.Tensor) -> bool:
        return self.shadows.has(tensor) or self.routing.orders.has(tensor)

    def shadow_of(self, tensor: torch.Tensor, operation: Operation) -> Shadow:
        return shadow_or_unknown(tensor, self.shadows, self.maker, operation)

    def call(self, func: Any, name: str, named: dict[str, Any], results: Sequence[torch.Tensor]) -> Call:
        operation = self.operation(name, results[0].shape)
        self.operations.append(operation)
        return Call(func, named, results, operation, self.maker, self.shadows, self.ledger)

    def operation(self, name: str, shape: Sequence[int], *, locate: bool = True) -> Operation:
        name = (self.composite or name).lstrip("_")
        place = (self.place or current_place()) if locate else None
        return Operation(name, name, self.calls[-1], place, next(self._order), tuple(shape))
