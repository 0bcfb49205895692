"""Hidden working folders, each locked by its process, so that other processes can tell when one is abandoned."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PREFIX = ".porter-"
LOCK, _TURN = f"{PREFIX}lock", f"{PREFIX}turn"
# For folders without a lock, and file systems without locking.
_ABANDONED_SECONDS = 24 * 3600


def _lock(file: IO[bytes]) -> None:
    """Lock a file without waiting. Windows needs no lock, since an open file cannot be renamed there."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def claimed(parent: Path) -> Iterator[Path]:
    """Create a locked working folder, and remove it afterwards.

    `tempfile` is avoided because on Windows its folders are private, and their files stay so when moved out.
    """
    folder = parent / f"{PREFIX}{os.urandom(6).hex()}"
    folder.mkdir()
    try:
        # Under another name until it is locked, or it would look abandoned for a moment.
        first = folder / (LOCK if sys.platform == "win32" else f"{LOCK}-new")
        with first.open("wb") as lock:
            with suppress(OSError):
                _lock(lock)
            if first.name != LOCK:
                first.rename(folder / LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_abandoned(folder: Path) -> bool:
    try:
        if sys.platform == "win32":
            (folder / LOCK).rename(folder / LOCK)
        with (folder / LOCK).open("rb+") as lock:
            _lock(lock)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        with suppress(OSError):
            return time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
        return False
    return True


def folders_in(parent: Path) -> list[Path]:
    with suppress(OSError), os.scandir(parent) as entries:
        found = (entry for entry in entries if entry.name.startswith(PREFIX))
        return [Path(entry.path) for entry in found if entry.is_dir(follow_symlinks=False)]
    return []


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    """Hold a mutex among the working folders of one parent. Each sets its flag file before it checks the others."""
    flag = folder / _TURN
    while True:
        flag.touch()
        others = [other for other in folders_in(folder.parent) if other.name != folder.name]
        if not any(os.path.lexists(other / _TURN) and not is_abandoned(other) for other in others):
            break
        flag.unlink()
        time.sleep(0.02 + os.urandom(1)[0] / 2000)
    try:
        yield
    finally:
        flag.unlink(missing_ok=True)
