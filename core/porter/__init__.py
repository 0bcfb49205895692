"""Move a trained model between frameworks and runtimes, and prove the result.

The public interface is `__all__` here and in `porter.plugin`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from porter.catalogue.files import open, save
    from porter.jobs.compare.compare import compare
    from porter.jobs.match.match import match
    from porter.jobs.port.load_into import load_into
    from porter.jobs.port.route import port
    from porter.jobs.port.verify import verify
    from porter.jobs.translate.translate import translate
    from porter.support.errors import PorterError
    from porter.verdict.report import Report

__all__ = ["PorterError", "Report", "compare", "load_into", "match", "open", "port", "save", "translate", "verify"]

# Imported on first use, so that a command loads only what it needs.
_HOMES = {
    "PorterError": "support.errors",
    "Report": "verdict.report",
    "compare": "jobs.compare.compare",
    "load_into": "jobs.port.load_into",
    "match": "jobs.match.match",
    "open": "catalogue.files",
    "save": "catalogue.files",
    "port": "jobs.port.route",
    "translate": "jobs.translate.translate",
    "verify": "jobs.port.verify",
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
