"""The base class of a spec's entries, and the entries that join others."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rfcli.frontends.spec.axes import Axes
from rfcli.frontends.spec.items import Item
from rfcli.frontends.spec.schema import Keys, Layers
from rfcli.frontends.spec.torch_source import Code, SourceSite
from rfcli.frontends.spec.values import Count, Name, Names, Word
from rfcli.network import TIME, Step, product


@dataclass(frozen=True)
class Incoming:
    """The axes, channels and size of the tensor that an entry reads."""

    axes: Axes
    channels: int | None
    size: tuple[int | None, ...]

    @property
    def positions(self) -> int | None:
        return product(*self.size)

    @property
    def per_step(self) -> int | None:
        """The number of positions per time step: the product of the other axes' sizes."""
        return product(*(length for name, length in zip(self.axes.names, self.size) if name != TIME))

    @property
    def steps(self) -> int:
        """The length of the time axis; 1 if there is none, or its length is unknown."""
        return dict(zip(self.axes.names, self.size)).get(TIME) or 1

    def on_every_axis(self, step: Step) -> tuple[Step, ...]:
        return (step,) * len(self.size)


@dataclass(frozen=True)
class Lowered:
    """An entry as steps, one per axis, with its output channels and its cost."""

    steps: tuple[Step, ...]
    channels: int | None
    params: int | None = 0
    macs_per_output: int | None = 0
    macs_per_input: int | None = 0
    flat: bool = False
    """Whether the output is flattened, so that its shape has no axes."""
    held: int | None = None


class Entry(Keys):
    """One subclass is the whole record of a type: its names, its keys, what it reads, and its PyTorch source."""

    names: ClassVar[str] = ""
    """Its types, with spaces between."""
    synonyms: ClassVar[dict[str, str]] = {}
    """Further spellings, in lower case and without underscores, each with the type that it means."""
    torch_names: ClassVar[str] = ""
    """PyTorch's spellings, for editors to offer. `{n}` stands for 1, 2 and 3."""
    name: Name | None = None
    source: Names | None = Field(None, alias="from")

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        """Returns the entry's steps, output channels and cost. The builder handles merges and blocks itself."""
        raise NotImplementedError

    def code(self, site: SourceSite) -> Code:
        """Returns the entry as PyTorch source."""
        raise NotImplementedError


class Weighted(Entry):
    channels: Count | None = None
    in_channels: Count | None = None
    bias: bool = True


class Merge(Entry):
    names = "add concat mul"
    synonyms = {"cat": "concat"}
    source: Names = Field(alias="from")


class Repeat(Entry):
    repeat: Count
    layers: Annotated[Layers, Field(min_length=1)]


class Residual(Entry):
    residual: Annotated[Layers, Field(min_length=1)]
    shortcut: Layers = Field(default_factory=list)


class Branches(Entry):
    branches: Annotated[list[Layers], Field(min_length=1)]
    merge: Word[Literal["concat", "add", "mul"]] = "concat"
