"""The spec format: the keys of each kind of entry, and the type names that select it."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from rfcli.spec.values import (
    Amount,
    Budget,
    Count,
    Kernel,
    Name,
    Names,
    Padding,
    PaddingMode,
    PerAxis,
    Rate,
    ResampleMode,
    Scale,
    Sides,
    Signed,
    Span,
    Word,
)

Layers = list[Any]
"""Entries are checked one by one, so that each fault is reported at its own line."""
LAYER_LISTS = ("layers", "residual", "shortcut")


class Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    spellings: ClassVar[dict[str, str]] = {}
    """Other names for its keys."""
    inert: ClassVar[tuple[str, ...]] = ()
    """PyTorch arguments that change neither the field nor the cost."""


class Input(Keys):
    spellings = {"in_channels": "channels", "length": "size"}
    channels: Count | None = None
    size: PerAxis[Count] | None = None


class Checks(Keys):
    """What a spec or a config file expects. The keys are those of `Expectations`."""

    spellings = {"max-lookahead": "max_lookahead", "max-rf": "max_rf", "no-holes": "no_holes"}
    layer: Name | None = None
    causal: bool | None = None
    max_lookahead: Budget | None = None
    chunk: Span | None = None
    target: Span | None = None
    max_rf: Span | None = None
    no_holes: bool | None = None
    ignore: dict[str, Names] = Field(default_factory=dict)


class ListedTarget(Checks):
    model: Name
    name: Name | None = None
    rate: Rate | None = None
    shape: Any = None
    layout: Names | None = None
    dtype: Names | None = None
    args: dict[str, Any] | None = None


class Config(Keys):
    targets: list[Any]


class Header(Keys):
    spellings = {"sample_rate": "rate"}
    name: Name | None = None
    rate: Rate | None = None
    axes: Annotated[Names, Field(max_length=3)] | None = None
    input: Input = Field(default_factory=Input)
    check: dict[str, Any] | None = None
    layers: Annotated[Layers, Field(min_length=1)]


class Entry(Keys):
    name: Name | None = None
    source: Names | None = Field(None, alias="from")


class Weighted(Entry):
    channels: Count | None = None
    in_channels: Count | None = None
    bias: bool = True


_WINDOW = {"k": "kernel", "kernel_size": "kernel", "s": "stride", "d": "dilation", "p": "padding"}


class Convolution(Weighted):
    spellings = _WINDOW | {"out_channels": "channels"}
    kernel: Kernel
    stride: PerAxis[Count] = 1
    dilation: PerAxis[Count] = 1
    padding: Padding = "valid"
    groups: Count = 1


class Conv(Convolution):
    padding_mode: PaddingMode = "zeros"


class ConvTranspose(Convolution):
    output_padding: PerAxis[Amount] = 0


class Pool(Entry):
    spellings = _WINDOW
    inert = ("count_include_pad",)
    kernel: Kernel
    stride: PerAxis[Count] | None = None
    dilation: PerAxis[Count] = 1
    padding: Padding = "valid"
    ceil_mode: bool = False


class Upsample(Entry):
    spellings = {"scale_factor": "scale"}
    scale: PerAxis[Scale]
    mode: ResampleMode = "nearest"


class Pad(Entry):
    spellings = {"padding": "amount", "p": "amount", "padding_mode": "mode"}
    inert = ("value",)
    amount: Sides[Signed]
    mode: PaddingMode = "zeros"


class Crop(Entry):
    amount: Sides[Amount]


class Merge(Entry):
    source: Names = Field(alias="from")


class Activation(Entry):
    inert = ("inplace", "negative_slope", "alpha", "approximate", "p", "min_val", "max_val", "beta")


class Norm(Entry):
    spellings = dict.fromkeys(["num_features", "num_channels", "channels"], "in_channels") | {
        "elementwise_affine": "affine"
    }
    inert = ("eps", "momentum")
    in_channels: Count | None = None
    affine: bool | None = None


class GroupNorm(Norm):
    spellings = Norm.spellings | {"num_groups": "groups"}
    groups: Count = 1


class GlobalPool(Entry):
    output_size: PerAxis[Annotated[int, Field(ge=1, le=1)]] = 1


class Flatten(Entry):
    pass


class RunningSum(Entry):
    pass


class Linear(Weighted):
    spellings = dict.fromkeys(["out_features", "features", "out_channels"], "channels") | {"in_features": "in_channels"}


class Recurrent(Weighted):
    spellings = {"hidden_size": "channels", "input_size": "in_channels"}
    inert = ("batch_first", "dropout")
    num_layers: Annotated[int, Field(gt=0, le=1000)] = 1
    bidirectional: bool = False


class Attention(Entry):
    spellings = {"is_causal": "causal", "embed_dim": "in_channels"}
    inert = ("heads", "num_heads", "batch_first", "dropout")
    in_channels: Count | None = None
    causal: bool = False
    bias: bool = True


class Repeat(Entry):
    repeat: Count
    layers: Annotated[Layers, Field(min_length=1)]


class Residual(Entry):
    residual: Annotated[Layers, Field(min_length=1)]
    shortcut: Layers = Field(default_factory=list)


class Branches(Entry):
    branches: Annotated[list[Layers], Field(min_length=1)]
    merge: Word[Literal["concat", "add", "mul"]] = "concat"


BLOCKS: dict[str, type[Entry]] = {"repeat": Repeat, "residual": Residual, "branches": Branches}

_ACTIVATIONS = (
    "activation celu dropout elu gelu glu hardsigmoid hardswish hardtanh identity leaky_relu log_softmax mish "
    "prelu relu relu6 selu sigmoid silu softmax softplus softsign swish tanh"
)
TYPES: dict[str, type[Entry]] = {
    "conv": Conv,
    "conv_transpose": ConvTranspose,
    "pool": Pool,
    "upsample": Upsample,
    "pad": Pad,
    "crop": Crop,
    **dict.fromkeys(["add", "concat", "mul"], Merge),
    **dict.fromkeys(["batchnorm", "layernorm", "instancenorm"], Norm),
    "groupnorm": GroupNorm,
    "global_pool": GlobalPool,
    "flatten": Flatten,
    "linear": Linear,
    **dict.fromkeys(["rnn", "gru", "lstm"], Recurrent),
    "attention": Attention,
    "cumsum": RunningSum,
    **dict.fromkeys(_ACTIVATIONS.split(), Activation),
}

_SYNONYMS = {name.replace("_", ""): name for name in TYPES} | {
    "convolution": "conv",
    "deconv": "conv_transpose",
    **dict.fromkeys(["maxpool", "avgpool"], "pool"),
    **dict.fromkeys(["adaptiveavgpool", "adaptivemaxpool", "globalavgpool", "globalmaxpool"], "global_pool"),
    **dict.fromkeys(["zeropad", "constantpad"], "pad"),
    "cat": "concat",
    "dense": "linear",
    "multiheadattention": "attention",
}


def resolve_type(spelling: str) -> tuple[str, int | None] | None:
    """The type that a name such as `nn.MaxPool2d` means, and the number of axes that it implies."""
    word = re.sub(r"^(torch\.)?nn\.|[\s_-]", "", spelling.lower())
    axes = int(word[-2]) if re.search(r"[123]d$", word) else None
    canonical = _SYNONYMS.get(word[:-2] if axes else word)
    # PyTorch lists the sides of a 2-D pad from the last axis to the first, so its name would mislead.
    if canonical is None or (canonical == "pad" and (axes or 1) > 1):
        return None
    return canonical, axes


def known_spellings() -> list[str]:
    """The type names to offer in an editor: rfcli's own, then PyTorch's."""
    sized = "Conv ConvTranspose MaxPool AvgPool AdaptiveAvgPool AdaptiveMaxPool BatchNorm InstanceNorm Dropout"
    plain = (
        "ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU SiLU GLU Mish Tanh Sigmoid Softmax Hardswish Dropout Identity "
        "Upsample LayerNorm GroupNorm Flatten Linear RNN GRU LSTM MultiheadAttention"
    )
    pytorch = [*plain.split(), *(f"{name}{axes}d" for name in sized.split() for axes in (1, 2, 3))]
    return list(dict.fromkeys([*TYPES, *_SYNONYMS, *pytorch, *map(str.lower, pytorch)]))
