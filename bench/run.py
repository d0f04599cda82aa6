"""Times whole processes and single traces, and prints the tables in docs/performance.md. Exits 1 on a missed target.

`run.py ONNX Zamba` times only the rows with one of these words in their title, and what they are held against.
"""

import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from rfcli.cli.tuning import tune_process

ROUNDS = int(os.environ.get("ROUNDS", 5))
HERE = Path(__file__).parent.resolve()
MOST_EXTRA_MEGABYTES = 100
ONE_PASS, MOST_PASSES = "one forward pass", 20
TIMES_AS_FAST_AS_TORCHLENS = 2.4

CHECKS = {
    "gpt2": ("hf:openai-community/gpt2", "Passes", 15),
    "mamba2": ("Mamba-2, two layers of full width", "CPU s", 60),
    "kimi_linear": ("Kimi Linear, shrunk", "CPU s", 15),
    "prophetnet": ("ProphetNet, shrunk", "CPU s", 15),
    "zamba": ("Zamba, shrunk", "CPU s", 15),
    "wan": ("diffusers' Wan VAE, at a width of 8", "CPU s", 30),
}
"""By its name in one_check.py, and laid out as TRACES is."""
VERIFIED = {
    "ten dilated layers, 480,000 samples": ("dilated", "--shape 1,8,480000", "import torch", 4),
    "a 3-D U-Net": ("UNet3d", "--shape 1,1,64,64,64", None, 8),
    "a Mamba loop of 256 steps": ("SelectiveScan", "--shape 1,256,32 --layout NTC", None, 8),
}
"""By its title: the model, its options, and a baseline and a target as in `rows`."""
SECOND_TIME = ", a second time"
TRACES = {
    "xlstm": ("xLSTM, 48 tokens", "CPU s", 3),
    "zamba2": ("Zamba2, 48 tokens", "CPU s", 3),
    "prophetnet": ("ProphetNet, 48 tokens", "CPU s", 3),
    "loop": ("a Python loop of 2,000 steps", "CPU s", 1),
    "attention": ("eager attention, 5,120 tokens", "Passes", 2, "Memory", 1.2),
}
"""By its name in one_trace.py: a title, then each column that has a target, and that target."""


def python(code):
    return [sys.executable, "-c", code]


def rfcli(*args):
    return [str(Path(sys.executable).with_name("rfcli")), *map(str, args)]


def peer(code, model):
    return python(f"import torch, torchvision; model = torchvision.models.{model}().eval(); {code}")


def own_model(blocks, length):
    return rfcli("check", f"{HERE}/models.py:Stack", "--arg", f"blocks={blocks}", "--shape", f"1,32,{length}")


def one_forward(model, shape):
    run = f"torch.set_grad_enabled(False); models.{model}.eval()(torch.randn({shape}))"
    return python(f"import sys, torch; sys.path.insert(0, {str(HERE)!r}); import models; {run}")


def rows(folder):
    """Each is a name, a command, the name of its baseline, and the most CPU time that it may take of that.

    Without a baseline, the target is in seconds.
    """
    for count in (1000, 10_000):
        (folder / f"{count}.yaml").write_text("- {kernel: 3, padding: causal}\n" * count)
    # The widest dilation comes first, so that all but the last blocks have holes to count.
    blocks = (f"- residual: [{{kernel: 2, dilation: {2**level}, padding: causal}}]\n" for level in range(19, -1, -1))
    (folder / "wavenet.yaml").write_text("".join(blocks) * 2)
    floor, torch, small = "import torch, torchvision", "import torch", "check on a spec"
    yield floor, python(floor), None, None
    for model, most in {
        "resnet50": 1.15,
        "vgg16": 1.15,
        "densenet201": 1.3,
        "regnet_y_128gf": None,
        "vit_h_14": None,
    }.items():
        yield f"analyze {model}", rfcli("analyze", model), floor, most
    yield f"analyze resnet50{SECOND_TIME}", rfcli("analyze", "resnet50"), floor, 0.15
    yield f"show resnet50{SECOND_TIME}", rfcli("show", "resnet50"), floor, 0.15
    yield "verify resnet50", rfcli("verify", "resnet50"), floor, 4
    peers = {
        "torchlens": "import torchlens; torchlens.trace(model, torch.randn(1, 3, 224, 224)).receptive_fields()",
        "torchscan": "import torchscan; torchscan.summary(model, (3, 224, 224), receptive_field=True)",
    }
    for name in filter(find_spec, peers):
        for model in ("resnet50", "densenet201"):
            yield f"{name} {version(name)}, {model}", peer(peers[name], model), floor, None
    if find_spec("torchlens"):
        torchlens, most = f"torchlens {version('torchlens')}, resnet50", round(1 / TIMES_AS_FAST_AS_TORCHLENS, 3)
        yield "analyze resnet50, the first time", rfcli("analyze", "resnet50"), torchlens, most
    yield torch, python(torch), None, None
    yield "--help", rfcli("--help"), torch, 0.12
    yield small, rfcli("check", HERE.parent / "configs/detector.yaml"), torch, 0.15
    yield "analyze a WaveNet, RF 2,097,151", rfcli("analyze", folder / "wavenet.yaml"), small, 3
    yield "design for 1,000,000 samples", rfcli("design", "--target", 10**6), None, None
    yield "the same, with --exact", rfcli("design", "--target", 10**6, "--exact"), None, None
    yield "check 1,000 layers", rfcli("check", folder / "1000.yaml"), None, None
    yield "check 10,000 layers", rfcli("check", folder / "10000.yaml"), "check 1,000 layers", 12
    yield "check a small model", own_model(4, 128), torch, 2
    yield "check a model, 20 blocks", own_model(20, 16_000), torch, 2
    yield "check a model, 500 blocks", own_model(500, 128), None, 8
    for name, (model, options, *target) in VERIFIED.items():
        yield f"verify {name}", rfcli("verify", f"{HERE}/models.py:{model}", *options.split()), *target
    for name, size in {"200 blocks": (200, 16_000), "10 times the input": (20, 160_000)}.items():
        yield f"{ONE_PASS}, {name}", one_forward(f"Stack({size[0]})", f"1, 32, {size[1]}"), None, None
        yield f"check a model, {name}", own_model(*size), f"{ONE_PASS}, {name}", MOST_PASSES
    export = f"import sys; sys.path.insert(0, {str(HERE)!r}); import models; models.export_stacks({str(folder)!r}, 80)"
    subprocess.run(python(export), check=True, stderr=subprocess.DEVNULL)
    offline = "check an ONNX file, 80 blocks"
    yield offline, rfcli("check", folder / "offline.onnx"), None, 2.5
    yield "check its step graph, 80 caches", rfcli("check", folder / "step.onnx"), offline, 2
    yield f"{ONE_PASS}, a transformer", one_forward("Transformer(8)", "1, 2048, 512"), None, None
    command = rfcli("check", f"{HERE}/models.py:Transformer", "--arg", "layers=8", "--shape", "1,2048,512")
    yield "check a model, a transformer", [*command, "--layout", "NTC"], f"{ONE_PASS}, a transformer", MOST_PASSES


def measured(command, cache):
    """CPU seconds, user and system, and the peak memory in megabytes."""
    # The home folder holds the cache on macOS.
    settings = os.environ | {"XDG_CACHE_HOME": cache, **({"HOME": cache} if sys.platform == "darwin" else {})}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=settings)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def one_row(name, command):
    with tempfile.TemporaryDirectory() as cache:
        if name.endswith(SECOND_TIME):
            measured(command, cache)
        return measured(command, cache)


def is_chosen(title):
    return not sys.argv[1:] or any(word in title for word in sys.argv[1:])


def chosen_rows(table):
    """Returns the rows that are asked for, and their baselines."""
    baselines = {name: baseline for name, _, baseline, _ in table}
    needed = {"import torch"}
    for name in filter(is_chosen, baselines):
        while name:
            needed.add(name)
            name = baselines[name]
    return [row for row in table if row[0] in needed]


def print_in_process(work, script, table):
    """Gives the missed targets."""
    table = {name: row for name, row in table.items() if is_chosen(row[0])}
    if not table:
        return []
    print(f"\n| {work} | CPU s | Passes | Memory | Target |\n|---|--:|--:|--:|---|")
    missed = []
    commands = [[sys.executable, HERE / script, name] for name in table]
    rounds = [[subprocess.check_output(own, stderr=subprocess.DEVNULL) for own in commands] for _ in range(ROUNDS)]
    for (title, *limits), runs in zip(table.values(), zip(*rounds)):
        forward, before, seconds, peak = map(min, zip(*(map(float, run.split()[-4:]) for run in runs)))
        found = {"CPU s": seconds, "Passes": seconds / forward, "Memory": peak / before}
        targets = dict(zip(limits[::2], limits[1::2]))
        wanted = ", ".join(f"{column} {most}" for column, most in targets.items())
        print(f"| {title} | {seconds:.2f} | {found['Passes']:.1f} | {found['Memory']:.2f} | {wanted} |")
        missed += [title] if any(found[column] > most for column, most in targets.items()) else []
    return missed


def print_processes():
    """Gives the missed targets."""
    with tempfile.TemporaryDirectory() as folder:
        table = chosen_rows(list(rows(Path(folder))))
        # Round by round, so that a slow spell of the machine falls on every command alike.
        rounds = [[one_row(name, command) for name, command, *_ in table] for _ in range(ROUNDS)]
    results = {row[0]: [*map(min, zip(*runs))] for row, runs in zip(table, zip(*rounds))}
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {version('torch')}\n"
    )
    print("| Work | CPU s | Peak MB | Against | Ratio | Target |\n|---|--:|--:|---|--:|--:|")
    missed = []
    for name, _, baseline, most in table:
        (seconds, peak), (base_seconds, base_peak) = results[name], results[baseline or name]
        # Passes are counted without the import, which would make any number of them look few.
        start_up = results["import torch"][0] if (baseline or "").startswith(ONE_PASS) else 0
        ratio = (seconds - start_up) / (base_seconds - start_up)
        shown = f"{ratio:.2f}" if baseline else ""
        wanted = "" if not most else most if baseline else f"{most} s"
        print(f"| {name} | {seconds:.2f} | {peak:.0f} | {baseline or ''} | {shown} | {wanted} |")
        too_large = name.startswith("analyze") and peak > base_peak + MOST_EXTRA_MEGABYTES
        missed += [name] if too_large or (most and (ratio if baseline else seconds) > most) else []
    return missed


def main():
    missed = print_processes()
    tune_process()  # The rows below inherit the command line's environment. The peers above must not.
    missed += print_in_process("Tracing", "one_trace.py", TRACES)
    missed += print_in_process("Checking", "one_check.py", CHECKS)
    sys.exit(f"\nmissed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
