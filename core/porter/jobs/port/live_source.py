"""The source itself as the judge of a port. It runs only for the batches that the cache lacks."""

import collections
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property

from porter.declare.inputs.batch import Batch
from porter.frameworks.framework import framework_of
from porter.jobs.port import activation_cache, hosting
from porter.jobs.port.activation_cache import Cache, Computed
from porter.jobs.port.file_model import REBUILD, ModelCheck
from porter.jobs.port.source import Source
from porter.proof.declared import Observations
from porter.proof.hosted import Hosted, Values
from porter.proof.reference import Observation
from porter.proof.sides import Look, Witness
from porter.running.imported import ImportedCode
from porter.running.runner import RunFailed
from porter.running.worker import Pending
from porter.support.errors import ModelFailed, WorkerError

# A data set would only push everything else out of the cache.
_CACHED_BATCHES = {Look.INSIDE: 4, Look.OUTPUTS: 24}
_FROM_CACHE = "The source's activations came from the cache; PORTER_CACHE_GIB=0 runs it again."


class Live:
    is_live = True

    def __init__(self, source: Source, batches: Iterator[Batch], stack: ExitStack, *, cached: bool = False) -> None:
        self.model = source.model
        self.source = source
        self.notes: list[str] = []
        is_file = framework_of(source.model.flavour).is_file
        self.basis = "the file itself" if is_file else REBUILD
        self._stack = stack
        self._taps = source.model.taps()
        self._hosted: Hosted | None = None
        self._is_filled = False
        self._started = collections.Counter[Look]()
        cached = cached and not is_file and activation_cache.size_limit() > 0
        self._cache = Cache(source) if cached else None
        self._writer = stack.enter_context(ThreadPoolExecutor(1))
        first = next(batches)
        self.batches: Iterator[Batch] = itertools.chain([first], batches)
        self._first_hit = self._cache.get(first, Look.INSIDE) if self._cache else None
        self._finding = self._first_hit.finding if self._first_hit else ModelCheck()
        if self._first_hit is None:
            self._start_worker()  # now, so that its framework starts beside the target's

    @property
    def probes(self) -> set[str]:
        return set(self._taps)

    @property
    def is_starting(self) -> bool:
        return self._hosted is not None

    def _start_worker(self) -> Hosted:
        if self._hosted is None:
            self._hosted = self._stack.enter_context(Hosted(self.model, witnessed=self._cache is not None))
        return self._hosted

    def _filled(self) -> Hosted:
        hosted = self._start_worker()
        if not self._is_filled:
            hosting.fill(hosted, self.source)
            self._taps = hosted.taps
            self._is_filled = True
        return hosted

    def _running(self) -> Hosted:
        """A source that starts late and fails to must not pass for one that refuses a derived input."""
        if not self._is_filled:
            try:
                self._filled().runner.places()
            except ModelFailed as error:
                raise WorkerError(str(error)) from None
        return self._filled()

    def fill(self) -> None:
        """Hand the weights over early, so that the model is built while the port is written."""
        if self._first_hit is None:
            self._filled()

    def check_structure(self) -> None:
        if self._first_hit is None:
            self._finding = hosting.check_structure(self._filled(), self.source)
        self.notes += self._finding.notes
        if self._finding.basis != REBUILD:
            self.basis = self._finding.basis

    def start(self, batch: Batch, look: Look) -> Pending[Observations]:
        self._started[look] += 1
        cache = self._cache if self._started[look] <= _CACHED_BATCHES[look] else None
        if hit := self._look_up(cache, batch, look):
            if _FROM_CACHE not in self.notes:
                self.notes.append(_FROM_CACHE)
            if not hit.values:
                raise RunFailed(f"{self.model} does not run on {batch.case}")
            return lambda: self._observed(hit.values)
        run = self._running().start(batch, look)

        def keep(values: Values) -> None:
            if cache and self._code:
                self._writer.submit(cache.put, batch, look, Computed(values, self._finding), self._code)

        def observations() -> Observations:
            try:
                values = run()
            except ModelFailed:
                # A derived input that the source refuses would otherwise start it for every proof.
                if look is Look.OUTPUTS:
                    keep({})
                raise
            keep(values)
            return self._observed(values)

        return observations

    def _look_up(self, cache: Cache | None, batch: Batch, look: Look) -> Computed | None:
        if self._started.total() == 1:
            hit, self._first_hit = self._first_hit, None
            return hit
        return cache.get(batch, look) if cache else None

    @cached_property
    def _code(self) -> ImportedCode | None:
        return ImportedCode.of(self._filled().testimony())

    def _observed(self, values: Values) -> Observations:
        return [Observation(probe, next(iter(tap.keys)), values.get(probe)) for probe, tap in self._taps.items()]

    def witness(self, batch: Batch) -> Witness | None:
        if not self.model.conventions.shows_layers:
            return None
        hosted = self._filled()
        return Witness(hosted.runner, hosted.fed(batch))
