"""Random one-axis specs, and the same networks on real PyTorch operators with every weight 1."""

from math import prod

import torch
import torch.nn.functional as F


def random_spec(rng):
    while True:
        layers = [_entry(rng) for _ in range(rng.randint(1, 5))]
        if period_of(layers) <= 12 and _upsampling(layers) <= 12:
            return layers


def period_of(layers):
    return prod(_factors(layers, lambda layer: layer.get("stride", 1) * (layer["type"] != "conv_transpose") or 1))


def _upsampling(layers):
    def factor(layer):
        return layer["stride"] if layer["type"] == "conv_transpose" else layer.get("scale", 1)

    return prod(_factors(layers, factor))


def _factors(layers, factor):
    for layer in layers:
        for body in layer.get("branches", [layer["residual"]] if "residual" in layer else []):
            yield from _factors(body, factor)
        if "type" in layer:
            yield factor(layer)


def _entry(rng):
    return rng.choice([_conv, _conv, _conv, _pool, _transposed, _upsample, _pad, _crop, _residual, _branches])(rng)


def _mode(rng):
    return rng.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])


def _conv(rng):
    padding = rng.choice(["valid", "same", "causal", "causal", [rng.randint(0, 5), rng.randint(0, 3)]])
    geometry = {"kernel": rng.randint(1, 4), "stride": rng.choice([1, 1, 2, 3]), "dilation": rng.randint(1, 3)}
    return {"type": "conv", **geometry, "padding": padding, "padding_mode": _mode(rng)}


def _pool(rng):
    kernel = rng.randint(2, 4)
    geometry = {"kernel": kernel, "stride": rng.randint(1, 3), "padding": rng.randint(0, kernel // 2)}
    return {"type": "pool", **geometry, "ceil_mode": rng.random() < 0.5}


def _transposed(rng):
    stride = rng.randint(1, 3)
    return {
        "type": "conv_transpose",
        **{"kernel": rng.randint(1, 5), "stride": stride, "dilation": rng.randint(1, 2)},
        **{"padding": [rng.randint(0, 2), rng.randint(0, 4)], "output_padding": rng.randrange(stride)},
    }


def _upsample(rng):
    # Not linear by 3: rounding leaves a weight of 1e-16 where the exact weight is 0.
    mode, scale = rng.choice([("nearest", 2), ("nearest", 3), ("linear", 2), ("linear", 4)])
    return {"type": "upsample", "scale": scale, "mode": mode}


def _pad(rng):
    return {"type": "pad", "amount": [rng.randint(0, 3), rng.randint(0, 2)], "mode": _mode(rng)}


def _crop(rng):
    return {"type": "crop", "amount": [rng.randint(0, 2), rng.randint(0, 3)]}


def _same_length(rng):
    if rng.random() < 0.3:
        scale = rng.choice([2, 3])
        down = {"type": "conv", "kernel": rng.randint(2, 3), "stride": scale, "padding": rng.choice(["causal", "same"])}
        return [down, {"type": "upsample", "scale": scale, "mode": "nearest"}]
    kernel, dilation, extra = rng.randint(1, 3), rng.randint(1, 5), rng.choice([0, 0, 2])
    reach = (kernel - 1) * dilation
    before = rng.choice([reach, reach, rng.randint(0, reach)])
    conv = {"type": "conv", "kernel": kernel, "dilation": dilation, "padding": [before, reach - before + extra]}
    return [conv, {"type": "crop", "amount": rng.choice([[0, extra], [0, extra], [extra, 0]])}]


def _residual(rng):
    return {"residual": _same_length(rng)}


def _branches(rng):
    return {"branches": [_same_length(rng) for _ in range(rng.randint(2, 3))], "merge": "add"}


def forward(layers, x):
    for layer in layers:
        if "type" in layer:
            x = _OPERATORS[layer["type"]](layer, x)
        else:
            ends = [forward(body, x) for body in layer.get("branches") or [layer["residual"], []]]
            x = sum(end[..., : min(end.shape[-1] for end in ends)] for end in ends)
    return x


def _padded(x, sides, mode):
    return F.pad(x, sides, "constant" if mode == "zeros" else mode)


def _sides(padding, reach=0):
    named = {"valid": [0, 0], "same": [reach // 2, reach - reach // 2], "causal": [reach, 0]}
    return named[padding] if isinstance(padding, str) else [padding] * 2 if isinstance(padding, int) else padding


def _run_pool(layer, x):
    padding = layer["padding"]
    if not isinstance(padding, int):
        x, padding = F.pad(x, _sides(padding, layer["kernel"] - 1)), 0
    return F.avg_pool1d(x, layer["kernel"], layer["stride"], padding, layer["ceil_mode"])


def _run_conv(layer, x):
    kernel, dilation = layer["kernel"], layer.get("dilation", 1)
    x = _padded(x, _sides(layer["padding"], (kernel - 1) * dilation), layer.get("padding_mode", "zeros"))
    return F.conv1d(x, torch.ones(1, 1, kernel, dtype=x.dtype), stride=layer.get("stride", 1), dilation=dilation)


def _run_transposed(layer, x):
    weight = torch.ones(1, 1, layer["kernel"], dtype=x.dtype)
    x = F.conv_transpose1d(x, weight, None, layer["stride"], 0, layer["output_padding"], 1, layer["dilation"])
    overhang = (layer["kernel"] - 1) * layer["dilation"] + 1 - layer["stride"] + layer["output_padding"]
    return F.pad(x, [0, -overhang] if layer["padding"] == "causal" else [-side for side in _sides(layer["padding"])])


_OPERATORS = {
    "conv": _run_conv,
    "conv_transpose": _run_transposed,
    "pool": _run_pool,
    "upsample": lambda layer, x: F.interpolate(x, scale_factor=layer["scale"], mode=layer["mode"]),
    "pad": lambda layer, x: _padded(x, _sides(layer["amount"]), layer["mode"]),
    "crop": lambda layer, x: F.pad(x, [-int(side) for side in torch.tensor(layer["amount"]).expand(2)]),
}
