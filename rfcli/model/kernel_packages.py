"""The table of rfcli's own stand-ins, and the modules that hold them where a package of kernels is missing."""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from rfcli.model import flash_attention, state_space
from rfcli.model.devices import library_of
from rfcli.model.guards import has_fallback, model_frames
from rfcli.model.kernels import Kernel
from rfcli.model.places import package_name
from rfcli.model.sandbox import patched


def _offered(source: ModuleType | None, names: str, *modules: str) -> dict[str, Any]:
    return {f"{module}.{name}": source and getattr(source, name) for module in modules for name in names.split()}


_FLASH = ("flash_attn", "flash_attn.flash_attn_interface")
_FLASH_FUNCTIONS = " ".join(
    f"flash_attn{varlen}{packing}_func" for varlen in ("", "_varlen") for packing in ("", "_qkvpacked", "_kvpacked")
)
_CONV = ("causal_conv1d", "causal_conv1d.causal_conv1d_interface")
_NORMS = ("flash_attn.ops.triton.layer_norm", "mamba_ssm.ops.triton.layer_norm", "mamba_ssm.ops.triton.layernorm")
BUILT_IN: dict[str, Any] = {
    **_offered(flash_attention, _FLASH_FUNCTIONS, *_FLASH),
    **_offered(
        flash_attention, "index_first_axis index_put_first_axis pad_input unpad_input", "flash_attn.bert_padding"
    ),
    **_offered(flash_attention, "apply_rotary_emb", "flash_attn.layers.rotary"),
    "flash_attn.layers.rotary.apply_rotary_emb_func": flash_attention.apply_rotary_emb,
    **_offered(flash_attention, "layer_norm_fn rms_norm_fn RMSNorm", *_NORMS),
    **_offered(state_space, "causal_conv1d_fn causal_conv1d_update", *_CONV),
    **_offered(state_space, "selective_scan_fn mamba_inner_fn", "mamba_ssm", "mamba_ssm.ops.selective_scan_interface"),
    **_offered(state_space, "mamba_inner_fn_no_out_proj", "mamba_ssm.ops.selective_scan_interface"),
    **_offered(state_space, "GenerationMixin", "mamba_ssm.utils.generation"),
    **_offered(state_space, "Mamba", "mamba_ssm", "mamba_ssm.modules.mamba_simple"),
    # Model code imports these too, but calls them only to generate or to download. Calling one is an error.
    **_offered(None, "flash_attn_with_kvcache", *_FLASH),
    **_offered(None, "selective_state_update", "mamba_ssm.ops.triton.selective_state_update"),
    **_offered(None, "load_config_hf load_state_dict_hf", "mamba_ssm.utils.hf"),
}
"""The stand-in for each dotted name."""
_VERSIONS = {"flash_attn": "2.8.3", "causal_conv1d": "1.6.1", "mamba_ssm": "2.3.2", "triton": "3.0.0"}
"""The releases whose interfaces the stand-ins have."""
PACKAGES = tuple(_VERSIONS)
_WITHOUT_STAND_INS = ("flash_attn_interface", "flash_attn_3")
"""The packages of flash-attn 3. Code that does without one has a branch that does not run."""
_HIDDEN_FROM = ("torch", "transformers")
"""These libraries remember for good which packages they have found, and have fallbacks of their own."""


def _jit(function: Any = None, **options: Any) -> Any:
    return _jit if function is None else Kernel(f"{function.__module__}.{function.__name__}", None)


_TRITON: dict[str, Any] = {
    "triton.jit": _jit,
    "triton.autotune": lambda *args, **kwargs: lambda kernel: kernel,
    "triton.heuristics": lambda *args, **kwargs: lambda kernel: kernel,
    "triton.Config": lambda *args, **kwargs: None,
    "triton.cdiv": lambda size, block: -(-size // block),
    "triton.next_power_of_2": lambda size: 1 << (size - 1).bit_length(),
    "triton.language.constexpr": lambda value: value,
    **{f"triton.language.{kind}": kind for kind in ("float16", "bfloat16", "float32", "int32", "int64", "tensor")},
}
"""Enough of Triton to define kernels, and to work out their launches."""


class FakeModule(ModuleType):
    """A module that has only stand-ins."""


class Finder:
    """An import hook that fakes a missing package of kernels, unless the importing code has a way to do without it."""

    def __init__(
        self, names: Mapping[str, object], forced: set[str], served: Callable[[str], Any], on_import: Callable[[], None]
    ) -> None:
        """`names` are the user's kernels. A package in `forced` is faked even where the code could do without it."""
        self.absent: set[tuple[str, str | None]] = set()
        """Each name that code asked for in vain, with the library that asked; None for the user's own code."""
        self._names = {*BUILT_IN, *_TRITON, *names}
        self._modules = {name[:at] for name in self._names for at, letter in enumerate(name) if letter == "."}
        self._forced, self._served, self._on_import = forced, served, on_import
        self._fakes: dict[str, ModuleType] = {}
        self._hiding = ExitStack()
        self.has_faked = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """On exit, no fake is left among the imported modules."""
        sys.meta_path.insert(0, self)
        try:
            with self._hiding:
                yield
        finally:
            sys.meta_path.remove(self)
            while self._fakes:
                sys.modules.pop(self._fakes.popitem()[0], None)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        parent, root = name.rpartition(".")[0], package_name(name)
        if isinstance(sys.modules.get(parent), FakeModule):
            return self._fake_spec(name) if name in self._modules else self._note_absent(name, sys._getframe(1))
        is_users = root in self._forced and root not in PACKAGES and name in self._modules
        if not (name in PACKAGES or name in _WITHOUT_STAND_INS or is_users):
            return None
        if _asker(frame := sys._getframe(1)) in _HIDDEN_FROM:
            return None if PathFinder.find_spec(name, path) else self._note_absent(name, frame)
        is_import = frame.f_back is not None and frame.f_back.f_code.co_name == "_find_and_load_unlocked"
        may_fake = root in self._forced or (name in PACKAGES and is_import and not has_fallback(frame))
        others = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, Finder))
        real = next(filter(None, others), None)
        if real is None:
            return self._fake_spec(name) if may_fake else self._note_absent(name, frame)
        return self._watched(real, may_fake) if name in PACKAGES and real.loader else real

    def _watched(self, spec: ModuleSpec, may_fake: bool) -> ModuleSpec:
        """Has an installed package replaced by a fake if its import fails, as it does without CUDA's libraries."""
        assert spec.loader is not None
        execute = spec.loader.exec_module

        def execute_or_fake(module: ModuleType) -> None:
            try:
                execute(module)
            except Exception:
                if not may_fake:
                    self._note_absent(spec.name, sys._getframe())
                    raise
                for name in [name for name in sys.modules if package_name(name) == spec.name]:
                    del sys.modules[name]
                sys.modules[spec.name] = importlib.util.module_from_spec(self._fake_spec(spec.name))
            else:
                self._on_import()

        spec.loader.exec_module = execute_or_fake  # type: ignore[method-assign]
        return spec

    def _note_absent(self, name: str, frame: FrameType) -> Any:
        """Returns None, as a finder does for a module that it lacks."""
        # The user's code may ask through transformers, as in `is_flash_attn_2_available()`.
        askers = (each for each in model_frames(frame) if not each.f_code.co_filename.endswith("import_utils.py"))
        if _asker(frame) != "torch" and (asker := next(askers, None)):
            self.absent.add((name, library_of(asker)))
        return None

    def _fake_spec(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        def attribute(part: str) -> Any:
            name = f"{spec.name}.{part}"
            if name in self._modules:
                return import_module(name)
            if name in self._names:
                return _TRITON[name] if name in _TRITON else self._served(name)
            raise AttributeError(f"{spec.name} cannot run here, and has no stand-in for {part}", name=part, obj=module)

        if not self._fakes:
            self._hiding.enter_context(self._hidden())
        module = self._fakes[spec.name] = FakeModule(spec.name)
        vars(module).update(__getattr__=attribute, __version__=_VERSIONS.get(spec.name, "0"))
        self.has_faked = True
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A fake has no code to run."""

    @contextmanager
    def _hidden(self) -> Iterator[None]:
        """Makes the fakes look missing to the libraries in `_HIDDEN_FROM`, however they ask."""

        def hiding(real: Callable[..., Any], raises: bool) -> Callable[..., Any]:
            def ask(name: str, *args: Any, **kwargs: Any) -> Any:
                asker = package_name(sys._getframe(1).f_globals.get("__name__"))
                is_relative = len(args) > 3 and args[3]
                if package_name(name) not in self._fakes or asker not in _HIDDEN_FROM or is_relative:
                    return real(name, *args, **kwargs)
                if raises:
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
                return None

            return ask

        with (
            patched(builtins, "__import__", hiding(builtins.__import__, raises=True)),
            patched(importlib, "import_module", hiding(importlib.import_module, raises=True)),
            patched(importlib.util, "find_spec", hiding(importlib.util.find_spec, raises=False)),
        ):
            yield


def _asker(frame: FrameType | None) -> str | None:
    """Returns the package whose code has started this import."""
    while frame:
        package = package_name(frame.f_globals.get("__name__"))
        if package not in ("importlib", "_frozen_importlib", "_frozen_importlib_external", "rfcli"):
            return package
        frame = frame.f_back
    return None
