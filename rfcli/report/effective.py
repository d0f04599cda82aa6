"""Formats the estimates of the effective receptive field, and whether each of them covers an object."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rfcli.analysis import Analysis
from rfcli.analysis.coverage import EFFECTIVE_SHARE, ObjectCoverage
from rfcli.report.json_form import Json
from rfcli.rules.phrases import Line, length_on, lengths, per_axis
from rfcli.units import decimal

if TYPE_CHECKING:
    from rfcli.analysis.influence import Influence

_LABELS = {"measured": "as measured", "structure": "by path counts"}
"""The estimates that are better than the rule of thumb, the best first."""
_BY_RULE = "by the rule of thumb"


def estimates(analysis: Analysis, layer: int, counts: "Influence | None", measured: "Influence | None" = None) -> Json:
    """Returns the effective field's width by the rule of thumb, by path counts, and as measured."""
    by_rule = [field.rf and float(EFFECTIVE_SHARE * field.rf) for field in analysis.fields[layer]]
    return {"rule": by_rule, "structure": _widths(counts), "measured": _widths(measured)}


def structural_estimates(analysis: Analysis, layer: int) -> Json:
    """Returns the estimates that follow from the layer list, without running the model."""
    from rfcli.analysis.influence import path_counts  # numpy takes longer to import than a spec takes to check.

    return estimates(analysis, layer, path_counts(analysis, layer))


def _widths(influence: "Influence | None") -> Json | None:
    if influence is None or not influence.weights.any():
        return None
    axes = range(influence.weights.ndim)
    return {
        "half_peak": [len(influence.half_peak(axis)) for axis in axes],
        "deviation": [round(influence.deviation(axis), 3) for axis in axes],
    }


def object_record(analysis: Analysis, layer: int, size: int, found: Json) -> Json:
    """Returns, as JSON, how well an object of this size is seen according to each estimate in `found`."""
    sight = ObjectCoverage.of(analysis, layer, size)
    record: Json = {"size": size, "verdict": sight.verdict(sight.by_rule)}
    record["effective_rf"] = sight.by_rule and float(sight.by_rule)
    for kind in _LABELS:
        width = found[kind] and min(found[kind]["half_peak"][axis] for axis in analysis.judged_axes)
        record[kind] = width and {"half_peak": width, "verdict": sight.verdict(width)}
    best = next((kind for kind in _LABELS if record[kind]), "rule")
    width = record["effective_rf"] if best == "rule" else record[best]["half_peak"]
    record["best"] = {"estimate": best, "width": width, "verdict": sight.verdict(width)}
    return record


def object_text(analysis: Analysis, layer: int, record: Json) -> str:
    """Gives the verdict by the best estimate. The rule of thumb, which `design` uses, is named where it disagrees."""
    size, best = length_on(analysis.network, analysis.judged_axes[0], record["size"]), record["best"]
    if record["effective_rf"] is None:
        return f"{size}: no verdict without a known window"
    if best["verdict"] is None:
        return f"{size}: no verdict, since recurrence or attention sees past the window"
    label = _LABELS.get(best["estimate"], _BY_RULE)
    text = f"{size}: {best['verdict']}. The effective field is {decimal(best['width'])} wide {label}"
    if record["verdict"] != best["verdict"]:
        text += f" ({decimal(record['effective_rf'])} {_BY_RULE})"
    return text


def estimate_lines(analysis: Analysis, found: Json) -> Iterator[Line]:
    if all(found["rule"]):
        yield "Rule of thumb", f"{per_axis(list(map(decimal, found['rule'])))} wide: {float(EFFECTIVE_SHARE)} × RF"
    for kind, label in (("structure", "Path counts"), ("measured", "Measured")):
        if widths := found[kind]:
            deviation = per_axis(list(map(decimal, widths["deviation"])))
            wide = lengths(analysis.network, widths["half_peak"])
            yield label, f"{wide} above half the peak; standard deviation {deviation}"
