"""A measured effective field, beside the estimates that need no weights."""

import io
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from pathlib import Path

import numpy as np

from rfcli.analysis import Analysis
from rfcli.analysis.influence import Influence, Weights, path_counts
from rfcli.network import Reach
from rfcli.project.files import write_file
from rfcli.report.effective import estimates, object_record
from rfcli.report.json_form import SCHEMA, Json

_SHARES = (20, 30, 50, 99)


@dataclass(frozen=True)
class Measurement:
    analysis: Analysis
    layer: int
    output: tuple[int, ...]
    gradient: Weights
    """The raw map, over the input."""
    influence: Influence
    source: str
    notes: tuple[str, ...]
    object_size: int | None = None

    @cached_property
    def record(self) -> Json:
        analysis, fields = self.analysis, self.analysis.fields[self.layer]
        found = estimates(analysis, self.layer, path_counts(analysis, self.layer, self.output), self.influence)
        local = all(field.reach == Reach.LOCAL and field.rf for field in fields)
        whole = prod(field.rf or 0 for field in fields) if local else self.gradient.size
        areas = {str(share): self.influence.area_holding(share / 100) / whole for share in _SHARES}
        return {
            "schema": SCHEMA,
            "name": analysis.network.name,
            "axes": analysis.network.axes,
            "layer": analysis.network.layers[self.layer].name,
            "output": self.output,
            "input_size": self.gradient.shape,
            "inputs": self.source,
            "rf": [field.rf for field in fields],
            "effective": found,
            "area": {"of": "window" if local else "input", "holding": areas} if found["measured"] else None,
            "object": self.object_size and object_record(analysis, self.layer, self.object_size, found),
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
