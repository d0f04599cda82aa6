"""Runs the rules, applies the user's ignores, and decides whether the gate passes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from rfcli.analysis import Analysis, SignalFigures
from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.expectations import Ignore
from rfcli.network import Layer, Network
from rfcli.rules import budgets, causality, conditions, gaps, questions, width
from rfcli.rules.bypass import BYPASS
from rfcli.rules.leaks import is_dynamic_scale
from rfcli.rules.phrases import length_on
from rfcli.rules.rule import Example, Fault, Finding, Gate, Rule
from rfcli.rules.stream_mismatch import STREAM_MISMATCH
from rfcli.units import counted

UNUSED_IGNORE = Rule(
    "unused-ignore",
    "warning",
    when="always",
    what="An ignore matches no finding.",
    why="It is mistyped, or its fault is mended. Left in place, it would hide the next fault at that layer.",
    example=Example(
        failing="check: {ignore: {holes: [wide]}}\nlayers: [{name: wide, kernel: 3}]",
        fixed="layers: [{name: wide, kernel: 3}]",
    ),
    applies=lambda gate: True,
    find=lambda analysis, gate: (),  # It depends on the other rules' findings, so `findings_of` reports it.
)
RULES = (
    *map(conditions.at_every_length, causality.RULES),
    *conditions.RULES,
    budgets.LONG_LOOKAHEAD,
    budgets.LONG_LATENCY,
    causality.SEGMENT_LEAK,
    *questions.RULES,
    STREAM_MISMATCH,
    BYPASS,
    *width.RULES,
    *gaps.RULES,
    UNUSED_IGNORE,
)
_LEAK_RULES = {rule.name for rule in (*causality.RULES, *conditions.RULES)}
_OF_THE_LAYER_LIST = {rule.name for rule in (*causality.RULES, causality.SEGMENT_LEAK)}
_NEVER_IGNORED = {
    STREAM_MISMATCH.name: "the comparison stops at the first difference, so a later one would go unseen",
    width.UNKNOWN_OP.name: "no leak behind such a layer would be seen",
    conditions.CROSS_CHECK.name: "the trace, and so every other finding, may be wrong",
    **{
        rule.name: "the search stops at the first layer at fault, so a later one would go unseen"
        for rule in questions.RULES
        if rule is not questions.READS_PADDING
    },
}


@dataclass(frozen=True)
class Findings:
    """The findings of all rules, split into those that are reported and those that the user ignores."""

    kept: tuple[Finding, ...]
    """The findings that are not ignored, in the order of the layers."""
    ignored: tuple[Finding, ...]

    @property
    def excuse_a_leak(self) -> bool:
        """Whether the user has ignored an error or a warning about a leak."""
        return any(finding.rule in _LEAK_RULES and finding.severity != "note" for finding in self.ignored)


def rule_named(name: str, place: Place | None = None) -> Rule:
    rules = {rule.name: rule for rule in RULES}
    if (match := rules.get(name.lower().replace("_", "-"))) is None:
        hint = suggest(name, rules, most=1) or f" The rules are {listing(rules)}."
        raise RfcliError(f"there is no rule {name!r}.{hint}", place)
    return match


def findings_of(analysis: Analysis, gate: Gate) -> Findings:
    layers = analysis.network.layers
    ignores = [_checked(ignore) for ignore in gate.ignore]
    unused = [ignore for ignore in ignores if rule_named(ignore.rule).applies(gate)]
    kept: list[tuple[int, Finding]] = []
    ignored: list[Finding] = []
    for rule in (rule for rule in RULES if rule.applies(gate)):
        has_a_cause = any(finding.rule in _LEAK_RULES and finding.severity == "error" for _, finding in kept)
        if rule is budgets.LONG_LOOKAHEAD and (has_a_cause or not gate.enforced):
            continue
        faults = []
        for fault in _one_per_layer(rule, analysis, gate):
            if rule is questions.SIGNAL_LEAK and has_a_cause and not analysis.network.is_separate(fault.input):
                continue
            fault = _naming_its_inputs(analysis, fault) if rule.name in _OF_THE_LAYER_LIST else fault
            matching = [each for each in ignores if each.rule == rule.name and _matches(each, _layer_of(fault, layers))]
            unused = [ignore for ignore in unused if ignore not in matching]
            if matching and rule.is_budget and not fault.severity:
                faults.append(replace(fault, message=f"{fault.message}. An ignore does not lift a budget"))
            elif matching:
                ignored.append(_finding(rule, fault, layers, gate))
            else:
                faults.append(fault)
        kept += [(fault.layer, _finding(rule, fault, layers, gate)) for fault in _rolled_up(rule, faults, analysis)]
    in_order = (finding for _, finding in sorted(kept, key=lambda pair: pair[0]))
    return Findings((*in_order, *(_unused(ignore, layers) for ignore in unused)), tuple(ignored))


def _one_per_layer(rule: Rule, analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    seen = set()
    for fault in rule.find(analysis, gate):
        key = _layer_of(fault, analysis.network.layers).known_as, fault.severity or rule.severity, fault.input
        if key not in seen:
            seen.add(key)
            yield fault


def _naming_its_inputs(analysis: Analysis, fault: Fault) -> Fault:
    """Says, where there are several signals, which of them reach the layer at fault."""
    layer = _layer_of(fault, analysis.network.layers)

    def reaches(figures: SignalFigures) -> bool:
        layers = figures.analysis.network.layers if figures.analysis and not figures.input.is_separate else ()
        return any((other.place, other.groups) == (layer.place, layer.groups) for other in layers)

    names = [figures.input.title for figures in analysis.evidence.signals if reaches(figures)]
    return replace(fault, message=f"for {listing(names)}, {fault.message}") if names else fault


def _layer_of(fault: Fault, layers: tuple[Layer, ...]) -> Layer:
    return fault.elsewhere or layers[fault.layer]


def _rolled_up(rule: Rule, faults: list[Fault], analysis: Analysis) -> Iterator[Fault]:
    """Merges the faults that share one cause and one fix into the first of them, and keeps the others."""
    network, alike = analysis.network, []
    for fault in faults:
        if not fault.severity and (rule.once or is_dynamic_scale(network, _layer_of(fault, network.layers))):
            alike.append(fault)
        else:
            yield fault
    if alike:
        more = f"; the same holds for {counted(len(alike) - 1, 'more layer')}" if alike[1:] else ""
        yield replace(alike[0], message=alike[0].message + more)


def _finding(rule: Rule, fault: Fault, layers: tuple[Layer, ...], gate: Gate) -> Finding:
    layer, severity = _layer_of(fault, layers), fault.severity or rule.severity
    if severity == "error" and not gate.enforced:
        severity = "warning"
    return Finding(rule.name, severity, layer.known_as, fault.message, fault.fix.help, layer.place, fault.fix)


def _checked(ignore: Ignore) -> Ignore:
    rule = rule_named(ignore.rule, ignore.place)
    if rule.name in _NEVER_IGNORED:
        problem = f"{rule.name} cannot be ignored: {_NEVER_IGNORED[rule.name]}"
        raise RfcliError(f"{problem}. `rfcli explain {rule.name}` shows what to do", ignore.place)
    return replace(ignore, rule=rule.name)


def is_ignored(gate: Gate, rule: str, layer: Layer) -> bool:
    return any(rule_named(ignore.rule).name == rule and _matches(ignore, layer) for ignore in gate.ignore)


def _matches(ignore: Ignore, layer: Layer) -> bool:
    pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", ignore.layers))), re.DOTALL)
    # The layers of a repeat, and the later calls of a module, end in a suffix.
    plain = re.sub(r"(\.(call_)?\d+)+$", "", layer.name)
    return any(map(pattern.fullmatch, (layer.name, layer.known_as, plain, *layer.groups, *layer.aliases)))


def _unused(ignore: Ignore, layers: tuple[Layer, ...]) -> Finding:
    message = f"the ignore of {ignore.rule} for {ignore.layers!r} matches no finding"
    if any(_matches(ignore, layer) for layer in layers):
        return Finding(UNUSED_IGNORE.name, "warning", None, message, "remove it", ignore.place)
    hint = suggest(ignore.layers, (layer.name for layer in layers), most=1)
    help = "correct the name, or remove it"
    return Finding(UNUSED_IGNORE.name, "warning", None, f"{message}, and no layer.{hint}", help, ignore.place)


@dataclass(frozen=True, repr=False)
class Verdict:
    """An analysis, the requirements on it, and the findings of the rules."""

    analysis: Analysis
    gate: Gate
    judged: Findings

    @classmethod
    def on(cls, analysis: Analysis, gate: Gate) -> Self:
        """Runs the rules on an analysis."""
        latency, lookahead = analysis.worst_latency if gate.max_latency else None, None
        if latency and not gate.has_lookahead_budget and latency.samples <= (gate.max_latency or 0):
            lookahead = analysis.lookahead_in_eval  # Any lookahead is allowed while the latency budget is met.
        gate = replace(gate, max_lookahead=max(gate.max_lookahead, lookahead or 0))
        return cls(analysis, gate, findings_of(analysis, gate))

    @property
    def network(self) -> Network:
        return self.analysis.network

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.judged.kept

    @property
    def passed(self) -> bool:
        if any(finding.severity == "error" for finding in self.findings):
            return False
        if self.gate.enforced and {answer.question for answer in self.analysis.evidence.answers} < {
            *self.gate.questions
        }:
            return False
        # To pass, the network must be proven causal, or the user must have ignored a leak.
        return self.judged.excuse_a_leak or not (self.gate.enforced and self.gate.causal) or bool(self.within_budget)

    @property
    def within_budget(self) -> bool | None:
        """Whether no reported layer exceeds the lookahead budget. None without a time axis, or if unknown."""
        return self._all_causal(self.gate.max_lookahead)

    @property
    def is_fast_enough(self) -> bool:
        """Whether a latency budget is set and met."""
        budget = self.gate.max_latency
        return bool(budget and (latency := self.analysis.worst_latency) and latency.samples <= budget)

    @property
    def causal(self) -> bool | None:
        """Whether all the reported layers are causal. None without a time axis, and where it is unknown."""
        verdicts = [self.analysis.is_causal_in_every_signal(end.layer) for end in self.analysis.reported]
        return False if False in verdicts else None if None in verdicts else True

    @property
    def causal_in_the_layer_list(self) -> bool | None:
        """Like `causal`, but leaves out the separate signals."""
        return self._all_causal(0)

    def limit_text(self, limits: dict[int, int], axis: int) -> str:
        """Words a target or a bound on the axis that decides. That axis is named if the others differ."""
        texts = {each: length_on(self.network, each, limit) for each, limit in limits.items()}
        return texts[axis] + (f" on {self.network.axes[axis]}" if len(set(texts.values())) > 1 else "")

    def _all_causal(self, budget: int) -> bool | None:
        verdicts = [self.analysis.is_causal(end.layer, budget) for end in self.analysis.reported]
        return False if False in verdicts else None if None in verdicts else True
