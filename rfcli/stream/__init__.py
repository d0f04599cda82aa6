"""Running a network live: the plan for a stream, and the comparison of a streaming version with its offline model.

In go an analysis, for `plan.py`, or two models, for `check.py`. Out comes a `StreamPlan` or a `StreamCheck`. The plan
needs no torch, so nothing is imported here.
"""
