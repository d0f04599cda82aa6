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
from rfcli.harness.operators import by_name, tensors_in, written_by
from rfcli.harness.outputs import first_tensor
from rfcli.harness.places import current_place
from rfcli.harness.state import Protect, numpy_draws
from rfcli.harness.subject import Subject
from rfcli.network import SAME, TIME, Edge
from rfcli.trace.aten import is_view, plain_name, run
from rfcli.trace.custom import apply_custom, custom_rule, module_answer
from rfcli.trace.feeding import Feed
from rfcli.trace.flow.drafts import Draft, Drafts, ModuleCall, Operation, uncounted
from rfcli.trace.flow.finishing import module_output_layer
from rfcli.trace.flow.rows import RowSettler
from rfcli.trace.flow.settling import Settler
from rfcli.trace.flow.shadow import Shadow
from rfcli.trace.flow.storage import Reinterpreted, Shadows
from rfcli.trace.ops import Call, Rule, Unmodelled, rule_of
from rfcli.trace.ops.elementwise import SHAPE_ONLY
from rfcli.trace.outlets import Outlets
from rfcli.trace.settings import Settings
from rfcli.trace.statistics import TrainingStatistics
from rfcli.trace.unseen import Unseen
from rfcli.trace.values import Ledger
from rfcli.trace.values.ledger import FREE, Origin

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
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
        self.settler = RowSettler(self.drafts) if follows_rows else Settler(self.drafts)
        self.shadows, self.ledger = Shadows(), Ledger(model, settings.lessons.updated_buffers)
        self.unseen = Unseen(self.ledger, settings.lessons.strangers)
        self.feed = Feed(subject, self.settler, self.shadows, self.ledger)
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
        """The shadow of one of the model's outputs, and an operation to blame if no other is."""
        self._read([tensor])
        operation = self._operation("output", tensor.shape)
        return self._shadow_or_unknown(tensor, operation), operation

    def give_up(self, name: str, reason: str) -> None:
        """From here on, whatever the model does may depend on the whole input."""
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
        rule, results = custom_rule(module), tensors_in(output.values() if isinstance(output, dict) else [output])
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
            handler = Rule(lambda call: apply_custom(call, module_answer(rule, module, args, kwargs, call)))
            self._apply(call, handler, ())

    def _note_module_output(self, tensor: torch.Tensor) -> None:
        operation, caller = self._operation("output", tensor.shape, locate=False), self._calls[-1]
        shadow, layer = module_output_layer(self.settler, self._shadow_or_unknown(tensor, operation), operation)
        self.shadows.note(tensor, shadow)
        if self.settler.follows_rows:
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

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any], mode: AbstractContextManager[Any]) -> Any:
        inputs, written = tensors_in([*args, *kwargs.values()]), written_by(func, args, kwargs)
        for tensor in written:
            self._protect(tensor)
        if self._pauses:
            result = run(func, args, kwargs, inputs)
            self.unseen.forget(inputs)
            self.ledger.record(FREE, None, inputs, tensors_in([result]), written)
            return result
        is_the_models_own = self._composite is None
        result = self._follow(func, args, kwargs, inputs, written, mode)
        if self._finds_operands and is_the_models_own:
            self.outlets.note_call(func, current_place(), () if written else inputs)
        return result

    def _follow(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        written: list[torch.Tensor],
        mode: AbstractContextManager[Any],
    ) -> Any:
        name, named = plain_name(func), by_name(func, args, kwargs)
        if name == "lift_fresh" and not self.ledger.knows(inputs[0]):  # The numbers of torch.tensor(), or of numpy.
            is_drawn = _is_numpy_memory(inputs[0]) and numpy_draws() != self._numpy_draws
            self.ledger.mark(inputs[0], Origin(free=is_drawn))
        if name not in _SHAPE_ONLY:
            self._read(inputs, values=not is_view(func) or func.has_kernel_for_dispatch_key(_COMPOSITE))
        if torch.Tag.inplace_view in func.tags and name != "set":
            return run(func, args, kwargs, inputs)
        if name == "embedding":
            self.feed.looked_up(named["indices"], len(named["weight"]))

        traced, rule = any(map(self.shadows.has, inputs)), rule_of(func)
        if custom := custom_rule(func):
            rule = Rule(lambda call: apply_custom(call, custom(*args, **kwargs)))
        needs_pieces = rule is None if traced else self.ledger.needs_pieces(func, inputs)
        if needs_pieces and func.has_kernel_for_dispatch_key(_COMPOSITE):
            outer, self._composite = self._composite, self._composite or name
            try:
                with mode:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                self._composite = outer

        with _as_a_bug():
            part = self.ledger.part_of_result(func, named, written)
            read = [] if name in _SHAPE_ONLY else inputs
            origin = self.ledger.joint_origin(func, read, traced=any(map(self.shadows.has, read)))
        try:
            result = run(func, args, kwargs, inputs)
        except RuntimeError:
            if name.startswith("_assert"):  # If the model catches this, it has branched on a value.
                self.escape(name, inputs)
            raise
        results = tensors_in([result]) or written
        untraceable = any(tensor.layout != torch.strided or tensor.is_nested for tensor in results)
        if (traced and untraceable) or (not results and not name.startswith(_GIVE_NO_VALUE) and result is not None):
            self.escape(self._composite or name, inputs)
        elif traced and not results and not name.startswith(_GIVE_NO_VALUE):
            self.escape(self._composite or name, inputs, values=False)
        elif traced and results and (rule or not is_view(func)):  # Any view's shadow follows from its storage.
            call = self._call(func, name, named, results)
            call.result_part = part if part and part.shape == call.shape else None
            self._apply_operator_rule(call, rule, named, inputs, written)
        with _as_a_bug():
            self.ledger.record(origin, part, inputs, results, written)
            self.unseen.made(name, result)
        return result

    def _apply_operator_rule(
        self,
        call: Call,
        rule: Rule | None,
        named: dict[str, Any],
        inputs: list[torch.Tensor],
        written: list[torch.Tensor],
    ) -> None:
        operation, name = call.operation, plain_name(call.func)
        operation.weighted = bool(self.ledger.parameters_in(inputs))
        operation.params = self.ledger.first_use(inputs)
        operation.unreadable = any(self.ledger.origin(own).unreadable and own.numel() > 1 for own in inputs)
        if self._training and isinstance(first := next(iter(named.values())), torch.Tensor):
            shadow = self._shadow_or_unknown(first, operation)
            if (frozen := self.statistics.without(name, named, shadow, operation)) is None:
                return
            call = replace(call, _args=frozen)
        self._apply(call, rule, written)
        if any(_is_numpy_memory(tensor) and self.ledger.origin(tensor) == Origin() for tensor in written):
            self.escape("numpy", written)

    def escape(self, name: str, tensors: Sequence[torch.Tensor], *, values: bool = True) -> None:
        """A tensor leaves torch, so whatever the model does from here on may depend on it.

        Unless its `values` are handed over, a weight may leave: PyTorch itself asks where weights lie.
        """
        with torch._C.DisableTorchFunction():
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
        layer, earlier = self.settler.unknown(shadows, (), operation, reason).terms[0].layer, self.drafts.escape
        if earlier is not None:
            self.drafts.layers[layer].edges += (Edge(earlier, (SAME,) * len(self.drafts.layers[earlier].size)),)
        self.drafts.escape = layer

    def _apply(self, call: Call, rule: Rule | None, written: Sequence[torch.Tensor]) -> None:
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

    def _by_rule(self, call: Call, rule: Rule | None) -> Sequence[Shadow]:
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
            layer = self.settler.unknown(shadows, (), call.operation, reason).terms[0].layer
        else:
            # What reads every position already cannot read more, whatever it does.
            edges = [Edge(source, (SAME,) * len(size)) for source in sources]
            layer = self.drafts.add(edges, size, call.operation, uncounted(s for sh in shadows for s in sh.trail))
        if sizes_vary:
            self.drafts.escape = layer
        return [self.settler.spread(layer, tuple(result.shape)) for result in call.results]

    def _shadow_or_unknown(self, tensor: torch.Tensor, operation: Operation) -> Shadow:
        try:
            return self.shadows.get(tensor)
        except Reinterpreted as problem:
            return self.settler.unknown(self.shadows.anywhere_in(tensor), tuple(tensor.shape), operation, str(problem))

    def _call(self, func: Any, name: str, named: dict[str, Any], results: Sequence[torch.Tensor]) -> Call:
        operation = self._operation(name, results[0].shape)
        self.operations.append(operation)
        return Call(func, named, results, operation, self.settler, self.shadows, self.ledger)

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
    """Indexing is tagged as data-dependent in size, but is so only with a boolean mask."""
    return "indices" not in call or any(t.dtype == torch.bool for t in tensors_in(call["indices"]))


def _is_numpy_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.untyped_storage().resizable()
