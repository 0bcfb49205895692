"""The Python code that a process has run, to tell later whether the same would run again."""

import os
import sys
import sysconfig
import time
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, Self

from porter.support.modules import EXECUTED

# Files are stamped by a coarse clock, so one that is edited just after a moment may seem to be older.
_CLOCK_LAG_NS = 50_000_000


class ImportWatcher:
    """Notes which files a process runs, also those that it runs without importing them, as torch.hub does."""

    def __init__(self) -> None:
        self.since = time.time_ns() - _CLOCK_LAG_NS
        self._executed: set[str] = set()
        sys.addaudithook(self._notice)

    def _notice(self, event: str, arguments: Any) -> None:
        if event == "exec":
            self._executed.add(getattr(arguments[0], "co_filename", ""))

    def testimony(self, *, but: str) -> "Testimony":
        files = {file for file in {*self._executed, *_imported_files()} - {but} if _status(file)}
        names = [name for name in list(sys.modules) if "." not in name and not name.startswith(("__", EXECUTED))]
        return Testimony(self.since, files, names)


@dataclass(frozen=True)
class Testimony:
    since: int
    files: set[str]
    top_level_names: list[str]


@dataclass(frozen=True)
class ImportedCode:
    #: Each file's size and time.
    stamps: dict[str, list[int]]
    #: Where the import path leads for each top-level name.
    homes: dict[str, list[str]]

    @classmethod
    def of(cls, worker: Testimony) -> Self | None:
        """The code of a worker and of this process together, or None if a change to it could go unnoticed."""
        code = cls(
            {file: _status(file) for file in {*worker.files, *_imported_files()}},
            {name: _home(name) for name in worker.top_level_names},
        )
        installed = [sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")]
        on_path = [place for home in code.homes.values() for place in home]
        roots = tuple(root + os.sep for root in [*installed, *on_path])
        found_by_other_means = any(not (file + os.sep).startswith(roots) for file in worker.files)
        edited_meanwhile = any(not code.stamps[file] or code.stamps[file][1] >= worker.since for file in worker.files)
        return None if found_by_other_means or edited_meanwhile else code

    def is_current(self) -> bool:
        unchanged = all(_status(file) == then for file, then in self.stamps.items())
        return unchanged and all(_home(name) == then for name, then in self.homes.items())


def _imported_files() -> Iterable[str]:
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    # Not getattr, which would wake lazy modules.
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return [file for file in files if isinstance(file, str)]


def _status(file: str) -> list[int]:
    try:
        status = os.stat(file)  # noqa: PTH116 - called for thousands of modules
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns]


def _home(name: str) -> list[str]:
    spec = PathFinder.find_spec(name)
    return list(filter(None, [spec.origin, *(spec.submodule_search_locations or ())])) if spec else []
