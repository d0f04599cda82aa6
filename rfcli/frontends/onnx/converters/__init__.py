"""A converter for each ONNX operator: a function that computes it with PyTorch. One file per family.

Input: a node's inputs and attributes. Output: the node's results, or the exception `Unsupported`.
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
    import_module(f"{__name__}.{family}")  # Each registers its converters.
