"""Output that appears whole or not at all."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from porter.support import claims, reads, swapping
from porter.support.errors import PorterError


@dataclass(frozen=True)
class Stage:
    """A hidden folder beside the output. What is written to it moves into place together."""

    folder: Path
    destination: Path
    may_replace: Callable[[Path], bool]
    #: Of the output that the others accompany.
    name: str
    #: The files that the command reads, as they were at the start.
    stamps: Mapping[Path, tuple[int, ...]]

    def check(self, name: str | Path) -> None:
        """Refuse if a file of this name could not be committed."""
        final = self.destination / name
        spare(final)
        if final.is_dir():
            raise PorterError(f"{final} is a folder. Name a file to write.")
        if final.exists() and not self.may_replace(final):
            raise PorterError(f"{final} already exists. Choose another name, or replace it with --force.")

    def files(self) -> list[Path]:
        """What was written so far, relative to the folder."""
        walked = os.walk(self.folder, followlinks=True)
        found = (Path(folder, name).relative_to(self.folder) for folder, _, names in walked for name in names)
        return sorted(name for name in found if not any(part.startswith(claims.PREFIX) for part in name.parts))

    def flush(self) -> None:
        """Wait until what was written is on the disk. `commit` does so too."""
        for name in self.files():
            with (self.folder / name).open("rb+") as file:
                os.fsync(file.fileno())

    def commit(self, obsolete: Iterable[Path] = ()) -> list[Path]:
        """Move everything into place. `obsolete` are leftovers of the output that this one replaces."""
        names = self.files()
        for name in names:
            # Some libraries write private files. The lock is a plain new one.
            with suppress(OSError):
                shutil.copymode(self.folder / claims.LOCK, self.folder / name)
        self.flush()
        for source, stamp in self.stamps.items():
            if _stamp(source) != stamp:
                raise PorterError(f"{source} changed while it was read, so nothing was written. Use a copy of it.")
        with claims.turn(self.folder):
            swapping.clear_abandoned(self.destination)
            self._move(names, obsolete)
        return [self.destination / name for name in names]

    def _move(self, names: list[Path], obsolete: Iterable[Path]) -> None:
        written = [self.destination / name for name in names]
        for name, final in zip(names, written, strict=True):
            spare(final)
            if not (final.is_file() and filecmp.cmp(final, self.folder / name, shallow=False)):
                self.check(name)
        leftovers = [path for path in obsolete if path.is_file() and path not in written]
        for path in leftovers:
            self.check(path.relative_to(self.destination))
        if len(names) == 1 and not leftovers:
            written[0].parent.mkdir(exist_ok=True)
            (self.folder / names[0]).replace(written[0])
            return
        # What a reader opens leaves first and arrives last, so that it never stands beside another's companions.
        replaced = sorted([path for path in written if path.exists()] + leftovers, key=self._rank, reverse=True)
        swapping.swap(self.folder, sorted(names, key=lambda name: self._rank(self.folder / name)), replaced)

    def _rank(self, path: Path) -> tuple[bool, int]:
        is_opened = path.name == self.name or path.name.startswith(f"{self.name}.index")
        return is_opened, path.stat().st_size


def spare(path: Path) -> None:
    if reads.includes(path):
        raise PorterError(f"{path} is the source or another input, which porter never changes. Choose another output.")


def _stamp(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


@contextmanager
def _on_its_disk(out: Path, stage: Path) -> Iterator[None]:
    """If the output is a folder on another disk, stage its files inside it, so that they can be renamed into place."""
    if not out.is_dir():
        yield
        return
    with claims.claimed(out) as inside:
        probe = inside / f"{claims.PREFIX}probe"
        probe.touch()
        try:
            probe.rename(stage / probe.name)
        except OSError:
            (stage / out.name).symlink_to(inside.absolute())
        yield


@contextmanager
def staged(out: Path, *, may_replace: Callable[[Path], bool] = lambda _: False) -> Iterator[Stage]:
    """A stage for `out` and its companions. Whatever is not committed leaves no trace."""
    if out.name.startswith(claims.PREFIX):
        raise PorterError(f"names that start with {claims.PREFIX} are porter's own. Choose another than {out}.")
    created = [folder for folder in (out.parent, *out.parent.parents) if not os.path.lexists(folder)]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with claims.claimed(out.parent) as folder:
            if any(map(claims.is_abandoned, claims.folders_in(out.parent))):
                with claims.turn(folder):
                    swapping.clear_abandoned(out.parent)
            stamps = {path: _stamp(path) for path in reads.files()}
            with _on_its_disk(out, folder):
                yield Stage(folder, out.parent, may_replace, out.name, stamps)
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror or error
        raise PorterError(f"cannot write {out}: {reason}. Choose a writable folder with room.") from None
    finally:
        for empty in created:
            with suppress(OSError):  # it is not empty
                empty.rmdir()


def write_text(out: Path, text: str) -> None:
    """Write or replace a report."""
    with staged(out, may_replace=lambda _: True) as stage:
        (stage.folder / out.name).write_text(text, encoding="utf-8", errors="backslashreplace")
        stage.commit()
