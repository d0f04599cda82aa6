"""Records a run's path: which operators the model calls at which source lines, and how much work they are."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from math import isqrt
from operator import attrgetter
from typing import Any

import torch

from rfcli.errors import ModelRaised
from rfcli.model.devices import Query, noting_scripted_functions, on_each_device_query
from rfcli.model.foreign import Foreign, as_lowered
from rfcli.model.isolation import has_changed, has_drawn
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import Invocation, tensors_in
from rfcli.model.places import current_lines
from rfcli.model.process import numpy_draws, on_one_thread
from rfcli.model.runner import run_whole
from rfcli.model.sandbox import NativeCalls, current_sandbox

_OPERATOR = 10_000
"""The overhead of one operator call, as the number of elements that take as long to process."""
_OPERATOR_WITHOUT_VALUES = 50_000
"""The same overhead on the meta device, where PyTorch computes most shapes in Python."""
_WORTH_THREADS = 1 << 22
"""The elements of an operator that takes a few milliseconds."""
_MACS_PER_ELEMENT = 32
_MATRIX_PRODUCTS = {"linear", "matmul", "mm", "bmm", "einsum", "addmm", "baddbmm"}
_RECURRENCES = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_CHANGE_NO_POSITION = {"expand", "contiguous"}
"""Operators that do not count towards a path, since models call them only at some sizes."""
_PADS = {"pad", "constant_pad_nd"}
_IS_META = attrgetter("is_meta")
_DRAWS = ("rand", "bernoulli", "multinomial", "uniform", "normal", "exponential", "poisson", "geometric")


@dataclass
class Path:
    """The record of one untraced forward pass."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each output, by name."""
    steps: set[object] = field(default_factory=set)
    """Each pair of consecutive operators, with their lines and flags. Sizes and iteration counts are left out."""
    digest: int = 0
    """A hash of all the operators in order, with their shapes and numeric arguments."""
    operators: int = 0
    work: int = 0
    """The cost, in elements read or written. Unlike seconds, this is the same on every machine."""
    is_worth_threads: bool = False
    """Whether some operator is so much work that several threads pay for waking them."""
    draws: set[object] = field(default_factory=set)
    """The lines at which PyTorch draws random numbers, other than for dropout, and each other source of them."""
    queries: set[Query] = field(default_factory=set)
    """What the model has asked about its device, in a scenario that tells it of another one."""
    scripted_functions: set[object] = field(default_factory=set)
    has_norms_or_dropout: bool = False
    """Whether it calls a dropout, or an operator that `has_an_eval_form`."""
    padded_sizes: set[tuple[int, int]] = field(default_factory=set)
    """The size before and after each padding that only adds to the end of a dimension."""


def path_of(loaded_model: LoadedModel) -> Path:
    """Runs the model and records its path. Raises ModelRaised only if the model also raises without operator hooks."""
    if isinstance(
        loaded_model.model, Foreign
    ):  # Its own runtime decides which inputs it accepts, and its lowered model shows the operators.
        run_whole(loaded_model)
    recorder = _PathRecorder(loaded_model.runnable.model)
    try:
        recorder.path.shapes = run_whole(loaded_model, recorder.at_operator, recorder.around)
    except ModelRaised:
        recorder.path.shapes = run_whole(loaded_model, around=recorder.around_plain_run)
        recorder.path.steps.add(object())  # Its path is unknown, and so equals no other.
        recorder.path.digest = id(recorder)
        recorder.path.is_worth_threads = recorder.path.has_norms_or_dropout = True
    return recorder.path


def threads_for(paths: Sequence[Path]) -> AbstractContextManager[object]:
    """Limits untraced runs to one thread, if these paths show that no operator is worth more."""
    return on_one_thread() if paths and not any(path.is_worth_threads for path in paths) else nullcontext()


def queries_of(loaded_model: LoadedModel) -> set[Query]:
    """Returns the `queries` of the call's path. The run has no hook on the operators, and so is faster."""
    recorder = _PathRecorder(loaded_model.model)
    run_whole(loaded_model, around=recorder.around_plain_run)
    return recorder.path.queries


def changes_its_state(loaded_model: LoadedModel) -> bool:
    """Whether a forward pass changes the model's state. The model must be in eval mode already."""
    changes = []

    @contextmanager
    def around() -> Iterator[None]:
        yield
        changes.append(has_changed(loaded_model.model))

    run_whole(loaded_model, around=around)
    return any(changes)


class _PathRecorder:
    _native_calls: NativeCalls
    _release_threads: Callable[[], None]

    def __init__(self, model: torch.nn.Module) -> None:
        self.path, self._model, self._last = Path(), model, 0

    @contextmanager
    def around(self) -> Iterator[None]:
        python, numpy = random.getstate(), numpy_draws()
        with on_one_thread() as self._release_threads, as_lowered(), self.around_plain_run():
            yield
        used = {"python": random.getstate() != python, "numpy": numpy_draws() != numpy, "own": has_drawn(self._model)}
        self.path.draws.update(source for source, is_used in used.items() if is_used)

    @contextmanager
    def around_plain_run(self) -> Iterator[None]:
        """Records device queries, and stops another device's branch from passing wrong tensors to a compiled kernel."""
        with ExitStack() as scope:
            self._native_calls = scope.enter_context(NativeCalls(current_sandbox()))

            def note_device_query(query: Query) -> None:
                self.path.queries.add(query)
                if query in (Query.BRANCH, Query.AUTOCAST):
                    self._native_calls.watch(True)

            scope.enter_context(on_each_device_query(note_device_query))
            scope.enter_context(noting_scripted_functions(self.path.scripted_functions))
            yield

    def at_operator(self, invoked: Invocation) -> Any:
        self._native_calls.unwatched(self._note_step, invoked)
        result = invoked.run()
        self._native_calls.unwatched(self._note_work, invoked, result)
        return result

    def _note_step(self, invoked: Invocation) -> None:
        path, values = self.path, invoked.named.values()
        step = hash((id(invoked.func), current_lines(), *map(_size_independent_part, values)))
        if invoked.name not in _CHANGE_NO_POSITION:
            path.steps.add((self._last, step))
            self._last = step
        path.digest = hash((path.digest, step, *map(_size_or_value, values)))
        if invoked.name.startswith(_DRAWS):
            path.draws.add(step)
        if ("dropout" in invoked.name and invoked.named.get("p")) or has_an_eval_form(invoked):
            path.has_norms_or_dropout = True
        if invoked.name in _PADS:
            path.padded_sizes.update(_padded_at_the_end(invoked.inputs[0].shape, invoked.named["pad"]))

    def _note_work(self, invoked: Invocation, result: object) -> None:
        path, results = self.path, tensors_in([result])
        path.operators += 1
        if any(map(_IS_META, results)):
            path.work += _OPERATOR_WITHOUT_VALUES
        else:
            elements = 0 if invoked.is_view else _elements(invoked, results)
            path.work += _OPERATOR + elements
            if elements > _WORTH_THREADS and not path.is_worth_threads:
                path.is_worth_threads = True
                self._release_threads()


def has_an_eval_form(invoked: Invocation) -> bool:
    """Whether it is a norm with running statistics, or an RReLU, whose draws shift with the signs of all its inputs."""
    return invoked.named.get("running_mean") is not None or invoked.name.startswith("rrelu")


def _padded_at_the_end(shape: Sequence[int], amounts: Sequence[int]) -> Iterator[tuple[int, int]]:
    for size, before, after in zip(reversed(shape), amounts[::2], amounts[1::2]):
        if after > 0 and not before:
            yield size, size + after


def _size_independent_part(value: object) -> object:
    """Returns the part of an argument that does not change with the input's size: a rank, a flag or a string."""
    if type(value) is int:
        return None
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    return value.dim() if isinstance(value, torch.Tensor) else None


def _size_or_value(value: object) -> object:
    if isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_size_or_value, value))
    return value.shape if isinstance(value, torch.Tensor) and not value.is_nested else None


def _elements(invoked: Invocation, results: list[torch.Tensor]) -> int:
    """Estimates the work of one operator call, in elements."""
    inputs, name, made = invoked.inputs, invoked.name, sum(result.numel() for result in results)
    macs = 0
    if name == "embedding":
        return made
    if name in _MATRIX_PRODUCTS and len(inputs) > 1:
        left, right = inputs[1:3] if "add" in name else inputs[:2]
        macs = isqrt(left.numel() * right.numel() * made)
    elif name.startswith("conv") and len(inputs) > 1:
        macs = made * inputs[1].numel() // max(1, len(inputs[1]))
    elif name in _RECURRENCES:
        macs = sum(weight.numel() for weight in inputs[1:]) * inputs[0].numel() // max(1, inputs[0].shape[-1])
    elif name == "scaled_dot_product_attention" and not inputs[0].is_nested:
        macs = (2 * inputs[0].shape[-1] + _MACS_PER_ELEMENT) * inputs[0].shape[:-1].numel() * inputs[1].shape[-2]
    return made + sum(tensor.numel() for tensor in inputs) + macs // _MACS_PER_ELEMENT
