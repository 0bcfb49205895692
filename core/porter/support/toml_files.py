"""Read the TOML files that people type."""

import codecs
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from porter.support.errors import PorterError

MAX_BYTES = 1 << 20
_HINTS = {
    "“”‘’": "Replace the curly quotes with straight ones",
    "\u00a0": "Replace the no-break space with a plain one",
    "\\": "Put text with backslashes in 'single quotes'",
}


def read(path: Path, newest_version: int) -> dict[str, Any]:
    return parse(path, text_of(path), newest_version)


def text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PorterError(f"{path} is larger than {MAX_BYTES:,} bytes. Is it the right file?")
        data = path.read_bytes()
        # Notepad and PowerShell write a byte order mark.
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise PorterError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise PorterError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def with_literal_paths(text: str, keys: Sequence[str]) -> str:
    r"""TOML would read a line break into "weights\net.h5". Under these keys, a lone backslash stays one."""

    def literal(line: re.Match[str]) -> str:
        lone = "\\" in re.sub(r"\\\\|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}", "", line[2])
        return line[1] + line[2].replace("\\", "\\\\") if lone else line[0]

    return re.sub(rf'(?m)^([ \t]*(?:{"|".join(keys)})[ \t]*=[ \t]*")([^"\n]*)(?="[ \t]*(?:#|$))', literal, text)


def parse(path: Path, text: str, newest_version: int) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1].strip()[:100] if number else ""
        hint = next((hint for letters, hint in _HINTS.items() if set(letters) & set(line)), "Correct it")
        raise PorterError(f"{path} is not valid TOML: {error}. {hint}{f': {line}' if line else '.'}") from None
    version = document.get("version", 1)
    if str(version) not in map(str, range(1, newest_version + 1)):
        raise PorterError(
            f"{path}: version: this porter reads version {newest_version}, not {version!r}. Correct it, or upgrade."
        )
    return document
