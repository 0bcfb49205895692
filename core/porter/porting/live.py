"""The source itself as the judge of a port. It runs only for the batches that the cache lacks."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property

from porter.parity.reference import Observation
from porter.porting import activations
from porter.porting.activations import Cache, Computed
from porter.porting.batches import Batch
from porter.porting.sides import Side, Values
from porter.porting.source import Source
from porter.running.imported import Code

# A data set would only push everything else out of the cache.
_CACHED_BATCHES = 4
_FROM_CACHE = "The source's activations came from the cache; PORTER_CACHE_GIB=0 runs it again."


class Live:
    def __init__(self, source: Source, batches: Iterator[Batch], stack: ExitStack, *, cached: bool = False) -> None:
        self.model, self.source, self._stack = source.model, source, stack
        self.notes: list[str] = []
        self._taps = source.model.taps()
        self._started = 0
        cached = cached and source.model.flavour.runner != "onnx" and activations.size_limit() > 0
        self._cache = Cache(source) if cached else None
        self._writer = stack.enter_context(ThreadPoolExecutor(1))
        first = next(batches)
        self.batches: Iterator[Batch] = itertools.chain([first], batches)
        self._first = self._cache.get(first) if self._cache else None
        if self._first is None:
            self._side  # noqa: B018 - its framework starts now, beside the target's

    @property
    def probes(self) -> set[str]:
        return set(self._taps)

    @cached_property
    def _side(self) -> Side:
        return self._stack.enter_context(Side(self.model, witnessed=bool(self._cache)))

    @cached_property
    def _filled(self) -> Side:
        self._side.fill(self.source)
        self._taps = self._side.taps
        return self._side

    @cached_property
    def _config_notes(self) -> list[str]:
        return self._first.notes if self._first else self._filled.check_config(self.source)

    def fill(self) -> None:
        """Hand the weights over early, so that the model is built while the port is written."""
        if self._first is None:
            self._filled  # noqa: B018

    def check_config(self) -> None:
        self.notes += self._config_notes

    def start(self, batch: Batch) -> Callable[[], list[Observation]]:
        self._started += 1
        cache = self._cache if self._started <= _CACHED_BATCHES else None
        notes = self._config_notes if cache else []
        found = self._first if self._started == 1 else cache and cache.get(batch)
        self._first = None
        if found:
            self.notes += [_FROM_CACHE] * (_FROM_CACHE not in self.notes)
            return lambda: self._observed(found.values)
        answer = self._filled.start(batch, self._filled.taps)

        def observations() -> list[Observation]:
            values = answer()
            if cache and self._code:
                self._writer.submit(cache.put, batch, Computed(values, notes), self._code)
            return self._observed(values)

        return observations

    @cached_property
    def _code(self) -> Code | None:
        return Code.of(self._side.worker.call("testimony"))

    def _observed(self, values: Values) -> list[Observation]:
        return [Observation(probe, next(iter(tap.keys)), values.get(probe)) for probe, tap in self._taps.items()]
