"""Fold lines of code that repeat with their numbers in step into loops."""

import re
from collections.abc import Iterator

_NUMBER = re.compile(r"(?<!\d)(0|[1-9]\d*)(?!\d)")
_LONGEST_BLOCK = 12


def _repeats(rows: list[list[str]], start: int, period: int) -> int:
    """How many times the block at `start` occurs, each number moving by its own constant step."""

    def steps(one: list[str], other: list[str]) -> list[int] | None:
        return (
            [int(b) - int(a) for a, b in zip(one[1::2], other[1::2], strict=True)] if one[::2] == other[::2] else None
        )

    count, first = 1, None
    while start + (count + 1) * period <= len(rows):
        at = start + count * period
        found = [steps(rows[at - period + line], rows[at + line]) for line in range(period)]
        if None in found or found != (first := first or found):
            break
        count += 1
    return count


def _in_terms_of_i(row: list[str], following: list[str]) -> str:
    text = ""
    for position, (part, later) in enumerate(zip(row, following, strict=True)):
        if position % 2 and part != later:
            step = int(later) - int(part)
            term = "i" if abs(step) == 1 else f"{abs(step)} * i"
            part = term if part == "0" else f"{part} {'+' if step > 0 else '-'} {term}"
            part = f"{{{part}}}" if text.count('"') % 2 else part
        text += part
    return re.sub(r'"[^"]*"', lambda string: f"f{string[0]}" if "{" in string[0] else string[0], text)


def folded(lines: list[str]) -> Iterator[str]:
    """Strings in the lines must be in double quotes. A line with braces or escapes in them is left as it is."""
    rows = [[line] if re.search(r"[{}\\]", line) else _NUMBER.split(line) for line in lines]
    start = 0
    while start < len(rows):
        period, count = max(
            ((size, _repeats(rows, start, size)) for size in range(1, _LONGEST_BLOCK + 1)),
            key=lambda one: one[0] * (one[1] - 1) * (one[0] * one[1] > 2),
        )
        block = (
            [_in_terms_of_i(rows[at], rows[at + period]) for at in range(start, start + period)] if count > 1 else []
        )
        # A number inside a name, such as a keyword's, cannot be computed.
        if period * count > 2 and block and all(_compiles(line) for line in block):
            yield f"for i in range({count}):"
            yield from (f"    {line}" for line in block)
            start += period * count
        else:
            yield lines[start]
            start += 1


def _compiles(line: str) -> bool:
    try:
        compile(f"def f():\n    {line}", "<line>", "exec")
    except SyntaxError:
        return False
    return True
