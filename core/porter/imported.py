"""The code that a process has imported, to tell later whether the same would be imported again."""

import os
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Self


@dataclass(frozen=True)
class Code:
    #: Each file's size and time.
    stamps: dict[str, str]
    #: Where the import path leads for each top-level name.
    homes: dict[str, str | None]

    @classmethod
    def of_this_process(cls, *, but: object = None) -> Self:
        modules = {
            name: one for name, one in dict(sys.modules).items() if isinstance(one, ModuleType) and one is not but
        }
        # Not getattr, which would wake lazy modules.
        files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules.values()]
        stamps = {file: _stamp(file) for file in files if isinstance(file, str)}
        return cls(stamps, {name: _home(name) for name in modules if "." not in name and name != "__main__"})

    def __or__(self, other: "Code") -> "Code":
        return Code(self.stamps | other.stamps, self.homes | other.homes)

    def seen_from_here(self) -> "Code":
        return Code(self.stamps, {name: _home(name) for name in self.homes})

    def is_current(self) -> bool:
        unchanged = all(_stamp(file) == then for file, then in self.stamps.items())
        return unchanged and all(_home(name) == then for name, then in self.homes.items())


def _stamp(file: str) -> str:
    try:
        status = os.stat(file)  # noqa: PTH116 - called for thousands of modules
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _home(name: str) -> str | None:
    return spec.origin if (spec := PathFinder.find_spec(name)) else None
