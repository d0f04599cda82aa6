"""Leaks that show only under some conditions: another length, several rows, training, or loud input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from rfcli.analysis import Analysis, Counterexample, End, Variant
from rfcli.network import INPUT, Layer, Role
from rfcli.rules import causality
from rfcli.rules.causality import WHEN_CAUSAL
from rfcli.rules.leaks import leaks_of
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule, Severity
from rfcli.scenario import Padding

Find = Callable[[Analysis, Gate], Iterable[Fault]]
_BY_LENGTH = (
    "upsample by a fixed factor, and crop any surplus off the end. With --chunk only whole chunks are judged, "
    "and an output may read all of its own"
)
_AT_SOME_LENGTHS = "look at what the model computes from the length: a branch, a chunk, a pad or the size of an FFT"
_WHEN_SHORT = f"{_AT_SOME_LENGTHS}. If it never gets so short an input, say so with --min-length"
_UNTRACED = (
    "the trace does not show this. Look for a mask that disagrees with `is_causal`, a wrong custom rule, "
    "or work in a C extension; `--layer` narrows it down"
)
_WITH_PADDING = (
    "with a finite fill, a padded step that has no key left reads them all, and a later layer may hand that on to a "
    "real step. Zero the padded steps after the attention, or let each step attend to itself"
)


def at_every_length(rule: Rule) -> Rule:
    """Returns the rule extended to also check every eval-mode variant."""

    def find(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
        yield from rule.find(analysis, gate)
        for variant in (variant for variant in analysis.evidence.variants if not variant.training):
            yield from _in_variant(analysis, variant, rule.find, gate)

    return replace(rule, find=find)


def _in_variant(analysis: Analysis, variant: Variant, find: Find, gate: Gate) -> Iterator[Fault]:
    """Yields a rule's faults in one variant, except the notes, which are within the budget."""
    faults = find(variant.analysis, replace(gate, notes_lookahead=False))
    for fault in (fault for fault in faults if fault.severity != "note"):
        layer = variant.analysis.network.layers[fault.layer]
        help = _advice(analysis, variant, layer) or fault.fix.help
        yield _fault_at(analysis, layer, f"{variant.when}, {fault.message}", help)


def _advice(analysis: Analysis, variant: Variant, layer: Layer) -> str | None:
    """Returns the advice for a leak that depends on the input's length; None if the rule's own advice fits."""
    length, timing, other = variant.scenario.length, analysis.timing, variant.analysis
    if not (length and timing) or other.is_causal(other.reported[0].layer) is not False:
        return None
    if layer.sized or any(step.local and step.local.rate > 1 for step in layer.along(timing.axis)):
        return _BY_LENGTH
    return _WHEN_SHORT if _is_short(analysis, length) else _AT_SOME_LENGTHS


def _is_short(analysis: Analysis, length: int | None) -> bool:
    return bool(length and analysis.timing and 2 * length < (analysis.timing.fields[INPUT].size or 0))


def _fault_at(
    analysis: Analysis, layer: Layer | None, message: str, help: str, severity: Severity | None = None
) -> Fault:
    """Returns a fault at a layer of another trace, or for the whole model if `layer` is None."""
    return Fault(analysis.reported[0].layer, message, Fix(help), severity, layer)


def counterexample_text(analysis: Analysis, found: Counterexample) -> str:
    name, amount = found.name or analysis.network.layers[found.layer].name, f"moves by {found.change:.3g}"
    noise = f"on noise of scale {found.scale:g} and shape {','.join(map(str, found.shape))}"
    if when := replace(found.scenario, length=None, rows=None).when:  # The shape already shows these two.
        noise += f", {when}"
    if found.axis is not None:
        where = f"two places along {analysis.network.axes[found.axis]} that lie further apart than its traced window"
        return f"an output of {name} {amount} when the input changes at either of {where}, {noise}"
    if found.input is None:
        return f"a row of {name} {amount} when another row of the batch changes, {noise}"
    return f"output {found.output} of {name} {amount} when input {found.input} changes, {noise}"


def _counterexample_fault(
    analysis: Analysis, found: Counterexample, help: str, severity: Severity | None = None
) -> Fault:
    return Fault(found.layer, f"in the running model, {counterexample_text(analysis, found)}", Fix(help), severity)


def _batch_mixing(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    remark = analysis.evidence.row_mixing
    help = "keep the batch apart: look for a missing `batch_first=True`, or a `view` that should be a `transpose`"
    if remark and remark.layer:
        when = replace(remark.scenario, length=None, rows=None).when
        message = f"{remark.layer.name} ({remark.layer.type}) lets a row of the batch read another row"
        yield _fault_at(analysis, remark.layer, f"{when}, {message}" if when else message, help)
    yield from (
        _counterexample_fault(analysis, example, help)
        for example in analysis.evidence.counterexamples
        if example.is_across_rows
    )


def _soft_masks(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    masks, names = analysis.evidence.soft_masks, [layer.name for layer in analysis.network.layers]
    example = next((example for example in analysis.evidence.counterexamples if example.is_due_to(masks)), None)
    for mask in sorted(masks, key=lambda mask: mask.is_safe):
        message = ", ".join(filter(None, (mask.scenario.when, f"{mask.layer.name} is masked with {mask.fill:.3g}, ")))
        if mask.is_safe:
            message += "which holds only while the scores stay far below that"
        else:
            message += f"but on loud input its scores reach {mask.score:.3g}"
            message += f": {counterexample_text(analysis, example)}" if example else ""
        order = names.index(mask.layer.name) if mask.layer.name in names else analysis.reported[0].layer
        yield Fault(order, message, Fix("mask with `-torch.inf`"), None if mask.is_safe else "error", mask.layer)


def _contradictions(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    for example in analysis.evidence.counterexamples:
        has_own_rule = example.scenario.training or example.is_due_to(analysis.evidence.soft_masks)
        if not (example.is_across_rows or (gate.causal and has_own_rule and not example.crosses_segments)):
            is_padded = example.scenario.padding in (Padding.LEFT, Padding.EXAMPLE)
            by_length = _WHEN_SHORT if _is_short(analysis, example.scenario.length) else _UNTRACED
            yield _counterexample_fault(analysis, example, _WITH_PADDING if is_padded else by_length)


def _training_leaks(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    if not analysis.network.is_exported:
        yield from _reads_ahead_in_training(analysis, gate) if gate.causal else ()
        yield from _unchecked_training(analysis)
        yield from _training_statistics(analysis, gate)


def _reads_ahead_in_training(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    evidence, layers = analysis.evidence, analysis.network.layers
    without_notes = replace(gate, notes_lookahead=False)
    each_rule = ((rule, at_every_length(rule).find(analysis, without_notes)) for rule in causality.RULES)
    errors = ((rule, fault) for rule, faults in each_rule for fault in faults if fault.severity != "note")
    in_eval = {(rule.name, (fault.elsewhere or layers[fault.layer]).name) for rule, fault in errors}
    for variant in (variant for variant in evidence.variants if variant.training):
        for rule in causality.RULES:
            faults = _in_variant(analysis, variant, rule.find, gate)
            new = (fault for fault in faults if fault.elsewhere and (rule.name, fault.elsewhere.name) not in in_eval)
            yield from (replace(fault, severity="error") for fault in new)
    for example in evidence.counterexamples:
        if example.scenario.training and not (example.is_across_rows or example.crosses_segments):
            yield _counterexample_fault(
                analysis, example, "look at what the model does under `if self.training`", "error"
            )


def _unchecked_training(analysis: Analysis) -> Iterator[Fault]:
    trained = [result for result in analysis.evidence.scenarios if result.scenario.training]
    if trained and all(result.end is End.REFUSED for result in trained):
        message = f"training mode is not checked, since {trained[0].reason}"
        yield _fault_at(analysis, None, message, "the verdict holds for eval mode alone", "warning")
    for remark in [result.unknown for result in trained if result.end is End.HELD and result.unknown][:1]:
        message = f"training mode is only cross-checked, since {remark.problem}"
        yield _fault_at(
            analysis, remark.layer, message, "in training, the verdict holds for the present weights", "warning"
        )


def _training_statistics(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    evidence, layers = analysis.evidence, analysis.network.layers
    mixing = leaks_of(analysis).mixing if gate.causal else []
    batch_norms = (index for index in analysis.feeding_reported() if layers[index].role == Role.BATCH_NORM)
    norms = [
        (index, layers[index])
        for index in batch_norms
        if any(analysis.fields[index][axis].length_fn for axis in analysis.judged_axes) and index not in mixing
    ]
    for index, layer in [*norms, *((analysis.reported[0].layer, layer) for layer in evidence.training_statistics)]:
        steps = "time steps" if analysis.timing else "positions"
        message = f"{layer.name} takes its statistics over all {steps} while it trains"
        yield Fault(index, message, Fix("if training must be causal too, use LayerNorm over the channels"), None, layer)


_NET = """import torch


class Net(torch.nn.Module):
"""


def _example(template: str, failing: str, fixed: str, options: str = "--shape 1,64,4 --layout NTC") -> Example:
    return Example(_NET + template.format(failing), _NET + template.format(fixed), options, "python")


CROSS_CHECK = Rule(
    "cross-check",
    "error",
    when="before a model passes; it cannot be ignored",
    what="The untraced model reads something that the trace rules out.",
    why="The trace follows the operators that PyTorch shows it. A fast path, a C extension or a wrong custom rule "
    "can do other work, and only the running model shows that.",
    example=_example(
        """    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(4, 2, batch_first=True)

    def forward(self, x):
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu({})
        return self.layer(x, hidden, is_causal=True)""",
        "2",
        "1",
    ),
    applies=lambda gate: True,
    find=_contradictions,
)
RULES = (
    Rule(
        "batch-mixing",
        "error",
        WHEN_CAUSAL,
        what="A row of the batch reads another row.",
        why="Then a result depends on what it is batched with. Mostly a layer has taken the batch for time, "
        "which a batch of one row hides.",
        example=_example(
            """    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.GRU(4, 4{})

    def forward(self, x):
        return self.rnn(x)[0]""",
            "",
            ", batch_first=True",
        ),
        applies=lambda gate: gate.forbids_reading,
        find=_batch_mixing,
    ),
    Rule(
        "soft-mask",
        "warning",
        when=f"{WHEN_CAUSAL}; an error if the scores come within a hundredth of the fill",
        what="Scores are masked with a fill between −10³ and −10⁹.",
        why="A masked score still gets weight once it exceeds the others by that much. Loud input or long "
        "training can take it there. If you ignore this, the figures are those of input on which the mask holds.",
        example=_example(
            """    def forward(self, x):
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return (x @ x.mT).tanh().masked_fill(hidden, {}).softmax(-1) @ x""",
            "-1e4",
            "-torch.inf",
        ),
        applies=lambda gate: gate.forbids_reading,
        find=_soft_masks,
        once=True,
    ),
    Rule(
        "training-leak",
        "note",
        when=f"{WHEN_CAUSAL}; an error unless it is a norm's statistics",
        what="The model reads later steps in training, though not in eval mode. Most often that is BatchNorm. "
        "If the model refuses to train, or only the running model can judge it, this is a warning.",
        why="The shipped model is causal. But it can learn to lean on what it is shown of the future, and then "
        "does worse live than in training.",
        example=Example(
            failing="- {kernel: 3, padding: causal}\n- batchnorm", fixed="- {kernel: 3, padding: causal}\n- layernorm"
        ),
        applies=lambda gate: gate.forbids_reading,
        find=_training_leaks,
        once=True,
    ),
    CROSS_CHECK,
)
