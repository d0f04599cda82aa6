"""Reports side by side. It works on their JSON form, so a saved one serves as well as a fresh one."""

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import Any

from rfcli.analysis.coverage import EFFECTIVE_SHARE
from rfcli.errors import listing
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Column, Screen
from rfcli.units import decimal
from rfcli.wording import abbreviated, per_axis

_FIELD = ("rf", "jump", "offset", "holes", "reach", "lookahead")
_LABELS = {
    "rf": "RF",
    "jump": "jump",
    "offset": "offset",
    "holes": "holes",
    "reach": "reach",
    "lookahead": "lookahead",
    "causal": "causal",
    "effective_rule": "effective, by rule",
    "effective_paths": "effective, by paths",
    "kernel_weights": "weights per channel pair",
    "params": "parameters",
    "macs": "multiply-adds",
}


def comparison(reports: Sequence[Json]) -> Json:
    """A fresh report carries its estimates under `effective`; a saved one has none, which is no change."""
    first, *others = sides = list(map(_side, reports))
    partings = [_parting(reports[0], other) for other in reports[1:]]
    compared = (*_FIELD, "causal", "params", "macs", "further_outputs")
    changes = [key for key in compared if any(other[key] != first[key] for other in others)]
    changes += ["layers"] * any(partings)
    return {"schema": SCHEMA, "targets": sides, "partings": partings, "changes": changes, "changed": bool(changes)}


def _side(report: Json) -> Json:
    effective = report.get("effective") or {}
    kernels = [layer["kernel"] for layer in report["layers"] if layer["type"].startswith("conv") and layer["kernel"]]
    return {
        "name": report["name"],
        **{key: report["summary"][key] for key in ("layer", *_FIELD, "causal")},
        "effective_rule": [rf and float(EFFECTIVE_SHARE * rf) for rf in report["summary"]["rf"]],
        "effective_paths": (effective.get("structure") or {}).get("half_peak"),
        "kernel_weights": None if _is_rolled_up(report) else sum(prod(filter(None, kernel)) for kernel in kernels),
        "params": report["params"],
        "macs": report["macs"],
        "further_outputs": [{key: output[key] for key in (*_FIELD, "causal")} for output in report["outputs"][1:]],
    }


def _is_rolled_up(report: Json) -> bool:
    return any(layer["type"] == "block" for layer in report["layers"])


def _parting(ours: Json, theirs: Json) -> list[Json | None] | None:
    """The first windows after which the fields differ. Names do not count, nor does a pad that stands apart."""
    if _is_rolled_up(ours) or _is_rolled_up(theirs):
        return None
    for pair in zip_longest(_windows(ours), _windows(theirs)):
        if None in pair or any(pair[0][key] != pair[1][key] for key in _FIELD):
            return [layer and {key: layer[key] for key in ("name", "kernel", *_FIELD)} for layer in pair]
    return None


def _windows(report: Json) -> list[Json]:
    found: list[Json] = []
    for layer in report["layers"]:
        slides = layer["kernel"] and layer["type"] not in ("pad", "crop")
        widens_reach = layer["reach"] != (found[-1]["reach"] if found else ["local"] * len(layer["reach"]))
        found += [layer] if slides or (widens_reach and any(layer["jump"])) else []
    return found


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
            for own, layer in zip((letters[0], letter), parting):
                screen.wrapped(f"  {own}  ", _layer_text(layer, parting))
    if rolled_up := [letter for letter, side in zip(letters, sides) if side["kernel_weights"] is None]:
        screen.wrapped("", f"The layers of {listing(rolled_up)} were not compared: --depth has rolled them up.")
    elif "layers" not in result["changes"]:
        screen.wrapped("", "Their windows are the same, layer by layer." if result["changed"] else "Nothing differs.")
    if "further_outputs" in result["changes"]:
        screen.wrapped("", "Their further outputs differ; --format json lists them.")


def _cell(key: str, value: Any) -> str:
    if isinstance(value, list):
        return per_axis([decimal(part) if isinstance(part, float) else part for part in value])
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    return abbreviated(value) if key == "macs" else f"{value:,}" if key == "params" else str(value)


def _layer_text(layer: Json | None, parting: list[Json | None]) -> str:
    if layer is None:
        return "its end"
    keys = [key for key in _FIELD if key == "rf" or any(other and other[key] != layer[key] for other in parting)]
    kernel = [f"kernel {per_axis(layer['kernel'])}"] if layer["kernel"] else []
    return f"{layer['name']}: {', '.join([*kernel, *(f'{_LABELS[key]} {_cell(key, layer[key])}' for key in keys)])}"
