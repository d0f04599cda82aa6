"""Compiles a program to a Python function that runs fast in eager PyTorch.

On the few steps of one hop, calling an operator costs more than its arithmetic. So calls are saved where they can be.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rfcli.model.operators import arguments_of, python_bindings, tensors_in
from rfcli.stream.live.program import Instruction, Program, Register
from rfcli.stream.live.record import replaced

Compiled = Callable[..., tuple[Tensor, ...]]


def compiled(program: Program, examples: Sequence[Tensor]) -> Compiled:
    """Returns the program as straight-line code. Each call goes to the binding that Python code would use."""
    scope: dict[str, Any] = {}
    values, lines = program.values(examples), []

    def text(argument: Any) -> str:
        if isinstance(argument, Register):
            return f"r{argument.number}"
        if isinstance(argument, list):
            return f"({''.join(f'{text(part)}, ' for part in argument)})"
        if argument is None or isinstance(argument, int):
            return repr(argument)
        scope[name := f"c{len(scope)}"] = argument
        return name

    last_readers = {register: number for number, each in enumerate(program.instructions) for register in each.reads}
    for number, instruction in enumerate(program.instructions):
        args, kwargs = arguments_of(instruction.func, instruction.args)
        scope[function := f"{instruction.name}_{number}"] = _binding(instruction, args, kwargs, values)
        given = [*map(text, args), *(f"{name}={text(value)}" for name, value in kwargs.items())]
        results = ", ".join(map(text, instruction.results)) + "," * instruction.returns_several
        lines.append(f"{results} = {function}({', '.join(given)})")
        # Memory that is given back at once is used again while it is still in the processor's cache.
        done = {read for read in instruction.reads if last_readers[read] == number and not program.returns(read)}
        lines += [f"del {text(register)}" for register in sorted(done)]
    parameters = ", ".join(text(Register(number)) for number in range(program.inputs))
    exec("\n    ".join([f"def step({parameters}):", *lines, f"return {text(program.outputs)}"]), scope)
    step: Compiled = scope["step"]
    return step


def _binding(instruction: Instruction, args: list[Any], kwargs: dict[str, Any], values: list[Any]) -> Any:
    """Returns the fastest way to call an operator that gives the same results on the examples."""
    args, kwargs = replaced([args, kwargs], Register, lambda register: values[register.number])
    expected = [values[register.number] for register in instruction.results]
    for binding in python_bindings(instruction.func):
        try:
            results = tensors_in([binding(*args, **kwargs)])
        except (TypeError, RuntimeError):  # Its signature is not that of the operator.
            continue
        if len(results) == len(expected) and all(map(_is_same, results, expected)):
            return binding
    return instruction.func


def _is_same(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and (first.equal(second) or bool(torch.isclose(first, second, 0, 0, equal_nan=True).all()))
