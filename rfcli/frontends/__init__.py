"""Each front end turns one kind of target into a layer list.

In goes a spec, a PyTorch model or an ONNX file. Out comes a `Network`.
"""
