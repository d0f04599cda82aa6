"""A comparison as a table."""

from typing import Any

from rfcli.errors import listing
from rfcli.report.columns import shape_text
from rfcli.report.json_form import Json
from rfcli.report.screen import Column, Screen
from rfcli.rules.wording import abbreviated, per_axis
from rfcli.tools.compare.differences import FIELD
from rfcli.units import decimal

_LABELS = {
    **{key: key for key in (*FIELD, "causal")},
    "rf": "RF",
    "effective_rule": "effective, by rule",
    "effective_paths": "effective, by paths",
    "kernel_weights": "weights per channel pair",
    "params": "parameters",
    "input": "input",
    "macs": "multiply-adds on it",
}


def print_comparison(screen: Screen, result: Json) -> None:
    sides = result["targets"]
    letters = [chr(ord("A") + index) if len(sides) <= 26 else str(index + 1) for index in range(len(sides))]
    for letter, side in zip(letters, sides):
        screen.wrapped(f"{letter}  ", f"{side['name']}, at {side['layer']}")
    screen.line()
    keys = [key for key in _LABELS if any(side[key] is not None for side in sides)]
    rows = [[_cell(key, side[key]) for side in sides] for key in keys]
    differs = [len(set(row) - {"-"}) > 1 or key in result["changes"] for key, row in zip(keys, rows)]
    columns = [Column(letter, cells) for letter, cells in zip(letters, zip(*rows))]
    labels = Column("", [_LABELS[key] for key in keys], numeric=False)
    screen.table([labels, *columns, Column("", ["*" * one for one in differs])], ["yellow" * one for one in differs])
    screen.wrapped("", "* differs. By paths is the width above half the peak." if any(differs) else "", "dim")
    screen.line()
    for letter, parting in zip(letters[1:], result["partings"]):
        if parting:
            screen.wrapped("", f"{letters[0]} and {letter} first part at:")
            for mark, layer in zip((letters[0], letter), parting):
                screen.wrapped(f"  {mark}  ", _layer_text(layer, parting))
    if rolled_up := [letter for letter, side in zip(letters, sides) if side["kernel_weights"] is None]:
        screen.wrapped("", f"The layers of {listing(rolled_up)} were not compared: --depth has rolled them up.")
    elif "layers" not in result["changes"]:
        screen.wrapped("", "Their windows are the same, layer by layer." if result["changed"] else "Nothing differs.")
    if "further_outputs" in result["changes"]:
        screen.wrapped("", "Their further outputs differ; --format json lists them.")


def _cell(key: str, value: Any) -> str:
    if key == "input" and value:
        return shape_text(tuple(value))
    if isinstance(value, list):
        return per_axis([decimal(part) if isinstance(part, float) else part for part in value])
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    return abbreviated(value) if key == "macs" else f"{value:,}" if key == "params" else str(value)


def _layer_text(layer: Json | None, parting: list[Json | None]) -> str:
    if layer is None:
        return "its end"
    keys = [key for key in FIELD if key == "rf" or any(other and other[key] != layer[key] for other in parting)]
    kernel = [f"kernel {per_axis(layer['kernel'])}"] if layer["kernel"] else []
    return f"{layer['name']}: {', '.join([*kernel, *(f'{_LABELS[key]} {_cell(key, layer[key])}' for key in keys)])}"
