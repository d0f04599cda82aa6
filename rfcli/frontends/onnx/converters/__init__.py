"""A converter for each ONNX operator: a function that does its work with PyTorch. One file per family.

In go a node's inputs and attributes. Out come its results, or `Unsupported`.
"""

from importlib import import_module

from rfcli.frontends.onnx.converters.table import CONVERTERS, Converter, Unsupported

for family in (
    "arithmetic",
    "indices",
    "quantization",
    "recurrent",
    "reductions",
    "interpolation",
    "shapes",
    "signals",
    "windows",
):
    import_module(f"{__name__}.{family}")  # Each registers its rows.
