"""Applies the rule of each operator that a running model calls."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.harness.operators import Invocation, tensors_in, without_method_hooks
from rfcli.frontends.pytorch.harness.outputs import first_tensor, named_tensors
from rfcli.frontends.pytorch.harness.places import current_place
from rfcli.frontends.pytorch.harness.state import Protect, numpy_draws
from rfcli.frontends.pytorch.harness.subject import Subject
from rfcli.frontends.pytorch.trace.custom import apply_custom, custom_rule, module_answer
from rfcli.frontends.pytorch.trace.feeding import Feed
from rfcli.frontends.pytorch.trace.flow.drafts import Draft, Drafts, ModuleCall, Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.finishing import module_output_layer
from rfcli.frontends.pytorch.trace.flow.layering import LayerMaker
from rfcli.frontends.pytorch.trace.flow.rows import RowFollower
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.storage import Reinterpreted, Shadows
from rfcli.frontends.pytorch.trace.ops import Call, OperatorRule, Unmodelled, rule_of
from rfcli.frontends.pytorch.trace.ops.elementwise import SHAPE_ONLY
from rfcli.frontends.pytorch.trace.outlets import Outlets
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.statistics import TrainingStatistics
from rfcli.frontends.pytorch.trace.unseen import Unseen
from rfcli.frontends.pytorch.trace.values import Ledger
from rfcli.frontends.pytorch.trace.values.ledger import FREE, Origin
from rfcli.network import SAME, TIME, Edge

_GIVE_NO_VALUE = ("sym_", "is_contiguous", "is_same_size", "is_pinned", "is_set_to", "_has_compatible", "_assert")
_SHAPE_ONLY = set(SHAPE_ONLY.split())
_OUT_OF_SIGHT = "was written out of PyTorch's sight, as by a C extension or another thread, so it may hold anything"
_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "is_nonzero": "bool", "__array__": "numpy"}


class RuleCrashed(BaseException):
    """A bug in rfcli. Not an `Exception`, so that neither the model nor its error report takes it for its own."""


class Recorder:
    def __init__(self, subject: Subject, settings: Settings, protect: Protect, *, follows_rows: bool) -> None:
        model, main = subject.model, subject.inputs[0]
        size = (main.batch,) if follows_rows else tuple(main.axes.values())
        self.drafts = Drafts([Draft((), size, None, repeats=(1,) * len(size))])
        self.maker = RowFollower(self.drafts) if follows_rows else LayerMaker(self.drafts)
        self.shadows, self.ledger = Shadows(), Ledger(model, settings.lessons.updated_buffers)
        self.unseen = Unseen(self.ledger, settings.lessons.strangers)
        self.feed = Feed(subject, self.maker, self.shadows, self.ledger)
        self.module_outputs: dict[str, int] = {}
        self.module_shadows: dict[str, Shadow] = {}
        """What each module first returned; kept only while rows are followed."""
        self.outlets = Outlets(self.shadows)
        self.operations: list[Operation] = []
        self.statistics = TrainingStatistics(main, settings.lessons.updated_buffers)
        self.failed_in: ModuleCall | None = None
        self._training, self._protect = settings.training, protect
        self._finds_operands = TIME in main.axes and not follows_rows
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._calls = [ModuleCall(model, "", 1)]
        self._turns: Counter[str] = Counter()
        self._order = count()
        self._pauses = 0
        self._numpy_draws = numpy_draws()
        self._composite: str | None = None
        """The operator that the model called, while its pieces run."""

    def result(self, tensor: torch.Tensor) -> tuple[Shadow, Operation]:
        """Gives the shadow of one of the model's outputs, and an operation to blame if no other is."""
        self._read([tensor])
        operation = self._operation("output", tensor.shape)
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
            self._read(tensors_in(args))
            self._pauses += 1

    def leave(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if custom_rule(module):
            self._pauses -= 1
            if not self._pauses:
                self._apply_module_rule(module, args, kwargs, output)
        if id(module) not in self._paths:
            return
        if not self._pauses and (result := first_tensor(output)) is not None and self.shadows.has(result):
            with _as_a_bug():
                self._note_module_output(result)
        left = self._calls.pop()
        if output is None:
            self.failed_in = self.failed_in or left

    def _apply_module_rule(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        rule, results = custom_rule(module), list(named_tensors(output).values())
        named = {str(index): value for index, value in enumerate(args)} | kwargs
        self.unseen.forget(results)
        for tensor in (tensor for tensor in results if not self.ledger.knows(tensor)):
            self.ledger.mark(tensor)
        if not (rule and results):
            return
        call = self._call(None, type(module).__name__, named, results)
        if not call.traced:
            if any(isinstance(value, dict) for value in named.values()):
                self.give_up(type(module).__name__, "its rule cannot tell which of the tensors in a dict is its input")
            return
        call.operation.params = self.ledger.first_use(module.parameters())
        call.operation.weighted = call.operation.whole_module = True
        with self.paused():
            handler = OperatorRule(lambda call: apply_custom(call, module_answer(rule, module, args, kwargs, call)))
            self._apply(call, handler, ())

    def _note_module_output(self, tensor: torch.Tensor) -> None:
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
            result = invoked.run()
            self.unseen.forget(invoked.inputs)
            self.ledger.record(FREE, None, invoked.inputs, (), invoked.written)
            return result
        result = self._follow(invoked, mode)
        if self._finds_operands and self._composite is None:
            self.outlets.note_call(invoked.func, current_place(), () if invoked.written else invoked.inputs)
        return result

    def _follow(self, invoked: Invocation, mode: AbstractContextManager[Any]) -> Any:
        name, inputs = invoked.name, invoked.inputs
        if name == "lift_fresh" and not self.ledger.knows(inputs[0]):  # The numbers of torch.tensor(), or of numpy.
            self.ledger.mark(inputs[0], Origin(_is_numpy_memory(inputs[0]) and numpy_draws() != self._numpy_draws))
        read = [] if name in _SHAPE_ONLY else inputs
        self._read(read, values=not invoked.is_view or invoked.has_pieces)
        if torch.Tag.inplace_view in invoked.func.tags and name != "set":
            return invoked.run()
        if name == "embedding":
            self.feed.looked_up(invoked.named["indices"], len(invoked.named["weight"]))

        traced, rule = any(map(self.shadows.has, inputs)), rule_of(invoked)
        if custom := custom_rule(invoked.func):
            rule = OperatorRule(lambda call: apply_custom(call, custom(*invoked.args, **invoked.kwargs)))
        if invoked.has_pieces and (rule is None if traced else self.ledger.needs_pieces(invoked)):
            outer, self._composite = self._composite, self._composite or name
            try:
                with mode:
                    return invoked.run_in_pieces()
            finally:
                self._composite = outer

        with _as_a_bug():
            part = self.ledger.part_of_result(invoked)
            origin = FREE if traced and read else self.ledger.joint_origin(invoked.func, read)
        try:
            result = invoked.run()
        except RuntimeError:
            if name.startswith("_assert"):  # If the model catches this, it has branched on a value.
                self.escape(name, inputs)
            raise
        results = tensors_in([result]) or invoked.written
        untraceable = any(tensor.layout != torch.strided or tensor.is_nested for tensor in results)
        if (traced and untraceable) or (not results and not name.startswith(_GIVE_NO_VALUE)):
            self.escape(self._composite or name, inputs, values=result is not None)
        elif traced and results and (rule or not invoked.is_view):  # Any view's shadow follows from its storage.
            call = self._call(invoked.func, name, invoked.named, results)
            call.defaults, call.result_part = invoked.defaults, part if part and part.shape == call.shape else None
            self._apply_operator_rule(call, rule, invoked)
        with _as_a_bug():
            self.ledger.record(origin, part, inputs, results, invoked.written)
            self.unseen.made(name, result)
        return result

    def _apply_operator_rule(self, call: Call, rule: OperatorRule | None, invoked: Invocation) -> None:
        operation, inputs = call.operation, invoked.inputs
        operation.weighted, operation.params = bool(self.ledger.parameters_in(inputs)), self.ledger.first_use(inputs)
        operation.unreadable = any(self.ledger.origin(own).unreadable and own.numel() > 1 for own in inputs)
        if self._training:
            shadow = self._shadow_or_unknown(inputs[0], operation)
            if (frozen := self.statistics.without(invoked.name, invoked.named, shadow, operation)) is None:
                return
            call = replace(call, _args=frozen)
        self._apply(call, rule, invoked.written)
        if any(_is_numpy_memory(tensor) and self.ledger.origin(tensor) == Origin() for tensor in invoked.written):
            self.escape("numpy", invoked.written)

    def escape(self, name: str, tensors: Sequence[torch.Tensor], *, values: bool = True) -> None:
        """Gives up if a tensor that matters leaves torch, since all that follows may depend on it.

        Unless its `values` are handed over, a weight may leave: PyTorch itself asks where weights lie.
        """
        with without_method_hooks():
            self._read(tensors)
            if self._pauses or not tensors:
                return
            name = _FAMILIAR_NAMES.get(name, name).strip("_")
            operation = self._operation(name, ())
            shadows = [self._shadow_or_unknown(tensor, operation) for tensor in tensors if self.shadows.has(tensor)]
            way = "an `if` or bool()" if name == "bool" else f"{name}()"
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

    def _apply(self, call: Call, rule: OperatorRule | None, written: Sequence[torch.Tensor]) -> None:
        made_before = len(self.drafts.layers)
        with _as_a_bug():
            try:
                shadows = self._by_rule(call, rule)
            except (Unmodelled, Reinterpreted) as problem:
                for draft in (own for own in self.drafts.layers[made_before:] if own.operation is call.operation):
                    draft.successor = len(self.drafts.layers)
                shadows = self._unknown(call, str(problem))
            for tensor, shadow in zip(call.results, shadows):
                if any(tensor is target for target in written):
                    self.shadows.write(tensor, shadow, call.operation)
                else:
                    self.shadows.note(tensor, shadow)

    def _by_rule(self, call: Call, rule: OperatorRule | None) -> Sequence[Shadow]:
        if rule is None:
            raise Unmodelled(f"it has no rule for {call.func}")
        if not all(result.numel() for result in call.results):
            return [Shadow(tuple(result.shape)) for result in call.results]
        call.operation.type = rule.type or call.operation.type
        answer = rule.handler(call)
        if problem := call.overlooked(rule):
            raise Unmodelled(problem)
        return [answer] * len(call.results) if isinstance(answer, Shadow) else answer

    def _unknown(self, call: Call, reason: str) -> list[Shadow]:
        shadows = [self._shadow_or_unknown(tensor, call.operation) for tensor in call.traced]
        sources = dict.fromkeys(term.layer for shadow in shadows for term in shadow.terms)
        if not sources:
            return [Shadow(tuple(result.shape)) for result in call.results]
        size = self.drafts.layers[next(iter(sources))].size
        sizes_vary = call.func is not None and torch.Tag.dynamic_output_shape in call.func.tags and _sizes_vary(call)
        if sizes_vary or any(length for source in sources for length in self.drafts.layers[source].size):
            layer = self.maker.unknown(shadows, (), call.operation, reason).terms[0].layer
        else:
            # What reads every position already cannot read more, whatever it does.
            edges = [Edge(source, (SAME,) * len(size)) for source in sources]
            layer = self.drafts.add(edges, size, call.operation, uncounted(s for sh in shadows for s in sh.trail))
        if sizes_vary:
            self.drafts.escape = layer
        return [self.maker.spread(layer, tuple(result.shape)) for result in call.results]

    def _shadow_or_unknown(self, tensor: torch.Tensor, operation: Operation) -> Shadow:
        try:
            return self.shadows.get(tensor)
        except Reinterpreted as problem:
            return self.maker.unknown(self.shadows.anywhere_in(tensor), tuple(tensor.shape), operation, str(problem))

    def _call(self, func: Any, name: str, named: dict[str, Any], results: Sequence[torch.Tensor]) -> Call:
        operation = self._operation(name, results[0].shape)
        self.operations.append(operation)
        return Call(func, named, results, operation, self.maker, self.shadows, self.ledger)

    def _operation(self, name: str, shape: Sequence[int], *, locate: bool = True) -> Operation:
        name = (self._composite or name).lstrip("_")
        place = current_place() if locate else None
        return Operation(name, name, self._calls[-1], place, next(self._order), tuple(shape))


@contextmanager
def _as_a_bug() -> Iterator[None]:
    try:
        yield
    except RfcliError:
        raise
    except Exception as error:
        raise RuleCrashed from error


def _sizes_vary(call: Call) -> bool:
    """Whether a result's size depends on values. Indexing is tagged so, but is so only with a boolean mask."""
    return "indices" not in call or any(t.dtype == torch.bool for t in tensors_in(call["indices"]))


def _is_numpy_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.untyped_storage().resizable()
