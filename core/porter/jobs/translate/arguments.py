"""Write classes that differ only in some numbers as one class, with those numbers as its arguments."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from porter.jobs.translate.identifiers import MODULE_ATTRIBUTES, Names

_MOST_ARGUMENTS = 8
#: Strings and comments are matched only to be passed over.
_NUMBER = re.compile(r'"[^"\n]*"|\'[^\'\n]*\'|#.*|(?<![\w.\[])(\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b')
_DEFAULT = re.compile(r", (stride=1|padding=0|output_padding=0|dilation=1|groups=1)(?=[,)])")
#: What the first arguments of torch's layers mean.
_POSITIONS = {
    "nn.Conv": ("channels", "channels", "kernel_size"), "nn.Linear": ("features", "features"),
    "nn.BatchNorm": ("channels",), "nn.GroupNorm": ("groups", "channels"), "nn.LayerNorm": ("features",),
    "nn.PReLU": ("channels",), "nn.Dropout": ("dropout",), "range": ("depth",),
}  # fmt: skip


class Template(NamedTuple):
    """A class's text, cut at each number that could be an argument."""

    pieces: tuple[str, ...]
    numbers: tuple[str, ...]


def template(body: str) -> Template:
    pieces, numbers, end = [], [], 0
    methods = re.search(r"def (?!__init__)", body)
    for found in _NUMBER.finditer(body):
        # In a method, the smallest numbers are those of axes.
        is_axis = methods and found.start() > methods.start() and found[1] in ("0", "1", "2")
        if found[1] and not is_axis:
            pieces.append(body[end : found.start()])
            numbers.append(found[1])
            end = found.end()
    return Template((*pieces, body[end:]), tuple(numbers))


def without_defaults(body: str) -> str:
    """Convolutions are first written with all their options, since any of them may become an argument."""
    return re.sub(r"nn\.Conv\w+\((?:[^()]|\([^()]*\))*\)", lambda found: _DEFAULT.sub("", found[0]), body)


def _meaning(before: str) -> str:
    """Name a number after the text that comes before it in its line."""
    if keyword := re.search(r"(\w+)=\(?[\d, ]*$", before):
        return keyword[1]
    found = re.search(r"([\w.]+)\(([^()]*)$", before)
    words = next((words for start, words in _POSITIONS.items() if found and found[1].startswith(start)), ())
    place = found[2].count(",") if found else 0
    return words[place] if place < len(words) else "size"


def merged(templates: Sequence[Template]) -> tuple[str, list[str]] | None:
    """Give the one class's body, and for each template the arguments that build it. None if it would take too many."""
    first, columns = templates[0], list(zip(*(found.numbers for found in templates), strict=True))
    varying = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
    if len(varying) > _MOST_ARGUMENTS:
        return None
    meanings, text = dict[tuple[str, ...], str](), ""
    for piece, column in zip(first.pieces, columns, strict=False):
        text += piece
        meanings.setdefault(column, _meaning(text.rpartition("\n")[2]))
        text += column[0]
    widths = [column for column in varying if meanings[column] in ("channels", "features")]
    if len(widths) > 1 and widths[0] == columns[0]:
        last = [column for column in columns if column in widths][-1]
        if last != widths[0]:
            meanings[last] = f"out_{meanings[last]}"
        meanings[widths[0]] = f"in_{meanings[widths[0]]}"
    taken = Names({*MODULE_ATTRIBUTES, *re.findall(r"self\.(\w+)", "".join(first.pieces))}, "")
    varying.sort(key=lambda column: column not in widths)
    names = {column: taken.new(meanings[column]) for column in varying}
    body, kept = "", dict[str, None]()
    for piece, column in zip(first.pieces, columns, strict=False):
        body += piece
        if column in names and re.search(r"def (?!__init__)", body):
            kept[names[column]] = None
            body += "self."
        body += names.get(column, column[0])
    body += first.pieces[-1]
    if names:
        setup = "super().__init__()" + "".join(f"\n        self.{name} = {name}" for name in kept)
        if "def __init__" not in body:
            body = f"    def __init__(self):\n        super().__init__()\n\n{body}"
        body = body.replace("__init__(self)", f"__init__(self, {', '.join(names.values())})", 1).replace(
            "super().__init__()", setup, 1
        )
    calls = []
    for place in range(len(templates)):
        words, is_named = [], False
        for column in varying:
            is_named |= not meanings[column].endswith(("channels", "features"))
            words.append(f"{names[column]}={column[place]}" if is_named else column[place])
        calls.append(", ".join(words))
    return body, calls
