"""The optional libraries and programs, and how to install them."""

import importlib.util
import re
import shutil
from collections.abc import Mapping

from porter.support import installed
from porter.support.errors import PorterError

#: It stands among the modules that something needs, but is a set of programs on the PATH.
LLAMA_CPP = "llama.cpp"
_ITS_PROGRAMS = ("llama-results", "llama-server")
_HOW_TO_GET_IT = (
    f"llama.cpp of build 8646 or later has {' and '.join(_ITS_PROGRAMS)}, which must be on the PATH. To get it:\n"
    "  conda install -c conda-forge llama.cpp\n"
)


def is_installed(module: str) -> bool:
    if module == LLAMA_CPP:
        return all(map(shutil.which, _ITS_PROGRAMS))
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def missing(modules: Mapping[str, str], purpose: str, otherwise: str = "") -> PorterError:
    """Make the error for missing libraries. `modules` maps each to the extra that installs it, or "" for none."""
    extras = ",".join(sorted(set(modules.values()) - {""}))
    targets = [name for name, extra in modules.items() if not extra and name != LLAMA_CPP]
    where = ""
    if extras:
        targets.insert(0, f"'.[{extras}]'")
        where = f" In porter's folder, install zoo-porter[{extras}]:"
    verb = "is" if len(modules) == 1 else "are"
    steps = f"  pip install {' '.join(targets)}\n" if targets else ""
    steps += _HOW_TO_GET_IT if LLAMA_CPP in modules else ""
    return PorterError(
        f"{purpose} needs {' and '.join(modules)}, which {verb} not installed.{where}\n{steps}{otherwise}".rstrip()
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
    if LLAMA_CPP in modules and is_installed(LLAMA_CPP):
        found[LLAMA_CPP] = _build_of_llama_cpp()
    return found


def _build_of_llama_cpp() -> str:
    """Its commit, since a build that was not made in a clone has no number."""
    import subprocess

    done = subprocess.run([_ITS_PROGRAMS[0], "--version"], capture_output=True, text=True, errors="replace")
    found = re.search(r"version: .*\((\w+)\)", done.stderr + done.stdout)
    return found[1] if found else "unknown"
