"""`rfcli verify`: holds the analysis against the running model, position by position.

In goes a model. Out comes a `Verification`, with a measured range beside each figure.
"""
