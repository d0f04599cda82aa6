"""One hop of a stream as a pure function of the chunk and a list of tensors, which all start as zeros."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rfcli.model.operators import shares
from rfcli.stream.comparison import as_real
from rfcli.stream.live.eager import Compiled, compiled
from rfcli.stream.live.evaluation import State
from rfcli.stream.live.hop import Hop
from rfcli.stream.live.nodes import FirstSteps, Node, Recurrence
from rfcli.stream.live.program import Program
from rfcli.stream.live.record import Recorder
from rfcli.stream.live.rewrites import FOR_PYTORCH, optimised
from rfcli.stream.live.time_major import from_rows, time_major, time_major_caches, to_rows
from rfcli.stream.live.timing import Timing


class Slot(NamedTuple):
    """A state: a node's cache, or with `part`, one tensor of what a recurrence carries."""

    node: Node
    part: int | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    """A complex tensor is held as pairs of real numbers."""

    def zeros(self) -> Tensor:
        return as_real(torch.zeros(self.shape, dtype=self.dtype, device=self.node.type.device))


class Step:
    """`function(*inputs, *state)` returns `(*outputs, *state)`. The last state is a counter, if any node needs one."""

    def __init__(self, timing: Timing, periods: int, inputs: Sequence[Tensor], *, must_count: bool = False) -> None:
        """`inputs` are examples, with `periods` of each signal. With `must_count`, the state tells its length."""
        self.timing, self.periods, self._inputs = timing, periods, list(inputs)
        self.slots = list(_slots(timing))
        self._zeros = [slot.zeros() for slot in self.slots]
        counter = torch.zeros(1, dtype=torch.int64, device=inputs[0].device)
        recorder = Recorder([*inputs, *self._zeros, counter])
        with recorder.recording():
            hop = Hop(timing, periods, self._state(self._zeros), counter, dict(zip(timing.graph.inputs, inputs)))
            results = [*(hop.new[node] for node in timing.graph.outputs.values()), *self._tensors(hop.after)]
            self.has_counter = hop.reads_counter or (must_count and not timing.growing)
            results += [counter + periods] * self.has_counter
        self._zeros += [counter] * self.has_counter
        given = recorder.inputs[: len(inputs) + len(self._zeros)]
        self.program = Program.between(given, [recorder.value_of(result) for result in results])
        self._time_major: list[int] = []
        self._make_time_major()

    def _make_time_major(self) -> None:
        first = len(self._inputs)
        caches = [n for n, slot in enumerate(self.slots) if slot.part is None and n not in self.growing_slots]
        chosen = time_major_caches(self.program, [*self._inputs, *self._zeros], [first + n for n in caches])
        self._time_major = [number - first for number in chosen]
        self._zeros = self._converted(self._zeros, to_rows)
        self.program = time_major(self.program, [*self._inputs, *self._zeros], chosen)

    def _converted(self, tensors: Sequence[Tensor], convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return [convert(tensor) if number in self._time_major else tensor for number, tensor in enumerate(tensors)]

    def initial_state(self) -> list[Tensor]:
        return [torch.zeros_like(tensor) for tensor in self._zeros]

    def _state(self, tensors: Sequence[Tensor], periods: int = 0) -> State:
        state = State(periods)
        for slot, tensor in zip(self.slots, tensors):
            tensor = torch.view_as_complex(tensor.contiguous()) if slot.dtype.is_complex else tensor
            if slot.part is None:
                state.caches[slot.node] = tensor
            else:
                state.carried.setdefault(slot.node, []).append(tensor)
        return state

    def _tensors(self, state: State) -> list[Tensor]:
        held = (
            state.caches[slot.node] if slot.part is None else state.carried[slot.node][slot.part] for slot in self.slots
        )
        return list(map(as_real, held))

    def unpacked(self, tensors: Sequence[Tensor], periods: int) -> State:
        """Returns the step's state as that of a push."""
        return self._state(self._converted(tensors, from_rows), periods)

    def packed(self, state: State) -> list[Tensor]:
        """Returns the state of a push, in which every recurrence has started, as the step's."""
        counter = [self._zeros[-1] + state.periods] if self.has_counter else []
        return [*self._converted(self._tensors(state), to_rows), *counter]

    def periods_in(self, tensors: Sequence[Tensor]) -> int:
        """Returns how much input a state has had. Only a state with a counter or a growing cache tells that."""
        if not self.timing.growing:
            return int(tensors[-1])
        node = self.timing.growing[0]
        return node.type.steps_in(tensors[self.growing_slots[0]]) // node.type.time.rate

    @cached_property
    def growing_slots(self) -> list[int]:
        return [n for n, slot in enumerate(self.slots) if slot.part is None and slot.node in self.timing.growing]

    @cached_property
    def examples(self) -> list[list[Tensor]]:
        """The arguments of the second hop, and if a cache grows, also those of the third."""
        state, examples = self.initial_state(), []
        for _ in range(2 if self.timing.growing else 1):
            state = self.program(*self._inputs, *state)[len(self.timing.graph.outputs) :]
            examples.append([*self._inputs, *(tensor.clone(memory_format=torch.contiguous_format) for tensor in state)])
        return examples

    @cached_property
    def function(self) -> Compiled:
        """The step for eager PyTorch. Call it inside `without_autograd`."""
        program, example = optimised(self.program, self.examples, FOR_PYTORCH), self.examples[0]
        return compiled(Program.of(lambda *given: self._unshared(given, program(*given)), example), example)

    def _unshared(self, given: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        """Copies the results that a caller could change by writing to a chunk or to an output, or the reverse."""
        count = len(self.timing.graph.outputs)
        state = [_apart_from(tensor, given[: len(self._inputs)]) for tensor in results[count:]]
        outputs = (_apart_from(output, [*given, *state, *results[:n]]) for n, output in enumerate(results[:count]))
        return [*outputs, *state]


def _apart_from(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
    return tensor.clone() if any(shares(tensor, other) for other in others) else tensor


def _slots(timing: Timing) -> list[Slot]:
    slots = []
    for node in timing.graph.stateful:
        if isinstance(node, FirstSteps):
            slots.append(Slot(node, 0, node.type.shape, node.type.dtype))
            continue
        for part, source in enumerate(node.starts_from if isinstance(node, Recurrence) else ()):
            slots.append(Slot(node, part, source.type.shape, source.type.dtype))
        if node in timing.growing or timing.kept[node]:
            steps = 0 if node in timing.growing else timing.kept[node]
            slots.append(Slot(node, None, tuple(node.type.sized(steps)), node.type.dtype))
    return slots
