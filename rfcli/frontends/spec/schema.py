"""The keys of a spec's header, of its checks, and of a config file."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from rfcli.frontends.spec.values import Count, Horizons, Lookaheads, Name, Names, PerAxis, Rate, Span, Word

Layers = list[Any]
"""A list of unvalidated entries. They are validated one by one, so that each error is reported at its own line."""
LAYER_LISTS = ("layers", "residual", "shortcut")


class Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    spellings: ClassVar[dict[str, str]] = {}
    """Other names for its keys."""
    inert: ClassVar[tuple[str, ...]] = ()
    """PyTorch arguments that change neither the field nor the cost."""


class InputKeys(Keys):
    spellings = {"in_channels": "channels", "length": "size"}
    channels: Count | None = None
    size: PerAxis[Count] | None = None


class Checks(Keys):
    """What a spec or a config file expects. The keys are those of `Expectations`."""

    spellings = {
        key: key.replace("-", "_")
        for key in ("max-lookahead", "max-latency", "min-length", "max-length", "max-rf", "no-holes", "blind-spot")
    } | {"from": "from_layer", "from-layer": "from_layer"}
    layer: Name | None = None
    from_layer: Name | None = None
    causal: bool | None = None
    max_lookahead: Lookaheads | None = None
    lookahead: Lookaheads | None = None
    horizon: Horizons | None = None
    order: Word[Literal["raster"]] | None = None
    blind_spot: bool | None = None
    padded: Word[Literal["left", "right"]] | None = None
    max_latency: Span | None = None
    min_length: Count | None = None
    max_length: Count | None = None
    chunk: Span | None = None
    target: Span | None = None
    max_rf: Span | None = None
    no_holes: bool | None = None
    segments: Annotated[list[Count], Field(min_length=2)] | None = None
    ignore: dict[str, Names] = Field(default_factory=dict)


class TargetKeys(Checks):
    spellings = Checks.spellings | {
        key: key.replace("-", "_") for key in ("call-args", "against-args", "against-call-args", "stand-ins")
    }
    model: Name
    name: Name | None = None
    rate: Rate | None = None
    shape: Any = None
    layout: Names | dict[str, Name] | None = None
    dtype: Names | dict[str, Name] | None = None
    args: dict[str, Any] | None = None
    call_args: dict[str, Any] | None = None
    pick: Name | None = None
    method: Name | None = None
    stand_ins: Any = None
    against: Name | None = None
    state: Any = None
    hop: Any = None
    prompt: Any = None
    against_args: dict[str, Any] | None = None
    against_call_args: dict[str, Any] | None = None


class Config(Keys):
    targets: list[Any]


class Header(Keys):
    spellings = {"sample_rate": "rate", "input_shape": "input"}
    name: Name | None = None
    rate: Rate | None = None
    axes: Annotated[Names, Field(max_length=3)] | None = None
    input: InputKeys = Field(default_factory=InputKeys)
    check: dict[str, Any] | None = None
    layers: Annotated[Layers, Field(min_length=1)]
