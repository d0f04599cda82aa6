"""Loads a target with the front end that it needs. A spec never imports torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rfcli.analysis import Analysis, analyse
from rfcli.errors import Place, RfcliError
from rfcli.expectations import Expectations
from rfcli.model.file_kinds import kind_of, require_loadable
from rfcli.model.options import TraceOptions, is_onnx
from rfcli.network import Network
from rfcli.project.files import MAX_FILE_BYTES, SPEC_SUFFIXES, read_file
from rfcli.project.start import spec_after

if TYPE_CHECKING:
    from rfcli.frontends.spec import SpecFile
    from rfcli.gate import Baseline


@dataclass(frozen=True)
class LoadedTarget:
    network: Network
    expected: Expectations = field(default_factory=Expectations)
    """The expectations from a spec's own `check` keys. `Job.opened` merges the job's into them."""
    spec: "SpecFile | None" = None
    baseline: "Baseline | None" = None
    """For a model, its first trace and what is needed to run it again."""

    def analysis(self) -> Analysis:
        """Analyses a spec. A model was analysed when it was traced, and may only have been given a name or a rate."""
        if self.baseline:
            return replace(self.baseline.analysis, network=self.network)
        return analyse(self.network, self.expected.layer)


@contextmanager
def opened(
    model: Any, options: TraceOptions, expected: Expectations, *, weightless: bool = True, applies_from: bool = False
) -> Iterator[LoadedTarget]:
    """Opens a target: a command-line name, a path, a spec as Python data, or a module.

    A model can be run inside this context. Its length function is measured at `expected.layer`, or at its outputs.
    With `applies_from`, only the part after the layer of --from is opened.
    """
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    if isinstance(model, Network):
        yield LoadedTarget(model)
    elif is_spec(model):
        loaded = _spec(model, options)
        asked = expected.over(loaded.expected)
        if applies_from and asked.from_layer is not None:
            loaded = replace(loaded, network=spec_after(loaded.network, asked.from_layer, asked.layer))
        yield loaded
    else:
        require_loadable(model)  # Before PyTorch is imported, which takes seconds.
        from rfcli.frontends.models import load_model
        from rfcli.gate import baseline_of, part_after

        with load_model(model, options, weightless=weightless, segments=expected.segments or ()) as loaded_model:
            traced = partial(
                baseline_of,
                layer=expected.layer,
                max_length=expected.max_length,
                for_any_size=expected.is_for_any_size,
                has_horizon=bool(expected.horizon),
            )
            if applies_from and expected.from_layer is not None:
                network, part = part_after(
                    loaded_model, expected.from_layer, expected.layer, partial(traced, has_roles=True)
                )
                yield LoadedTarget(network, baseline=part)
            else:
                baseline = traced(loaded_model)
                yield LoadedTarget(baseline.trace.network, baseline=baseline)


def _spec(model: Any, options: TraceOptions) -> LoadedTarget:
    from rfcli.frontends.spec import read_spec, spec_text

    if not isinstance(model, str):
        file, content = "<spec>", spec_text(model).encode()
    elif model == "-":
        file, content = "<stdin>", sys.stdin.buffer.read(MAX_FILE_BYTES)
    else:
        file, content = model, read_file(Path(model))
    if given := options.first_given():
        raise RfcliError(f"{given} is for PyTorch models; a spec states its own `input` and `axes`", Place(file))
    spec = read_spec(content, file)
    return LoadedTarget(spec.network, spec.expected, spec)


def is_spec(model: object) -> bool:
    if not isinstance(model, str):
        return isinstance(model, dict | list)
    if model == "-":
        return True
    return _is_a_file(model) and not (model.endswith(".pt2") or is_onnx(model) or kind_of(model))


def _is_a_file(target: str) -> bool:
    """Whether the whole target is a file's path. That file may be missing."""
    if target.startswith("hf:") or target.endswith(".py") or target == "-":
        return False
    if target.lower().endswith((*SPEC_SUFFIXES, ".pt2")) or is_onnx(target):
        return True
    looks_like_a_path = ":" not in target and (os.sep in target or "." in target)
    return looks_like_a_path or os.path.isfile(target)


def file_of(target: str) -> str | None:
    """Returns the file that a target names, if it names one."""
    source = target.rpartition(":")[0]
    return source if source.endswith(".py") else target if _is_a_file(target) else None


def is_stock(target: object) -> bool:
    """Whether the target names a model of torchvision or timm."""
    return isinstance(target, str) and target.rpartition(":")[0] in ("", "timm") and not file_of(target)
