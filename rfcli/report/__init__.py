"""The forms in which a verdict prints: a table, JSON, CSV, Markdown, SARIF and annotations.

In goes a `Verdict`. Out comes text, which nothing here decides.
"""
