"""Start a program on some inputs, and read the dump that it writes."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from porter.formats import dumps
from porter.formats.dumps import Dump
from porter.frameworks.program import CONVENTIONS, INPUT, OUTPUT, Program
from porter.running.calling import RunFailed
from porter.running.runner import Runner, Weights
from porter.running.trace import Trace
from porter.support import reads
from porter.support.arrays import Inputs, listed
from porter.support.errors import PorterError
from porter.support.text import printable

_SHOWN_BYTES, _SHOWN_LINES = 2000, 12


class DumpRunner(Runner):
    conventions = CONVENTIONS
    is_live = False

    def __init__(self, dump: Dump) -> None:
        self._dump = dump

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        return Trace([], named=True, dump=self._dump)


class ProgramRunner(Runner):
    conventions = CONVENTIONS

    def __init__(self, program: Program) -> None:
        self._program = program
        self._label = " ".join(program.words)

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        scratch = _Scratch()
        given, written, log = (scratch.folder / name for name in ("input", "output", "stderr"))
        given.mkdir()
        written.mkdir()
        for position, values in enumerate(listed(inputs)):
            np.save(given / f"{dumps.input_name(position)}.npy", np.asarray(values, order="C"))
        words = [word.replace(INPUT, str(given)).replace(OUTPUT, str(written)) for word in self._program.words]
        problem = self._run(words, log)
        if problem is None:
            try:
                with reads.apart():
                    dump = dumps.of_folder(written, f"the dump of {self._label}", scratch)
            except PorterError as error:
                problem = f"wrote a dump that cannot be read: {str(error).replace(str(written), OUTPUT)}"
            else:
                if dump.places:
                    return Trace([], named=True, dump=dump)
                problem = f"wrote no .npy file. Have it save its result as {OUTPUT}/{dumps.RESULT}.npy."
        shapes = ", ".join(str(values.shape) for values in listed(inputs))
        raise RunFailed(f"on inputs of shape {shapes}, the program {self._label} {problem}{_end_of(log)}")

    def _run(self, words: list[str], log: Path) -> str | None:
        """Say what went wrong, if anything did. Its stderr goes to a file, since a child of its could hold a pipe."""
        with log.open("wb") as stderr:
            try:
                process = psutil.Popen(
                    [str(Path(words[0]).expanduser()) if words[0].startswith("~") else words[0], *words[1:]],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                )
            except OSError as error:
                hint = f"Write it as ./{words[0]}." if Path(words[0]).is_file() and os.sep not in words[0] else ""
                raise PorterError(
                    f"cannot start {words[0]}: {error.strerror}. {hint or 'porter starts it with no shell; check it.'}"
                ) from None
        try:
            status = process.wait(self._program.timeout)
        except psutil.TimeoutExpired:
            return f"did not end within {self._program.timeout:g} seconds. If it needs longer, raise --timeout."
        finally:
            _kill(process)
        if status < 0:
            return f"was ended by a signal ({signal.strsignal(-status)})."
        return f"ended with the exit status {status}." if status else None


class _Scratch:
    """A temporary folder that goes when the last dump that refers to it does."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="porter-", ignore_cleanup_errors=True)
        self.folder = Path(self._directory.name)

    def __del__(self) -> None:
        self._directory.cleanup()


def _kill(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _SHOWN_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:]
    return "\nIts stderr ends:\n" + "\n".join(f"  {printable(line)}" for line in lines) if lines else ""
