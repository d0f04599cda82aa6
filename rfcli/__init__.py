"""Tells what each layer of a neural network sees, and whether it reads the future."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rfcli.api import Report, analyze, assert_causal, assert_streams, check, streaming
    from rfcli.errors import RfcliError
    from rfcli.frontends.pytorch.registry import rule_for
    from rfcli.model.weights import without_weights
    from rfcli.network import Global, Resample, Scan, Transposed, Window
    from rfcli.rules import Finding

__version__ = "0.12.0"
__all__ = ["Finding", "Report", "RfcliError", "analyze", "assert_causal", "assert_streams", "check", "rule_for"]
__all__ += ["Global", "Resample", "Scan", "Transposed", "Window", "streaming", "without_weights"]
_EXPORTING_MODULES = ("errors", "network", "frontends.pytorch.registry", "rules", "api", "model.weights")


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that a model file which registers a rule imports nothing else."""
    modules = (import_module(f"rfcli.{module}") for module in _EXPORTING_MODULES)
    if name not in __all__:
        raise AttributeError(f"module 'rfcli' has no attribute {name!r}")
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__
