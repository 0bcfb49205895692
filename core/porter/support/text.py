"""Read the text files that people type, and format lines for a terminal without a file's control characters."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from porter.support.errors import PorterError


def read(path: Path, most_bytes: int) -> str:
    import webencodings

    try:
        if path.stat().st_size > most_bytes:
            raise PorterError(f"{path} is larger than {most_bytes:,} bytes. Is it the right file?")
        # UTF-8, unless a byte order mark says otherwise. Notepad and PowerShell write one.
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise PorterError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise PorterError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 90) for column in zip(*cells, strict=True)]
    for row in cells:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))


def entry(heading: str, items: Iterable[str]) -> Iterator[str]:
    """Yield one line for each item, with the heading in the margin of the first."""
    for number, item in enumerate(items):
        yield f"  {'' if number else heading:9} {item}"
