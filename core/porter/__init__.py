"""Move a model's weights between TensorFlow, PyTorch and ONNX, and prove the result.

The public interface is `__all__` here and in `porter.plugin`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from porter.catalogue.files import open, save
    from porter.choosing.port import port
    from porter.matching.comparing import compare
    from porter.matching.match import match
    from porter.parity.report import Report
    from porter.porting.loading import load_into
    from porter.porting.verify import verify
    from porter.support.errors import PorterError
    from porter.translating.translate import translate

__all__ = ["PorterError", "Report", "compare", "load_into", "match", "open", "port", "save", "translate", "verify"]

# Imported on first use, so that a command loads only what it needs.
_HOMES = {
    "PorterError": "support.errors",
    "Report": "parity.report",
    "compare": "matching.comparing",
    "load_into": "porting.loading",
    "match": "matching.match",
    "open": "catalogue.files",
    "save": "catalogue.files",
    "port": "choosing.port",
    "translate": "translating.translate",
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
