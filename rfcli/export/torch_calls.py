"""The PyTorch source for each kind of entry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rfcli.network import SAME, Layer, Resample, Transposed, Window
from rfcli.spec import schema
from rfcli.spec.build import Origin

_MODULES = (
    "CELU Dropout ELU GELU GLU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSoftmax Mish PReLU ReLU ReLU6 "
    "SELU Sigmoid SiLU Softmax Softplus Softsign Tanh"
)
_ACTIVATIONS = {name.lower(): name for name in _MODULES.split()} | {"activation": "ReLU", "swish": "SiLU"}


@dataclass(frozen=True)
class Code:
    module: str | None
    call: str
    before: tuple[str, ...] = ()


@dataclass(frozen=True)
class Site:
    layer: Layer
    own: Origin
    source: Origin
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


def code_for(site: Site) -> Code:
    keys = site.own.item.keys
    return _WRITERS[type(keys)](site, keys)


def _call(name: str, *args: object, **options: tuple[object, object]) -> str:
    """Each option is its value and its default."""
    named = [f"{key}={value!r}" for key, (value, default) in options.items() if value != default]
    return f"nn.{name}({', '.join([*map(repr, args), *named])})".replace("'", '"')


def _padded(x: str, sides: Sequence[tuple[int, int]], mode: str = "zeros") -> str:
    amounts = tuple(side for pair in reversed(sides) for side in pair)
    return f"F.pad({x}, {amounts}" + (")" if mode == "zeros" else f', "{mode}")') if any(amounts) else x


def _sides(steps: Sequence[Window | Transposed], sign: int = 1) -> list[tuple[int, int]]:
    return [(sign * step.before, sign * step.after) for step in steps]


def _weights(site: Site, keys: schema.Convolution, padding: object) -> dict[str, tuple[object, object]]:
    geometry = {"stride": (site.each("stride"), 1), "padding": (padding, 0), "dilation": (site.each("dilation"), 1)}
    return {**geometry, "groups": (keys.groups, 1), "bias": (keys.bias, True)}


def _conv(site: Site, keys: schema.Conv) -> Code:
    even = site.each("before") == site.each("after")
    options = _weights(site, keys, site.each("before") if even else 0)
    options["padding_mode"] = (keys.padding_mode if even else "zeros", "zeros")
    module = _call(f"Conv{site.rank}d", site.source.channels, site.own.channels, site.each("kernel"), **options)
    return site.applied(module, None if even else _padded(site.x, _sides(site.steps), keys.padding_mode))


def _conv_transpose(site: Site, keys: schema.ConvTranspose) -> Code:
    even = site.each("before") == site.each("after")
    options = _weights(site, keys, site.each("before") if even else 0) | {"output_padding": (site.each("extra"), 0)}
    module = _call(
        f"ConvTranspose{site.rank}d", site.source.channels, site.own.channels, site.each("kernel"), **options
    )
    return Code(module, _padded(f"{site.me}({site.x})", [] if even else _sides(site.steps, -1)))


def _pool(site: Site, keys: schema.Pool) -> Code:
    built_in = all(step.before == step.after <= step.kernel // 2 for step in site.steps)
    kind = "Avg" if "avg" in site.own.item.spelling and site.each("dilation") == 1 else "Max"
    module = _call(
        f"{kind}Pool{site.rank}d",
        site.each("kernel"),
        stride=(site.each("stride"), site.each("kernel")),
        padding=(site.each("before") if built_in else 0, 0),
        dilation=(site.each("dilation"), 1),
        ceil_mode=(keys.ceil_mode, False),
    )
    return site.applied(module, None if built_in else _padded(site.x, _sides(site.steps)))


def _upsample(site: Site, keys: schema.Upsample) -> Code:
    scales = tuple(float(step.scale) for step in site.steps if isinstance(step, Resample) or step == SAME)
    if keys.mode == "cubic" and site.rank != 2:
        raise site.own.item.error("PyTorch has cubic interpolation only for two axes", "mode")
    mode = keys.mode if "nearest" in keys.mode else ("", "bi", "tri")[site.rank - 1] + keys.mode
    factor = scales[0] if len(set(scales)) == 1 else scales
    return site.applied(_call("Upsample", scale_factor=(factor, None), mode=(mode, "nearest")))


def _pad(site: Site, keys: schema.Pad | schema.Crop) -> Code:
    return Code(None, _padded(site.x, _sides(site.steps), site.steps[0].mode))


def _activation(site: Site, keys: schema.Activation) -> Code:
    name = _ACTIVATIONS[site.layer.type.replace("_", "")]
    return site.applied(_call(name, *[1] * (name in ("GLU", "Softmax", "LogSoftmax"))))


def _norm(site: Site, keys: schema.Norm) -> Code:
    kind, channels, affine = site.layer.type, site.own.channels, bool(site.layer.params)
    if kind == "layernorm":
        return site.per_position(_call("LayerNorm", channels, elementwise_affine=(affine, True)))
    if isinstance(keys, schema.GroupNorm):
        return site.applied(_call("GroupNorm", keys.groups, channels, affine=(affine, True)))
    name = f"{'Batch' if kind == 'batchnorm' else 'Instance'}Norm{1 if site.source.flat else site.rank}d"
    return site.applied(_call(name, channels, affine=(affine, kind == "batchnorm")))


def _global_pool(site: Site, keys: schema.GlobalPool) -> Code:
    return site.applied(_call(f"Adaptive{'Max' if 'max' in site.own.item.spelling else 'Avg'}Pool{site.rank}d", 1))


def _linear(site: Site, keys: schema.Linear) -> Code:
    if site.own.channels is None:
        raise site.own.item.error("this layer needs `channels` to become a module")
    sizes = [site.own.channels] if site.source.channels is None else [site.source.channels, site.own.channels]
    return site.per_position(_call("LazyLinear" if len(sizes) == 1 else "Linear", *sizes, bias=(keys.bias, True)))


def _recurrent(site: Site, keys: schema.Recurrent) -> Code:
    module = _call(
        site.layer.type.upper(),
        site.source.channels,
        keys.channels or site.source.channels,
        num_layers=(keys.num_layers, 1),
        bias=(keys.bias, True),
        batch_first=(True, False),
        bidirectional=(keys.bidirectional, False),
    )
    if site.rank == 1:
        return Code(module, f"{site.me}({site.x}.transpose(1, 2))[0].transpose(1, 2)")
    time = 2 + (site.time or 0)
    rows = f"x = {site.x}.movedim(({time}, 1), (-2, -1))"
    run = f"{site.me}(x.flatten(0, -3))[0].unflatten(0, x.shape[:-2])"
    return Code(module, f"{run}.movedim((-2, -1), ({time}, 1))", (rows,))


def _attention(site: Site, keys: schema.Attention) -> Code:
    module = _call("MultiheadAttention", site.own.channels, 1, bias=(keys.bias, True), batch_first=(True, False))
    before = [f"_tokens = {site.x}.flatten(2).transpose(1, 2)"]
    if keys.causal:
        along = tuple(-1 if axis == site.time else 1 for axis in range(site.rank))
        steps = f"torch.arange({site.x}.shape[{2 + (site.time or 0)}], device=_tokens.device)"
        before += [f"_steps = {steps}" + f".view{along}.expand({site.x}.shape[2:]).flatten()" * (site.rank > 1)]
    mask = ", attn_mask=_steps[:, None] < _steps" * keys.causal
    call = f"{site.me}(_tokens, _tokens, _tokens, need_weights=False{mask})[0].transpose(1, 2).reshape({site.x}.shape)"
    return Code(module, call, tuple(before))


_WRITERS: dict[type[schema.Entry], Callable[[Site, Any], Code]] = {
    schema.Conv: _conv,
    schema.ConvTranspose: _conv_transpose,
    schema.Pool: _pool,
    schema.Upsample: _upsample,
    schema.Pad: _pad,
    schema.Crop: _pad,
    schema.Activation: _activation,
    schema.Norm: _norm,
    schema.GroupNorm: _norm,
    schema.GlobalPool: _global_pool,
    schema.Flatten: lambda site, keys: site.applied("nn.Flatten()"),
    schema.Linear: _linear,
    schema.Recurrent: _recurrent,
    schema.Attention: _attention,
    schema.RunningSum: lambda site, keys: Code(None, f"{site.x}.cumsum({2 + (site.time or 0)})"),
}
