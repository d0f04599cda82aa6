"""The output formats of a verdict: a table, JSON, CSV, Markdown, SARIF and annotations.

Takes a `Verdict` and returns or prints text. Nothing here affects the verdict.
"""
