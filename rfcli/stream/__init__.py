"""Feeds one signal to an offline model and to its streaming version, and holds the results against each other.

In go a traced model and its streaming version. Out comes a `StreamCheck`. Start at `check.py`.
"""

from rfcli.stream.check import stream_check
