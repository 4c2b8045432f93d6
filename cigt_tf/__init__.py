"""The Conditional Information Gain Trellis. Importing this does not load TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from cigt_tf.errors import CigtError

if TYPE_CHECKING:
    from cigt_tf.api import inspect, train
    from cigt_tf.export import export_model, export_run
    from cigt_tf.inference import load
    from cigt_tf.inference.comparison import compare

__all__ = ["CigtError", "compare", "export_model", "export_run", "inspect", "load", "train"]

_MODULES = {
    "train": "api",
    "inspect": "api",
    "export_model": "export",
    "export_run": "export",
    "load": "inference",
    "compare": "inference.comparison",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that prediction does not load the dependencies of training."""
    if name not in _MODULES:
        raise AttributeError(f"module 'cigt_tf' has no attribute '{name}'")
    return getattr(importlib.import_module(f"cigt_tf.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
