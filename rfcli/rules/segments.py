"""The rule for an input that packs several documents or clips."""

from collections.abc import Iterator

from rfcli.analysis import Analysis
from rfcli.network import Role
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule

_HELP = {
    Role.ATTENTION: "mask the scores between different segments, by an input such as `position_ids`",
    Role.CONVOLUTION: "an attention mask does not stop a convolution; zero the taps that cross a border",
    Role.RECURRENCE: "reset the state at each border, or run the layer on each segment",
}
_ANY_OTHER = "run it on each segment, or mask what it reads at each border"


def _segment_leaks(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    from rfcli.analysis.segments import crossings

    for traced, when in [(analysis, ""), *((run.analysis, f"{run.when}, ") for run in analysis.evidence.variants)]:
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
