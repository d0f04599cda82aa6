"""Applies the rule of each operator that a running model calls."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import nn

from rfcli.errors import RfcliError
from rfcli.harness.operators import by_name, tensors_in, written_by
from rfcli.harness.outputs import Outlet, first_tensor
from rfcli.harness.places import current_place
from rfcli.harness.state import Protect
from rfcli.network import INPUT, SAME, Edge
from rfcli.trace.aten import is_new, is_view, may_be_a_view, run
from rfcli.trace.constants import Constants
from rfcli.trace.custom import apply_custom, custom_rule
from rfcli.trace.flow.drafts import Draft, Drafts, ModuleCall, Operation, uncounted
from rfcli.trace.flow.finishing import module_output_layer, output_layer
from rfcli.trace.flow.settling import Settler
from rfcli.trace.flow.shadow import Shadow
from rfcli.trace.flow.storage import Reinterpreted, Shadows
from rfcli.trace.flow.terms import Term, along_dim, everywhere
from rfcli.trace.ops import Call, Rule, Unmodelled, plain_name, rule_of
from rfcli.trace.ops.elementwise import SHAPE_ONLY
from rfcli.trace.strays import Strays

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_GIVE_NO_VALUE = ("sym_", "is_contiguous", "is_same_size", "is_pinned", "is_set_to", "_has_compatible", "_assert")
_SHAPE_ONLY = set(SHAPE_ONLY.split())
_OUT_OF_SIGHT = "depends on the input by a way out of sight: a C extension, another thread, numpy or text"
_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "is_nonzero": "bool", "__array__": "numpy"}


class WantsTokens(Exception):
    """The model looks its input up in an embedding, so the input has to be integers."""


class RuleCrashed(BaseException):
    """A bug in rfcli. Not an `Exception`, so that neither the model nor its error report takes it for its own."""


class Recorder:
    def __init__(self, model: nn.Module, size: tuple[int, ...], protect: Protect, strays: Strays) -> None:
        self.drafts = Drafts([Draft((), size, None)])
        self.settler, self.shadows, self.constants = Settler(self.drafts), Shadows(), Constants(model)
        self.module_outputs: dict[str, int] = {}
        self.outlets: dict[int, Outlet] = {}
        self.failed_in: ModuleCall | None = None
        self._protect, self._strays = protect, strays
        self._fed: list[Shadow] = []
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._calls = [ModuleCall(model, "", 1)]
        self._turns: Counter[str] = Counter()
        self._order = count()
        self._pauses = 0
        self._composite: str | None = None
        """The operator that the model called, while its pieces run."""

    def feed(self, tensor: torch.Tensor, dims: Sequence[int]) -> None:
        """Marks an input, whose axes run along these dimensions."""
        codes = tuple(along_dim(np.arange(tensor.shape[dim], dtype=np.int32), dim, tensor.dim()) for dim in dims)
        term = Term(INPUT, self.drafts.books(INPUT), codes, everywhere(tensor.dim()))
        self._fed.append(Shadow(tuple(tensor.shape), (term,)))
        self.shadows.write(tensor, self._fed[-1])

    def output(self, name: str, tensor: torch.Tensor) -> int | None:
        """The layer behind one of the model's outputs; None if the input has no part in it."""
        self._read([tensor])
        operation = self._operation("output", tensor.shape)
        shadow = self._shadow_or_unknown(tensor, operation)
        layer, codes = output_layer(self.settler, shadow, operation) if shadow.terms else (self.drafts.escape, None)
        if layer is not None:
            self.outlets[layer] = Outlet(codes, output=name)
        return layer

    # Modules

    def enter(self, module: nn.Module, args: Any) -> None:
        if (path := self._paths.get(id(module))) is not None:
            self._turns[path] += 1
            self._calls.append(ModuleCall(module, path, self._turns[path]))
        if custom_rule(module):
            self._read(tensors_in(args))
            self._pauses += 1

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if rule := custom_rule(module):
            results = tensors_in(output.values() if isinstance(output, dict) else [output])
            self._strays.made(filter(self.shadows.has, tensors_in(args)), "a module with a rule")
            self._pauses -= 1
            if not self._pauses and results and any(map(self.shadows.has, tensors_in(args))):
                named = {str(index): value for index, value in enumerate(args)}
                call = self._call(None, type(module).__name__, named, results)
                call.operation.params = self.constants.first_use(module.parameters())
                call.operation.weighted = call.operation.whole_module = True
                with self.paused():
                    self._apply(call, Rule(lambda call: apply_custom(call, rule(module))), ())
                    self._strays.made(results, "a module with a rule")
        if id(module) not in self._paths:
            return
        if not self._pauses and (result := first_tensor(output)) is not None and self.shadows.has(result):
            with _as_a_bug():
                self._note_module_output(result)
        left = self._calls.pop()
        if output is None:
            self.failed_in = self.failed_in or left

    def _note_module_output(self, tensor: torch.Tensor) -> None:
        operation = self._operation("output", tensor.shape, locate=False)
        shadow, layer = module_output_layer(self.settler, self._shadow_or_unknown(tensor, operation), operation)
        self.shadows.note(tensor, shadow)
        if layer is not None and self._calls[-1].path and self._calls[-1].turn == 1:
            self.module_outputs[self._calls[-1].path] = layer
            self.outlets.setdefault(layer, Outlet(shadow.terms[0].codes, self._calls[-1].path))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    # Operators

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any], mode: AbstractContextManager[Any]) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        named = by_name(func, args, kwargs)
        written = written_by(func, args, kwargs)
        for tensor in written:
            self._protect(tensor)
        if self._pauses:
            return run(func, args, kwargs, inputs)
        name = plain_name(func)
        reads_values = name not in _SHAPE_ONLY
        if self.drafts.escape is None and self._strays.called(name, (args, kwargs)):
            self._lose_track(self._fed, self._operation(name, ()), f"this call {_OUT_OF_SIGHT}")
        self._read(inputs if reads_values and not may_be_a_view(func) else written)
        if not any(map(self.shadows.has, inputs)):
            result = self._run(func, args, kwargs, inputs, written)
            self.constants.derive(func, (args, kwargs), inputs, tensors_in([result]), reads_values=reads_values)
            return result
        if torch.Tag.inplace_view in func.tags and name != "set":
            return self._run(func, args, kwargs, inputs, written)
        if name == "embedding" and named["indices"].is_floating_point():
            raise WantsTokens

        rule = rule_of(func)
        if custom := custom_rule(func):
            rule = Rule(lambda call: apply_custom(call, custom(*args, **kwargs)))
        if rule is None and func.has_kernel_for_dispatch_key(_COMPOSITE):
            outer, self._composite = self._composite, self._composite or name
            try:
                with mode:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                self._composite = outer

        overwritten = {id(tensor): tensor.clone() for tensor in written if self._has_constants(tensor)}
        result = self._run(func, args, kwargs, inputs, written)
        results = tensors_in([result]) or written
        untraceable = any(tensor.layout != torch.strided or tensor.is_nested for tensor in results)
        if untraceable or (not results and not name.startswith(_GIVE_NO_VALUE)):
            self.escape(self._composite or name, inputs)
        elif results and (rule or not is_view(func)):  # Any view's shadow follows from its storage.
            call = self._call(func, name, named, results)
            call.overwritten = overwritten
            call.operation.weighted = bool(self.constants.parameters_in(inputs))
            call.operation.params = self.constants.first_use(inputs)
            self._apply(call, rule, written)
        if torch.Tag.nondeterministic_seeded in func.tags and not reads_values:
            self.constants.mark_arbitrary(result)
        return result

    def _run(
        self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor], written: list[torch.Tensor]
    ) -> Any:
        name = plain_name(func)
        try:
            result = run(func, args, kwargs, inputs)
        except RuntimeError:
            if name.startswith("_assert"):  # If the model catches this, it has branched on a value.
                self.escape(name, inputs)
            raise
        new = [tensor for tensor in tensors_in([result]) if is_new(name, tensor, inputs)]
        if new and may_be_a_view(func) and name != "lift_fresh":
            self._read(inputs)
        self._strays.made([*new, *written], name)
        return result

    def formatted(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            self._read([tensor])
            self._strays.text_left |= self.shadows.has(tensor) and not self._pauses

    def escape(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        """A value leaves torch, so whatever the model does from here on may depend on it."""
        with torch._C.DisableTorchFunction():
            traced = [tensor for tensor in tensors if self.shadows.has(tensor)]
            self._read(tensors)
            if self._pauses or not traced:
                return
            name = _FAMILIAR_NAMES.get(name, name).strip("_")
            operation = self._operation(name, ())
            shadows = [self._shadow_or_unknown(tensor, operation) for tensor in traced]
        if any(shadow.terms for shadow in shadows):
            way = "an `if` or bool()" if name == "bool" else f"{name}()"
            self._lose_track(shadows, operation, f"a value that depends on the input leaves PyTorch through {way}")

    def _read(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._pauses or self.drafts.escape is not None:
            return
        with self.paused():
            if self._strays.read(tensors):
                self._lose_track(self._fed, self._operation("unseen", ()), f"a tensor read here {_OUT_OF_SIGHT}")

    def _lose_track(self, shadows: list[Shadow], operation: Operation, reason: str) -> None:
        layer, earlier = self.settler.unknown(shadows, (), operation, reason).terms[0].layer, self.drafts.escape
        if earlier is not None:
            self.drafts.layers[layer].edges += (Edge(earlier, (SAME,) * len(self.drafts.layers[earlier].size)),)
        self.drafts.escape = layer

    def _apply(self, call: Call, rule: Rule | None, written: Sequence[torch.Tensor]) -> None:
        traced = [tensor for tensor in tensors_in(call.args.values()) if self.shadows.has(tensor)]
        with _as_a_bug():
            try:
                shadows = self._by_rule(call, rule, traced)
            except (Unmodelled, Reinterpreted) as problem:
                shadows = self._unknown(call, traced, str(problem))
            for tensor, shadow in zip(call.results, shadows):
                if any(tensor is target for target in written):
                    self.shadows.write(tensor, shadow, call.operation)
                else:
                    self.shadows.note(tensor, shadow)

    def _by_rule(self, call: Call, rule: Rule | None, traced: list[torch.Tensor]) -> Sequence[Shadow]:
        if rule is None:
            raise Unmodelled(f"it has no rule for {call.func}")
        if not all(result.numel() for result in call.results):
            return [Shadow(tuple(result.shape)) for result in call.results]
        call.operation.type = rule.type or call.operation.type
        answer = rule.handler(call)
        call.seen.add(id(call.args.get("out")))
        # A rule that overlooked an argument would hide whatever flows through it.
        if missed := [
            name
            for name, v in call.args.items()
            if any(id(t) not in call.seen and self.shadows.has(t) for t in tensors_in([v]))
        ]:
            raise Unmodelled(f"its `{missed[0]}` depends on the input")
        return [answer] * len(call.results) if isinstance(answer, Shadow) else answer

    def _unknown(self, call: Call, traced: list[torch.Tensor], reason: str) -> list[Shadow]:
        shadows = [self._shadow_or_unknown(tensor, call.operation) for tensor in traced]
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

    def _has_constants(self, tensor: torch.Tensor) -> bool:
        try:
            return not tensor.is_meta and not self.shadows.get(tensor).present.all()
        except Reinterpreted:
            return False

    def _call(self, func: Any, name: str, named: dict[str, Any], results: Sequence[torch.Tensor]) -> Call:
        operation = self._operation(name, results[0].shape)
        return Call(func, named, results, operation, self.settler, self.shadows, self.constants)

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
    return "indices" not in call.args or any(t.dtype == torch.bool for t in tensors_in(call["indices"]))
