"""From what a user names and asks, on the command line or in a config file, to a verdict.

In goes a `Job`: a target, and all that is asked of it. Out comes a `Verdict`. Start at `jobs.py`.
"""
