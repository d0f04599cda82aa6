"""The fixes that stop a layer from reading the future, and their wording for specs and for Python."""

from dataclasses import replace

from rfcli.analysis import Analysis
from rfcli.analysis.blame import Overrun
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import SAME, Change, Layer, Network, Reach, Role, Scan, Step, Transposed, Window
from rfcli.rules.rule import Fix
from rfcli.units import counted

_MASK = "mask it, so that each step attends only to itself and to earlier steps"
BUDGETS = (
    "--max-latency or --chunk would accept that it reads ahead. That suits outputs which may wait for their input, "
    "but if they predict later steps, as a language model's do, it passes a leak of the labels"
)
_ROUTING_HELP = "let each step choose for itself, and put rows that are sorted or picked back by the same index"
_PER_STEP = ("use `type: layernorm`, which takes each step on its own", "use LayerNorm over the channels of each step")
_RUNNING = ("use a running statistic: `type: cumsum`", "use a running statistic, such as one made with cumsum")
_MIXING_HELP = {
    Role.NORM: _PER_STEP,
    Role.BATCH_NORM: _PER_STEP,
    Role.ATTENTION: ("set `causal: true`", _MASK),
    Role.PRODUCT: (_MASK, f"if this is attention, {_MASK}"),
    Role.RECURRENCE: ("set `bidirectional: false`", "run it forwards only"),
    Role.ROUTING: (_ROUTING_HELP, _ROUTING_HELP),
    Role.STATISTIC: _RUNNING,
    Role.POOL: _RUNNING,
    Role.DENSE: (
        "keep the time axis, and let the layer mix the channels of each step",
        "it takes the steps for its features. Put the channels last, or use a causal convolution",
    ),
    Role.SPECTRAL: (
        "",
        "transform frame by frame; or, for a convolution, pad to twice the length and multiply the spectra",
    ),
}
"""For each role, the help text for a spec and the one for Python."""
_DEFAULT_MIXING_HELP = ("let each output read only the steps up to its own",) * 2
_UNCENTERED = "give the STFT `center=False`, and pad the signal with zeros on the left only"


def for_mixing(timing: Lookahead, index: int) -> Fix:
    """Proposes a causal replacement for a layer that reads the whole time axis."""
    layer = timing.network.layers[index]
    helps = _MIXING_HELP.get(layer.role, _DEFAULT_MIXING_HELP)
    causal: Step = SAME if helps is _PER_STEP else Scan()
    steps = layer.along(timing.axis)
    changes = tuple(Change(index, timing.axis, causal, step) for step in steps if step.reach == Reach.GLOBAL)
    return Fix(helps[timing.network.syntax == "python"], changes)


def opens_a_prefix(timing: Lookahead, index: int) -> bool:
    """Whether the layer is attention or a product, whose border leak comes from a prefix mask and not from a copy."""
    return timing.network.layers[index].role in (Role.ATTENTION, Role.PRODUCT)


def for_border(timing: Lookahead, index: int) -> Fix:
    """Proposes a fix for a border leak: zeros in place of the copies, or a causal mask."""
    layer = timing.network.layers[index]
    steps = layer.along(timing.axis)
    changes = tuple(
        Change(index, timing.axis, step.with_local(lambda local: local.zero_filled()), step) for step in steps
    )
    if opens_a_prefix(timing, index):
        return Fix(f"{_MASK}. A prefix that is seen whole is safe only if no loss is taken on it", changes)
    if timing.network.syntax == "python":
        return Fix(_UNCENTERED if _centres_frames(timing, index) else "fill the border with zeros", changes)
    key = _mode_key(layer.role)
    return Fix(f"use `{key}: zeros`", changes, {key: "zeros"})


def _centres_frames(timing: Lookahead, index: int) -> bool:
    """Whether the layer is the padding that `torch.stft` adds by itself."""
    layer, later = timing.network.layers[index], timing.network.layers[index + 1 : index + 2]
    return layer.role == Role.PADDING and any(after.type == "stft" and after.place == layer.place for after in later)


def bypassed_layers(analysis: Analysis) -> set[int]:
    """Returns the layers that a skip connection bypasses. They must keep their length, to merge with it."""
    bypassed, earliest = set(), len(analysis.network.layers)
    for index in reversed(analysis.feeding_reported()):
        if earliest < index:
            bypassed.add(index)
        earliest = min([earliest, *(edge.source for edge in analysis.network.layers[index].edges)])
    return bypassed


def has_no_padding(layer: Layer, step: Step) -> bool:
    """Whether the step's window comes from a mask, an index or a loop, so that it has no padding to change."""
    return layer.is_fitted and step.kernel_size > 1 and layer.role not in (Role.CONVOLUTION, Role.POOL)


def for_overrun(timing: Lookahead, overrun: Overrun, *, may_shorten: bool, zeros: bool) -> Fix:
    """Proposes new padding, a crop or a delay that cancels an overrun.

    Replicate padding is kept unless `zeros` is set, since it is usually safe on the left.
    """
    step = overrun.edge.steps[timing.axis]
    layer = timing.network.layers[overrun.layer]
    if has_no_padding(layer, step) or layer.role == Role.ALIGNMENT:
        return delayed(timing, overrun)
    input_delay, output_delay = (overrun.delay_to_cancel(timing, of_output=side) for side in (False, True))
    if isinstance(step, Window) and step.kernel == step.stride == 1 and input_delay <= -step.before and step.after <= 0:
        return _repadded(
            timing, overrun, replace(step, before=step.before + input_delay, after=step.after - input_delay)
        )
    if isinstance(step, Window) and input_delay <= step.after and not step.ceil_mode:
        fixed = replace(
            step, after=step.after - input_delay, mode=step.mode if step.mode == "replicate" and not zeros else "zeros"
        )
        if may_shorten and step.stride == 1 and 0 < step.span - 1 <= step.before:
            return _cropped(timing, overrun, fixed, input_delay)
        return _repadded(timing, overrun, replace(fixed, before=step.before + input_delay))
    if (
        isinstance(step, Transposed)
        and output_delay <= step.before
        and timing.network.layers[overrun.layer].type != "istft"
    ):
        return _repadded(
            timing, overrun, replace(step, before=step.before - output_delay, after=step.after + output_delay)
        )
    return delayed(timing, overrun)


def delayed(timing: Lookahead, overrun: Overrun) -> Fix:
    """Proposes to delay the layer's output by enough steps to cancel the overrun."""
    steps = overrun.delay_to_cancel(timing, of_output=True)
    delay, layer = counted(steps, "step"), timing.network.layers[overrun.layer]
    if timing.network.syntax == "yaml":
        help = f"delay its output by {delay} with {_pad_code(timing, overrun, steps, -steps)}"
        help += f". {BUDGETS}" * overrun.upsamples(timing)
    elif layer.role == Role.ALIGNMENT:
        help = f"check the offline model, whose report names the layers that read ahead. {BUDGETS}"
    elif timing.network.call_length and not overrun.upsamples(timing):
        help = f"let each step of a chunk read only itself, earlier steps and the state. {BUDGETS}"
    elif layer.type == "istft":
        help = f"its outputs have to wait for their last frame, and a delay would only rename the wait. {BUDGETS}"
    elif overrun.upsamples(timing):
        code = _pad_code(timing, overrun, steps, -steps)
        help = f"delay its output by {delay}{code and f', as {code} does'}. {BUDGETS}"
    elif layer.role in (Role.ATTENTION, Role.PRODUCT):
        help = f"move its mask by {delay}, so that each step attends only to itself and to earlier steps"
    else:
        help = f"let it read {delay} earlier. {BUDGETS}"
    return Fix(help, (Change(overrun.layer, timing.axis, Window(before=steps, after=-steps)),))


def _cropped(timing: Lookahead, overrun: Overrun, fixed: Window, surplus: int) -> Fix:
    """Proposes a crop, where the left padding is already enough and the right padding makes the output too long."""
    fix = _repadded(timing, overrun, fixed)
    missing = f"crop {counted(surplus, 'more step' if fixed.after else 'step')} off the end of its output"
    if timing.network.syntax == "yaml":
        return replace(fix, help=f"{missing}, or {fix.help}")
    step = overrun.edge.steps[timing.axis]
    keeps_mode = isinstance(step, Window) and step.mode == fixed.mode
    code = _pad_code(timing, overrun, 0, -surplus)
    return replace(fix, help=f"{missing}: {code}" if code else missing) if keeps_mode else fix


def _repadded(timing: Lookahead, overrun: Overrun, fixed: Window | Transposed) -> Fix:
    step, role = overrun.edge.steps[timing.axis], timing.network.layers[overrun.layer].role
    keys = {}
    if timing.network.syntax == "yaml":
        steps = [fixed if axis == timing.axis else other for axis, other in enumerate(overrun.edge.steps)]
        key = "amount" if role == Role.PADDING else "padding"
        is_a_crop = timing.network.layers[overrun.layer].type == "crop"
        key = "amount" if is_a_crop else key
        steps = [
            replace(step, before=-step.before, after=-step.after) if is_a_crop and isinstance(step, Window) else step
            for step in steps
        ]
        keys[key] = _yaml_padding(Role.PADDING if is_a_crop else role, steps, timing.axis)
        help = f"use `{key}: {keys[key]}`"
    elif _centres_frames(timing, overrun.layer):
        return Fix(_UNCENTERED, (Change(overrun.layer, timing.axis, fixed, step),))
    else:
        help = _python_padding(timing, overrun, role, fixed)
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


def _python_padding(timing: Lookahead, overrun: Overrun, role: Role, fixed: Window | Transposed) -> str:
    if isinstance(fixed, Transposed):
        return f"use no padding on the time axis, then crop {fixed.before} before and {fixed.after} after"
    if fixed.kernel == 1 and fixed.after < 0 and fixed.before <= 0:
        return (
            f"crop {-fixed.before} off the start and {-fixed.after} off the end"
            if fixed.before
            else f"crop {counted(-fixed.after, 'step')} off the end instead"
        )
    if fixed == SAME and role != Role.CONVOLUTION:
        return "take this shift out, or shift the other way"
    amounts = f"pad the time axis with {fixed.before} before and {fixed.after} after"
    if fixed.kernel == 1 and role != Role.CONVOLUTION:
        return amounts
    code = _pad_code(timing, overrun, fixed.before, fixed.after)
    return f"{amounts}{code and f': {code}'}, and no padding on it here"


def _pad_code(timing: Lookahead, overrun: Overrun, before: int, after: int) -> str:
    """Returns the code that pads time at this layer; empty if the dimension is unknown or the model is exported."""
    network: Network = timing.network
    if network.syntax == "python":
        dim = dict(enumerate(network.layers[overrun.layer].dims)).get(timing.axis)
        # F.pad lists the last dimension first.
        return "" if dim is None or network.is_exported else f"`F.pad(x, {(0, 0) * (-1 - dim) + (before, after)})`"
    amounts = [[before, after] if axis == timing.axis else 0 for axis in range(len(network.axes))]
    return f"`{{type: pad, amount: {amounts[0] if len(amounts) == 1 else amounts}}}`"
