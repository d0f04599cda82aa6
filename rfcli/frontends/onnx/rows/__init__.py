"""A row for each ONNX operator: a function that does its work with PyTorch. One file per family."""

from importlib import import_module

from rfcli.frontends.onnx.rows.table import ROWS, Row, Unsupported

for family in (
    "arithmetic",
    "indexing",
    "quantizing",
    "recurrent",
    "reducing",
    "resizing",
    "shaping",
    "signals",
    "windows",
):
    import_module(f"{__name__}.{family}")  # Each registers its rows.
