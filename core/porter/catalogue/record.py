"""The record beside a port: what was written, from what, with which traits, and how well it agreed."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from porter.formats.checkpoint import Checkpoint
from porter.support import hashing
from porter.support.errors import PorterError

VERSION = 1
SUFFIX = ".porter.json"


@dataclass(frozen=True)
class Record:
    path: Path
    architecture: str
    flavour: str
    settings: dict[str, Any]
    #: The hash of each file written, by its path from the record's folder.
    files: dict[str, str]
    source_hash: str
    #: The traits that were assumed when the port was made, and which no reference has confirmed.
    assumed: list[str]
    trimmed: bool
    document: dict[str, Any]

    def vouches_for(self, path: Path) -> bool:
        """Whether this is a file that porter wrote, unchanged since."""
        if path == self.path:
            return self.document.get("sha256") == _seal(self.document)
        name = path.relative_to(self.path.parent).as_posix() if path.is_relative_to(self.path.parent) else ""
        return name in self.files and self.files[name] == _hash_of(path)


def _hash_of(path: Path) -> str:
    status = path.stat()
    return _hash_in_state(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _hash_in_state(path: Path, _state: tuple[int, ...]) -> str:
    """An earlier output is asked about several times, and may be large."""
    return hashing.of_file(path)


def _seal(document: dict[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "sha256"}
    return hashing.of_json(content)


def write(path: Path, content: dict[str, Any]) -> None:
    document = json.loads(json.dumps({"version": VERSION, **content}, allow_nan=False))
    path.write_text(json.dumps({**document, "sha256": _seal(document)}, indent=1) + "\n", encoding="utf-8")


def read(path: Path) -> Record:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > VERSION:
            raise PorterError(f"{path} is a record of version {document['version']}. Upgrade porter to read it.")
        source, target = document["source"], document["target"]
        return Record(
            path, str(document["architecture"]), str(target["flavour"]), dict(target["settings"]),
            dict(target["files"]), str(source["sha256"]), list(source["assumed"]), bool(target["trimmed"]), document,
        )  # fmt: skip
    except (OSError, ValueError, TypeError, KeyError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise PorterError(
            f"{path} is not a readable port record ({reason}). Restore it, or remove it and use --option."
        ) from None


def beside(checkpoint: Checkpoint) -> Record | None:
    """The record of a file, of the prefix that it belongs to, or of its folder."""
    path = checkpoint.path.absolute()
    for owner in (path, path.with_name(path.name.removesuffix(".index"))):
        if (candidate := owner.with_name(owner.name + SUFFIX)).is_file():
            return read(candidate)
    if path.parent.name and (candidate := path.parent.with_name(path.parent.name + SUFFIX)).is_file():
        found = read(candidate)
        return found if f"{path.parent.name}/{path.name}" in found.files else None
    return None
