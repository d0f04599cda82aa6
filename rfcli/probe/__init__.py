"""Runs the real model, untraced: to hold it against the analysis, and to measure its effective field."""
