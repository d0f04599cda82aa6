"""`rfcli verify`: tests the analysis against the running model, position by position.

Takes a model, and returns a `Verification`, with a measured range beside each figure.
"""
