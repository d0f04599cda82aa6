"""Runs a model once, then traces it. Prints the CPU seconds of each, and the process's peak memory after each."""

import gc
import resource
import sys
from time import process_time

import torch
from models import EagerAttention, Loop
from sweep import LENGTH, small_model

from rfcli.frontends.models import load_model
from rfcli.frontends.pytorch.trace import Settings, trace_layers
from rfcli.model.options import TraceOptions


def model_and_options(name):
    if name == "attention":
        return EagerAttention(), TraceOptions.of((1, 5120, 64), layout="NTC")
    if name == "loop":
        return Loop(), TraceOptions.of((1, 2000, 8), layout="NTC")
    options = TraceOptions.of({"input_ids": (1, LENGTH)}, layout="NT", call_args={"use_cache": False}, pick="logits")
    return small_model(name), options


def cost(work):
    start = process_time()
    work()
    return process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    gc.set_threshold(100_000, 50, 50)  # As on the command line.
    torch.set_num_threads(1)
    with load_model(*model_and_options(sys.argv[1]), weightless=False) as loaded_model:
        forward = cost(torch.no_grad()(lambda: loaded_model.run(loaded_model.samples())))
        trace = cost(lambda: trace_layers(loaded_model, Settings()))
    print(*forward, *trace)
