"""Runs the offline model on a whole signal, and the streaming one on its chunks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from rfcli.errors import KernelMissing
from rfcli.model.chunks import fed_in_chunks
from rfcli.model.foreign import Foreign
from rfcli.model.isolation import running
from rfcli.model.loaded_model import LoadedModel, Slot
from rfcli.model.methods import method_of, signature_of
from rfcli.model.operators import map_only, uncompiled
from rfcli.model.outputs import first_tensor, named_tensors
from rfcli.model.places import call_user, first_line, place_of
from rfcli.model.sandbox import quietly
from rfcli.network import TIME
from rfcli.stream.streamer import Streamer
from rfcli.stream.weights import widened

ModuleOutputs = dict[tuple[str, int], list[torch.Tensor]]
"""Modules' outputs, by module name and call number within a forward pass, in the order of their first call."""


@dataclass
class Streamed:
    """The results of feeding a signal to the streaming model, chunk by chunk."""

    spans: list[range] = field(default_factory=list)
    """The samples of each chunk that was fed."""
    results: list[dict[str, torch.Tensor]] = field(default_factory=list)
    modules: ModuleOutputs = field(default_factory=dict)
    raised: str | None = None
    """The exception that the last chunk raised, with its source line."""


@contextmanager
def _running(model: nn.Module, outputs: ModuleOutputs | None) -> Iterator[Counter[str]]:
    """Runs a model from a fresh state. Yields its modules' call counts, which the caller clears between chunks."""
    names, call_counts = {id(module): name for name, module in model.named_modules() if name}, Counter[str]()

    def note(module: nn.Module, args: Any, output: Any) -> None:
        if outputs is not None and (name := names.get(id(module))) and (tensor := first_tensor(output)) is not None:
            call_counts[name] += 1
            outputs.setdefault((name, call_counts[name]), []).append(tensor.clone())

    with quietly(), running(model), uncompiled(), torch.no_grad(), register_module_forward_hook(note):
        yield call_counts


def run_whole(loaded_model: LoadedModel, tensors: Sequence[torch.Tensor], modules: ModuleOutputs | None = None) -> Any:
    with _running(loaded_model.model, modules):
        return loaded_model.run([tensor.clone() for tensor in tensors])


@dataclass(frozen=True)
class Feeder:
    """Calls the streaming model as the offline one is called, with its state after the other arguments."""

    streamer: Streamer
    offline: LoadedModel
    state: tuple[Any, ...]
    outputs: int
    """If no state was given, the number of leading items of a returned tuple that are outputs and not state."""

    def run(
        self,
        tensors: Sequence[torch.Tensor],
        spans: Sequence[range],
        *,
        watch: bool = False,
        on_state: Callable[[tuple[Any, ...]], None] = lambda state: None,
    ) -> Streamed:
        """Feeds these spans of the signal. `watch` keeps each module's outputs, and `on_state` sees each new state."""
        cuda = self.offline.gpu.cuda
        was_redirected, streamed = cuda.is_seen, self._fed(tensors, spans, watch, on_state)
        has_met_cuda = streamed.raised and cuda.is_seen and not was_redirected
        return self._fed(tensors, spans, watch, on_state) if has_met_cuda else streamed

    def _fed(
        self,
        tensors: Sequence[torch.Tensor],
        spans: Sequence[range],
        watch: bool,
        on_state: Callable[[tuple[Any, ...]], None],
    ) -> Streamed:
        def step(chunks: list[torch.Tensor], state: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
            result, state = self._step(chunks, state)
            on_state(state)
            return result, state

        streamed, is_wide = Streamed(), torch.get_default_dtype() == torch.float64
        state = map_only(torch.Tensor, lambda tensor: (widened(tensor) if is_wide else tensor).clone(), self.state)
        time_dims = [given.dim_of(TIME) for given in self.offline.inputs]
        with _running(self.streamer.model, streamed.modules if watch else None) as call_counts:
            results = fed_in_chunks(step, state, tensors, time_dims, spans)
            for span in spans:
                call_counts.clear()
                streamed.spans.append(span)
                try:
                    result = next(results)
                except KernelMissing:
                    raise
                except (Exception, SystemExit) as error:
                    streamed.raised = first_line(error) + (f" ({place})" if (place := place_of(error)) else "")
                    break
                streamed.results.append({name: tensor.clone() for name, tensor in named_tensors(result).items()})
        return streamed

    def _as_arguments(self, chunks: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copies the chunks, which the model may write to. An input that holds lengths gets the chunk's."""
        inputs = self.offline.inputs
        length = chunks[0].shape[inputs[0].dim_of(TIME) or 0]
        return [
            torch.full_like(chunk, length) if given.is_length else chunk.clone(memory_format=torch.contiguous_format)
            for given, chunk in zip(inputs, chunks)
        ]

    def _step(self, chunks: list[torch.Tensor], state: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        model, given, chunks = self.streamer.model, self.offline.arguments, self._as_arguments(chunks)
        named = {key: value for key, value in given.kwargs.items() if isinstance(value, Slot)}
        args, kwargs = map_only(Slot, lambda slot: chunks[slot.index], (given.args, named))
        if isinstance(model, Foreign):
            args, kwargs = tuple(chunks), {}
        elif not args:  # The state is passed by position, so the chunk must be too.
            args = (kwargs.pop(next(iter(kwargs))),)
        kwargs |= self.streamer.call_args
        with self.offline.gpu.emulated():
            result = call_user(method_of(model, self.streamer.method), *args, *state, **kwargs)
        parts = result if isinstance(result, tuple | list) else (result,)
        if state and len(parts) <= len(state):
            raise ValueError(
                f"it must return (output, *state) with {len(state)} states, but returns {len(parts)} values"
            )
        count = len(parts) - len(state) if state else self.outputs
        if len(parts) <= count or not (state or _accepts_arguments(self.streamer, (*args, *parts[count:]), kwargs)):
            return result, ()
        return parts[0] if count == 1 else parts[:count], tuple(parts[count:])


def _accepts_arguments(streamer: Streamer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        signature_of(streamer.model, streamer.method).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True
