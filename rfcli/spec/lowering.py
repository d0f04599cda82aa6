"""What each type of entry does: its steps, its output channels and its cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rfcli.network import SAME, TIME, Global, Resample, Scan, Step, Transposed, Window
from rfcli.network.counts import product, total
from rfcli.spec import schema
from rfcli.spec.axes import Axes, Side
from rfcli.spec.parse import Item

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True)
class Incoming:
    axes: Axes
    channels: int | None
    size: tuple[int | None, ...]

    @property
    def positions(self) -> int | None:
        return product(*self.size)

    def on_every_axis(self, step: Step) -> tuple[Step, ...]:
        return (step,) * len(self.size)


@dataclass(frozen=True)
class Lowered:
    steps: tuple[Step, ...]
    channels: int | None
    params: int | None = 0
    macs_per_output: int | None = 0
    macs_per_input: int | None = 0
    flat: bool = False
    """Its shape lists no axes any more."""


def lower(item: Item, incoming: Incoming) -> Lowered:
    stated = getattr(item.keys, "in_channels", None)
    if stated and incoming.channels and stated != incoming.channels:
        raise item.error(f"this layer expects {stated} channels but gets {incoming.channels}", "in_channels")
    incoming = Incoming(incoming.axes, incoming.channels or stated, incoming.size)
    return _RULES[type(item.keys)](item, item.keys, incoming)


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


def _conv_weights(item: Item, keys: schema.Convolution, incoming: Incoming) -> tuple[int | None, ...]:
    """Output channels, parameters and weights."""
    channels = keys.channels or incoming.channels
    for count in (incoming.channels, channels):
        if count and count % keys.groups:
            raise item.error(f"{count} channels do not divide into {keys.groups} groups", "groups")
    per_group = incoming.channels and incoming.channels // keys.groups
    weights = product(per_group, channels, *incoming.axes.each(item, "kernel"))
    return channels, total(weights, channels if keys.bias else 0), weights


def _conv(item: Item, keys: schema.Conv, incoming: Incoming) -> Lowered:
    channels, params, weights = _conv_weights(item, keys, incoming)
    return Lowered(_windows(item, incoming.axes, mode=keys.padding_mode), channels, params, weights)


def _conv_transpose(item: Item, keys: schema.ConvTranspose, incoming: Incoming) -> Lowered:
    steps = []
    for (k, s, d, side), extra in zip(_geometry(item, incoming.axes), incoming.axes.each(item, "output_padding")):
        if extra >= max(s, d):
            raise item.error("`output_padding` must be below the stride or the dilation", "output_padding")
        overhang = max(0, (k - 1) * d + 1 - s + extra)
        steps.append(Transposed(k, s, d, *_pair(side, overhang, causal=(0, overhang)), extra))
    channels, params, weights = _conv_weights(item, keys, incoming)
    return Lowered(tuple(steps), channels, params, macs_per_input=weights)


def _pool(item: Item, keys: schema.Pool, incoming: Incoming) -> Lowered:
    return Lowered(_windows(item, incoming.axes, keys.kernel, ceil_mode=keys.ceil_mode), incoming.channels)


def _upsample(item: Item, keys: schema.Upsample, incoming: Incoming) -> Lowered:
    steps = (SAME if scale == 1 else Resample(scale, keys.mode) for scale in incoming.axes.each(item, "scale"))
    return Lowered(tuple(steps), incoming.channels)


def _pad_or_crop(item: Item, keys: schema.Pad | schema.Crop, incoming: Incoming) -> Lowered:
    pairs = [side for side in incoming.axes.sides(item, "amount") if isinstance(side, tuple)]
    if isinstance(keys, schema.Crop):
        return Lowered(tuple(Window(before=-before, after=-after) for before, after in pairs), incoming.channels)
    steps = (Window(before=before, after=after, mode=keys.mode) for before, after in pairs)
    return Lowered(tuple(steps), incoming.channels)


def _activation(item: Item, keys: schema.Activation, incoming: Incoming) -> Lowered:
    channels = incoming.channels
    if item.type == "glu" and channels:
        if channels % 2:
            raise item.error(f"glu halves the channels, but gets {channels}")
        channels //= 2
    return Lowered(incoming.on_every_axis(SAME), channels, params=int(item.type == "prelu"))


def _norm(item: Item, keys: schema.Norm, incoming: Incoming) -> Lowered:
    affine = item.type != "instancenorm" if keys.affine is None else keys.affine
    step = SAME if item.type in ("batchnorm", "layernorm") else Global(keeps_positions=True)
    return Lowered(incoming.on_every_axis(step), incoming.channels, product(2 * affine, incoming.channels))


def _global_pool(item: Item, keys: schema.GlobalPool, incoming: Incoming) -> Lowered:
    return Lowered(incoming.on_every_axis(Global(keeps_positions=False)), incoming.channels)


def _flatten(item: Item, keys: schema.Flatten, incoming: Incoming) -> Lowered:
    features = product(incoming.channels, incoming.positions)
    return Lowered(incoming.on_every_axis(Global(keeps_positions=False, learned=True)), features, flat=True)


def _linear(item: Item, keys: schema.Linear, incoming: Incoming) -> Lowered:
    channels = keys.channels or incoming.channels
    weights = product(incoming.channels, channels)
    return Lowered(incoming.on_every_axis(SAME), channels, total(weights, channels if keys.bias else 0), weights)


def _along_time(item: Item, axes: Axes, step: Step) -> tuple[Step, ...]:
    if len(axes.names) > 1 and TIME not in axes.names:
        raise item.error(f"{item.type} runs along the time axis, but {axes}")
    return tuple(step if name == TIME or len(axes.names) == 1 else SAME for name in axes.names)


def _running_sum(item: Item, keys: schema.RunningSum, incoming: Incoming) -> Lowered:
    return Lowered(_along_time(item, incoming.axes, Scan(learned=False)), incoming.channels)


def _recurrent(item: Item, keys: schema.Recurrent, incoming: Incoming) -> Lowered:
    steps = _along_time(
        item, incoming.axes, Global(keeps_positions=True, learned=True) if keys.bidirectional else Scan()
    )
    hidden, directions = keys.channels or incoming.channels, 1 + keys.bidirectional
    channels = product(hidden, directions)
    units = product(_GATES[item.type], channels)
    inputs = total(incoming.channels, product(keys.num_layers - 1, channels), product(keys.num_layers, hidden))
    weights = product(units, inputs)
    return Lowered(steps, channels, total(weights, product(2 * keys.bias * keys.num_layers, units)), weights)


def _attention(item: Item, keys: schema.Attention, incoming: Incoming) -> Lowered:
    if keys.causal and TIME not in incoming.axes.names:
        raise item.error(f"causal attention needs a time axis, but {incoming.axes}", "causal")
    steps = tuple(
        Scan() if keys.causal and name == TIME else Global(keeps_positions=True, learned=True)
        for name in incoming.axes.names
    )
    width = incoming.channels
    weights = product(4, width, width)
    macs = total(weights, product(2, width, incoming.positions))
    return Lowered(steps, width, total(weights, product(4 * keys.bias, width)), macs)


_RULES: dict[type[schema.Entry], Callable[[Item, Any, Incoming], Lowered]] = {
    schema.Conv: _conv,
    schema.ConvTranspose: _conv_transpose,
    schema.Pool: _pool,
    schema.Upsample: _upsample,
    schema.Pad: _pad_or_crop,
    schema.Crop: _pad_or_crop,
    schema.Activation: _activation,
    schema.Norm: _norm,
    schema.GroupNorm: _norm,
    schema.GlobalPool: _global_pool,
    schema.Flatten: _flatten,
    schema.Linear: _linear,
    schema.Recurrent: _recurrent,
    schema.Attention: _attention,
    schema.RunningSum: _running_sum,
}
