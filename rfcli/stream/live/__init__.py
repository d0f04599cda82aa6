"""Generates the streaming version of an unchanged model. Start at `build.py`.

The model's operators are recorded at three lengths, and become a `Graph`. `Timing` gives each of its nodes a delay and
a cache. `Push` evaluates the graph on any number of samples, and `Step` is one hop of it, compiled to a flat program.
"""
