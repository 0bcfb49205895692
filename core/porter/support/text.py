"""Format lines for a terminal, escaping any control characters that came from a file."""

from collections.abc import Iterable, Iterator, Sequence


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
