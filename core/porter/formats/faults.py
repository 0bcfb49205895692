"""The ways in which a file can be wrong, and the limits past which it is refused."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from porter.support.errors import PorterError

MAX_HEADER_BYTES = 256 << 20
MAX_NESTING = 100
MAX_TENSORS = 2_000_000
MAX_VALUES = 20_000_000
MAX_RANK = 32
# Deflate cannot compress by more than 1032 to 1.
MAX_EXPANSION = 1100
MAX_REPEATED_BYTES = 256 << 20
# Parsing can turn one byte into an object of 200, so parsed data may expand far less than tensors may.
MAX_PARSED_EXPANSION = 30
PARSED_ALLOWANCE = 2 << 20


class FormatError(Exception):
    """A reader raises this with only the reason. `reading` adds the file's path and what to do next."""

    template = "cannot read {path}: {reason}."


class Damaged(FormatError):
    template = "{path} is damaged: {reason}. Download or copy it again."


class Truncated(FormatError):
    template = "{path} is truncated: {reason}. The download or copy was cut short; fetch it again."


class Missing(FormatError):
    template = "{path} is incomplete: {reason} is missing. Put it in the same folder."


class Changed(FormatError):
    template = "{path} changed while it was read. Wait until it is written, or use a copy."


class OverLimit(FormatError):
    template = "{path} is damaged or past a limit: {reason}. If the file is sound, split it."


class Unsupported(FormatError):
    template = "cannot read {path}: {reason}. Save it again from the library that wrote it."


# What indexing and unpacking raise when a header does not have the structure that its format promises.
MALFORMED = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, RuntimeError,
    SyntaxError, StopIteration, struct.error, zlib.error, zipfile.BadZipFile,
)  # fmt: skip


@contextmanager
def reading(path: Path, *, os_errors: bool = True) -> Iterator[None]:
    """Turn any error raised while reading `path` into a PorterError that the user can act on."""
    try:
        yield
    except FormatError as error:
        raise PorterError(error.template.format(path=path, reason=str(error)[:400])) from None
    except OSError as error:
        if not os_errors:
            raise  # while writing, it is more likely the output's
        where = error.filename or path
        raise PorterError(f"cannot read {where}: {error.strerror or error}. Check the file.") from None
    except MemoryError:
        raise PorterError(f"cannot read {path}: it needs more memory than is free.") from None
    except MALFORMED as error:
        reason = f"its structure is not valid ({str(error)[:160] or type(error).__name__})"
        raise PorterError(Damaged.template.format(path=path, reason=reason)) from error


def check_header_size(size: int, what: str = "its header") -> None:
    if size > MAX_HEADER_BYTES:
        raise OverLimit(f"{what} claims {size:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")


def most_parsed(stored: int) -> int:
    """Return how many bytes of text, or pickle instructions, a file of this size may unpack to."""
    return PARSED_ALLOWANCE + MAX_PARSED_EXPANSION * stored


def check_repetition(claimed: int, stored: int) -> None:
    """Limit the size of a tensor that repeats its stored values, such as an expanded view or a filled constant."""
    if claimed > max(stored, MAX_REPEATED_BYTES):
        raise OverLimit(f"a tensor expands {stored:,} stored bytes to {claimed:,}")
