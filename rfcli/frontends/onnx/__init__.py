"""The ONNX front end: runs a graph with PyTorch operations, so that the tracer can follow it."""
