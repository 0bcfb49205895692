"""The entry points and versions of the installed distributions.

Importing and scanning with `importlib.metadata` takes 25 ms of every command, so ordinary folders on `sys.path` are
read directly. It is still used if there is anything else: a zip archive, an egg or a custom finder.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

#: Takes the name of one of a distribution's metadata files, and returns its text if it exists.
_ReadText = Callable[[str], str | None]


class EntryPoint(NamedTuple):
    group: str
    name: str
    #: MODULE or MODULE:ATTRIBUTE, optionally followed by [EXTRAS].
    value: str
    #: The normalised name, such as zoo_porter.
    distribution: str

    def load(self) -> Any:
        module, _, attributes = self.value.partition("[")[0].partition(":")
        return reduce(getattr, attributes.replace(".", " ").split(), import_module(module.strip()))


def entry_points(*groups: str) -> Iterator[EntryPoint]:
    for distribution, read_text in _distributions().items():
        group = ""
        for line in map(str.strip, (read_text("entry_points.txt") or "").splitlines()):
            if line.startswith("[") and line.endswith("]"):
                group = line.strip("[]")
            elif group in groups and "=" in line and not line.startswith("#"):
                name, _, value = line.partition("=")
                yield EntryPoint(group, name.strip(), value.strip(), distribution)


def version(distribution: str) -> str | None:
    if read_text := _distributions().get(_normalised(distribution)):
        # The oldest .egg-info is itself the metadata file.
        text = read_text("METADATA") or read_text("PKG-INFO") or read_text("") or ""
        if found := re.search(r"(?im)^Version:[ \t]*(\S+)", text):
            return found[1]
    return None


def _distributions() -> dict[str, _ReadText]:
    """Find every distribution by its normalised name. Of two with one name, the first on the path wins."""
    found: dict[str, _ReadText] = {}
    if not _has_only_plain_folders():
        from importlib import metadata

        for distribution in metadata.distributions():
            found.setdefault(_normalised(distribution.name or ""), distribution.read_text)
        return found
    for folder in sys.path:
        try:
            children = os.listdir(folder or ".")  # noqa: PTH208 - a Path for each child would double the time
        except OSError:
            continue
        for child in children:
            if child.lower().endswith((".dist-info", ".egg-info")):
                name = child.rpartition(".")[0].partition("-")[0]
                found.setdefault(_normalised(name), partial(_read_text, folder, child))
    return found


def _has_only_plain_folders() -> bool:
    if any(finder is not PathFinder and hasattr(finder, "find_distributions") for finder in sys.meta_path):
        return False
    return not any(path.suffix.lower() == ".egg" or os.path.isfile(path) for path in map(Path, sys.path))  # noqa: PTH113 - never raises


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _read_text(*parts: str) -> str | None:
    try:
        return Path(*parts).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
