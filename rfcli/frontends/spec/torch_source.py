"""Helpers that generate the PyTorch source for a spec's entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rfcli.frontends.spec.items import LayerOrigin
from rfcli.network import Layer, Transposed, Window


@dataclass(frozen=True)
class Code:
    """One layer's source: its module's constructor if any, its forward expression, and statements to run before."""

    module: str | None
    call: str
    before: tuple[str, ...] = ()


@dataclass(frozen=True)
class SourceSite:
    """The context in which one layer's source is generated. `source` is the origin of the layer that it reads."""

    layer: Layer
    origin: LayerOrigin
    source: LayerOrigin
    time: int | None
    x: str
    """The expression for the layer's input in the generated source. `me` is that for its module."""
    me: str

    @property
    def steps(self) -> Sequence[Any]:
        return self.layer.edges[0].steps

    @property
    def rank(self) -> int:
        return len(self.steps)

    def each(self, attribute: str) -> int | tuple[int, ...]:
        """Returns an attribute of the steps: one value if all axes agree, and otherwise a tuple."""
        values = tuple(getattr(step, attribute) for step in self.steps)
        return values[0] if len(set(values)) == 1 else values

    def applied(self, module: str, x: str | None = None) -> Code:
        """Returns the code that calls `module` on `x`, by default the layer's input."""
        return Code(module, f"{self.me}({x or self.x})")

    def per_position(self, module: str) -> Code:
        """Returns the code that calls `module` with the channels moved last, as Linear and LayerNorm need."""
        if self.source.flat:
            return self.applied(module)
        return Code(module, f"{self.me}({self.x}.movedim(1, -1)).movedim(-1, 1)")


def module_call(name: str, *args: object, **options: tuple[object, object]) -> str:
    """Returns the source that constructs a module. Each option is (value, default), and is omitted at its default."""
    named = [f"{key}={value!r}" for key, (value, default) in options.items() if value != default]
    return f"nn.{name}({', '.join([*map(repr, args), *named])})".replace("'", '"')


def padded(x: str, sides: Sequence[tuple[int, int]], mode: str = "zeros") -> str:
    """Returns the source that pads `x` with `F.pad`, or just `x` if all amounts are 0."""
    amounts = tuple(side for pair in reversed(sides) for side in pair)
    return f"F.pad({x}, {amounts}" + (")" if mode == "zeros" else f', "{mode}")') if any(amounts) else x


def sides_of(steps: Sequence[Window | Transposed], sign: int = 1) -> list[tuple[int, int]]:
    return [(sign * step.before, sign * step.after) for step in steps]
