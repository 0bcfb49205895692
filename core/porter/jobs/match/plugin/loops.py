"""Fold lines of code that repeat with their numbers in step into loops."""

import re
from collections.abc import Iterator

_NUMBER = re.compile(r"(?<!\d)(0|[1-9]\d*)(?!\d)", re.ASCII)
_LONGEST_BLOCK = 32
#: A line of code, split so that its numbers are at the odd positions.
Row = list[str]


def _steps(row: Row, following: Row) -> list[int] | None:
    """Return how much each number changes between two lines, or None if the text around the numbers differs."""
    if row[::2] != following[::2]:
        return None
    return [int(later) - int(earlier) for earlier, later in zip(row[1::2], following[1::2], strict=True)]


def _repeats(rows: list[Row], start: int, period: int) -> int:
    """Count the repeats of the block at `start`, in which each number changes by its own constant step."""
    count = 1
    first_steps = None
    while start + (count + 1) * period <= len(rows):
        at = start + count * period
        steps = [_steps(rows[at - period + line], rows[at + line]) for line in range(period)]
        first_steps = first_steps or steps
        if None in steps or steps != first_steps:
            break
        count += 1
    # Any two blocks have constant steps, so accept two only if their numbers count up by one.
    if count == 2 and any(step not in (0, 1) for line in first_steps or () for step in line or ()):
        return 1
    return count


def _in_terms_of_i(row: Row, following: Row) -> str:
    text = ""
    for position, (part, later) in enumerate(zip(row, following, strict=True)):
        if position % 2 and part != later:
            step = int(later) - int(part)
            term = "i" if abs(step) == 1 else f"{abs(step)} * i"
            sign = "+" if step > 0 else "-"
            expression = term if part == "0" else f"{part} {sign} {term}"
            inside_string = text.count('"') % 2
            text += f"{{{expression}}}" if inside_string else expression
        else:
            text += part
    return re.sub(r'"[^"]*"', lambda string: f"f{string[0]}" if "{" in string[0] else string[0], text)


def _lines_saved(period: int, count: int) -> int:
    """Count the lines that a loop would save. Two lines are not worth a loop."""
    return period * (count - 1) if period * count > 2 else 0


def folded(lines: list[str]) -> Iterator[str]:
    """Yield the lines with repeats as loops. Strings must be double-quoted; lines with braces or escapes stay."""
    rows = [[line] if re.search(r"[{}\\]", line) else _NUMBER.split(line) for line in lines]
    start = 0
    while start < len(rows):
        options = [(period, _repeats(rows, start, period)) for period in range(1, _LONGEST_BLOCK + 1)]
        period, count = max(options, key=lambda option: _lines_saved(*option))
        block = []
        if _lines_saved(period, count):
            block = [_in_terms_of_i(rows[at], rows[at + period]) for at in range(start, start + period)]
        # A number inside a name, such as a keyword's, cannot be computed.
        if block and all(_compiles(line) for line in block):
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
