"""The rules that find where a network reads the future."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from rfcli.analysis import Analysis
from rfcli.analysis.blame import Overrun
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import SAME, Gather, Resample, Role, Transposed, Window
from rfcli.rules.leaks import is_dynamic_scale, leaks_of
from rfcli.rules.phrases import length_on, time_unit
from rfcli.rules.repairs import has_no_padding, opens_a_prefix
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule, Severity
from rfcli.units import counted, decimal

WHEN_CAUSAL = "where causality is checked"
_FORECASTER_HELP = (
    "A forecaster, whose outputs lie after its input, may read all of it: `--no-causal --target LENGTH` checks its "
    "field alone, and `--horizon N` that it reads none of the last N steps"
)
_STATIC_SCALES = (
    "fix the scales ahead of time, as `quantize_static` does, or quantize only the weights, as MatMulNBits does. "
    "A step graph that takes one step per call may keep its dynamic scales"
)
_STATIC_MODULES = "fix the scales ahead of time, with `prepare` and `convert`, or quantize to `torch.float16`"
_NO_STRETCHING = Fix("pad on the left where the length is lost, and upsample only by a fixed factor")
_HELP = {
    Role.ATTENTION: "mask the scores between different segments, by an input such as `position_ids`",
    Role.CONVOLUTION: "an attention mask does not stop a convolution; zero the taps that cross a border",
    Role.RECURRENCE: "reset the state at each border, or run the layer on each segment",
}
_ANY_OTHER = "run it on each segment, or mask what it reads at each border"


def _overruns(analysis: Analysis, gate: Gate, *, upsampling: bool) -> Iterator[Fault]:
    is_within = all((analysis.local_lookahead(end.layer) or 0) <= gate.max_lookahead for end in analysis.reported)
    if is_within and not (gate.notes_lookahead and gate.has_lookahead_budget):
        return
    leaks = leaks_of(analysis)
    for overrun, total in leaks.overruns.values():
        if overrun.upsamples(leaks.timing) != upsampling:
            continue
        network = analysis.network
        if total <= gate.max_lookahead and not gate.has_lookahead_budget:
            continue  # The latency note already lists the shares.
        name, span = network.layers[overrun.layer].known_as, partial(length_on, network, leaks.timing.axis, exact=False)
        message = f"{name} reads {span(overrun.samples)} ahead"
        if analysis.chunk > 1:  # One step past a chunk's end can cost a whole hop, so shares are not reported.
            others = f", with {counted(len(leaks.overruns) - 1, 'other layer')}," * (len(leaks.overruns) > 1)
            message = f"{name}{others} reads {span(total)} ahead in chunks of {span(analysis.chunk)}"
        message += _overrun_reason(leaks.timing, overrun)
        if gate.max_lookahead and gate.has_lookahead_budget and analysis.chunk == 1:
            message += f". That is {decimal(float(100 * overrun.samples / gate.max_lookahead))}% of the budget"
        severity: Severity | None = "note" if total <= gate.max_lookahead else None
        fix = _NO_STRETCHING if _stretches(leaks.timing, overrun.layer) else leaks.fix("overrun", overrun.layer)
        yield Fault(overrun.layer, message, fix, severity)


def _stretches(timing: Lookahead, index: int) -> bool:
    layer = timing.network.layers[index]
    return layer.sized and (bool(layer.measured_length_fns) or timing.fields[index].drifts)


def _overrun_reason(timing: Lookahead, overrun: Overrun) -> str:
    step, jump = overrun.edge.steps[timing.axis], timing.fields[overrun.edge.source].jump
    if timing.network.layers[overrun.layer].role == Role.ALIGNMENT:
        return ": the offline model does, and the step graph waits for those samples"
    if timing.network.call_length and step.local and isinstance(step.local, Gather):
        return ": it reads later steps of its chunk"
    if _stretches(timing, overrun.layer):
        return ": it stretches its input to another length, which moves later steps to earlier places"
    if timing.network.layers[overrun.layer].measured_length_fns and step == SAME:
        return ": by how its length grows with the input's, its outputs stand for earlier samples than they read"
    if isinstance(step, Window) and step.kernel == 1 and step.before < 0 and step.after <= 0:
        return f": it crops {-step.before} off the start, and so moves later steps to earlier places"
    if isinstance(step, Transposed) and step.stride == 1:
        return f": it makes {counted(step.span - 1 - step.after, 'output')} past the end of its input"
    if isinstance(step, Window) and step.after > 0 and has_no_padding(timing.network.layers[overrun.layer], step):
        return f": its window ends {counted(step.after, 'step')} after the output's own"
    if isinstance(step, Window) and step.after > 0:
        spacing = "" if jump == 1 else f", at a jump of {jump}"
        cropped = ", and only part of that is cropped" if overrun.samples < step.after * (jump or 1) else ""
        return f": it pads {step.after} on the right{spacing}{cropped}"
    if isinstance(step, Window) and step.ceil_mode:
        return ": in ceil mode it gives an output before its window is full"
    if isinstance(step, Resample) and step.mode in ("linear", "cubic"):
        return f": {step.mode} interpolation blends in the next step"
    return ": the first outputs that it makes of a step come before that step is complete" * overrun.upsamples(timing)


def _global_mixing(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    leaks, network = leaks_of(analysis), analysis.network
    feeding_first = set(network.feeding([analysis.reported[0].layer]))
    routed: set[tuple[str, ...]] = set()
    last = max((index for index in leaks.mixing if not is_dynamic_scale(network, network.layers[index])), default=None)
    for index in leaks.mixing:
        layer = network.layers[index]
        if layer.role == Role.ROUTING:  # One routing decision appears at every index derived from it; report it once.
            if layer.groups in routed:
                continue
            routed.add(layer.groups)
        message = f"{layer.known_as} ({layer.type}) reads the whole time axis, the future included"
        fix = leaks.fix("mixing", index)
        if is_dynamic_scale(network, layer):
            name = layer.groups[-1] if layer.groups else layer.known_as
            message = f"dynamic quantization reads ahead: {name} takes its scale from the whole time axis"
            yield Fault(index, message, replace(fix, help=_STATIC_SCALES if network.is_exported else _STATIC_MODULES))
            continue
        if index not in feeding_first:
            end = analysis.reported[0]
            first = end.output if end.output and ".call_" in end.output else network.layers[end.layer].name
            message += f". It feeds only further outputs; `--layer {first}` judges the first one alone"
        if index == last and _may_forecast(analysis):
            fix = replace(fix, help=f"{fix.help}. {_FORECASTER_HELP}")
        yield Fault(index, message, fix)


def _may_forecast(analysis: Analysis) -> bool:
    """Whether the model may be a forecaster: its first output has no time steps that follow the input's."""
    assert analysis.timing is not None
    output = analysis.network.outputs[0]
    return output.grows is False or (not output.grows and analysis.timing.fields[output.layer].length_fn is None)


def _future_padding(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    yield from _overruns(analysis, gate, upsampling=False)
    yield from _border_leaks(analysis, gate, masks=True)


def _border_leaks(analysis: Analysis, gate: Gate, *, masks: bool) -> Iterator[Fault]:
    leaks = leaks_of(analysis)
    for leak in (leak for leak in leaks.borders.values() if opens_a_prefix(leaks.timing, leak.layer) == masks):
        layer = analysis.network.layers[leak.layer]
        steps = filter(None, (step.local for step in layer.along(leaks.timing.axis)))
        mode = next((step.padding_mode for step in steps if step.padding_mode != "zeros"), None)
        cause = f"the {mode} padding of {layer.known_as}" if mode else layer.known_as
        sample = "the end of the input" if leak.sample is None else f"{time_unit(analysis.network)} {leak.sample}"
        counterexample = "" if leak.output is None else f": output {leak.output} reads {sample}"
        severity: Severity | None = "note" if leak.ahead is not None and leak.ahead <= gate.max_lookahead else None
        if severity and not gate.notes_lookahead:
            continue
        what = (
            "lets the first steps read later ones, as a prefix mask does"
            if masks
            else "copies later steps to the border"
        )
        message = f"{cause} {what}{counterexample}"
        yield Fault(leak.layer, message, leaks.fix("border", leak.layer), severity)


RULES = (
    Rule(
        "future-padding",
        "error",
        WHEN_CAUSAL,
        what="A layer pads on the right of the time axis, shifts it, or masks too little, so that its outputs read "
        "later samples.",
        why="Offline the model is shown the future and scores well. Live, those samples have yet to arrive.",
        example=Example(failing="- {kernel: 5, padding: same}", fixed="- {kernel: 5, padding: causal}"),
        applies=lambda gate: gate.causal,
        find=_future_padding,
    ),
    Rule(
        "upsample-lookahead",
        "error",
        WHEN_CAUSAL,
        what="Upsampling makes outputs from a step that is complete only after the first of them are due.",
        why="No layer pads on the right, so the model looks causal, yet some phases of its output read ahead. "
        "A delay mends that. --chunk accepts it, which is right only if the signal arrives in whole frames and the "
        "outputs predict nothing within them.",
        example=Example(
            failing="- {type: pool, kernel: 2}\n- {type: upsample, scale: 2}",
            fixed="- {type: pool, kernel: 2}\n- {type: upsample, scale: 2}\n- {type: pad, amount: [1, -1]}",
        ),
        applies=lambda gate: gate.causal,
        find=lambda analysis, gate: _overruns(analysis, gate, upsampling=True),
    ),
    Rule(
        "global-mixing",
        "error",
        WHEN_CAUSAL,
        what="A norm, a pool, unmasked attention or a backward recurrence spans the whole time axis.",
        why="Every output then depends on the end of the recording, however the convolutions are padded.",
        example=Example(
            failing="- {kernel: 3, padding: causal}\n- groupnorm", fixed="- {kernel: 3, padding: causal}\n- layernorm"
        ),
        applies=lambda gate: gate.causal,
        find=_global_mixing,
    ),
    Rule(
        "edge-leak",
        "error",
        WHEN_CAUSAL,
        what="Reflected or circular padding, or a roll, copies later samples to the start of the signal.",
        why="The interior is causal, so a test in the middle passes. The first outputs are not, and a recurrence "
        "carries what they saw onwards.",
        example=Example(
            failing="- {kernel: 3, padding: causal, padding_mode: reflect}",
            fixed="- {kernel: 3, padding: causal, padding_mode: zeros}",
        ),
        applies=lambda gate: gate.causal,
        find=lambda analysis, gate: _border_leaks(analysis, gate, masks=False),
    ),
)


def _segment_leaks(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    from rfcli.analysis.segments import crossings

    packed = (variant for variant in analysis.evidence.variants if not variant.scenario.has_free_borders)
    for traced, when in [(analysis, ""), *((variant.analysis, f"{variant.when}, ") for variant in packed)]:
        for crossing in (each for end in traced.reported for each in crossings(traced, end.layer, gate.segments)):
            layer = traced.network.layers[crossing.layer]
            message = f"{when}{layer.name} ({layer.type}) reads across the border before step {crossing.border}"
            order = analysis.reported[0].layer if when else crossing.layer
            yield Fault(order, message, Fix(_HELP.get(layer.role, _ANY_OTHER)), elsewhere=layer)


SEGMENT_LEAK = Rule(
    "segment-leak",
    "error",
    when="with --segments",
    what="An output reads another of the documents or clips that the input packs.",
    why="The model then learns from context that it will not have, and a result depends on what it is packed with. "
    "Most often the attention mask is right, but a convolution or a recurrence beside it knows no borders.",
    example=Example(failing="- {kernel: 3, padding: causal}", fixed="- {kernel: 1}", options="--segments 20,12,32"),
    applies=lambda gate: gate.segments,
    find=_segment_leaks,
)
