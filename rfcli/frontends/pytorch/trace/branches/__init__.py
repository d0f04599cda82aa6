"""Decides whether the branch conditions that depend on the input change the result.

The input is a run with its conditions. The output is one path whose result all other paths share, or else the
conditions that change the result. A condition is harmless if one branch raises, or if both compute the same thing.
"""
