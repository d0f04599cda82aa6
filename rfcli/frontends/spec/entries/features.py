"""Entries that work on the channels, or pool the axes away."""

from typing import Annotated

from pydantic import Field

from rfcli.frontends.spec.entries.entry import Entry, Incoming, Lowered, Weighted
from rfcli.frontends.spec.items import Item
from rfcli.frontends.spec.torch_source import Code, SourceSite, module_call
from rfcli.frontends.spec.values import Count, PerAxis
from rfcli.network import SAME, Global, product, total

_MODULES = (
    "CELU Dropout ELU GELU GLU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSoftmax Mish PReLU ReLU ReLU6 "
    "SELU Sigmoid SiLU Softmax Softplus Softsign Tanh"
)
_ACTIVATIONS = {name.lower(): name for name in _MODULES.split()} | {"activation": "ReLU", "swish": "SiLU"}


class Activation(Entry):
    names = " ".join(_ACTIVATIONS).replace("leaky", "leaky_").replace("log", "log_")
    torch_names = _MODULES + " Dropout{n}d"
    inert = ("inplace", "negative_slope", "alpha", "approximate", "p", "min_val", "max_val", "beta")

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        channels = incoming.channels
        if item.type == "glu" and channels:
            if channels % 2:
                raise item.error(f"glu halves the channels, but gets {channels}")
            channels //= 2
        return Lowered(incoming.on_every_axis(SAME), channels, params=int(item.type == "prelu"))

    def code(self, site: SourceSite) -> Code:
        name = _ACTIVATIONS[site.layer.type.replace("_", "")]
        return site.applied(module_call(name, *[1] * (name in ("GLU", "Softmax", "LogSoftmax"))))


class Norm(Entry):
    names = "batchnorm layernorm instancenorm"
    torch_names = "BatchNorm{n}d LayerNorm InstanceNorm{n}d"
    spellings = dict.fromkeys(["num_features", "num_channels", "channels"], "in_channels") | {
        "elementwise_affine": "affine"
    }
    inert = ("eps", "momentum")
    in_channels: Count | None = None
    affine: bool | None = None

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        affine = item.type != "instancenorm" if self.affine is None else self.affine
        step = SAME if item.type in ("batchnorm", "layernorm") else Global(keeps_positions=True)
        return Lowered(incoming.on_every_axis(step), incoming.channels, product(2 * affine, incoming.channels))

    def code(self, site: SourceSite) -> Code:
        kind, channels, affine = site.layer.type, site.origin.channels, bool(site.layer.params)
        if kind == "layernorm":
            return site.per_position(module_call("LayerNorm", channels, elementwise_affine=(affine, True)))
        name = f"{'Batch' if kind == 'batchnorm' else 'Instance'}Norm{1 if site.source.flat else site.rank}d"
        return site.applied(module_call(name, channels, affine=(affine, kind == "batchnorm")))


class GroupNorm(Norm):
    names = "groupnorm"
    torch_names = "GroupNorm"
    spellings = Norm.spellings | {"num_groups": "groups"}
    groups: Count = 1

    def code(self, site: SourceSite) -> Code:
        return site.applied(
            module_call("GroupNorm", self.groups, site.origin.channels, affine=(bool(site.layer.params), True))
        )


class GlobalPool(Entry):
    names = "global_pool"
    synonyms = dict.fromkeys(["adaptiveavgpool", "adaptivemaxpool", "globalavgpool", "globalmaxpool"], "global_pool")
    torch_names = "AdaptiveAvgPool{n}d AdaptiveMaxPool{n}d"
    output_size: PerAxis[Annotated[int, Field(ge=1, le=1)]] = 1

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        return Lowered(incoming.on_every_axis(Global(keeps_positions=False)), incoming.channels)

    def code(self, site: SourceSite) -> Code:
        return site.applied(
            module_call(f"Adaptive{'Max' if 'max' in site.origin.item.spelling else 'Avg'}Pool{site.rank}d", 1)
        )


class Flatten(Entry):
    names = "flatten"
    torch_names = "Flatten"

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        features = product(incoming.channels, incoming.positions)
        return Lowered(incoming.on_every_axis(Global(keeps_positions=False, learned=True)), features, flat=True)

    def code(self, site: SourceSite) -> Code:
        return site.applied("nn.Flatten()")


class Linear(Weighted):
    names = "linear"
    synonyms = {"dense": "linear"}
    torch_names = "Linear"
    spellings = dict.fromkeys(["out_features", "features", "out_channels"], "channels") | {"in_features": "in_channels"}

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        channels = self.channels or incoming.channels
        weights = product(incoming.channels, channels)
        return Lowered(incoming.on_every_axis(SAME), channels, total(weights, channels if self.bias else 0), weights)

    def code(self, site: SourceSite) -> Code:
        if site.origin.channels is None:
            raise site.origin.item.error("this layer needs `channels` to become a module")
        sizes = [site.origin.channels] if site.source.channels is None else [site.source.channels, site.origin.channels]
        return site.per_position(
            module_call("LazyLinear" if len(sizes) == 1 else "Linear", *sizes, bias=(self.bias, True))
        )
