"""Decoders, which are called with a prompt and then with single steps."""

import warnings

import pytest
import streamers
import torch
import torch.nn.functional as F
from helpers import run
from streamers import Decoder, Generating
from torch import nn

import rfcli

FILE = streamers.__file__
SHAPE = (1, 32, 4)
WINDOWS = pytest.mark.parametrize("window", [None, 12])


def compared(quirk, *options, window=None):
    models = (f"{FILE}:Decoder", "--against", f"{FILE}:Generating", "--against-arg", f"quirk={quirk}")
    return run("stream", *models, "--arg", f"window={window}", "--shape", "1,32,4", "--layout", "NTC", *options)


@WINDOWS
@pytest.mark.parametrize(("quirk", "limit"), [(None, "differs in"), ("raises later", "raises on")])
def test_a_decoder_passes_and_the_verdict_says_what_it_does_not_take(quirk, limit, window):
    ran = compared(quirk, window=window)
    assert ran.status == 0
    assert "in chunks of 1 sample, also after a prompt of 5 or" in ran.words
    assert f"but {limit} a later chunk of 5" in ran.words
    assert compared(quirk, "--chunk", 5, window=window).status == 1


def test_the_report_keeps_a_tolerated_run_apart():
    stream = compared(None, "--format", "json").json["stream"]
    assert stream["equal"] and not any(own["mismatch"] for own in stream["runs"])
    assert [(own["sizes"], own["mismatch"]["chunk"]) for own in stream["tolerated"]] == [([5], 1)]
    assert {own["prompt"] for own in stream["runs"]} > {0, 5}


@WINDOWS
def test_a_decoder_that_takes_any_chunk_has_no_limit(window):
    ran = compared("masks every chunk", window=window)
    assert ran.status == 0 and "chunks of 1, 5 and uneven ones, also after a prompt" in ran.words
    assert " but " not in ran.words


@WINDOWS
@pytest.mark.parametrize("options", [(), ("--chunk", 1)])
@pytest.mark.parametrize(
    "quirk",
    ["unmasked prompt", "masks only short prompts", "masks only long prompts", "unmasked prompt in single precision"],
)
def test_an_unmasked_prompt_fails(quirk, options, window):
    ran = compared(quirk, *options, window=window)
    assert ran.status == 1 and "after a prompt of" in ran.words and "mask the prompt" in ran.words


@WINDOWS
def test_a_decoder_that_takes_some_later_chunks_must_take_all(window):
    ran = compared("masks the first chunks", window=window)
    assert ran.status == 1 and "give --chunk 1" in ran.words


def test_a_model_that_raises_on_a_prompt_takes_only_single_steps():
    ran = compared("raises on any prompt", "--chunk", 1)
    assert ran.status == 0 and "in chunks of 1 sample, but raises on a chunk of 5 or" in ran.words
    assert compared("raises on any prompt", "--prompt", 7).status == 1


def test_a_model_that_silently_reads_one_step_fails_unless_it_gets_no_prompt():
    ran = compared("reads one step", "--chunk", 1)
    assert ran.status == 1 and "--prompt 1" in ran.words
    assert compared("reads one step", "--prompt", 1).status == 0


def test_a_decoder_may_return_only_the_last_step_of_a_prompt():
    assert compared("returns the last step", "--chunk", 1).status == 0


@WINDOWS
@pytest.mark.parametrize(("prompt", "status"), [(3, 1), (300, 0)])
def test_a_stated_prompt_is_the_only_one(prompt, status, window):
    ran = compared("masks only long prompts", "--prompt", prompt, window=window)
    assert ran.status == status and f"after a prompt of {prompt}" in ran.words


@pytest.mark.parametrize("prompt", ["0", "-3", "many"])
def test_a_prompt_is_a_number_of_steps(prompt):
    ran = compared(None, f"--prompt={prompt}")
    assert ran.status == 2 and "whole number" in ran.err


@pytest.mark.slow
def test_the_config_and_the_gate_take_a_prompt(project):
    entry = f'[[tool.rfcli.targets]]\nmodel = "{FILE}:Decoder"\nshape = [1, 32, 4]\nlayout = "NTC"\n'
    project("pyproject.toml", f'{entry}against = "{FILE}:Generating"\nprompt = 9')
    ran = run("check")
    assert ran.status == 0 and "after a prompt of 9" in ran.words


def test_an_assertion_warns_of_wrong_later_chunks_unless_the_size_is_stated():
    with pytest.warns(UserWarning, match="differs in a later chunk of 5"):
        rfcli.assert_streams(Decoder(), Generating(), SHAPE, layout="NTC")
    with warnings.catch_warnings(action="error"):
        rfcli.assert_streams(Decoder(), Generating(), SHAPE, layout="NTC", chunk=1)
        rfcli.assert_streams(Decoder(), Generating(), SHAPE, layout="NTC", prompt=6)


def test_attention_beside_a_convolution_must_take_every_chunk_unless_the_size_is_stated():
    offline, live = Decoder(has_conv=True), Generating(has_conv=True)
    with pytest.raises(AssertionError, match=r"--chunk\s+1"):
        rfcli.assert_streams(offline, live, SHAPE, layout="NTC")
    rfcli.assert_streams(offline, live, SHAPE, layout="NTC", chunk=1)
    with pytest.raises(AssertionError, match=r"after\s+a\s+prompt"):
        rfcli.assert_streams(offline, Generating(None, True, "unmasked prompt"), SHAPE, layout="NTC", chunk=1)


class Filter(nn.Module):
    """A convolution, written as a product."""

    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.tensor([0.5, -1, 2]))

    def forward(self, x):
        return F.pad(x, (2, 0)).unfold(2, 3, 1) @ self.taps


class FilterInSteps(Filter):
    """A chunk of several steps starts from zeros, which is right only for the first."""

    past = None

    def forward(self, x):
        x = torch.cat([self.past, x], 2) if self.past is not None and x.shape[2] == 1 else F.pad(x, (2, 0))
        self.past = x[..., -2:]
        return x.unfold(2, 3, 1) @ self.taps


def test_a_convolution_that_takes_only_a_prompt_fails_unless_that_is_stated():
    with pytest.raises(AssertionError, match="in chunks of 5"):
        rfcli.assert_streams(Filter(), FilterInSteps(), (1, 2, 32))
    rfcli.assert_streams(Filter(), FilterInSteps(), (1, 2, 32), prompt=20)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


class CachedLogits(Logits):
    loses_its_place = False

    def forward(self, tokens, cache=None):
        places = torch.arange(tokens.shape[1])[None] if self.loses_its_place else None
        result = self.model(tokens, past_key_values=cache, position_ids=places, use_cache=True)
        return result.logits, result.past_key_values


@pytest.mark.slow
def test_a_transformers_decoder_with_a_dynamic_cache():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(50, (1, 24))
    live = CachedLogits(model)
    rfcli.assert_streams(Logits(model), live, tokens)
    live.loses_its_place = True
    with pytest.raises(AssertionError, match="stream-mismatch"):
        rfcli.assert_streams(Logits(model), live, tokens)
