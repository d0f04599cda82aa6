"""Feeds one signal to an offline model and to its streaming version, and holds the results against each other."""

from rfcli.stream.check import stream_check
