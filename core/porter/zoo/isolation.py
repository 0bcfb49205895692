"""Run a case in a process of its own, so that a crash, a hang or a lack of memory costs only that case."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from porter.running.worker import Worker
from porter.support.errors import PorterError
from porter.zoo.case import Checker
from porter.zoo.result import Job, Result, could_not_run

#: What a case with two frameworks is expected to need.
USUAL_MEMORY = 4 << 30
_POLL_SECONDS = 0.25
_GIB = 1 << 30


class _Machine:
    """Limits how many cases this process runs at once, so that together they fit in memory."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._changed = threading.Condition()
        self._running = 0

    @contextlib.contextmanager
    def slot(self, most: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._running < most)
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def stop(self) -> None:
        self.stopping.set()
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout=10)


_machine = _Machine()
stop_all = _machine.stop


def slots(memory: int, threads: int, each: int | None) -> int:
    return max(1, min(threads, memory // (each or USUAL_MEMORY)))


def run(job: Job, memory: int, threads: int = 1) -> Result:
    """Run a job in its own process. Up to `threads` concurrent calls share `memory` bytes."""
    most = slots(memory, threads, job.memory)
    with _machine.slot(most), tempfile.TemporaryDirectory(prefix="porter-", ignore_cleanup_errors=True) as folder:
        started = time.monotonic()
        result = _watched(job, Path(folder), job.memory or max(memory // most, USUAL_MEMORY))
        result.seconds = round(time.monotonic() - started, 1)
    return result


def _watched(job: Job, folder: Path, memory: int) -> Result:
    scratch = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder))
    with Worker("this case", Checker, environment=scratch) as worker:
        watch = _Watch(worker.pid, job.timeout, memory)
        watch.start()
        versions: dict[str, str] = {}
        try:
            versions = worker.call(Checker.prepare, replace(job, weights={}))
            return worker.call(Checker.check, job, folder)
        except PorterError as error:
            return replace(could_not_run(job.entry.name, job.target, watch.reason or error), versions=versions)
        finally:
            watch.finish()


class _Watch(threading.Thread):
    """Kills a process and all its descendants once they exceed the time or memory limit."""

    def __init__(self, pid: int, seconds: float, memory: int) -> None:
        super().__init__(daemon=True)
        self._root, self._seconds, self._memory = psutil.Process(pid), seconds, memory
        self._seen = {self._root}
        self._done = threading.Event()
        self.reason = ""

    def run(self) -> None:
        deadline = time.monotonic() + self._seconds
        while not self.reason and not self._done.wait(_POLL_SECONDS):
            if self._used() > self._memory:
                self.reason = f"out of memory: it took more than {self._memory / _GIB:.3g} GiB. Raise --memory."
            elif time.monotonic() > deadline:
                self.reason = f"timed out: it had no result after {self._seconds:g} s. Raise --timeout."
            elif _machine.stopping.is_set():
                self.reason = "interrupted"
        self._used()
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _used(self) -> int:
        used = 0
        with contextlib.suppress(psutil.Error):
            self._seen.update(self._root.children(recursive=True))
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                used += memory.rss - getattr(memory, "shared", 0)
        return used

    def finish(self) -> None:
        self._done.set()
        self.join()
