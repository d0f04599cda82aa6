"""The second witness: perturbs the running model, and measures what moves. It knows nothing of the tracer.

In go a loaded model and claims about its tensors. Out comes a counterexample, or none.
"""
