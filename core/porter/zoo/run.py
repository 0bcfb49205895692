"""`porter regress`: plan the cases, run them, and set each result beside its history."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from porter.catalogue import entry as entries
from porter.catalogue import zoos
from porter.catalogue.registry import Registry
from porter.support import progress, requirements
from porter.support.errors import PorterError, WeightsChanged
from porter.zoo import history as histories
from porter.zoo import isolation, jobs, trends
from porter.zoo.history import History
from porter.zoo.jobs import Limits
from porter.zoo.result import Job, Result, could_not_run
from porter.zoo.trends import ParityRun


def regress(
    registry: Registry, names: Sequence[str], history_file: Path, limits: Limits, threads: int, scheduler: str | None
) -> ParityRun:
    started = time.monotonic()
    planned, settled, left_out = _plan(registry, names, limits)
    with ExitStack() as stack:
        client = None
        if scheduler or threads > 1:
            requirements.require({"distributed": "dask"}, "--scheduler" if scheduler else "--jobs")
            from porter.zoo import cluster

            client = stack.enter_context(
                cluster.remote(scheduler) if scheduler else cluster.local(threads, limits.memory)
            )
        history = stack.enter_context(histories.opened(history_file))
        run = ParityRun(history.started, left_out=left_out)
        for result in settled:
            _record(run, history, result, None)
        ready: Iterable[Job] = (_with_baseline(history, job) for job in planned)
        if scheduler:
            ready = (jobs.with_weights(registry, job) for job in ready)
        total = len(planned) + len(settled)
        try:
            progress.say("Running 1 case" if total == 1 else f"Running {total} cases")
            finished = cluster.results(client, ready) if client else one_by_one(ready)
            for job, result in finished:
                result.weights_sha256, result.reference_sha256 = _hashes(job)
                _record(run, history, result, job)
                progress.say(f"{len(run.outcomes)} of {total} done; {result.status}: {result.name}")
        except KeyboardInterrupt:
            run.interrupted = True
    order = {(job.entry.name, job.target): position for position, job in enumerate(planned)}
    run.outcomes.sort(key=lambda outcome: order.get((outcome.result.entry, outcome.result.target), -1))
    run.seconds = time.monotonic() - started
    return run


def one_by_one(ready: Iterable[Job]) -> Iterator[tuple[Job, Result]]:
    return ((job, isolation.run(job, psutil.virtual_memory().available)) for job in ready)


def _plan(registry: Registry, names: Sequence[str], limits: Limits) -> tuple[list[Job], list[Result], list[str]]:
    """Return the jobs, the results of entries that cannot run, and the names of the entries left out."""
    paths = [zoos.file_of(registry, name) for name in names] or list(zoos.files(registry).values())
    planned, settled, left_out, mistakes = [], [], [], []
    for path in dict.fromkeys(paths):
        try:
            entry = entries.read(path)
            if not entry.fields.verified and not names:
                left_out.append(entry.name)
                continue
            targets = jobs.targets_of(registry, entry)
        except WeightsChanged as error:
            settled.append(Result(path.stem, "", "failed", "weights-changed", str(error)))
            continue
        except PorterError as error:
            mistakes.append(could_not_run(path.stem, "", error))
            continue
        try:
            planned += [jobs.job_for(registry, entry, target, limits) for target in targets]
        except PorterError as error:
            hashed = entry.fields.sha256 or ""
            settled += [replace(could_not_run(entry.name, target, error), weights_sha256=hashed) for target in targets]
    return planned, mistakes + settled, left_out


def _hashes(job: Job) -> tuple[str, str]:
    return job.entry.fields.sha256 or "", hashlib.sha256(job.reference).hexdigest()


def _with_baseline(history: History, job: Job) -> Job:
    weights, reference = _hashes(job)
    past = history.before(job.entry.name, job.target, weights)
    return replace(job, baseline=trends.last_pass(past, reference, job.baseline))


def _record(run: ParityRun, history: History, result: Result, job: Job | None) -> None:
    past = history.before(result.entry, result.target, result.weights_sha256)
    history.add(result)
    run.outcomes.append(trends.assessed(result, past, job.baseline if job else None))
