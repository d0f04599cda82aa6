"""How to call a PyTorch model. Apart from the tracer, so that reading options does not import torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rfcli.errors import RfcliError

Shapes = str | Sequence[int] | Sequence[str | Sequence[int]]
"""One shape, or one per input."""


@dataclass(frozen=True)
class TraceOptions:
    shape: tuple[tuple[int, ...], ...] = ()
    """This and the next two hold one entry per input."""
    layout: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    arg: Mapping[str, object] = field(default_factory=dict)
    """Keyword arguments for the model's constructor."""
    project: Path | None = None
    """A further folder to import from."""

    @classmethod
    def of(
        cls,
        shape: Shapes | None = None,
        layout: str | Sequence[str] | None = None,
        dtype: object = None,
        arg: Mapping[str, object] | None = None,
    ) -> "TraceOptions":
        """Reads the options from the forms that people give."""
        shapes = _each(shape)
        if shapes and all(isinstance(size, int) for size in shapes):
            shapes = [shapes]
        layouts = tuple(str(letters).upper() for letters in _each(layout))
        return cls(tuple(map(_shape, shapes)), layouts, tuple(map(str, _each(dtype))), arg or {})

    def first_given(self) -> str | None:
        return next((f"--{name}" for name in ("shape", "layout", "dtype", "arg") if getattr(self, name)), None)

    def over(self, weaker: "TraceOptions") -> "TraceOptions":
        per_input = (self.shape or weaker.shape, self.layout or weaker.layout, self.dtype or weaker.dtype)
        return TraceOptions(*per_input, {**weaker.arg, **self.arg}, self.project or weaker.project)


def _each(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _shape(given: object) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x×\s]\s*", ",".join(map(str, _each(given))).strip("()[], ").lower())
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", part) for part in parts):
        raise RfcliError(f"a shape is a list of sizes above 0, such as 1,3,224,224; got {given!r}")
    return tuple(map(int, parts))
