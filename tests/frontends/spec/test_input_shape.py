"""An `input` that is typed as a shape gives the right network, or a question."""

import re

import jsonschema
import pytest
import yaml
from helpers import run, spec_network

from rfcli.errors import RfcliError

IMAGE, SIGNAL, VOLUME = ("height", "width"), ("time",), ("depth", "height", "width")
ANY, CONV2D, CAUSAL = "[[3]]", "[{type: Conv2d, kernel: 3}]", "[{kernel: 3, padding: causal}]"
READ = [
    *((typed, ANY, IMAGE, (3, 32, 32)) for typed in ("[3, 32, 32]", "3x32x32", "3 × 32 × 32", "(3, 32, 32)")),
    *((typed, ANY, IMAGE, (3, 32, 32)) for typed in ("[1, 3, 32, 32]", "1,3,32,32", "[64, 3, 32, 32]")),
    ("[None, 3, 32, 32]", ANY, IMAGE, (3, 32, 32)),
    ("[3, 480, 640]", ANY, IMAGE, (3, 480, 640)),
    ("[1, 28, 28]", ANY, IMAGE, (1, 28, 28)),
    ("[4, 1000]", ANY, SIGNAL, (4, 1000)),
    ("[1, 4, 1000]", ANY, SIGNAL, (4, 1000)),
    ("[1, 1, 16, 64, 64]", ANY, VOLUME, (1, 16, 64, 64)),
    ("[1, 80, 3000]", CAUSAL, SIGNAL, (80, 3000)),
    ("[1, 80, 3000]", CONV2D, IMAGE, (1, 80, 3000)),
    ("[28, 28]", CONV2D, IMAGE, (None, 28, 28)),
]


def spec(typed, layers=ANY):
    return f"input: {typed}\nlayers: {layers}"


@pytest.mark.parametrize(("typed", "layers", "axes", "shape"), READ)
def test_a_shape_has_its_channels_first(typed, layers, axes, shape):
    network = spec_network(spec(typed, layers))
    assert (network.axes, network.layers[0].shape) == (axes, shape)


def test_the_schema_takes_those_shapes():
    validator = jsonschema.Draft202012Validator(run("schema").json)
    assert all(validator.is_valid(yaml.safe_load(spec(typed))) for typed, *_ in READ)
    assert not any(validator.is_valid(yaml.safe_load(spec(typed))) for typed in ("[]", "[3, 0]", "image", "[[3]]"))


@pytest.mark.parametrize(
    ("typed", "layers", "meant"),
    [
        ("[32, 32, 3]", ANY, [(3, 32, 32)]),
        ("[1, 32, 32, 3]", CONV2D, [(3, 32, 32)]),
        ("[56, 56, 64]", CONV2D, [(64, 56, 56), (56, 56, 64)]),
        ("[1000, 4]", CAUSAL, [(4, 1000)]),
        ("[28, 28]", ANY, [(None, 28, 28), (28, 28)]),
        ("[1, 80, 3000]", ANY, [(80, 3000), (1, 80, 3000)]),
        ("[3, 16, 112, 112]", ANY, [(3, 16, 112, 112), (16, 112, 112)]),
        ("[3, 480, 640]", CAUSAL, [(480, 640)]),
        ("224", ANY, [(None, 224, 224), (None, 224)]),
    ],
)
def test_an_ambiguous_shape_is_refused_with_lines_that_work(typed, layers, meant):
    with pytest.raises(RfcliError, match=r"spec\.yaml:1: .*which is what") as refusal:
        spec_network(spec(typed, layers))
    offered = re.findall("`input: (.*?)`", refusal.value.message)
    assert {spec_network(spec(line, layers)).layers[0].shape for line in offered} >= set(meant)


@pytest.mark.parametrize("typed", ["44,100", "[3, 0]", "[]", "rgb", "[[3, 3]]", "[1, 2, 3, 4, 5, 6]"])
def test_what_is_no_shape_is_refused(typed):
    with pytest.raises(RfcliError, match="`input` must be a shape"):
        spec_network(spec(typed))


@pytest.mark.parametrize(
    ("typed", "layers", "number", "meant"),
    [
        ("[1, 44,100]", CAUSAL, "44,100", (1, 44100)),
        ("[1, 44,100]", ANY, "44,100", (1, 44100)),
        ("(1, 44,100)", CAUSAL, "44,100", (1, 44100)),
        ("1x22,050", CAUSAL, "22,050", (1, 22050)),
        ("[1, 1, 44,100]", ANY, "44,100", (1, 44100)),
        ("[None, 3, 16,384]", ANY, "16,384", (3, 16384)),
        ("[1, 16,000]", ANY, "16,000", (1, 16000)),
        ("[1,2,048]", CAUSAL, "2,048", (1, 2048)),
        ("[1, 80, 1,500]", CONV2D, "1,500", (1, 80, 1500)),
        ("{channels: 1, size: [80, 1,500]}", ANY, "1,500", (1, 80, 1500)),
    ],
)
def test_a_comma_for_thousands_is_refused_with_a_number_that_works(typed, layers, number, meant):
    ran = run("analyze", "-", stdin=spec(typed, layers).encode())
    assert ran.status == 2 and f"<stdin>:1: `{number}` may be one number with a comma for thousands" in ran.err
    (offered,) = re.findall("Write `(.*?)`", ran.err)
    assert spec_network(spec(typed.replace(number, offered), layers)).layers[0].shape == meant


def test_a_layer_with_a_comma_for_thousands_is_refused():
    with pytest.raises(RfcliError, match=r"spec\.yaml:2: `1,024` may be one number"):
        spec_network("- [3]\n- [1,024, 256]")


@pytest.mark.parametrize(
    ("typed", "layers", "shape"),
    [
        *((typed, ANY, (3, 224, 224)) for typed in ("[3,224,224]", "[1, 3,224,224]", "[3, 224,224]", "(3,224,224)")),
        *((typed, ANY, (3, 480, 640)) for typed in ("[3,480,640]", "[3, 480,640]", "[1, 3,480,640]")),
        ("[1,80,100]", CAUSAL, (80, 100)),
        ("[1, 80,300]", CONV2D, (1, 80, 300)),
        ("{size: [480,640]}", ANY, (None, 480, 640)),
    ],
)
def test_numbers_without_a_space_between_them_are_read(typed, layers, shape):
    assert spec_network(spec(typed, layers)).layers[0].shape == shape


PADDED = "[{kernel: 3, padding: 1}, {kernel: 3, padding: 1}]"


@pytest.mark.parametrize(("command", "status"), [("check", 1), ("analyze", 0)])
def test_a_single_size_says_once_how_to_make_it_an_image(command, status):
    text = spec("{channels: 3, size: 32}", PADDED)
    ran = run(command, "-", stdin=text.encode())
    (advice,) = re.findall("For an image, write `(.*?)`", ran.words)
    assert ran.status == status
    assert spec_network(text.replace("size: 32", advice)).axes == IMAGE


def test_a_fix_says_that_it_took_the_input_for_a_signal(project):
    project("net.yaml", spec("{channels: 3, size: 32}", PADDED))
    assert "For an image" in run("check", "net.yaml", "--diff").err


@pytest.mark.parametrize(
    ("text", "has_a_note"),
    [
        (spec("{channels: 3, size: 32}") + "\naxes: [time]", False),
        (spec("{channels: 3, size: 32}") + "\nrate: 100", False),
        (spec("{channels: 3, size: 32}", CAUSAL), False),
        (spec("{channels: 3, size: 32}", CONV2D), False),
        (spec("{channels: 1, size: 16000}"), False),
        (spec("[3, 32, 32]"), False),
        (spec("[1, 100, 100]"), True),
        (spec("{size: [3, 32, 32]}"), True),
    ],
)
def test_only_a_guess_gets_a_note(text, has_a_note):
    assert bool(spec_network(text).notes) == has_a_note
