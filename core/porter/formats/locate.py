"""From what the user typed to the file that a format can read."""

from collections.abc import Iterable
from pathlib import Path

from porter.formats.checkpoint import Checkpoint, Format
from porter.formats.faults import FormatError, reading


def read(path: Path, formats: Iterable[Format]) -> Checkpoint:
    with reading(path):
        head = path.open("rb").read(1024)
        for one in formats:
            if one.detect(path, head):
                found = one.read(path)
                found.path, found.format, found.files = path, one.name, [path]
                return found
        raise FormatError("unknown format")
