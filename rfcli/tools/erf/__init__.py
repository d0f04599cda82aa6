"""`rfcli erf`: measures the effective field on the real model.

In go a model, and perhaps weights and inputs. Out comes the mean gradient of one output.
"""
