"""Picks a few stacks to show, or names the limit that rules all out, and writes them as a table, JSON or a spec."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from rfcli.errors import RfcliError, listing
from rfcli.frontends.spec.writer import spec_text
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Column, Screen
from rfcli.tools.design.brief import Brief, Level
from rfcli.tools.design.search import Stack, reaching_stacks
from rfcli.units import decimal, milliseconds, number, step_name, written_rate

MOST_PROPOSALS = 5
MAX_TARGET = 1 << 26


def proposals(brief: Brief) -> list[Stack]:
    """Picks a few stacks, in order of multiply-adds. The best by each measure of cost is among them."""
    front = sorted(_front(brief), key=lambda stack: (stack.cost.macs, stack.cost.params, stack.cost.layers))
    if not front:
        return []
    best = [front[0], min(front, key=lambda stack: stack.cost[:2]), min(front, key=lambda stack: stack.cost[1::-1])]
    spread = [front[len(front) * part // MOST_PROPOSALS] for part in (2, 3, 1, 4)]
    chosen = list(dict.fromkeys([*best, *spread, *front]))[:MOST_PROPOSALS]
    return [stack for stack in front if stack in chosen]


def _front(brief: Brief) -> list[Stack]:
    if not brief.exact:
        if brief.target > MAX_TARGET:
            raise RfcliError(f"design takes targets of up to {MAX_TARGET:,} positions")
        return reaching_stacks(brief)
    from rfcli.tools.design.exact import MAX_EXACT_TARGET, exact_stacks

    if brief.target > MAX_EXACT_TARGET:
        raise RfcliError(f"--exact takes targets of up to {MAX_EXACT_TARGET:,} positions")
    return exact_stacks(brief)


def binding_limits(brief: Brief) -> list[Json]:
    """Lists each limit that, if it alone were lifted, would let a stack fit."""
    return [{"limit": limit, "remedy": remedy} for limit, remedy in _remedies(brief)]


def _remedies(brief: Brief) -> Iterator[tuple[str, str]]:
    if deeper := _front(replace(brief, max_layers=brief.max_layers + Brief.max_layers)):
        yield "--max-layers", f"{min(stack.cost.layers for stack in deeper)} layers are enough"
    if brief.plain and _front(replace(brief, plain=0)):
        most = next(
            plain for plain in range(min(brief.plain, brief.max_layers), -1, -1) if _front(replace(brief, plain=plain))
        )
        yield "--plain", f"it fits with at most {most}"
    if brief.exact and (near := _front(replace(brief, exact=False))):
        yield "--exact", f"without it, {min(stack.rf for stack in near)} fits"
    if brief.residual == 2 and _front(replace(brief, residual=1)):
        yield "--residual", "it fits with 1 convolution per block"
    further = (kernel for kernel in range(2, 16) if kernel not in brief.kernels)
    if kernel := next((k for k in further if _front(replace(brief, kernels=(*brief.kernels, k)))), None):
        yield "--kernels", f"it fits if a kernel of {kernel} is allowed too"


def spec_of(brief: Brief, stack: Stack) -> str:
    layers: list[Any] = []
    jump, budget = 1, brief.lookahead
    for count, level in enumerate(stack.levels, 1):
        body: list[Any] = []
        for index in range(brief.convolutions):
            conv_level = level if index == brief.convolutions - 1 else level._replace(stride=1)
            ahead = min((conv_level.kernel - 1) * conv_level.dilation // 2, budget // jump)
            budget -= ahead * jump
            body += [
                {"name": f"conv{count}{'ab'[index] * (brief.residual == 2)}", **_conv(brief, conv_level, ahead)},
                "relu",
            ]
        shortcut = {"shortcut": [{"type": "pool", "kernel": 1, "stride": level.stride}]} if level.stride > 1 else {}
        layers += [{"name": f"block{count}", "residual": body, **shortcut}] if brief.residual else body
        jump *= level.stride
    check = {"target": brief.target, "no-holes": True}
    check |= {"max-rf": brief.target} if brief.exact else {}
    check |= {"max-lookahead": brief.lookahead} if brief.lookahead else {}
    header: Json = {"name": "design", "axes": ["time"] if brief.axes == 1 else ["height", "width"]}
    header |= {"rate": written_rate(brief.rate)} if brief.rate else {}
    comments = [
        f"Written by `rfcli design` for a target of {brief.target}: RF {stack.rf}, jump {stack.jump}, no holes.",
        f"Dilations {listing(level.dilation for level in stack.levels)}: no layer's taps lie further apart",
        "than the field before it is wide. `rfcli check` holds this file to its `check` line.",
    ]
    return spec_text(header | {"input": {"channels": brief.channels}, "check": check, "layers": layers}, comments)


def _conv(brief: Brief, level: Level, ahead: int) -> Json:
    reach = (level.kernel - 1) * level.dilation
    padding = "same" if brief.axes > 1 else [reach - ahead, ahead] if ahead else "causal"
    keys = {key: value for key, value in level._asdict().items() if value > 1}
    return keys | {"padding": padding}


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
    candidates, unit = record["candidates"], record["unit"]
    goal = f"a field of {'exactly' if record['exact'] else 'at least'} {record['target']} {unit}s with no holes"
    if not candidates:
        screen.wrapped("", f"No stack within the limits has {goal}.", "bold")
        for entry in record["binding"]:
            screen.wrapped("  ", f"{entry['limit']} binds: {entry['remedy']}.")
        screen.wrapped("  ", "" if record["binding"] else "No one limit binds: lift several.")
        return
    timing = f"; at most {record['lookahead']} ahead" if record["lookahead"] else "; causal" * (record["axes"] == 1)
    screen.wrapped("", f"Stacks with {goal} ({record['channels']} channels{timing})", "bold")
    screen.line()
    picks = [str(pick) for pick in range(1, len(candidates) + 1)]
    columns = [Column("pick", picks), Column("layers", [str(entry["layers"]) for entry in candidates])]
    columns.append(Column("RF", [str(entry["rf"]) for entry in candidates]))
    columns += [Column("ms", [decimal(entry["rf_ms"]) for entry in candidates])] if candidates[0]["rf_ms"] else []
    columns.append(Column("jump", [str(entry["jump"]) for entry in candidates]))
    columns.append(Column("parameters", [f"{entry['params']:,}" for entry in candidates]))
    columns.append(
        Column(f"multiply-adds per {unit}", [f"{round(entry['macs_per_position']):,}" for entry in candidates])
    )
    screen.table(columns)
    for pick, entry in zip(picks, candidates):
        screen.line()
        shown = [key for key in ("kernels", "strides", "dilations") if key != "strides" or entry["jump"] > 1]
        for key in shown:
            screen.wrapped(f"{pick if key == shown[0] else '':>4}  {key:10}", ", ".join(map(str, entry[key])))
    if record["residual"]:
        screen.line()
        screen.wrapped(
            "",
            f"Each entry is a residual block with {('one convolution', 'two convolutions')[record['residual'] - 1]}.",
            "dim",
        )
