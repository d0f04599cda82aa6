"""The commands besides analyze and check: one file or folder each, with its computation and its text.

In goes a job or an analysis. Out comes a record for JSON, its text, or a file.
"""
