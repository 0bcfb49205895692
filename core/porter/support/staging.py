"""Output that appears whole or not at all."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from porter.support.errors import PorterError


@dataclass(frozen=True)
class Stage:
    """A hidden folder beside the output. What is written to it moves into place together."""

    folder: Path
    destination: Path
    sources: Collection[Path]
    may_replace: Callable[[Path], bool]

    def check(self, name: str | Path) -> None:
        """Refuse if a file of this name could not be committed."""
        final = self.destination / name
        self._spare_sources(final)
        if final.is_dir():
            raise PorterError(f"{final} is a folder. Name a file to write.")
        if final.exists() and not self.may_replace(final):
            raise PorterError(f"{final} already exists. Choose another name, or replace it with --force.")

    def _spare_sources(self, final: Path) -> None:
        if final.exists() and any(source.exists() and final.samefile(source) for source in self.sources):
            raise PorterError(f"{final} is the source, which porter never changes. Choose another output.")

    def files(self) -> list[Path]:
        """What was written so far, relative to the folder."""
        found = (path for path in self.folder.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.folder) for path in found)

    def flush(self) -> None:
        """Wait until what was written is on the disk. `commit` does so too."""
        for name in self.files():
            with (self.folder / name).open("rb+") as file:
                os.fsync(file.fileno())

    def commit(self, obsolete: Collection[Path] = ()) -> list[Path]:
        """Move everything into place. `obsolete` are leftovers of the output that this one replaces."""
        names = self.files()
        for name in names:
            final = self.destination / name
            self._spare_sources(final)
            if not (final.is_file() and filecmp.cmp(final, self.folder / name, shallow=False)):
                self.check(name)
        self.flush()
        written = [self.destination / name for name in names]
        leftovers = [path for path in obsolete if path.is_file() and path not in written]
        for path in leftovers:
            self.check(path.relative_to(self.destination))
        if len(names) == 1 and not leftovers:
            written[0].parent.mkdir(exist_ok=True)
            (self.folder / names[0]).replace(written[0])
        else:
            self._swap(names, [path for path in written if path.exists()] + leftovers)
        return written

    def _swap(self, names: list[Path], replaced: list[Path]) -> None:
        attic = Path(tempfile.mkdtemp(dir=self.folder))
        moves = [(path, attic / str(number)) for number, path in enumerate(replaced)]
        moves += [(self.folder / name, self.destination / name) for name in names]
        done = []
        try:
            for origin, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                done.append((origin, target))
                origin.replace(target)
        except BaseException:
            for origin, target in reversed(done):
                if not origin.exists():
                    target.replace(origin)
            raise


@contextmanager
def staged(
    out: Path, *, sources: Collection[Path] = (), may_replace: Callable[[Path], bool] = lambda _: False
) -> Iterator[Stage]:
    """A stage for `out` and its companions. Whatever is not committed leaves no trace."""
    created = [folder for folder in (out.parent, *out.parent.parents) if not os.path.lexists(folder)]
    folder = None
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".porter-", dir=out.parent))
        yield Stage(folder, out.parent, sources, may_replace)
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror or error
        raise PorterError(f"cannot write {out}: {reason}. Choose a writable folder with room.") from None
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        for empty in created:
            if os.path.isdir(empty) and not any(empty.iterdir()):  # noqa: PTH112 - never raises
                empty.rmdir()


def write_text(out: Path, text: str) -> None:
    """Write or replace a report."""
    with staged(out, may_replace=lambda _: True) as stage:
        (stage.folder / out.name).write_text(text, encoding="utf-8", errors="backslashreplace")
        stage.commit()
