"""Read hand-written TOML files, with helpful errors for common mistakes."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from porter.support import text as text_files
from porter.support.errors import PorterError

MAX_BYTES = 1 << 20
_MEANT_ESCAPE = re.compile(r"\\\\|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}")
_HINTS = {
    "“”‘’": "Replace the curly quotes with straight ones",
    "\u00a0": "Replace the no-break space with a plain one",
    "\\": "Put text with backslashes in 'single quotes'",
}


def read(path: Path, newest_version: int) -> dict[str, Any]:
    return parse(path, text_of(path), newest_version)


def text_of(path: Path) -> str:
    return text_files.read(path, MAX_BYTES)


def with_literal_paths(text: str, keys: Sequence[str]) -> str:
    r"""TOML would read a line break into "weights\net.h5". Under these keys, a lone backslash stays one."""

    def literal(line: re.Match[str]) -> str:
        if "\\" not in _MEANT_ESCAPE.sub("", line["value"]):
            return line[0]
        return line["start"] + line["value"].replace("\\", "\\\\")

    start = rf'^[ \t]*(?:{"|".join(keys)})[ \t]*=[ \t]*"'
    end = r'"[ \t]*(?:#|$)'
    return re.sub(rf'(?P<start>{start})(?P<value>[^"\n]*)(?={end})', literal, text, flags=re.MULTILINE)


def parse(path: Path, text: str, newest_version: int) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PorterError(f"{path} is not valid TOML: {error}. {_advice(text, error)}") from None
    version = document.get("version", 1)
    if str(version) not in map(str, range(1, newest_version + 1)):
        raise PorterError(
            f"{path}: version: this porter reads version {newest_version}, not {version!r}. Correct it, or upgrade."
        )
    return document


def _advice(text: str, error: Exception) -> str:
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1].strip()[:100] if number else ""
    if not line:
        return "Correct it."
    if line.startswith("```"):
        return f"Remove the Markdown fence around it: {line}"
    for letters, hint in _HINTS.items():
        if any(letter in line for letter in letters):
            return f"{hint}: {line}"
    return f"Correct it: {line}"
