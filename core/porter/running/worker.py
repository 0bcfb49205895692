"""The parent's end of a worker. Requests queue up, so that two workers run side by side."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from porter.running.messages import Answer, MissingLibrary, Progress, Request
from porter.support import progress, requirements
from porter.support.errors import ModelFailed, PorterError, WorkerError

Host = TypeVar("Host")
Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")
#: Call it to wait for the answer.
Pending = Callable[[], Result]

_ENVIRONMENT = {
    # Agreement is defined in float32 on the CPU.
    "CUDA_VISIBLE_DEVICES": "-1",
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


class Worker(Generic[Host]):
    """A process that holds one `host`. Requests are that class's own methods: `worker.call(Host.method, ...)`."""

    def __init__(
        self,
        title: str,
        host: type[Host],
        needs: Mapping[str, str] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.title = title
        self._needs = needs or {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "porter.running.serve", f"{host.__module__}:{host.__qualname__}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pipesize=_pipe_size(),
            env=os.environ | _ENVIRONMENT | dict(environment or {}),
        )
        self.pid = self._process.pid
        self._asked = self._answered = 0
        #: The answers that arrived while a later one was waited for, by the number of their request.
        self._unclaimed: dict[int, Answer] = {}
        self._write(sys.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            if stream:
                with contextlib.suppress(OSError):
                    stream.close()

    def _write(self, message: object) -> None:
        assert self._process.stdin
        try:
            pickle.dump(message, self._process.stdin, protocol=5)
            self._process.stdin.flush()
        except OSError:
            raise self._crash() from None

    def tell(
        self,
        method: Callable[Concatenate[Host, Parameters], object],
        *positional: Parameters.args,
        **named: Parameters.kwargs,
    ) -> None:
        """Send a request without waiting. If it fails, the next answer is that failure."""
        self._write(Request(method.__name__, positional, named, wants_answer=False))

    def submit(
        self,
        method: Callable[Concatenate[Host, Parameters], Result],
        *positional: Parameters.args,
        **named: Parameters.kwargs,
    ) -> Pending[Result]:
        self._write(Request(method.__name__, positional, named, wants_answer=True))
        self._asked += 1
        return partial(self._answer, self._asked)

    def call(
        self,
        method: Callable[Concatenate[Host, Parameters], Result],
        *positional: Parameters.args,
        **named: Parameters.kwargs,
    ) -> Result:
        return self.submit(method, *positional, **named)()

    def _next_answer(self) -> Answer:
        assert self._process.stdout
        try:
            answer: Answer | Progress
            while isinstance(answer := pickle.load(self._process.stdout), Progress):
                progress.detail(": ".join(filter(None, [answer.stage, answer.detail])))
        except (EOFError, pickle.UnpicklingError):
            raise self._crash() from None
        assert isinstance(answer, Answer)
        return answer

    def _answer(self, number: int) -> Any:
        while self._answered < number:
            self._unclaimed[self._answered + 1] = self._next_answer()
            self._answered += 1
        answer = self._unclaimed.pop(number)
        if answer.refusal:
            raise answer.refusal
        if answer.missing:
            raise self._not_installed(answer.missing)
        if answer.failure:
            raise ModelFailed(f"{self.title} failed with {answer.failure}")
        return answer.value

    def _not_installed(self, missing: MissingLibrary) -> PorterError:
        if missing.module and missing.module in self._needs:
            return requirements.missing({missing.module: self._needs[missing.module]}, f"running {self.title}")
        return PorterError(f"{self.title} cannot import its libraries: {missing.description}. Install them again.")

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
