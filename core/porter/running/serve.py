"""A worker process: answers pickled requests on its standard streams until its parent goes away."""

import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
import time
from typing import IO, Any

_QUIET_SECONDS = 1


def _listen(source: IO[bytes], requests: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(pickle.load(source))
    finally:
        # The parent is gone, however it ended. Do not finish a long call first.
        os._exit(0)


def main() -> None:
    # Ctrl-C reaches the whole process group. What it means is for the parent to decide.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Frameworks print as they start. That goes to the log, not among the answers.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:] = pickle.load(source)

    # Before the listener starts: unpickling imports too, and two threads that import numpy can deadlock.
    host = pkgutil.resolve_name(sys.argv[1])()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(source, requests), daemon=True).start()
    _serve(host, requests, sink)


def _serve(host: object, requests: "queue.SimpleQueue[Any]", sink: IO[bytes]) -> None:
    from porter.running.messages import Answer, MissingLibrary, Progress
    from porter.support import progress
    from porter.support.errors import BugInWorker, PorterError
    from porter.support.modules import failure

    last_said = 0.0

    def say(stage: str, detail: str) -> None:
        # Seldom, so that a parent that waits for another worker does not let the pipe fill up.
        nonlocal last_said
        if time.monotonic() > last_said + _QUIET_SECONDS:
            last_said = time.monotonic()
            pickle.dump(Progress(stage, detail), sink)
            sink.flush()

    progress.listener.set(say)
    # After a failure that nobody waited for, requests are skipped until one can be told of it.
    fault: Answer | None = None
    while True:
        request = requests.get()
        value = None
        try:
            if fault is None:
                value = getattr(host, request.method)(*request.positional, **request.named)
        except (PorterError, BugInWorker) as error:
            fault = Answer(refusal=error)
        except ImportError as error:
            fault = Answer(missing=MissingLibrary(error.name, failure(error)))
        except Exception as error:
            fault = Answer(failure=failure(error))
        if request.wants_answer:
            pickle.dump(fault or Answer(value), sink, protocol=5)
            sink.flush()
            fault = None
        del value, request


if __name__ == "__main__":
    main()
