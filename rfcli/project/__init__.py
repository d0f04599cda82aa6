"""Turns the targets and options from the command line or a config file into verdicts.

Takes a `Job`, which is a target with all its options, and returns a `Verdict`. Start at `jobs.py`.
"""
