"""Run cases on Dask: threads on this machine, or the workers of a scheduler."""

import contextlib
import logging
import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import distributed
import psutil

from porter.support import progress
from porter.support.errors import PorterError
from porter.zoo import isolation
from porter.zoo.result import Job, Result, could_not_run

_CONNECT_SECONDS = 5
_WITHOUT_WORKERS_SECONDS = 60


def _on_worker(job: Job) -> Result:
    worker = distributed.get_worker()
    return isolation.run(
        job, worker.memory_manager.memory_limit or psutil.virtual_memory().total, worker.state.nthreads
    )


@contextlib.contextmanager
def local(threads: int, each: int | None) -> Iterator[distributed.Client]:
    """Start a local cluster. Threads are enough, as each case starts its own processes."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    memory = min(psutil.virtual_memory().available, distributed.system.MEMORY_LIMIT)
    if (most := isolation.slots(memory, threads, each)) < threads:
        progress.say(f"The free memory is enough for {most} of {threads} jobs")
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=most, memory_limit=memory, processes=False, silence_logs=logging.CRITICAL,
        dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False},
    )  # fmt: skip
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        try:
            yield client
        finally:
            isolation.stop_all()


@contextlib.contextmanager
def remote(address: str) -> Iterator[distributed.Client]:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    progress.say(f"Connecting to {address}")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError, distributed.comm.CommClosedError) as error:
        raise PorterError(
            f"cannot reach a Dask scheduler at {address}: {str(error) or type(error).__name__}. "
            "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from None
    with client:
        yield client


def results(client: distributed.Client, jobs: Iterable[Job]) -> Iterator[tuple[Job, Result]]:
    """Yield each job with its result as it finishes. Dask itself gives a dead worker's job to another."""
    waiting = iter(jobs)
    pending: dict[distributed.Future, Job] = {}
    last_seen = time.monotonic()
    while True:
        threads = _threads(client)
        if threads:
            last_seen = time.monotonic()
        elif threads is None or time.monotonic() - last_seen > _WITHOUT_WORKERS_SECONDS:
            lost = "the scheduler was lost" if threads is None else "the scheduler has no worker"
            for job in chain(pending.values(), waiting):
                yield job, could_not_run(job.entry.name, job.target, f"{lost}. Start it, and run again.")
            return
        else:
            progress.say("Waiting for a Dask worker")
        # Submit only a few at a time, since a job may carry weights.
        for job in islice(waiting, max(0, threads + 1 - len(pending))):
            pending[client.submit(_on_worker, job, key=f"porter-{uuid.uuid4().hex}")] = job
        if not pending:
            return
        with contextlib.suppress(Exception):
            distributed.wait(list(pending), timeout=1, return_when="FIRST_COMPLETED")
        finished = [future for future in pending if future.done()]
        for future in finished:
            job = pending.pop(future)
            yield job, _outcome(future, job)


def _threads(client: distributed.Client) -> int | None:
    try:
        return int(sum(client.nthreads().values())) if client.status == "running" else None
    except (OSError, RuntimeError, AttributeError):
        return None


def _outcome(future: distributed.Future, job: Job) -> Result:
    try:
        result: Result = future.result()
        return result
    except distributed.KilledWorker:
        reason = "every Dask worker that tried it died"
    except Exception as error:
        reason = f"Dask could not run it: {type(error).__name__}: {error}. Is porter installed on the whole cluster?"
    return could_not_run(job.entry.name, job.target, reason)
