"""The cross-check: perturbs the running model, and measures which outputs change. It is independent of the tracer.

Takes a loaded model and claims about its tensors, and returns a counterexample if it finds one.
"""
