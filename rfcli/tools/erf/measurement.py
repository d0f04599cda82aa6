"""A measured effective field beside the estimates that need no weights, as JSON and in words."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from pathlib import Path

import numpy as np

from rfcli.analysis import Analysis
from rfcli.analysis.influence import Influence, Weights, path_counts
from rfcli.network import Reach
from rfcli.project.files import write_file
from rfcli.report import prose
from rfcli.report.effective import estimate_lines, estimates, object_record, object_text
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_heading, print_notes
from rfcli.rules.phrases import Line, each_axis
from rfcli.units import decimal

_SHARES = (20, 30, 50, 99)


@dataclass(frozen=True)
class Measurement:
    analysis: Analysis
    layer: int
    output: tuple[int, ...]
    gradient: Weights
    """The mean absolute gradient at each input position."""
    influence: Influence
    source: str
    notes: tuple[str, ...]
    object_size: int | None = None
    standard_errors: list[float] | None = None
    """That of the half-peak width, per axis. None after a single input."""
    draws: int = 1
    """The number of draws of random weights that the gradient is averaged over."""

    @cached_property
    def record(self) -> Json:
        analysis, fields = self.analysis, self.analysis.fields[self.layer]
        effective = estimates(analysis, self.layer, path_counts(analysis, self.layer, self.output), self.influence)
        local = all(field.reach == Reach.LOCAL and field.rf for field in fields)
        whole = prod(field.rf or 0 for field in fields) if local else self.gradient.size
        areas = {str(share): self.influence.area_holding(share / 100) / whole for share in _SHARES}
        errors = self.standard_errors and [round(error, 1) for error in self.standard_errors]
        return {
            "schema": SCHEMA,
            "name": analysis.network.name,
            "axes": analysis.network.axes,
            "layer": analysis.network.layers[self.layer].name,
            "output": self.output,
            "input_size": self.gradient.shape,
            "inputs": self.source,
            "rf": [field.rf for field in fields],
            "effective": effective,
            "weight_draws": self.draws,
            "standard_error": errors if effective["measured"] else None,
            "area": {"of": "window" if local else "input", "holding": areas} if effective["measured"] else None,
            "object": self.object_size and object_record(analysis, self.layer, self.object_size, effective),
            "notes": [*analysis.network.notes, *self.notes],
        }

    def save(self, path: Path) -> None:
        """Writes the raw map to a .npy file, and a picture to any other."""
        if path.suffix.lower() == ".npy":
            np.save(buffer := io.BytesIO(), self.gradient)
            write_file(path, buffer.getvalue())
            return
        from rfcli.tools.plot import field, style, view

        seen = view.FieldView(self.analysis, self.layer, self.output, self.influence)
        style.save(partial(field.field_figure, seen, measured=True), path)


def print_measurement(screen: Screen, measurement: Measurement) -> None:
    print_heading(screen, measurement.analysis.network)
    print_notes(screen, measurement.notes)
    screen.paragraph(_lines(measurement))


def _lines(measurement: Measurement) -> Iterator[Line]:
    analysis, record = measurement.analysis, measurement.record
    name = analysis.network.title_of(measurement.layer)
    yield "Output", f"{','.join(map(str, measurement.output))} of {name}, over {measurement.source}"
    yield "Receptive field", prose.window_text(analysis.network, analysis.fields[measurement.layer])
    yield from estimate_lines(analysis, record["effective"])
    if errors := record["standard_error"]:
        varied = f"and {measurement.draws} draws of the weights" if measurement.draws > 1 else "alone"
        amount = each_axis(analysis.network, [decimal(error) for error in errors])
        yield "Standard error", f"{amount}, for the measured width; over the inputs {varied}"
    if area := record["area"]:
        parts = (f"{share}% in {decimal(100 * part)}%" for share, part in area["holding"].items())
        yield "Influence", f"{', '.join(parts)} of the {area['of']}"
    if record["object"]:
        yield "Object", object_text(analysis, measurement.layer, record["object"])
