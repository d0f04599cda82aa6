"""The commands besides analyze and check: one file or folder each, with its computation and its text.

Each takes a job or an analysis, and returns a record for JSON, its text, or a file.
"""
