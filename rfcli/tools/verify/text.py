"""Formats a verification as JSON and as a table."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from rfcli.network import Reach
from rfcli.report.data import counterexample_record
from rfcli.report.json_form import SCHEMA
from rfcli.report.screen import Column, Screen
from rfcli.report.terminal import print_heading
from rfcli.rules.conditions import counterexample_text
from rfcli.tools.verify.agreement import AxisVerification, MeasureRow, Pair, Verification
from rfcli.units import number


def verification_record(result: Verification) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, Reach) else number(value) if isinstance(value, Fraction) else value

    def pair(found: Pair | None) -> dict[str, int] | None:
        return found and {"output": found[0], "input": found[1]}

    checks = [
        {"layer": check.layer, "axis": result.network.axes[check.axis], "shape": check.shape, "probed": check.probed}
        | {
            row.measure.lower().replace(" ", "_"): {
                "analysed": plain(row.analysed),
                "least": plain(row.least),
                "most": None if row.least is None else plain(row.most),
                "agrees": row.agrees,
            }
            for row in result.rows(check)
        }
        | {"leak": pair(result.leak(check)), "unforeseen": pair(check.unforeseen), "unseen": pair(check.unseen)}
        | {"leak_size": check.leak_size, "outputs": check.outputs}
        for check in result.axes
    ]
    counterexamples = {"leak": result.any_leak, "contradiction": result.contradiction}
    found = {
        key: counterexample_record(result.network, example) if example else None
        for key, example in counterexamples.items()
    }
    return {"schema": SCHEMA, "name": result.network.name, "agrees": result.agrees, "checks": checks, **found}


def print_verification(screen: Screen, result: Verification) -> None:
    print_heading(screen, result.network)
    for check in result.axes:
        rows = result.rows(check)
        missing = "unknown" if check.analysed.reach == Reach.UNKNOWN else "-"
        shape = ",".join(map(str, check.shape))
        screen.line()
        watched = f" for {check.outputs} of {check.of_outputs} outputs" * (check.outputs < check.of_outputs)
        probed = f"{check.probed} of {check.length} positions probed{watched}, at shape {shape}"
        title = result.network.title_of(result.network.find(check.layer))
        screen.wrapped("", f"{title} on {result.network.axes[check.axis]}: {probed}")
        columns = [
            Column("", [row.measure for row in rows], numeric=False),
            Column("analysis", [missing if row.analysed is None else _word(row.analysed) for row in rows]),
            Column("measured", list(map(_measured, rows))),
            Column("", ["DIFFERS" * (row.agrees is False) for row in rows], numeric=False),
        ]
        screen.table(columns, ["bold red" * (row.agrees is False) for row in rows])
        for remark in _remarks(result, check):
            screen.wrapped("", remark)
    screen.line()
    if result.contradiction:
        screen.wrapped(
            "", f"The analysis rules this out: {counterexample_text(result.analysis, result.contradiction)}."
        )
    elif result.any_leak and not any(map(result.leak, result.axes)):
        screen.wrapped("", f"A leak: {counterexample_text(result.analysis, result.any_leak)}.")
    label, style, text = {
        True: ("AGREES ", "bold green", "the running model bears the analysis out"),
        None: (
            "MEASURED ",
            "bold yellow",
            "the analysis is unknown. The measurement holds for these weights and inputs",
        ),
        False: ("DIFFERS ", "bold red", "the running model contradicts the analysis; do not trust the gate on it"),
    }[result.agrees]
    screen.wrapped(label, f"{result.network.name}: {text}", label_style=style)


def _word(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _measured(row: MeasureRow) -> str:
    if row.least is None:
        return "-"
    if row.least in (row.most, row.analysed) or row.least is True or row.least is Reach.GLOBAL:
        return _word(row.least)
    if row.least is False:
        return "none seen"
    return f"at least {row.least}" if row.most is None else f"{row.least} to {row.most}"


def _change_text(pair: Pair, size: float | None) -> str:
    amount = f"by {size:.3g}" if size else "by too little for all but the gradient to show"
    return f"output {pair[0]} changes when input {pair[1]} does, {amount}"


def _remarks(result: Verification, one: AxisVerification) -> Iterator[str]:
    if leak := result.leak(one):
        yield f"A leak: {_change_text(leak, one.leak_size)}."
    if one.unforeseen:
        yield f"The analysis rules this out: {_change_text(one.unforeseen, one.unforeseen_size)}."
    if one.unseen:
        yield "Output {} does not read input {}, though the analysis says so.".format(*one.unseen)
    if one.clipped:
        yield "The input cuts the window short, and the model has this field at no longer one."
    if one.high is None and one.probed < one.length:
        yield "Nothing bounds the positions that were not probed. On an input of up to 256, all of them are."
    elif one.high is None:
        yield "This model takes or keeps no NaN, so the weakest taps may go unseen."
    elif one.high != one.low and not one.confirmed:
        yield "NaN spreads further than any nudge or gradient, as it does across a mask; it gives only upper bounds."
