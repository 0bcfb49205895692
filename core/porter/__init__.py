"""Move a model's weights between TensorFlow, PyTorch and ONNX, and prove the result.

The public interface is `__all__` here and in `porter.plugin`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from porter.comparing import compare
    from porter.errors import PorterError
    from porter.files import open, save
    from porter.loading import load_into
    from porter.matching.match import match
    from porter.parity.report import Report
    from porter.porting.port import port
    from porter.porting.verify import verify

__all__ = ["PorterError", "Report", "compare", "load_into", "match", "open", "port", "save", "verify"]

# Imported on first use, so that a command loads only what it needs.
_HOMES = {
    "PorterError": "errors",
    "Report": "parity.report",
    "compare": "comparing",
    "load_into": "loading",
    "match": "matching.match",
    "open": "files",
    "save": "files",
    "port": "porting.port",
    "verify": "porting.verify",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("zoo-porter")
    if name == "onnx":
        return importlib.import_module("porter.onnx")
    if name not in _HOMES:
        raise AttributeError(f"module 'porter' has no attribute {name!r}")
    return getattr(importlib.import_module(f"porter.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
