"""The source itself as the oracle of a port. It runs only for the batches that the cache lacks."""

import collections
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property

from porter.declare.inputs.batch import Batch
from porter.declare.inputs.space import InputSpace
from porter.declare.layers import Settings
from porter.jobs.port import activation_cache, file_model
from porter.jobs.port.activation_cache import Cache, Computed
from porter.jobs.port.file_model import ModelCheck
from porter.jobs.port.source import Source
from porter.proof.comparison import Batches, Look, Witness
from porter.proof.declared import FlavourOracle, Observations
from porter.proof.hosted import Hosted, Values, Variant
from porter.proof.observation import Observation
from porter.running.calling import RunFailed
from porter.running.imported import ImportedCode
from porter.running.worker import Pending
from porter.support.errors import ModelFailed, WorkerError

# A data set would only push everything else out of the cache.
_CACHED_BATCHES = {Look.INSIDE: 4, Look.OUTPUTS: 40}
_USUAL_BITS = 32
_FROM_CACHE = "The source's activations came from the cache; PORTER_CACHE_GIB=0 runs it again."


class LiveSource(FlavourOracle):
    def __init__(self, source: Source, batches: Batches, stack: ExitStack, *, cached: bool = False) -> None:
        self.model = source.model
        self.source = source
        self.notes: list[str] = []
        self._batches = batches
        self._stack = stack
        self._taps = dict(source.model.taps())
        self._hosted: Hosted | None = None
        self._is_filled = False
        self._check: ModelCheck | None = None
        #: The size of float to which the model should be widened, or 0.
        self._bits = 0
        self._started = collections.Counter[Look]()
        cached = cached and source.is_cacheable and activation_cache.size_limit() > 0
        self._cache = Cache(source) if cached else None
        self._writer = stack.enter_context(ThreadPoolExecutor(1))
        self._first_hit = self._cache.get(next(batches()), Look.INSIDE) if self._cache else None
        if self._first_hit:
            self._check, self._input_shapes = self._first_hit.check, self._first_hit.input_shapes
            self._take_on(self._check)
        else:
            self._start_worker()  # now, so that its framework starts beside the target's

    def batches(self) -> Iterator[Batch]:
        return self._batches()

    @property
    def probes(self) -> set[str]:
        return set(self._taps)

    @property
    def is_starting(self) -> bool:
        return self._check is None

    def _start_worker(self) -> Hosted:
        if self._hosted is None:
            self._hosted = self._stack.enter_context(Hosted(self.model, watches_imports=self._cache is not None))
        return self._hosted

    def _filled(self) -> Hosted:
        hosted = self._start_worker()
        if not self._is_filled:
            self.source.fill(hosted)
            self._taps = dict(hosted.taps)
            self._is_filled = True
        return hosted

    def _running(self) -> Hosted:
        """A source that starts late and fails to do so must not be taken for one that rejects a derived input."""
        if not self._is_filled:
            try:
                self._filled().runner.places()
            except ModelFailed as error:
                raise WorkerError(str(error)) from None
        return self._filled()

    def start_building(self) -> None:
        """Hand the weights over early, so that the model is built while other work goes on."""
        if self.is_starting:
            self._filled()

    def get_ready(self) -> None:
        if self._check is None:
            self._check = file_model.check(self._filled(), self.source)
            self._take_on(self._check)

    def _take_on(self, check: ModelCheck) -> None:
        self.notes += check.notes
        self.description = check.description

    @cached_property
    def _input_shapes(self) -> list[tuple[int | None, ...]]:
        return self._filled().runner.input_shapes()

    def input_space(self) -> InputSpace:
        if space := self.model.input_kind.space(self.model):
            return space
        return InputSpace([self.model.canonical_shape(shape) for shape in self._input_shapes])

    def longest_sum(self, batch: Batch) -> int:
        if not self.model.conventions.sums_in_order:
            return 1
        hosted = self._running()
        return hosted.runner.longest_sum(hosted.fed(batch))

    def kernel_rounding(self, batch: Batch) -> float | None:
        return self._running().kernel_rounding(batch) if self.model.conventions.rounds_inside else None

    def variant(self, settings: Settings) -> Variant:
        """The source with some other settings, as the plugin builds it."""
        return Variant(self._running(), settings)

    @contextmanager
    def widened(self, bits: int) -> Iterator[Pending[bool]]:
        before, self._bits = self._bits, bits
        try:
            yield self._is_widened
        finally:
            self._bits = before

    def _is_widened(self) -> bool:
        # A model whose answers all came from the cache is not started just to ask.
        if not self._is_filled and self._bits == _USUAL_BITS:
            return False
        with self._running().widened(self._bits) as is_changed:
            return is_changed()

    def start(self, batch: Batch, look: Look) -> Pending[Observations]:
        self._started[look] += 1
        may_cache = self._started[look] <= _CACHED_BATCHES[look] and self._bits == _USUAL_BITS
        cache = self._cache if may_cache else None
        if hit := self._look_up(cache, batch, look):
            if _FROM_CACHE not in self.notes:
                self.notes.append(_FROM_CACHE)
            if not hit.values:
                raise RunFailed(f"{self.model} does not run on {batch.case}")
            return lambda: self._observed(hit.values)
        hosted = self._running()
        with hosted.widened(self._bits):
            run = hosted.start(batch, look)

        def keep(values: Values) -> None:
            if cache and self._check and self._code:
                self._writer.submit(
                    cache.put, batch, look, Computed(values, self._check, self._input_shapes), self._code
                )

        def observations() -> Observations:
            try:
                values = run()
            except ModelFailed:
                # A derived input that the source rejects would otherwise start it for every proof.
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
