"""The change that stops a layer from reading the future, and how to write it."""

from dataclasses import replace

from rfcli.analysis import Analysis
from rfcli.analysis.blame import Overrun
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import SAME, Change, Network, Reach, Role, Scan, Step, Transposed, Window
from rfcli.rules.rule import Fix
from rfcli.units import counted

_MASK = "mask it, so that each step attends only to itself and to earlier steps"
_CHOOSE = "let each step choose for itself, and put rows that are sorted or picked back by the same index"
_PER_STEP = ("use `type: layernorm`, which takes each step on its own", "use LayerNorm over the channels of each step")
_STAND_INS = {
    Role.NORM: _PER_STEP,
    Role.BATCH_NORM: _PER_STEP,
    Role.ATTENTION: ("set `causal: true`", _MASK),
    Role.PRODUCT: (_MASK, f"if this is attention, {_MASK}"),
    Role.RECURRENCE: ("set `bidirectional: false`", "run it forwards only"),
    Role.ROUTING: (_CHOOSE, _CHOOSE),
}
"""The help for a spec, and for Python."""
_RUNNING = ("use a running statistic: `type: cumsum`", "use a running statistic, such as one made with cumsum")


def for_mixing(timing: Lookahead, index: int) -> Fix:
    layer = timing.network.layers[index]
    helps = _STAND_INS.get(layer.role, _RUNNING)
    causal: Step = SAME if helps is _PER_STEP else Scan()
    steps = layer.along(timing.axis)
    changes = tuple(Change(index, timing.axis, causal, step) for step in steps if step.reach == Reach.GLOBAL)
    return Fix(helps[timing.network.syntax == "python"], changes)


def for_border(timing: Lookahead, index: int) -> Fix:
    layer = timing.network.layers[index]
    steps = layer.along(timing.axis)
    changes = tuple(
        Change(index, timing.axis, step.with_local(lambda local: local.zero_filled()), step) for step in steps
    )
    if timing.network.syntax == "python":
        return Fix("fill the border with zeros", changes)
    key = _mode_key(layer.role)
    return Fix(f"use `{key}: zeros`", changes, {key: "zeros"})


def bypassed_layers(analysis: Analysis) -> set[int]:
    """Gives the layers that a skip connection passes by. They must keep their length, to merge with it."""
    bypassed, earliest = set(), len(analysis.network.layers)
    for index in reversed(analysis.feeding_reported()):
        if earliest < index:
            bypassed.add(index)
        earliest = min([earliest, *(edge.source for edge in analysis.network.layers[index].edges)])
    return bypassed


def for_overrun(timing: Lookahead, overrun: Overrun, *, may_shorten: bool, zeros: bool) -> Fix:
    """Unless `zeros`, replicate padding stays: most often it is safe on the left."""
    step = overrun.edge.steps[timing.axis]
    early_in, early_out = (overrun.delay_to_cancel(timing, of_output=side) for side in (False, True))
    if isinstance(step, Window) and early_in <= step.after and not step.ceil_mode:
        fixed = replace(
            step, after=step.after - early_in, mode=step.mode if step.mode == "replicate" and not zeros else "zeros"
        )
        if may_shorten and step.stride == 1 and 0 < step.span - 1 <= step.before:
            return _cropped(timing, overrun, fixed, early_in)
        return _repadded(timing, overrun, replace(fixed, before=step.before + early_in))
    if isinstance(step, Transposed) and early_out <= step.before:
        return _repadded(timing, overrun, replace(step, before=step.before - early_out, after=step.after + early_out))
    return delayed(timing, overrun)


def delayed(timing: Lookahead, overrun: Overrun) -> Fix:
    steps = overrun.delay_to_cancel(timing, of_output=True)
    help = f"delay its output by {counted(steps, 'step')} with {_pad_code(timing, steps, -steps)}"
    return Fix(help, (Change(overrun.layer, timing.axis, Window(before=steps, after=-steps)),))


def _cropped(timing: Lookahead, overrun: Overrun, fixed: Window, surplus: int) -> Fix:
    """Proposes a crop. The left side has all the padding it needs, so the output is too long by the right side's."""
    fix = _repadded(timing, overrun, fixed)
    missing = f"crop {counted(surplus, 'more step' if fixed.after else 'step')} off the end of its output"
    if timing.network.syntax == "yaml":
        return replace(fix, help=f"{missing}, or {fix.help}")
    step = overrun.edge.steps[timing.axis]
    keeps_mode = isinstance(step, Window) and step.mode == fixed.mode
    return replace(fix, help=f"{missing}: {_pad_code(timing, 0, -surplus)}") if keeps_mode else fix


def _repadded(timing: Lookahead, overrun: Overrun, fixed: Window | Transposed) -> Fix:
    step, role = overrun.edge.steps[timing.axis], timing.network.layers[overrun.layer].role
    keys = {}
    if timing.network.syntax == "yaml":
        steps = [fixed if axis == timing.axis else other for axis, other in enumerate(overrun.edge.steps)]
        key = "amount" if role == Role.PADDING else "padding"
        keys[key] = _yaml_padding(role, steps, timing.axis)
        help = f"use `{key}: {keys[key]}`"
    else:
        help = _python_padding(timing, role, fixed)
    if isinstance(step, Window) and isinstance(fixed, Window) and step.mode != fixed.mode:
        help += f", and pad with zeros: {step.mode} padding on the left reads ahead too"
        keys |= {_mode_key(role): "zeros"} if keys else {}
    return Fix(help, (Change(overrun.layer, timing.axis, fixed, step),), keys)


def _mode_key(role: Role) -> str:
    return "mode" if role == Role.PADDING else "padding_mode"


def _yaml_padding(role: Role, steps: list[Step], time: int) -> str:
    padded = [step for step in steps if isinstance(step, Window | Transposed)]
    pairs = [[step.before, step.after] for step in padded]
    fixed = padded[time]
    causal = [fixed.span - 1, 0] if isinstance(fixed, Window) else [0, fixed.span - fixed.stride + fixed.extra]
    words = [str(before) if before == after else str([before, after]) for before, after in pairs]
    if role != Role.PADDING and pairs[time] == causal:
        words[time] = "causal"
    others_unpadded = words[time] == "causal" and words.count("0") == len(words) - 1
    return words[time] if len(words) == 1 or others_unpadded else f"[{', '.join(words)}]"


def _python_padding(timing: Lookahead, role: Role, fixed: Window | Transposed) -> str:
    if isinstance(fixed, Transposed):
        return f"use no padding on the time axis, then crop {fixed.before} before and {fixed.after} after"
    amounts = f"pad the time axis with {fixed.before} before and {fixed.after} after"
    if fixed.kernel == 1 and role != Role.CONVOLUTION:
        return amounts
    return f"{amounts}: {_pad_code(timing, fixed.before, fixed.after)}, and no padding on it here"


def _pad_code(timing: Lookahead, before: int, after: int) -> str:
    network: Network = timing.network
    if network.syntax == "python":
        # F.pad lists the last axis first.
        return f"`F.pad(x, {(0, 0) * (len(network.axes) - 1 - timing.axis) + (before, after)})`"
    amounts = [[before, after] if axis == timing.axis else 0 for axis in range(len(network.axes))]
    return f"`{{type: pad, amount: {amounts[0] if len(amounts) == 1 else amounts}}}`"
