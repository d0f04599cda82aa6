"""Proposed stacks, as JSON and as a table."""

from collections.abc import Sequence
from fractions import Fraction

from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Column, Screen
from rfcli.tools.design.brief import Brief
from rfcli.tools.design.proposals import binding_limits
from rfcli.tools.design.search import Stack
from rfcli.units import decimal, milliseconds, number, step_name


def designs_record(brief: Brief, stacks: Sequence[Stack]) -> Json:
    candidates = [
        {
            "rf": stack.rf,
            "rf_ms": brief.rate and milliseconds(stack.rf, brief.rate),
            "jump": stack.jump,
            "layers": stack.cost.layers,
            "params": stack.cost.params,
            "macs_per_position": number(Fraction(stack.cost.macs, brief.block)),
            **{f"{key}s": [getattr(level, key) for level in stack.levels] for key in ("kernel", "stride", "dilation")},
        }
        for stack in stacks
    ]
    asked = {key: getattr(brief, key) for key in ("target", "exact", "axes", "channels", "residual", "lookahead")}
    asked["unit"] = step_name(brief.rate) if brief.axes == 1 else "pixel"
    return {"schema": SCHEMA, **asked, "candidates": candidates, "binding": [] if stacks else binding_limits(brief)}


def print_designs(screen: Screen, record: Json) -> None:
    found, unit = record["candidates"], record["unit"]
    goal = f"a field of {'exactly' if record['exact'] else 'at least'} {record['target']} {unit}s with no holes"
    if not found:
        screen.wrapped("", f"No stack within the limits has {goal}.", "bold")
        for one in record["binding"]:
            screen.wrapped("  ", f"{one['limit']} binds: {one['remedy']}.")
        screen.wrapped("  ", "" if record["binding"] else "No one limit binds: lift several.")
        return
    timing = f"; at most {record['lookahead']} ahead" if record["lookahead"] else "; causal" * (record["axes"] == 1)
    screen.wrapped("", f"Stacks with {goal} ({record['channels']} channels{timing})", "bold")
    screen.line()
    picks = [str(pick) for pick in range(1, len(found) + 1)]
    columns = [Column("pick", picks), Column("layers", [str(one["layers"]) for one in found])]
    columns.append(Column("RF", [str(one["rf"]) for one in found]))
    columns += [Column("ms", [decimal(one["rf_ms"]) for one in found])] if found[0]["rf_ms"] else []
    columns.append(Column("jump", [str(one["jump"]) for one in found]))
    columns.append(Column("parameters", [f"{one['params']:,}" for one in found]))
    columns.append(Column(f"multiply-adds per {unit}", [f"{round(one['macs_per_position']):,}" for one in found]))
    screen.table(columns)
    for pick, one in zip(picks, found):
        screen.line()
        shown = [key for key in ("kernels", "strides", "dilations") if key != "strides" or one["jump"] > 1]
        for key in shown:
            screen.wrapped(f"{pick if key == shown[0] else '':>4}  {key:10}", ", ".join(map(str, one[key])))
    if record["residual"]:
        screen.line()
        screen.wrapped(
            "",
            f"Each entry is a residual block with {('one convolution', 'two convolutions')[record['residual'] - 1]}.",
            "dim",
        )
