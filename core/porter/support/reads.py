"""The files that the running command reads. Every write asks here first, and never replaces or removes one of them."""

import glob
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

#: Each file by its device and inode, which links and other spellings of its path share.
_Files = dict[tuple[int, int], Path]


@dataclass
class _Lists:
    by_porter: _Files = field(default_factory=dict)
    #: The user's code, and what that reads. It may also change those files itself.
    by_code: _Files = field(default_factory=dict)


_of_command: ContextVar[_Lists | None] = ContextVar("reads", default=None)
_is_watching = ContextVar("is_watching", default=False)


@contextmanager
def apart() -> Iterator[None]:
    """Keep what is read here from the command's list, as when it only looks at the output that it will replace."""
    token = _of_command.set(_Lists())
    try:
        yield
    finally:
        _of_command.reset(token)


@contextmanager
def command() -> Iterator[None]:
    """Start the list of one command, unless this is part of another."""
    if _of_command.get() is not None:
        yield
        return
    with apart():
        yield


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _lists() -> _Lists:
    return _of_command.get() or _Lists()


def _enter(listed: _Files, paths: Iterable[Path]) -> None:
    for path in paths:
        if (identity := _identity(path)) and not path.is_dir():
            listed.setdefault(identity, path)


def add(*paths: Path) -> None:
    _enter(_lists().by_porter, paths)


def add_for_code(*paths: Path) -> None:
    _enter(_lists().by_code, paths)


def add_with_parts(path: Path) -> None:
    """Add a file, or else the files of the TensorFlow prefix or the sharded checkpoint that this name stands for."""
    if path.is_file():
        add(path)
        return
    name = glob.escape(path.name)
    add(*path.parent.glob(f"{name}.index*"), *path.parent.glob(f"{name}.data-*"))


def includes(path: Path) -> bool:
    identity = _identity(path)
    return identity in _lists().by_porter or identity in _lists().by_code


def files() -> list[Path]:
    return list(_lists().by_porter.values())


def files_of_code() -> list[Path]:
    return list(_lists().by_code.values())


@contextmanager
def watching() -> Iterator[None]:
    """Add whatever Python opens meanwhile. It is for the user's own code, of which porter cannot know that before."""
    _install_hook()
    token = _is_watching.set(True)
    try:
        yield
    finally:
        _is_watching.reset(token)


@cache
def _install_hook() -> None:
    sys.addaudithook(_notice)


def _notice(event: str, arguments: Any) -> None:
    if event != "open" or not _is_watching.get():
        return
    name, _, flags = arguments
    if isinstance(name, int) or flags & os.O_WRONLY:
        return
    file = os.fsdecode(name)
    with suppress(ValueError):  # it is no cached bytecode
        file = importlib.util.source_from_cache(file)
    add_for_code(Path(file).absolute())
