"""Entries that slide along the axes, or change their lengths."""

from typing import Any

from rfcli.frontends.spec.axes import Axes, Side
from rfcli.frontends.spec.entries.entry import Entry, Incoming, Lowered, Weighted
from rfcli.frontends.spec.items import Item
from rfcli.frontends.spec.torch_source import Code, SourceSite, module_call, padded, sides_of
from rfcli.frontends.spec.values import (
    Amount,
    Count,
    Kernel,
    Padding,
    PaddingMode,
    PerAxis,
    ResampleMode,
    Scale,
    Sides,
    Signed,
)
from rfcli.network import SAME, Resample, Step, Transposed, Window, product, total

_WINDOW = {"k": "kernel", "kernel_size": "kernel", "s": "stride", "d": "dilation", "p": "padding"}


def _geometry(item: Item, axes: Axes, default_stride: Any = 1) -> list[tuple[int, int, int, Side]]:
    kernels, dilations = axes.each(item, "kernel"), axes.each(item, "dilation")
    return list(zip(kernels, axes.each(item, "stride", default_stride), dilations, axes.sides(item, "padding")))


def _pair(side: Side, amount: int, causal: tuple[int, int]) -> tuple[int, int]:
    if isinstance(side, str):
        return causal if side == "causal" else (amount // 2, amount - amount // 2)
    return side


def _windows(item: Item, axes: Axes, default_stride: Any = 1, **options: Any) -> tuple[Step, ...]:
    return tuple(
        Window(k, s, d, *_pair(side, (k - 1) * d, causal=((k - 1) * d, 0)), **options)
        for k, s, d, side in _geometry(item, axes, default_stride)
    )


class Convolution(Weighted):
    spellings = _WINDOW | {"out_channels": "channels"}
    kernel: Kernel
    stride: PerAxis[Count] = 1
    dilation: PerAxis[Count] = 1
    padding: Padding = "valid"
    groups: Count = 1

    def _weights(self, item: Item, incoming: Incoming) -> tuple[int | None, ...]:
        """Returns the numbers of output channels, of parameters, and of weights without the bias."""
        channels = self.channels or incoming.channels
        for count in (incoming.channels, channels):
            if count and count % self.groups:
                raise item.error(f"{count} channels do not divide into {self.groups} groups", "groups")
        per_group = incoming.channels and incoming.channels // self.groups
        weights = product(per_group, channels, *incoming.axes.each(item, "kernel"))
        return channels, total(weights, channels if self.bias else 0), weights

    def _options(self, site: SourceSite, padding: object) -> dict[str, tuple[object, object]]:
        geometry = {"stride": (site.each("stride"), 1), "padding": (padding, 0), "dilation": (site.each("dilation"), 1)}
        return {**geometry, "groups": (self.groups, 1), "bias": (self.bias, True)}


class Conv(Convolution):
    names = "conv"
    synonyms = {"convolution": "conv"}
    torch_names = "Conv{n}d"
    padding_mode: PaddingMode = "zeros"

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        channels, params, weights = self._weights(item, incoming)
        return Lowered(_windows(item, incoming.axes, mode=self.padding_mode), channels, params, weights)

    def code(self, site: SourceSite) -> Code:
        even = site.each("before") == site.each("after")
        options = self._options(site, site.each("before") if even else 0)
        options["padding_mode"] = (self.padding_mode if even else "zeros", "zeros")
        module = module_call(
            f"Conv{site.rank}d", site.source.channels, site.origin.channels, site.each("kernel"), **options
        )
        return site.applied(module, None if even else padded(site.x, sides_of(site.steps), self.padding_mode))


class ConvTranspose(Convolution):
    names = "conv_transpose"
    synonyms = {"deconv": "conv_transpose"}
    torch_names = "ConvTranspose{n}d"
    output_padding: PerAxis[Amount] = 0

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        steps = []
        for (k, s, d, side), extra in zip(_geometry(item, incoming.axes), incoming.axes.each(item, "output_padding")):
            if extra >= max(s, d):
                raise item.error("`output_padding` must be below the stride or the dilation", "output_padding")
            overhang = max(0, (k - 1) * d + 1 - s + extra)
            steps.append(Transposed(k, s, d, *_pair(side, overhang, causal=(0, overhang)), extra))
        channels, params, weights = self._weights(item, incoming)
        return Lowered(tuple(steps), channels, params, macs_per_input=weights)

    def code(self, site: SourceSite) -> Code:
        even = site.each("before") == site.each("after")
        options = self._options(site, site.each("before") if even else 0) | {"output_padding": (site.each("extra"), 0)}
        module = module_call(
            f"ConvTranspose{site.rank}d", site.source.channels, site.origin.channels, site.each("kernel"), **options
        )
        return Code(module, padded(f"{site.me}({site.x})", [] if even else sides_of(site.steps, -1)))


class Pool(Entry):
    names = "pool"
    synonyms = {"maxpool": "pool", "avgpool": "pool"}
    torch_names = "MaxPool{n}d AvgPool{n}d"
    spellings = _WINDOW
    inert = ("count_include_pad",)
    kernel: Kernel
    stride: PerAxis[Count] | None = None
    dilation: PerAxis[Count] = 1
    padding: Padding = "valid"
    ceil_mode: bool = False

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        return Lowered(_windows(item, incoming.axes, self.kernel, ceil_mode=self.ceil_mode), incoming.channels)

    def code(self, site: SourceSite) -> Code:
        built_in = all(step.before == step.after <= step.kernel // 2 for step in site.steps)
        kind = "Avg" if "avg" in site.origin.item.spelling and site.each("dilation") == 1 else "Max"
        module = module_call(
            f"{kind}Pool{site.rank}d",
            site.each("kernel"),
            stride=(site.each("stride"), site.each("kernel")),
            padding=(site.each("before") if built_in else 0, 0),
            dilation=(site.each("dilation"), 1),
            ceil_mode=(self.ceil_mode, False),
        )
        return site.applied(module, None if built_in else padded(site.x, sides_of(site.steps)))


class Upsample(Entry):
    names = "upsample"
    torch_names = "Upsample"
    spellings = {"scale_factor": "scale"}
    scale: PerAxis[Scale]
    mode: ResampleMode = "nearest"

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        steps = (SAME if scale == 1 else Resample(scale, self.mode) for scale in incoming.axes.each(item, "scale"))
        return Lowered(tuple(steps), incoming.channels)

    def code(self, site: SourceSite) -> Code:
        scales = tuple(float(step.rate) for step in site.steps if isinstance(step, Resample) or step == SAME)
        if self.mode == "cubic" and site.rank != 2:
            raise site.origin.item.error("PyTorch has cubic interpolation only for two axes", "mode")
        mode = self.mode if "nearest" in self.mode else ("", "bi", "tri")[site.rank - 1] + self.mode
        factor = scales[0] if len(set(scales)) == 1 else scales
        return site.applied(module_call("Upsample", scale_factor=(factor, None), mode=(mode, "nearest")))


class Pad(Entry):
    names = "pad"
    synonyms = {"zeropad": "pad", "constantpad": "pad"}
    spellings = {"padding": "amount", "p": "amount", "padding_mode": "mode"}
    inert = ("value",)
    amount: Sides[Signed]
    mode: PaddingMode = "zeros"

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        pairs = (side for side in incoming.axes.sides(item, "amount") if isinstance(side, tuple))
        return Lowered(
            tuple(Window(before=before, after=after, mode=self.mode) for before, after in pairs), incoming.channels
        )

    def code(self, site: SourceSite) -> Code:
        return Code(None, padded(site.x, sides_of(site.steps), self.mode))


class Crop(Entry):
    names = "crop"
    amount: Sides[Amount]

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        pairs = (side for side in incoming.axes.sides(item, "amount") if isinstance(side, tuple))
        return Lowered(tuple(Window(before=-before, after=-after) for before, after in pairs), incoming.channels)

    def code(self, site: SourceSite) -> Code:
        return Code(None, padded(site.x, sides_of(site.steps)))
