"""What the model's code calls in place of a GPU kernel, and the record of those calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any

from rfcli.errors import KernelMissing
from rfcli.model.operators import tensors_in
from rfcli.model.places import current_place

_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
"""The arguments of a Triton launch that only tune its speed."""


@dataclass
class KernelLog:
    """The calls of kernels during one build or one run."""

    used: dict[str, None] = field(default_factory=dict)
    running: str | None = None
    """The kernel whose stand-in was called last."""
    missing: KernelMissing | None = None
    """The first call that no stand-in could serve. It is kept, since the model's code may catch the error."""
    has_refused_an_argument: bool = False


_LOGS: list[KernelLog] = []


@contextmanager
def logging_kernels() -> Iterator[KernelLog]:
    _LOGS.append(KernelLog())
    try:
        yield _LOGS[-1]
    finally:
        _LOGS.pop()


def how_to_stand_in(name: str) -> str:
    return f"Give a version in plain PyTorch with --stand-in {name}=file.py:function"


def note_missing(error: KernelMissing | None) -> None:
    """Keeps the error for the end of the run, unless an earlier one is kept."""
    for log in _LOGS[-1:]:
        log.missing = log.missing or error


def _missing(problem: str, name: str, *, is_about_an_argument: bool = True) -> KernelMissing:
    error = KernelMissing(f"{problem}. {how_to_stand_in(name)}", current_place())
    note_missing(error)
    for log in _LOGS[-1:]:
        log.has_refused_an_argument |= is_about_an_argument
    return error


def refuse_arguments(name: str | None = None, /, **values: object) -> None:
    """Raises if one of these arguments, which the calling stand-in does not model, is neither None nor False.

    Without `name`, the message names the kernel that the model has called.
    """
    for argument, value in values.items():
        if value is not None and value is not False:
            name = name or next((log.running for log in _LOGS[-1:] if log.running), "NAME")
            raise _missing(f"the stand-in for {name} does not model this `{argument}`", name)


class Kernel:
    """Calls a stand-in in place of the kernel of this name. `kernel[grid](...)` launches it as Triton would."""

    def __init__(self, name: str, stand_in: Callable[..., Any] | None, real: Any = None) -> None:
        self.name, self._stand_in, self._real = name, stand_in, real
        self.__name__ = name.rpartition(".")[2]
        if stand_in is not None:
            self.__wrapped__ = stand_in  # Model code reads the signature, to see whether windows are supported.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._real is not None and (not _LOGS or any(tensor.is_cuda for tensor in tensors_in(args))):
            return self._real(*args, **kwargs)
        if self._stand_in is None:
            raise _missing(f"the kernel {self.name} cannot run here", self.name, is_about_an_argument=False)
        if not _LOGS:
            raise ImportError(f"{self.name} is not installed, and its stand-in serves only rfcli's own runs")
        _LOGS[-1].used[self.name], _LOGS[-1].running = None, self.name
        try:
            return self._stand_in(*args, **kwargs)
        except TypeError as error:
            if not _is_about_arguments(error):
                raise
            raise _missing(f"the stand-in for {self.name} does not take this call: {error}", self.name) from None

    def __getitem__(self, grid: object) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **{key: value for key, value in kwargs.items() if key not in _LAUNCH_OPTIONS})

        return launch


def _is_about_arguments(error: TypeError) -> bool:
    return " argument" in str(error) and all(
        frame.f_globals["__name__"].startswith("rfcli.") for frame, _ in walk_tb(error.__traceback__)
    )
