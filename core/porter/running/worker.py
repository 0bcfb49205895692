"""The parent's end of a worker. Requests queue up, so that two workers run side by side."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, Self

from porter.support import requirements
from porter.support.errors import PorterError, WorkerError

_ENVIRONMENT = {
    # Agreement is defined in float32 on the CPU.
    "CUDA_VISIBLE_DEVICES": "-1",
    "KERAS_BACKEND": "tensorflow",
    "TF_USE_LEGACY_KERAS": "0",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # An idle worker must not spin on a core that the other one needs.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
}


def _pipe_size() -> int:
    """Activations cross a wide pipe faster. Only Linux can widen one, and it may refuse."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        reader, writer = os.pipe()
        try:
            return fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 20)
        finally:
            os.close(reader)
            os.close(writer)
    return -1


class ModelFailed(WorkerError):
    """The model's code raised an error. The worker lives on."""


class Worker:
    def __init__(
        self,
        title: str,
        needs: Mapping[str, str] | None = None,
        host: str = "porter.frameworks.host:Host",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`host` names the class whose methods answer the requests."""
        self.title, self._needs = title, needs or {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "porter.running.serve", host],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pipesize=_pipe_size(),
            env=os.environ | _ENVIRONMENT | dict(environment or {}),
        )
        self.pid = self._process.pid
        self._write(sys.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                stream and stream.close()

    def _write(self, message: Any) -> None:
        assert self._process.stdin
        try:
            pickle.dump(message, self._process.stdin, protocol=5)
            self._process.stdin.flush()
        except OSError:
            raise self._crash() from None

    def tell(self, method: str, *arguments: Any) -> None:
        """Do not wait. If it fails, the next answer is that failure."""
        self._write((method, arguments, False))

    def submit(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Call the result to wait for the answer. Answers come in the order of their requests."""
        self._write((method, arguments, True))
        return self._answer

    def call(self, method: str, *arguments: Any) -> Any:
        return self.submit(method, *arguments)()

    def _answer(self) -> Any:
        assert self._process.stdout
        try:
            status, value = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._crash() from None
        if status == "refused":
            raise PorterError(value)
        if status == "import":
            module, description = value
            if (root := (module or "").partition(".")[0]) in self._needs and root == module:
                raise requirements.missing({root: self._needs[root]}, f"running {self.title}")
            raise PorterError(f"{self.title} cannot import its libraries: {description}. Install them again.")
        if status == "failed":
            raise ModelFailed(f"{self.title} failed with {value}")
        return value

    def _crash(self) -> WorkerError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode or 0
        how = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
        hint = " It may have run out of memory." if status == -9 else ""
        self._log.seek(0)
        last = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()][-1:]
        words = "".join(f"\n  its last words: {line[:200]}" for line in last)
        return WorkerError(f"the worker for {self.title} crashed ({how}).{hint} Nothing was written.{words}")
