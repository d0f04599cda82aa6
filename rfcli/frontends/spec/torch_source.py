"""The pieces with which an entry writes itself as PyTorch source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rfcli.frontends.spec.items import LayerOrigin
from rfcli.network import Layer, Transposed, Window


@dataclass(frozen=True)
class Code:
    module: str | None
    call: str
    before: tuple[str, ...] = ()


@dataclass(frozen=True)
class SourceSite:
    layer: Layer
    origin: LayerOrigin
    source: LayerOrigin
    time: int | None
    x: str
    """The names of its input and of its module in the source."""
    me: str

    @property
    def steps(self) -> Sequence[Any]:
        return self.layer.edges[0].steps

    @property
    def rank(self) -> int:
        return len(self.steps)

    def each(self, attribute: str) -> int | tuple[int, ...]:
        values = tuple(getattr(step, attribute) for step in self.steps)
        return values[0] if len(set(values)) == 1 else values

    def applied(self, module: str, x: str | None = None) -> Code:
        return Code(module, f"{self.me}({x or self.x})")

    def per_position(self, module: str) -> Code:
        if self.source.flat:
            return self.applied(module)
        return Code(module, f"{self.me}({self.x}.movedim(1, -1)).movedim(-1, 1)")


def module_call(name: str, *args: object, **options: tuple[object, object]) -> str:
    """Writes the call that builds a module. Each option is its value and its default."""
    named = [f"{key}={value!r}" for key, (value, default) in options.items() if value != default]
    return f"nn.{name}({', '.join([*map(repr, args), *named])})".replace("'", '"')


def padded(x: str, sides: Sequence[tuple[int, int]], mode: str = "zeros") -> str:
    amounts = tuple(side for pair in reversed(sides) for side in pair)
    return f"F.pad({x}, {amounts}" + (")" if mode == "zeros" else f', "{mode}")') if any(amounts) else x


def sides_of(steps: Sequence[Window | Transposed], sign: int = 1) -> list[tuple[int, int]]:
    return [(sign * step.before, sign * step.after) for step in steps]
