"""How to call a PyTorch model. Apart from the tracer, so that reading options does not import torch."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class TraceOptions:
    shape: tuple[int, ...] | None = None
    layout: str | None = None

    def first_given(self) -> str | None:
        return next((f"--{option.name}" for option in fields(self) if getattr(self, option.name)), None)
