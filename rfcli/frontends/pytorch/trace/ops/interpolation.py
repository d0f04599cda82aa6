"""Interpolation to another size."""

from fractions import Fraction
from math import ceil, floor

from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.windows import on_last_dims, rank_in_name
from rfcli.network import SAME, Gather, Resample, ResampleMode, Step, Window

RESIZES = (
    "upsample_nearest{n}d _upsample_nearest_exact{n}d upsample_linear1d upsample_bilinear2d upsample_trilinear3d "
    "upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
SCALES = ("scales", "scales_d", "scales_h", "scales_w")
_RESAMPLE_MODES: dict[str, ResampleMode] = {
    "nearest_exact": "nearest-exact",
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
}


@rule(RESIZES, type="upsample", harmless="output_size")
def resize(call: OperatorCall) -> DependencyMap:
    rank = rank_in_name(call)
    mode = next(mode for word, mode in _RESAMPLE_MODES.items() if word in call.func.overloadpacket.__name__)
    factors = call.get("scale_factors") or [call[name] for name in SCALES if name in call]
    aligned = call.get("align_corners")
    steps: list[Step] = []
    for length, outputs, factor in zip(call.first.shape[-rank:], call.shape[-rank:], factors or [None] * rank):
        scale = Fraction(factor).limit_denominator(10_000) if factor else Fraction(outputs, length)
        if length == outputs and (scale == 1 or mode != "cubic"):
            steps.append(SAME)
        elif call.func.overloadpacket.__name__.endswith("_aa"):
            if aligned:
                raise Unmodelled("its rule does not cover antialiasing with aligned corners")
            steps.append(_antialiased(scale, mode))
        elif aligned and min(length, outputs) > 1:
            steps.append(Resample(scale, mode, Fraction(length - 1, outputs - 1)))
        elif aligned and outputs == 1:
            steps.append(Window(stride=length))
        else:
            steps.append(Resample(scale, "nearest" if length == 1 else mode))
    return call.along(call.dep_map(call.first), on_last_dims(steps))


def _antialiased(scale: Fraction, mode: ResampleMode) -> Step:
    """Returns the step of a filter that widens as it shrinks the axis. A tap whose weight is exactly 0 is no source."""
    if scale >= 1:
        return Resample(scale, mode)
    radius = (2 if mode == "cubic" else 1) / scale

    def taps(n: int) -> tuple[int, ...]:
        centre = (n + Fraction(1, 2)) / scale - Fraction(1, 2)
        near = range(floor(centre - radius) + 1, ceil(centre + radius))
        return tuple(tap for tap in near if abs(tap - centre) * scale != 1)

    return Gather(tuple(map(taps, range(scale.numerator))), scale.denominator, scale.as_integer_ratio())
