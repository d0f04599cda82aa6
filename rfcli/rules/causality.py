"""The ways in which a network reads the future."""

from collections.abc import Iterator

from rfcli.analysis import Analysis
from rfcli.analysis.blame import Overrun, overruns
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import Global, Resample, Step, Transposed, Window
from rfcli.rules.fixes import lookahead_help
from rfcli.rules.rule import Fault, Gate, Rule, Severity
from rfcli.wording import length_on

_CAUSAL_STAND_INS = {
    "norm": "normalise each step on its own (LayerNorm over channels), or use BatchNorm's running statistics",
    "attention": "mask it, so that each step attends only to itself and to earlier steps",
    "softmax": "mask it, so that each step attends only to itself and to earlier steps",
    "matmul": "if this is attention, mask it so that each step attends only to itself and to earlier steps",
    "rnn": "run it forwards only",
    "gru": "run it forwards only",
    "lstm": "run it forwards only",
}


def _when_causal(gate: Gate) -> Severity | None:
    return "error" if gate.causal else None


def _timing(analysis: Analysis) -> Lookahead:
    assert analysis.timing is not None, "the causal gate is on only with a time axis"
    return analysis.timing


def _overruns(analysis: Analysis, *, upsampling: bool) -> Iterator[Fault]:
    timing = _timing(analysis)
    found = [overrun for end in analysis.reported for overrun in overruns(timing, end.layer)]
    # Of a layer that several outputs blame, the worst case comes first and is kept.
    for overrun in sorted(found, key=lambda overrun: -overrun.samples):
        step = overrun.edge.steps[timing.axis]
        if _upsamples(step) == upsampling:
            name = analysis.network.layers[overrun.layer].name
            distance = length_on(analysis.network, timing.axis, overrun.samples)
            message = f"{name} reads {distance} ahead{_because(timing, overrun)}"
            yield Fault(overrun.layer, message, lookahead_help(timing, overrun))


def _upsamples(step: Step) -> bool:
    return isinstance(step, Resample | Transposed) or getattr(step, "scale", 1) > 1


def _because(timing: Lookahead, overrun: Overrun) -> str:
    step, jump = overrun.edge.steps[timing.axis], timing.fields[overrun.edge.source].jump
    if isinstance(step, Window) and step.after > 0:
        spacing = "" if jump == 1 else f", at a jump of {jump}"
        cropped = ", and only part of that is cropped" if overrun.samples < step.after * (jump or 1) else ""
        return f": it pads {step.after} on the right{spacing}{cropped}"
    if isinstance(step, Window) and step.ceil_mode:
        return ": in ceil mode it gives an output before its window is full"
    if isinstance(step, Resample) and step.mode in ("linear", "cubic"):
        return f": {step.mode} interpolation blends in the next step"
    return ": it spreads a step over outputs that are due before that step is" if _upsamples(step) else ""


def _global_mixing(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    timing = _timing(analysis)
    for index in analysis.feeding_reported():
        layer = analysis.network.layers[index]
        # Mixing what is pooled already adds no cause.
        placed = [edge for edge in layer.edges if timing.fields[edge.source].clock]
        if any(isinstance(edge.steps[timing.axis], Global) for edge in placed):
            stand_ins = (words for kind, words in _CAUSAL_STAND_INS.items() if kind in layer.type)
            yield Fault(
                index,
                f"{layer.name} ({layer.type}) reads the whole time axis, the future included",
                next(stand_ins, "use a running statistic, or a window that is padded on the left"),
            )


def _edge_leaks(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    timing = _timing(analysis)
    for leak in (leak for leaks in analysis.border_leaks.values() for leak in leaks):
        layer = analysis.network.layers[leak.layer]
        steps = (edge.steps[timing.axis] for edge in layer.edges)
        mode = next((step.mode for step in steps if isinstance(step, Window) and step.mode != "zeros"), None)
        cause = f"the {mode} padding of {layer.name}" if mode else layer.name
        sample = "the end of the input" if leak.sample is None else f"sample {leak.sample}"
        witness = "" if leak.output is None else f": output {leak.output} reads {sample}"
        message = f"{cause} copies later steps to the border{witness}"
        yield Fault(leak.layer, message, "fill the border with zeros")


FUTURE_PADDING = Rule("future-padding", _when_causal, lambda analysis, _: _overruns(analysis, upsampling=False))
UPSAMPLE_LOOKAHEAD = Rule("upsample-lookahead", _when_causal, lambda analysis, _: _overruns(analysis, upsampling=True))
GLOBAL_MIXING = Rule("global-mixing", _when_causal, _global_mixing)
EDGE_LEAK = Rule("edge-leak", _when_causal, _edge_leaks)
