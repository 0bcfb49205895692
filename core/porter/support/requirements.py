"""The optional libraries, and the extras that install them."""

import importlib.util
from collections.abc import Mapping

from porter.support import installed
from porter.support.errors import PorterError


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def missing(modules: Mapping[str, str], purpose: str, otherwise: str = "") -> PorterError:
    """Make the error for missing libraries. `modules` maps each to the extra that installs it, or "" for none."""
    extras = ",".join(sorted(set(modules.values()) - {""}))
    targets = [name for name, extra in modules.items() if not extra]
    where = ""
    if extras:
        targets.insert(0, f"'.[{extras}]'")
        where = f" In porter's folder, install zoo-porter[{extras}]:"
    verb = "is" if len(modules) == 1 else "are"
    return PorterError(
        f"{purpose} needs {' and '.join(modules)}, which {verb} not installed.{where}\n"
        f"  pip install {' '.join(targets)}\n{otherwise}".rstrip()
    )


def require(modules: Mapping[str, str], purpose: str, otherwise: str = "") -> None:
    if absent := {name: extra for name, extra in modules.items() if not is_installed(name)}:
        raise missing(absent, purpose, otherwise)


def versions(*modules: str) -> dict[str, str]:
    """Read the libraries' versions from package metadata, without importing them."""
    found = {}
    for module in ("zoo-porter", "numpy", *modules):
        for name in (module, f"{module}-cpu", f"{module}-gpu"):
            if version := installed.version(name):
                found[module] = version
                break
    return found
