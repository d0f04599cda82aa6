"""How to call a PyTorch model. Apart from the tracer, so that reading options does not import torch."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class TraceOptions:
    shape: tuple[tuple[int, ...], ...] = ()
    """This and the next two hold one entry per input."""
    layout: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    arg: tuple[tuple[str, object], ...] = ()
    """Keyword arguments for the model's constructor."""

    def first_given(self) -> str | None:
        return next((f"--{option.name}" for option in fields(self) if getattr(self, option.name)), None)
