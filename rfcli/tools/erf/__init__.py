"""`rfcli erf`: measures the effective field on the real model.

Takes a model, with optional weights and inputs, and returns the mean absolute input gradient of one output.
"""
