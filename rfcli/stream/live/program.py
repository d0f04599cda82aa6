"""A flat list of operator calls, which can be run, rewritten and compiled to a Python function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rfcli.model.operators import call_by_name, plain_name, returns_several
from rfcli.stream.live.record import Call, Recorder, Value, instances, replaced

_MOST_COMPARED = 1024
"""Constants with up to this many elements are compared by value, so that equal masks and tables are worked out once."""


class Register(NamedTuple):
    """A tensor of a program. The inputs come first, and then the results of the instructions in their order."""

    number: int


class Instruction(NamedTuple):
    func: Any
    args: dict[str, Any]
    """Every argument by name. A tensor in here is a constant."""
    results: list[Register]

    @property
    def reads(self) -> list[Register]:
        return instances(self.args, Register)

    @property
    def returns_several(self) -> bool:
        return returns_several(self.func)

    @property
    def name(self) -> str:
        return plain_name(self.func)


Run = Callable[[Instruction, dict[str, Any]], Any]
"""Carries out an instruction, given its arguments with tensors in place of the registers."""


def run_as_it_is(instruction: Instruction, args: dict[str, Any]) -> Any:
    return call_by_name(instruction.func, args)


@dataclass(frozen=True)
class Program:
    inputs: int
    instructions: list[Instruction]
    outputs: list[Register | Tensor]

    @classmethod
    def between(cls, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Program":
        """Collects the calls that lead from the inputs to the outputs.

        What depends on no input becomes a constant, and equal calls are made once.
        """
        registers = {value: Register(number) for number, value in enumerate(inputs)}
        instructions, known, count = [], dict[object, list[Register]](), len(inputs)

        def resolved(value: Value) -> Register | Tensor:
            return registers.get(value, value.tensor)

        for call in _calls_between(inputs, outputs):
            args = replaced(call.args, Value, resolved)
            if not instances(args, Register):
                continue
            if (key := (call.func, _key(list(args.values())))) not in known:
                known[key] = [Register(count + number) for number in range(len(call.results))]
                instructions.append(Instruction(call.func, args, known[key]))
                count += len(call.results)
            registers.update(zip(call.results, known[key]))
        return cls(len(inputs), instructions, [resolved(value) for value in outputs])

    @classmethod
    def of(cls, function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]) -> "Program":
        """Records a function that takes tensors, returns tensors, and writes to none."""
        recorder = Recorder(examples)
        with recorder.recording():
            results = function(*examples)
        return cls.between(recorder.inputs, [recorder.value_of(result) for result in results])

    def returns(self, register: Register) -> bool:
        return register in instances(self.outputs, Register)

    def values(self, tensors: Sequence[Any], run: Run = run_as_it_is) -> list[Any]:
        """Runs the program, and returns what each register holds."""
        values = list(tensors)
        for instruction in self.instructions:
            result = run(instruction, replaced(instruction.args, Register, lambda register: values[register.number]))
            values.extend(result if type(result) in (list, tuple) else [result])
        return values

    def __call__(self, *tensors: Any, run: Run = run_as_it_is) -> list[Any]:
        values = self.values(tensors, run)
        return [values[output.number] if isinstance(output, Register) else output for output in self.outputs]


def _calls_between(inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Call]:
    calls, pending, given = set[Call](), list(outputs), set(inputs)
    while pending:
        value = pending.pop()
        if value.call and value not in given and value.call not in calls:
            calls.add(value.call)
            pending += instances(value.call.args, Value)
    return sorted(calls, key=lambda call: call.order)


def _key(argument: Any) -> object:
    if isinstance(argument, list):
        return tuple(map(_key, argument))
    if not isinstance(argument, Tensor):
        return type(argument), argument
    if argument.numel() > _MOST_COMPARED or isinstance(argument, torch.nn.Parameter):
        return id(argument)
    return argument.dtype, argument.shape, argument.device, tuple(argument.flatten().tolist())
