"""The commands besides analyze and check: one folder each, with its computation and its text."""
