"""The change that takes a layer's lookahead away, and how to write it."""

from dataclasses import replace

from rfcli.analysis.blame import Overrun
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import Step, Transposed, Window
from rfcli.wording import counted


def repadded(timing: Lookahead, overrun: Overrun) -> Window | Transposed | None:
    """The step with padding moved to its other side, if it has enough. Every length stays as it was."""
    step = overrun.edge.steps[timing.axis]
    if isinstance(step, Window):
        moved = overrun.delay_to_cancel(timing, of_output=False)
        if moved <= step.after and not step.ceil_mode:
            mode = step.mode if step.mode == "replicate" else "zeros"
            return replace(step, before=step.before + moved, after=step.after - moved, mode=mode)
    if isinstance(step, Transposed):
        moved = overrun.delay_to_cancel(timing, of_output=True)
        if moved <= step.before:
            return replace(step, before=step.before - moved, after=step.after + moved)
    return None


def lookahead_help(timing: Lookahead, overrun: Overrun) -> str:
    step, fixed = overrun.edge.steps[timing.axis], repadded(timing, overrun)
    if fixed is not None:
        steps = [fixed if axis == timing.axis else other for axis, other in enumerate(overrun.edge.steps)]
        in_yaml = timing.network.syntax == "yaml"
        kind = timing.network.layers[overrun.layer].type
        how = _yaml_padding(kind, steps, timing.axis) if in_yaml else _python_padding(kind, fixed, timing)
        if isinstance(step, Window) and isinstance(fixed, Window) and step.mode != fixed.mode:
            return f"{how}, and pad with zeros: {step.mode} padding on the left reads ahead too"
        return how
    delay = _delay(timing, overrun.delay_to_cancel(timing, of_output=True))
    if isinstance(step, Window) and step.ceil_mode and step.after == 0:
        return f"turn ceil_mode off, or {delay}"
    if isinstance(step, Transposed) and (trimmed := step.before + step.after) < step.span - step.stride:
        overhang = f"the last {step.span - step.stride} outputs, which overhang the input"
        return f"{delay}; or trim {overhang}, in place of the {trimmed} that it trims now"
    return delay


def _yaml_padding(kind: str, steps: list[Step], time: int) -> str:
    padded = [step for step in steps if isinstance(step, Window | Transposed)]
    pairs = [[step.before, step.after] for step in padded]
    fixed = padded[time]
    causal = [fixed.span - 1, 0] if isinstance(fixed, Window) else [0, fixed.span - fixed.stride + fixed.extra]
    words = [str(before) if before == after else str([before, after]) for before, after in pairs]
    if kind != "pad" and pairs[time] == causal:
        words[time] = "causal"
    others_unpadded = words[time] == "causal" and words.count("0") == len(words) - 1
    value = words[time] if len(words) == 1 or others_unpadded else f"[{', '.join(words)}]"
    return f"use `{'amount' if kind == 'pad' else 'padding'}: {value}`"


def _python_padding(kind: str, fixed: Window | Transposed, timing: Lookahead) -> str:
    if isinstance(fixed, Transposed):
        return f"use no padding on the time axis, then crop {fixed.before} before and {fixed.after} after"
    amounts = f"pad the time axis with {fixed.before} before and {fixed.after} after"
    if fixed.kernel == 1 and kind != "conv":
        return amounts
    return f"{amounts}: F.pad(x, {_pad_argument(timing, fixed.before, fixed.after)}), and no padding on it here"


def _delay(timing: Lookahead, steps: int) -> str:
    if timing.network.syntax == "python":
        code = f"F.pad(x, {_pad_argument(timing, steps, -steps)})"
    else:
        axes = range(len(timing.network.axes))
        amounts = [[steps, -steps] if axis == timing.axis else 0 for axis in axes]
        code = f"`{{type: pad, amount: {amounts[0] if len(amounts) == 1 else amounts}}}`"
    return f"delay its output by {counted(steps, 'step')} with {code}"


def _pad_argument(timing: Lookahead, before: int, after: int) -> tuple[int, ...]:
    """F.pad lists the last axis first."""
    return (0, 0) * (len(timing.network.axes) - 1 - timing.axis) + (before, after)
