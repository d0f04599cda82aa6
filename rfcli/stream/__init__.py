"""Running a network live: the plan for a stream, the generated stream, and the comparison of two versions.

`plan.py` takes an analysis and returns a `StreamPlan`. `live/` takes a model and returns its stream. `check.py` takes
two models and returns a `StreamCheck`. The plan needs no torch, so nothing is imported here.
"""
