import copy

import pytest
import streamers
import torch
from helpers import run
from pytorch_tcn import TCN
from streamers import STATE, Keeping, Net, Passing
from torch import nn

import rfcli

FILE = streamers.__file__
STATES = [part for shape in STATE for part in ("--state", ",".join(map(str, shape)))]


def compared(offline, live, *options, shape="1,2,64"):
    return run("stream", f"{FILE}:{offline}", "--against", f"{FILE}:{live}", "--shape", shape, *options)


def runs_of(*args, **options):
    return compared(*args, "--format", "json", **options).json["stream"]["runs"]


@pytest.mark.parametrize("live", ["Keeping", "with_state", "with_examples", "with_flat_state"])
def test_a_right_version_passes_however_it_holds_its_state(live):
    runs = runs_of("Net", live)
    assert [own["sizes"][:2] for own in runs] == [[2], [10], [6, 2]]
    assert {(own["mismatch"], own["refusal"], own["delay"], own["warm_up"]) for own in runs} == {(None, None, 0, 0)}


@pytest.mark.parametrize(
    ("bug", "chunk", "module", "keeps"),
    [
        ("short cache", 4, "stem", "stem keeps 8 steps"),
        ("cache from the chunk alone", 2, "stem", "stem keeps 8 steps"),
        ("dropped state", 1, "gru", "gru keeps its state"),
        ("behind a zero weight", 1, "gate", "gate keeps 1 step"),
    ],
)
def test_a_mistake_is_traced_to_its_chunk_and_its_module(bug, chunk, module, keeps):
    ran = compared("Net", "Passing", *STATES, "--against-arg", f"bug={bug}")
    assert ran.status == 1
    assert (
        f"first differs in chunk {chunk} " in ran.words and f"differs is {module} " in ran.words and keeps in ran.words
    )


def test_a_cache_that_fits_one_size_of_chunk_fails_unless_that_size_is_named():
    options = (*STATES, "--against-arg", "bug=cache of two steps' chunks")
    assert compared("Net", "Passing", *options).status == 1
    assert compared("Net", "Passing", *options, "--chunk", "2").status == 0


def test_a_delay_and_a_warm_up_are_found():
    # The windows reach 2 and 1 ahead. `second` starts on an output of `first` where offline it has padding.
    assert {(own["delay"], own["warm_up"]) for own in runs_of("Centered", "Late")} == {(3, 1)}
    assert "3 outputs late, after a warm-up of 1 output" in compared("Centered", "Late").words


def test_a_skip_without_its_delay_is_named():
    ran = compared("Centered", "Late", "--against-arg", "skip=0")
    assert ran.status == 1 and "add keeps 2 steps of input, as a delay" in ran.words


def test_a_state_that_starts_wrong_is_no_warm_up():
    state = [torch.ones(shape) * (len(shape) == 3 and shape[1] == 1) for shape in STATE]
    with pytest.raises(AssertionError, match=r"agree\s+from\s+output"):
        rfcli.assert_streams(Net(), Passing(), (1, 2, 64), state=state)


def test_other_names_are_refused_unless_a_factory_loads_the_weights():
    ran = compared("Centered", "Renamed")
    assert ran.status == 2 and "one.weight" in ran.err and "first.weight" in ran.err
    assert compared("Centered", "loaded").status == 0
    assert compared("Centered", "loaded", "--against-arg", "keeps=false").status == 1


@pytest.mark.parametrize(("forgetful", "status"), [(None, 0), (0, 1), (12, 1)])
def test_a_fault_shows_through_a_deep_untrained_network(forgetful, status):
    assert (
        compared("Deep", "DeepLive", "--against-arg", f"forgetful={forgetful}", "--chunk", "8", shape="1,4,64").status
        == status
    )


@pytest.mark.parametrize(("bug", "status"), [(None, 0), ("position", 1), ("window", 1), ("no mask", 1)])
def test_a_key_value_cache(bug, status):
    assert compared("Attending", "Decoding", "--against-arg", f"bug={bug}", shape="1,32").status == status


def test_the_offline_model_is_no_streaming_version_of_itself():
    assert compared("Net", "Net").status == 1


def test_a_missing_state_gets_a_hint():
    ran = compared("Net", "Passing")
    assert ran.status == 2 and "--state" in ran.err


def test_a_stock_rnn_takes_its_own_state_back():
    lstm = nn.LSTM(3, 5, batch_first=True)
    assert rfcli.assert_streams(lstm, lstm, (1, 32, 3), layout="NTC") is None


def test_pytorch_tcn_in_inference_mode():
    tcn = TCN(2, [4, 4, 4], kernel_size=3)
    rfcli.assert_streams(tcn, tcn, (1, 2, 64), against_call_args={"inference": True})
    with pytest.raises(AssertionError, match=r"network\.0\.conv1"):
        rfcli.assert_streams(tcn, tcn, (1, 2, 64))


def test_both_models_are_left_as_they_were():
    offline, live = Net(), Keeping()
    before = copy.deepcopy((offline.state_dict(), live.state_dict(), live.state))
    rfcli.assert_streams(offline, live, torch.randn(1, 2, 64))
    torch.testing.assert_close((offline.state_dict(), live.state_dict(), live.state), before, rtol=0, atol=0)
    assert offline.training and live.training and torch.get_default_dtype() == torch.float32


def test_weights_that_were_folded_in_single_precision_are_rounding():
    offline = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).eval()
    offline[1].running_var.fill_(3), offline[1].running_mean.fill_(0.7), offline[1].bias.data.fill_(0.3)
    folded = nn.utils.fuse_conv_bn_eval(*offline)
    assert rfcli.assert_streams(offline, folded, (1, 2, 64)) is None


@pytest.mark.slow
def test_a_bare_check_compares_what_the_config_pairs(project):
    entry = f'[[tool.rfcli.targets]]\nmodel = "{FILE}:Net"\nshape = [1, 2, 64]\nagainst = "{FILE}:Passing"\nchunk = 4\n'
    entry += f"state = {[list(shape) for shape in STATE]}\n"
    project("pyproject.toml", entry)
    ran = run("check")
    assert ran.status == 0 and "equals it in chunks of 4 samples" in ran.words
    project("pyproject.toml", entry + 'against-args = { bug = "dropped state" }')
    ran = run("check", "--format", "github")
    assert ran.status == 1 and "stream-mismatch" in ran.out
