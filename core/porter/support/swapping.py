"""Move several files into place, so that a later run can finish what a killed one began."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from porter.support import claims

_JOURNAL, _ATTIC = f"{claims.PREFIX}journal", f"{claims.PREFIX}attic"


def swap(stage: Path, names: list[Path], replaced: list[Path]) -> None:
    """Move the `replaced` files aside, then move `names` from `stage` to its parent, each in the order given."""
    destination = stage.parent
    moves = [(path, _attic(stage, path) / str(number)) for number, path in enumerate(replaced)]
    moves += [(stage / name, destination / name) for name in names]
    _write_journal(stage, moves)
    done = []
    try:
        for origin, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((origin, target))
            origin.replace(target)
    except BaseException:
        for origin, target in reversed(done):
            if not os.path.lexists(origin):
                target.replace(origin)
        raise
    finally:
        (stage / _JOURNAL).unlink()


def _attic(stage: Path, path: Path) -> Path:
    """A folder on another disk has its own stage, which is linked from the main one."""
    linked = stage / path.relative_to(stage.parent).parts[0]
    return (linked if linked.is_symlink() else stage) / _ATTIC


def _identity(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _write_journal(stage: Path, moves: list[tuple[Path, Path]]) -> None:
    rows = [[*(os.path.relpath(path, stage.parent) for path in move), _identity(move[0])] for move in moves]
    with (stage / _JOURNAL).open("w", encoding="utf-8") as journal:
        json.dump({"stage": stage.stat().st_ino, "moves": rows}, journal)
        journal.flush()
        os.fsync(journal.fileno())


def _finish(stage: Path) -> None:
    """Carry out the remaining moves in a journal, stopping at the first file that has changed since."""
    journal = json.loads((stage / _JOURNAL).read_bytes())
    # Ignore a journal that arrived with a download or a copy.
    if journal["stage"] != stage.stat().st_ino:
        return
    for *paths, identity in journal["moves"]:
        origin, target = (stage.parent / path for path in paths)
        if os.path.lexists(target) and _identity(target) == identity:
            continue
        if os.path.lexists(target) or _identity(origin) != identity:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        origin.replace(target)


def clear_abandoned(parent: Path) -> None:
    """Remove the working folders of killed runs, after finishing any swap that had already begun."""
    for stage in filter(claims.is_abandoned, claims.folders_in(parent)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            _finish(stage)
        shutil.rmtree(stage, ignore_errors=True)


def finish_interrupted(parent: Path) -> None:
    """Finish a killed run's swap before reading. Nothing is written unless there is one."""
    if any(os.path.lexists(stage / _JOURNAL) for stage in claims.folders_in(parent)):
        with suppress(OSError), claims.claimed(parent) as own, claims.turn(own):
            clear_abandoned(parent)
