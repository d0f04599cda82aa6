"""Running a network live: the plan for a stream, and the comparison of a streaming version with its offline model.

`plan.py` takes an analysis and returns a `StreamPlan`. `check.py` takes two models and returns a `StreamCheck`. The
plan needs no torch, so nothing is imported here.
"""
