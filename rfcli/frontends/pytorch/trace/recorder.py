"""Applies the rule of each operator that a running model calls."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from rfcli.errors import Place
from rfcli.frontends.pytorch.harness.operators import (
    SHAPE_ONLY,
    Invocation,
    tensors_in,
    unwrapped,
    without_method_hooks,
)
from rfcli.frontends.pytorch.harness.outputs import first_tensor, named_tensors
from rfcli.frontends.pytorch.harness.places import current_place, current_site
from rfcli.frontends.pytorch.harness.state import Protect, numpy_draws
from rfcli.frontends.pytorch.harness.subject import Subject
from rfcli.frontends.pytorch.trace.applying import apply, as_a_bug, shadow_or_unknown
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprint, Fingerprints
from rfcli.frontends.pytorch.trace.branches.questions import About, Questions
from rfcli.frontends.pytorch.trace.custom import apply_custom, custom_rule, module_answer
from rfcli.frontends.pytorch.trace.feeding import Feed
from rfcli.frontends.pytorch.trace.flow.drafts import Draft, Drafts, ModuleCall, Operation
from rfcli.frontends.pytorch.trace.flow.finishing import module_output_layer
from rfcli.frontends.pytorch.trace.flow.layering import LayerMaker
from rfcli.frontends.pytorch.trace.flow.planning import is_a_piece
from rfcli.frontends.pytorch.trace.flow.rows import RowFollower
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.storage import Shadows
from rfcli.frontends.pytorch.trace.ops import Call, OperatorRule, rule_of
from rfcli.frontends.pytorch.trace.ops.rewrites import rewritten
from rfcli.frontends.pytorch.trace.outlets import Outlets
from rfcli.frontends.pytorch.trace.routing import PRETENDED, Routing
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.spectra import TRANSFORMS, Spectra
from rfcli.frontends.pytorch.trace.statistics import TrainingStatistics
from rfcli.frontends.pytorch.trace.unseen import Unseen
from rfcli.frontends.pytorch.trace.values import Ledger
from rfcli.frontends.pytorch.trace.values.bounds import bounds_of_result, out_of_bounds
from rfcli.frontends.pytorch.trace.values.ledger import FREE, Origin
from rfcli.network import SAME, TIME, Edge

_GIVE_NO_VALUE = ("sym_", "is_contiguous", "is_same_size", "is_pinned", "is_set_to", "_has_compatible", "_assert")
_GIVE_TRUTH = ("is_nonzero", "equal", "allclose")
_GIVE_ITEM = ("item", "_local_scalar_dense")
_OUT_OF_SIGHT = "was written out of PyTorch's sight, as by a C extension or another thread, so it may hold anything"
_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "is_nonzero": "bool", "__array__": "numpy"}


class Recorder:
    def __init__(
        self, subject: Subject, settings: Settings, protect: Protect, questions: Questions, *, follows_rows: bool
    ) -> None:
        model, main = subject.model, subject.inputs[0]
        size = (main.batch,) if follows_rows else tuple(main.axes.values())
        self.drafts = Drafts([Draft((), size, None, repeats=(1,) * len(size))], settings.fitting)
        self.maker = RowFollower(self.drafts) if follows_rows else LayerMaker(self.drafts)
        self.shadows, self.ledger = Shadows(), Ledger(model, settings.lessons.updated_buffers)
        self.unseen = Unseen(self.ledger, settings.lessons.strangers)
        self.prints, self.questions = Fingerprints(), questions
        self.feed = Feed(subject, self.maker, self.shadows, self.ledger, self.prints)
        self.routing = Routing(self.maker, self.shadows, self.ledger, self.prints, questions, few=settings.few_rows)
        self.spectra = Spectra(self.maker, self.shadows, self.ledger)
        self.returned: dict[str, Fingerprint] = {}
        self.has_stood_in = False
        self.module_outputs: dict[str, int] = {}
        self.module_shadows: dict[str, Shadow] = {}
        """What each module first returned; kept only while rows are followed."""
        self.outlets = Outlets(self.shadows)
        self.operations: list[Operation] = []
        self.statistics = TrainingStatistics(main, settings.lessons.updated_buffers)
        self.failed_in: ModuleCall | None = None
        self._training, self._literal, self._protect = settings.training, settings.literal, protect
        self._time = list(main.axes).index(TIME) if TIME in main.axes and not follows_rows else None
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._calls = [ModuleCall(model, "", 1)]
        self._turns: Counter[str] = Counter()
        self._order = count()
        self._pauses = 0
        self._place: Place | None = None
        """Of the operator that is running."""
        self._numpy_draws = numpy_draws()
        self._composite: str | None = None
        """The operator that the model called, while its pieces run."""

    def result(self, name: str, tensor: torch.Tensor) -> tuple[Shadow, Operation]:
        """Gives the shadow of one of the model's outputs, and an operation to blame if no other is."""
        self._read([tensor])
        operation = self._operation("output", tensor.shape)
        self.returned[name] = self.prints.of(tensor)
        with self.routing.orders.mixed_up([tensor]):
            return self._shadow_or_unknown(tensor, operation), operation

    def give_up(self, name: str, reason: str) -> None:
        """Makes all that the model does from here on unknown, since it may depend on the whole input."""
        self._lose_track(self.feed.shadows, self._operation(name, ()), reason)

    # Modules

    def enter(self, module: nn.Module, args: Any) -> None:
        if (path := self._paths.get(id(module))) is not None:
            self._turns[path] += 1
            self._calls.append(ModuleCall(module, path, self._turns[path]))
        if custom_rule(module):
            self._read(map(unwrapped, tensors_in(args)))
            self._pauses += 1

    def leave(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if custom_rule(module):
            self._pauses -= 1
            if not self._pauses:
                self._apply_module_rule(module, args, kwargs, output)
        if id(module) not in self._paths:
            return
        if not self._pauses and (result := first_tensor(output)) is not None and result is unwrapped(result):
            with as_a_bug():
                self._note_module_output(result)
        left = self._calls.pop()
        if output is None:
            self.failed_in = self.failed_in or left

    def _apply_module_rule(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        rule, results = custom_rule(module), list(named_tensors(output).values())
        named = {str(index): value for index, value in enumerate(args)} | kwargs
        if any(tensor is not unwrapped(tensor) for tensor in results):
            self.give_up(type(module).__name__, "its rule cannot be applied under vmap")
            return
        self.unseen.forget(results)
        for tensor in (tensor for tensor in results if not self.ledger.knows(tensor)):
            self.ledger.mark(tensor)
            self.prints.name(tensor, id(module), *named.values())
        if not (rule and results):
            return
        call = self._call(None, type(module).__name__, named, results)
        if any(self.routing.orders.has(tensor) for _, tensor in call.tensors()):
            self.give_up(type(module).__name__, "its rule cannot tell what it does with routed rows")
            return
        if not call.traced:
            if any(isinstance(value, dict) for value in named.values()):
                self.give_up(type(module).__name__, "its rule cannot tell which of the tensors in a dict is its input")
            return
        call.operation.params = self.ledger.first_use(module.parameters())
        call.operation.weighted = call.operation.whole_module = True
        with self.paused(), as_a_bug():
            handler = OperatorRule(lambda call: apply_custom(call, module_answer(rule, module, args, kwargs, call)))
            apply(call, handler)

    def _note_module_output(self, tensor: torch.Tensor) -> None:
        if not self.shadows.has(tensor):
            return
        operation, caller = self._operation("output", tensor.shape, locate=False), self._calls[-1]
        shadow, layer = module_output_layer(self.maker, self._shadow_or_unknown(tensor, operation), operation)
        self.shadows.note(tensor, shadow)
        if self.maker.follows_rows:
            self.module_shadows.setdefault(caller.path, shadow)
        elif layer is not None and caller.path and caller.turn == 1:
            self.module_outputs[caller.path] = layer
            self.outlets.note_module(caller.path, shadow)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    # Operators

    def operator(self, invoked: Invocation, mode: AbstractContextManager[Any]) -> Any:
        for tensor in invoked.written:
            self._protect(tensor)
        if self._pauses:
            fingerprint, result = self.prints.of_call(invoked), invoked.run()
            self.prints.note(fingerprint, invoked, tensors_in([result]))
            self.unseen.forget(invoked.inputs)
            self.ledger.record(FREE, None, invoked.inputs, (), invoked.written)
            return result
        place = self._place = current_place()
        result = self._follow(invoked, mode)
        self._place = None
        if invoked.name in TRANSFORMS and not self.maker.follows_rows:
            with as_a_bug():
                self.spectra.transformed(self._call(invoked.func, invoked.name, invoked.named, [result]), invoked.name)
        if self._time is not None and self._composite is None:
            self.outlets.note_call(invoked.func, place, () if invoked.written else invoked.inputs)
        return result

    def _follow(self, invoked: Invocation, mode: AbstractContextManager[Any]) -> Any:
        name, inputs = invoked.name, invoked.inputs
        if name == "lift_fresh" and not self.ledger.knows(inputs[0]):  # The numbers of torch.tensor(), or of numpy.
            self.ledger.mark(inputs[0], Origin(_is_numpy_memory(inputs[0]) and numpy_draws() != self._numpy_draws))
            self.prints.name_by_value(inputs[0])
        self._read([] if name in SHAPE_ONLY else inputs, values=not invoked.is_view or invoked.has_pieces)
        if torch.Tag.inplace_view in invoked.func.tags and name != "set":
            return invoked.run()
        if name == "embedding":
            self.feed.looked_up(invoked.named["indices"], len(invoked.named["weight"]))
        if (truth := self._truth(invoked)) is not None:
            return truth

        traced, rule = any(map(self._depends_on_input, inputs)), rule_of(invoked)
        if custom := custom_rule(invoked.func):
            rule = OperatorRule(lambda call: apply_custom(call, custom(*invoked.args, **invoked.kwargs)))
        pieces = None if custom else rewritten(invoked, self.ledger, self._may_select)
        is_followed = traced or any(map(self.spectra.has, inputs))
        if invoked.has_pieces and (rule is None if is_followed else self.ledger.needs_pieces(invoked)):
            pieces = pieces or invoked.run_in_pieces
        if pieces:
            outer, self._composite = self._composite, self._composite or name
            try:
                with mode:
                    return pieces()
            finally:
                self._composite = outer
        return self._run(invoked, rule, traced=traced)

    def _run(self, invoked: Invocation, rule: OperatorRule | None, *, traced: bool) -> Any:
        name, inputs = invoked.name, invoked.inputs
        read = [] if name in SHAPE_ONLY else inputs
        is_routed, sources = any(map(self.routing.orders.has, read)), list(filter(self._depends_on_input, read))
        with as_a_bug():
            part = self.ledger.part_of_result(invoked) or out_of_bounds(self.ledger, invoked)
            bounds = None if is_routed else bounds_of_result(self.ledger, invoked)
            origin = self.ledger.joint_origin(invoked.func, read)
            origin = Origin(True, only_flags=origin.only_flags) if sources else origin
            fingerprint = self.prints.of_call(invoked, self.routing.orders.has if is_routed else None)
            may_pretend = name in PRETENDED and not self._literal
            result = (
                self.routing.pretended(invoked, lambda: self._operation(name, inputs[0].shape)) if may_pretend else None
            )
        is_pretended = result is not None
        if is_pretended and not self.routing.orders.has(tensors_in([result])[0]):
            return result
        try:
            result = result if is_pretended else invoked.run()
        except RuntimeError:
            if name.startswith("_assert"):  # If the model catches this, it has branched on a value.
                self.escape(name, inputs)
            raise
        results, call = tensors_in([result]) or invoked.written, None
        untraceable = any(tensor.layout != torch.strided or tensor.is_nested for tensor in results)
        if (traced and untraceable) or (not results and not name.startswith(_GIVE_NO_VALUE)):
            self.escape(self._composite or name, inputs, values=result is not None)
        elif results and (traced or any(map(self.spectra.has, inputs))) and (rule or not invoked.is_view):
            call = self._call(invoked.func, name, invoked.named, results)  # Any view's shadow follows from its storage.
            call.defaults, call.result_part = invoked.defaults, part if part and part.shape == call.shape else None
            call.written, call.outs = invoked.written, invoked.outs
            with as_a_bug():
                self.spectra.follow(call, name, rule)
                if not is_pretended and any(map(self._depends_on_input if read else self.shadows.has, inputs)):
                    self._apply_operator_rule(call, rule, invoked, is_routed=is_routed)
        with as_a_bug():
            self.ledger.record(origin, None if is_pretended else part, inputs, results, invoked.written)
            self.prints.note(fingerprint, invoked, results)
            self.unseen.made(name, result)
            if bounds and not is_pretended:
                self.ledger.note(results[-1], bounds.of(results[-1]))
            for finish in call.afterwards if call else ():
                finish()
            if call and sources and not self._literal:
                self.routing.tallies.note(call, name, sources, lambda own: self.prints.of_storage(own).strict)
        return result

    def _depends_on_input(self, tensor: torch.Tensor) -> bool:
        return self.shadows.has(tensor) or self.routing.orders.has(tensor)

    def _may_select(self, mask: torch.Tensor) -> bool:
        return not self._literal and self.shadows.has(mask) and current_site() not in self.questions.distrusted

    def _apply_operator_rule(
        self, call: Call, rule: OperatorRule | None, invoked: Invocation, *, is_routed: bool
    ) -> None:
        operation, inputs = call.operation, invoked.inputs
        operation.weighted, operation.params = bool(self.ledger.parameters_in(inputs)), self.ledger.first_use(inputs)
        operation.unreadable = any(self.ledger.origin(own).unreadable and own.numel() > 1 for own in inputs)
        if is_routed:
            self.routing.apply(call, invoked, rule)
            return
        if operation.weighted and self._time is not None and (given := self.shadows.known(inputs[0])):
            operation.on_a_piece = is_a_piece(given, self._time, self.drafts)
        if self._training:
            shadow = self._shadow_or_unknown(inputs[0], operation)
            if (frozen := self.statistics.without(invoked.name, invoked.named, shadow, operation)) is None:
                return
            call = replace(call, _args=frozen)
        apply(call, rule)
        if any(_is_numpy_memory(tensor) and self.ledger.origin(tensor) == Origin() for tensor in invoked.written):
            self.escape("numpy", invoked.written)

    # Values that go to Python

    def _truth(self, invoked: Invocation) -> bool | None:
        """Answers an operator that gives a free truth value; None for any other, and where the answer matters."""
        inputs = invoked.inputs
        is_truth = invoked.name in _GIVE_TRUTH or (invoked.name in _GIVE_ITEM and inputs[0].dtype == torch.bool)
        if not is_truth or self._literal or all(map(self._is_fixed, inputs)):
            return None
        if (site := current_site()) in self.questions.distrusted or (inputs[0].numel() != 1 and len(inputs) == 1):
            return None
        about = About.EMPTINESS if self.routing.tests_emptiness(inputs) else About.ANYTHING
        about = About.PADDING if self.ledger.joint_origin(invoked.func, inputs).only_flags else about
        has_values = not any(tensor.is_meta for tensor in inputs)
        return self.questions.answer(site, about, lambda: invoked.run() if has_values else None, len(self.operations))

    def stands_in_for(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's `.item()` should be a stand-in, since the true number would be an escape."""
        with without_method_hooks(), self.paused():
            tensor = unwrapped(tensor)
            is_number = tensor.numel() == 1 and tensor.dtype != torch.bool and not tensor.is_complex()
            tally = self.routing.tallies.of(tensor)
            if self._pauses > 1 or self._literal or not is_number or (tally and tally.is_pretended):
                return False
            self.has_stood_in |= not self._is_fixed(tensor)
            return not self._is_fixed(tensor)

    def escape(self, name: str, tensors: Sequence[torch.Tensor], *, values: bool = True) -> None:
        """Gives up if a tensor that matters leaves torch, since all that follows may depend on it.

        Unless its `values` are handed over, a weight may leave: PyTorch itself asks where weights lie.
        """
        with without_method_hooks():
            tensors = list(map(unwrapped, tensors))
            self._read(tensors)
            if self._pauses or not tensors or (values and self.routing.lets_out(tensors)):
                return
            name = _FAMILIAR_NAMES.get(name, name).strip("_")
            operation = self._operation(name, ())
            with self.paused(), self.routing.orders.mixed_up(tensors):
                shadows = [self._shadow_or_unknown(own, operation) for own in tensors if self.shadows.has(own)]
            way = "an `if` whose two ways do different work" if name == "bool" else f"{name}()"
            # A stock norm reads its count of batches for its momentum alone.
            harmless = not values or type(self._calls[-1].module).forward is nn.BatchNorm1d.forward
            if any(shadow.terms for shadow in shadows):
                self._lose_track(shadows, operation, f"a value that depends on the input leaves PyTorch through {way}")
            elif not harmless and not all(map(self._is_fixed, tensors)):
                reason = f"a weight, a random draw or another free value leaves PyTorch through {way}"
                self._lose_track(self.feed.shadows, operation, f"{reason}, so another run may take another path")

    def _is_fixed(self, tensor: torch.Tensor) -> bool:
        part = self.ledger.fixed_part(tensor)
        return part is not None and not part.free.any()

    def _read(self, tensors: Iterable[torch.Tensor], *, values: bool = True) -> None:
        if self._pauses:
            return
        with self.paused():
            if self.unseen.is_among(tensors, reads_values=values) and self.drafts.escape is None:
                self.give_up("unseen", f"a tensor read here {_OUT_OF_SIGHT}")

    def _lose_track(self, shadows: list[Shadow], operation: Operation, reason: str) -> None:
        last = self.drafts.layers[-1].operation
        if self.drafts.escape == len(self.drafts.layers) - 1 and last and last.place == operation.place:
            return  # float() is seen as a method, and then as an operator.
        layer, earlier = self.maker.unknown(shadows, (), operation, reason).terms[0].layer, self.drafts.escape
        if earlier is not None:
            self.drafts.layers[layer].edges += (Edge(earlier, (SAME,) * len(self.drafts.layers[earlier].size)),)
        self.drafts.escape = layer

    def _shadow_or_unknown(self, tensor: torch.Tensor, operation: Operation) -> Shadow:
        return shadow_or_unknown(tensor, self.shadows, self.maker, operation)

    def _call(self, func: Any, name: str, named: dict[str, Any], results: Sequence[torch.Tensor]) -> Call:
        operation = self._operation(name, results[0].shape)
        self.operations.append(operation)
        return Call(func, named, results, operation, self.maker, self.shadows, self.ledger)

    def _operation(self, name: str, shape: Sequence[int], *, locate: bool = True) -> Operation:
        name = (self._composite or name).lstrip("_")
        place = (self._place or current_place()) if locate else None
        return Operation(name, name, self._calls[-1], place, next(self._order), tuple(shape))


def _is_numpy_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.untyped_storage().resizable()
