"""Read the TOML files that people type."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from porter.errors import PorterError

MAX_BYTES = 1 << 20


def read(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PorterError(f"{path} is larger than {MAX_BYTES:,} bytes. Is it the right file?")
        data = path.read_bytes()
        # Notepad and PowerShell write a byte order mark.
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        document = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise PorterError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise PorterError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "Put text with backslashes in 'single quotes'." if "\\" in text else "Correct it there."
        raise PorterError(f"{path} is not valid TOML: {error}. {hint}") from None
    version = document.get("version", 1)
    if type(version) is not int or not 1 <= version <= newest_version:
        raise PorterError(
            f"{path}: version: this porter reads version {newest_version}, not {version!r}. Correct it, or upgrade."
        )
    return document
