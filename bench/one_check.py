"""Runs a model once, then checks it. Prints the CPU seconds of each, and the process's peak memory after each."""

import gc
import sys

import models
import torch
from one_trace import cost
from sweep import LENGTH, small_model

import rfcli

TOKENS, VIDEO = (1, 128), (1, 3, 17, 32, 32)
LEAKING = {"prophetnet"}


def model_input_and_check(name):
    if name == "gpt2":
        return models.gpt2(), torch.ones(TOKENS, dtype=torch.int64), lambda: rfcli.check("hf:openai-community/gpt2")
    if name == "mamba2":
        model = models.mamba2()
        return model, torch.ones(TOKENS, dtype=torch.int64), lambda: rfcli.check(model, TOKENS, dtype="int64")
    if name != "wan":
        model = models.Logits(small_model(name))
        return model, torch.full((1, LENGTH), 5), lambda: rfcli.check(model, (1, LENGTH), dtype="int64")
    model = models.wan(8)
    # After the first frame it works on four at a time.
    return model, torch.randn(VIDEO), lambda: rfcli.check(model, VIDEO, layout="NCTHW", max_lookahead=3)


if __name__ == "__main__":
    gc.set_threshold(100_000, 50, 50)  # As on the command line.
    torch.set_num_threads(1)
    model, signal, check = model_input_and_check(sys.argv[1])
    run = torch.no_grad()(model.eval())
    run(signal)

    def judged():
        if check().passed == (sys.argv[1] in LEAKING):
            sys.exit("the verdict is wrong")

    print(*cost(lambda: run(signal)), *cost(judged))
