"""Write results to stdout, and errors and progress to stderr, escaping any control characters from a file."""

import io
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, TextIO

import click

from porter.support import progress
from porter.support.errors import PorterError
from porter.support.text import printable

JSON_VERSION = 1
_LONG_STAGE_SECONDS = 10
_spinner = ExitStack()
#: By descriptor, why a stream could not be written.
_failures: dict[int, OSError] = {}


class _Pipe(io.FileIO):
    """An output stream that survives a closed pipe, so that the command finishes and sets its exit status."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                _failures[self.fileno()] = error
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            return len(data)


def _prepared(stream: TextIO) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.reconfigure(errors="backslashreplace")
    if stream.isatty() or stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=by_line)


def prepare() -> None:
    # A closed stream's descriptor would go to the next file that is opened.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115 - open until the end
    sys.stdout, sys.stderr = _prepared(sys.stdout), _prepared(sys.stderr)


def after_flushing(status: int) -> int:
    """Flush stdout and return the exit status, which becomes 2 if the result could not be written."""
    sys.stdout.flush()
    if error := _failures.get(1):
        warn(f"cannot write to stdout: {error.strerror}. Redirect it to a disk with free space.", "error")
        return 2
    return status


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _print_json(document: Mapping[str, Any]) -> None:
    whole = {"version": JSON_VERSION, **document}
    try:
        print(json.dumps(whole, allow_nan=False, default=str))
    except ValueError:
        print(json.dumps(_finite(whole), default=str))


def finish(
    document: Mapping[str, Any], as_json: bool, lines: Iterable[str], error: PorterError | None = None
) -> NoReturn:
    """Print the result and exit, with 1 if a check did not pass. With `error`, the result is partial."""
    _spinner.close()
    if error:
        document = {**document, "error": str(error), "exit_status": error.exit_status}
    if as_json:
        _print_json(document)
    else:
        sys.stdout.writelines(printable(line).rstrip() + "\n" for line in lines)
    sys.stdout.flush()
    if error:
        warn(str(error), "error")
        raise click.exceptions.Exit(error.exit_status)
    raise click.exceptions.Exit(1 if document.get("passed") is False else 0)


def warn(message: str, heading: str = "warning") -> None:
    print(f"{heading}: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def fail(message: str, status: int, as_json: bool) -> int:
    warn(message, "error")
    if as_json:
        _print_json({"error": message, "exit_status": status, "passed": None})
    return status


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show progress as a spinner on a terminal, and otherwise as a line for each stage, repeated during a long one."""
    shown: list[Any] = []
    logged_at = 0.0

    def spin(stage: str, detail: str) -> None:
        from rich.console import Console
        from rich.text import Text

        if not shown:
            shown.append(_spinner.enter_context(Console(stderr=True).status("")))
        shown[0].update(Text(printable(f"{stage}  {detail}")))

    def log(stage: str, detail: str) -> None:
        nonlocal logged_at
        if shown[-1:] != [stage]:
            shown.append(stage)
            detail = ""
        elif not detail or time.monotonic() < logged_at + _LONG_STAGE_SECONDS:
            return
        logged_at = time.monotonic()
        print(printable(f"{stage} ... {detail}").rstrip(), file=sys.stderr, flush=True)

    token = progress.listener.set(spin if sys.stderr.isatty() else log)
    try:
        yield
    finally:
        progress.listener.reset(token)
        _spinner.close()
