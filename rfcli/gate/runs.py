"""Makes and caches the gate's further runs and traces of a model. No failure is swallowed."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import TypeVar

from rfcli.analysis import Analysis, analyse
from rfcli.errors import ModelRaised, Place, RfcliError
from rfcli.frontends.pytorch.trace import Settings, Trace, trace_layers
from rfcli.frontends.pytorch.trace.layers import NoOutput
from rfcli.frontends.pytorch.trace.recording import TraceRaised
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.numbers import Numbers, numbers_of
from rfcli.model.places import first_line
from rfcli.model.runner import HookPoint, Returned
from rfcli.model.sandbox import Stopped, quietly
from rfcli.network import TIME, Network
from rfcli.probe.growth import Growth, Shape, shapes_at
from rfcli.probe.paths import Path, path_of, threads_for

T = TypeVar("T")
LOG = logging.getLogger("rfcli")


@dataclass(frozen=True)
class Failure:
    """Why a run or a trace did not succeed."""

    reason: str
    place: Place | None = None
    is_refusal: bool = False
    """Whether the model itself rejects the call. Any other failure leaves that call unknown."""
    is_stop: bool = False
    """Whether the sandbox stopped the run."""
    has_no_output: bool = False


def attempted(work: Callable[[], T]) -> T | Failure:
    """Calls `work`, and returns its result. Any exception, even from a bug in rfcli, is returned as a `Failure`."""
    try:
        with quietly():
            return work()
    except Stopped as stop:
        return Failure(f"the run was stopped in its sandbox, since it {stop.action}", stop.place, is_stop=True)
    except RfcliError as error:
        is_refusal = error.is_refusal if isinstance(error, TraceRaised) else isinstance(error, ModelRaised)
        return Failure(
            error.message.splitlines()[0], error.place, is_refusal, has_no_output=isinstance(error, NoOutput)
        )
    except Exception as error:
        LOG.debug("an error in rfcli", exc_info=True)
        return Failure(f"rfcli itself failed with {first_line(error.__cause__ or error)}")


class Runs:
    """Caches the paths, the traces and the analyses of one model, so that none is made twice."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.failures: list[tuple[LoadedModel, Failure]] = []
        """The traces that `retrace` could not make, although the model accepts the call."""
        self._loaded_model = loaded_model
        self._paths: dict[object, Path | Failure] = {}
        self._traces: dict[object, Trace | Failure] = {}
        self._analyses: dict[int, Analysis] = {}
        """The latest analysis of each layer list, by the list's id."""

    def analysis(self, network: Network, layer: str | None = None, chunk: int = 1) -> Analysis:
        key = id(network.layers)
        self._analyses[key] = analyse(network, layer, chunk, like=self._analyses.get(key))
        return self._analyses[key]

    @cached_property
    def numbers(self) -> Numbers:
        """The numbers in the model that may be lengths, thresholds or padding tokens."""
        return numbers_of(self._loaded_model.runnable.model)

    def path(self, loaded_model: LoadedModel) -> Path | Failure:
        key = _cache_key(loaded_model)
        if key not in self._paths:
            self._paths[key] = attempted(lambda: path_of(loaded_model.runnable))
        return self._paths[key]

    @property
    def _known_paths(self) -> list[Path]:
        return [path for path in self._paths.values() if isinstance(path, Path)]

    @property
    def scripted_functions(self) -> set[object]:
        """The TorchScript functions that any run so far has called."""
        return {function for path in self._known_paths for function in path.scripted_functions}

    def threads_as_needed(self) -> AbstractContextManager[object]:
        """Is `threads_for` all the paths so far, for a run whose own path is not known."""
        return threads_for(self._known_paths)

    def growth(self, loaded_model: LoadedModel, hook_points: Sequence[HookPoint], base: int, hop: int) -> Growth:
        """Measures how tensors grow. Where a call's path is known, the shapes of its outputs need no further run."""

        def measure(call: LoadedModel, wanted: Sequence[HookPoint]) -> list[Shape] | None:
            names = [hook_point.name for hook_point in wanted if isinstance(hook_point, Returned)]
            path = self._paths.get(_cache_key(call)) if len(names) == len(wanted) else None
            if isinstance(path, Path) and names and path.shapes.keys() >= set(names):
                return [path.shapes[name] for name in names]
            with self.threads_as_needed():
                return shapes_at(call.runnable, wanted)

        axes = loaded_model.inputs[0].axes
        axis = TIME if TIME in axes else next(iter(axes))
        return Growth(loaded_model, hook_points, base or axes[axis], hop, axis, measure)

    def trace(
        self, loaded_model: LoadedModel, settings: Settings, why: str, *, may_narrow: bool = False
    ) -> Trace | Failure:
        """Traces a call. With `may_narrow` its shapes and costs do not matter, and a narrowed copy will do."""
        chosen = settings.scale, settings.fitting, (*settings.time_dims.items(), *settings.answers.items())
        # A trace is valid for any contents of a padding mask.
        unmarked = replace(loaded_model, inputs=tuple(replace(given, real_flag=None) for given in loaded_model.inputs))
        key = _cache_key(unmarked), chosen
        known = self._traces.get(key)
        if isinstance(known, Trace) and set(known.loaded_model.notes) <= set(loaded_model.notes):
            return reduce(Trace.noting, loaded_model.notes, known)
        if not isinstance(known, Failure):
            LOG.info("tracing %s on %s: %s", loaded_model.name, loaded_model.inputs[0], why)
            trace = partial(trace_layers, loaded_model.runnable if may_narrow else loaded_model, settings)
            self._traces[key] = self.traced(loaded_model, trace, bool(settings.answers))
        return self._traces[key]

    def traced(self, loaded_model: LoadedModel, trace: Callable[[], T], is_forced: bool = False) -> T | Failure:
        """Calls `trace`, with one retry.

        A failure is a refusal only if the untraced model raises too, a forced branch raises on purpose, or the call
        has no output.
        """
        result = attempted(trace)
        if not isinstance(result, Failure) or result.is_stop or (is_forced and result.is_refusal):
            return result
        if result.has_no_output:  # For example, a delay is longer than the input.
            return replace(result, is_refusal=True)
        if isinstance(untraced := self.path(loaded_model), Failure) and untraced.is_refusal:
            return untraced
        result = attempted(trace)  # An error that does not repeat must not leave the call to one witness.
        return replace(result, is_refusal=False) if isinstance(result, Failure) else result

    def retrace(self, loaded_model: LoadedModel, settings: Settings, why: str) -> Trace | None:
        """Makes a trace that the figures need. Returns None if it fails, and adds any non-refusal to `failures`."""
        result = self.trace(loaded_model, settings, why)
        if isinstance(result, Failure) and not result.is_refusal:
            self.failures.append((loaded_model, result))
        return None if isinstance(result, Failure) else result


def _cache_key(loaded_model: LoadedModel) -> object:
    return loaded_model.inputs, loaded_model.step_lists, replace(loaded_model.scenario, length=None, rows=None)
