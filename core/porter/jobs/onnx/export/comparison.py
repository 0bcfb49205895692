"""Compare a model with its exported file, on the sizes at which the exporter's assumptions fail too."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from porter.declare.inputs.batch import Batch, CallOrder
from porter.declare.inputs.space import InputSpace
from porter.jobs.onnx.export.axes import Resizer, in_words
from porter.proof.comparison import Batches, Look
from porter.proof.contract import OutputPlace
from porter.proof.hunt import values
from porter.proof.hunt.lead import Lead
from porter.proof.traced import KnownLayout, TracedComparison, TracedSource
from porter.running.exporting import BATCH, LENGTH, PAST, AxisSizes, Guard, WrittenGraph
from porter.running.runner import Runner
from porter.running.trace import Trace
from porter.support.arrays import listed
from porter.verdict.report import Report
from porter.verdict.standard import Standard

_TOPIC = "free axes"
# Sizes up to this many times the usual one are tried whatever the budget.
_NEAR = 4
# A longer axis is never tried, since the memory of attention grows with its square.
_LONGEST_TRIED = 8200
# No real sample has more values.
_MOST_VALUES = 1 << 27
_MOST_VARIANTS = 3


class Untried(NamedTuple):
    """Sizes that the model takes, at which a guard does not hold, and which the budget did not allow."""

    guard: Guard
    sizes: AxisSizes


class _ExportedLayout(KnownLayout):
    """The file gives the model's outputs in their order, and moves no axis."""

    def places(self, source: Trace) -> dict[str, OutputPlace]:
        ranks = {name: call.outputs[0].ndim for name, call in source.outputs.items()}
        return {name: OutputPlace(place, tuple(range(rank))) for place, (name, rank) in enumerate(ranks.items())}


class _Watched(TracedSource):
    """It keeps the batch of its latest run, which is the one to study if the file then fails to run."""

    latest_batch: Batch | None = None

    def run(self, batch: Batch, look: Look) -> Trace:
        self.latest_batch = batch
        return super().run(batch, look)


def _space(graph: WrittenGraph) -> InputSpace:
    shapes = [shape for name, shape in graph.inputs.items() if not name.startswith(PAST)]
    return InputSpace([tuple(size if isinstance(size, int) else None for size in shape) for shape in shapes])


class FileComparison(TracedComparison):
    """A model against the file that was exported from it."""

    oracle: _Watched

    def __init__(self, model: Runner, file: Runner, graph: WrittenGraph, batches: Batches, standard: Standard) -> None:
        space = _space(graph)
        layout = _ExportedLayout([tuple(range(len(shape))) for shape in space.shapes], ())
        if space.shapes[0][:1] not in ((), (None,)):
            space = replace(space, batch_size=space.shapes[0][0])
        super().__init__(_Watched(model, batches, space), file, standard, layout=layout)
        self._graph = graph

    def described(self, report: Report) -> Report:
        return super().described(replace(report, notes=[*self._graph.notes, *report.notes]))


class AxesComparison(FileComparison):
    """It also tries each free axis at other sizes."""

    def __init__(
        self, model: Runner, file: Runner, graph: WrittenGraph, batches: Batches, standard: Standard, resizer: Resizer
    ) -> None:
        super().__init__(model, file, graph, batches, standard)
        self._resizer = resizer
        self._usual = resizer.usual_sizes
        self._by_axis: dict[str, list[Lead]] = {name: [] for name in self._usual}
        self._breaches = [(guard, sizes) for guard in graph.guards for sizes in self._breaking(guard)]
        self._tried_far: set[Guard] = set()
        #: The far sizes that the model refused to run on.
        self._rejected: list[AxisSizes] = []

    def _breaking(self, guard: Guard) -> Iterator[Sequence[AxisSizes]]:
        """For each way of resizing the guard's axes, the nearest sizes at which it does not hold."""
        if not guard.holds(self._usual):
            return  # the given inputs have tried that
        for names in dict.fromkeys([*((name,) for name in sorted(guard.axes)), tuple(sorted(guard.axes))]):
            usual = self._usual[names[0]]
            candidates = self._candidates(usual, guard.numbers)
            larger = [size for size in candidates if size > usual]
            smaller = [size for size in candidates if size < usual]
            for sizes in (larger, smaller[::-1]):
                options = (dict.fromkeys(names, size) for size in sizes)
                broken = [
                    option for option in options if self._is_real(option) and not guard.holds(self._usual | option)
                ]
                if broken:
                    yield broken
                # One step past a window or a threshold may hardly move an output.
                beyond = [option for option in broken if option[names[0]] > 1.5 * broken[0][names[0]]]
                if beyond and guard.is_structural:
                    yield beyond

    @staticmethod
    def _candidates(usual: int, numbers: Iterable[int]) -> list[int]:
        nearby = [usual + step for step in (-8, -4, -2, -1, 1, 2, 3, 4, 8, 16, 32)]
        multiples = [int(usual * factor) for factor in (1 / 8, 1 / 4, 1 / 2, 2, 3, 4)]
        at_numbers = [size for number in numbers for size in (number - 1, number, number + 1, 2 * number)]
        # A model that takes only multiples of some number needs round sizes.
        rounded = [size + -size % usual for size in at_numbers]
        powers = [base * 2**power for base in (1, usual) for power in range(21)]
        return sorted({size for size in [*nearby, *multiples, *at_numbers, *rounded, *powers, 3] if size > 0})

    def _is_real(self, sizes: AxisSizes) -> bool:
        growth = math.prod(size / self._usual[name] for name, size in sizes.items())
        sample = max(array[:1].size for array in listed(self._resizer.given.inputs) if array.ndim)
        return growth * sample <= _MOST_VALUES

    def _few(self, options: Sequence[AxisSizes]) -> list[AxisSizes]:
        """The first options, and a whole multiple of the usual sizes for a model that takes no others."""
        first = list(options[:_MOST_VARIANTS])
        whole = [sizes for sizes in options if all(size % self._usual[name] == 0 for name, size in sizes.items())]
        return first + [sizes for sizes in whole[:1] if sizes not in first]

    def _is_near(self, sizes: AxisSizes) -> bool:
        return math.prod(size / self._usual[name] for name, size in sizes.items()) <= _NEAR

    def _lead(self, options: Sequence[AxisSizes]) -> Lead:
        """The first of the options that the model takes is judged, and the file must take that too."""
        return Lead(_TOPIC, list(map(self._resizer.with_sizes, options)), is_guess=True, is_required=True)

    def _near_options(self) -> Iterator[Sequence[AxisSizes]]:
        for name, usual in self._usual.items():
            smaller = (usual // 8, usual // 4, usual // 2)
            smaller_first = (1, *smaller) if name in (BATCH, LENGTH) else smaller
            for sizes in ((usual + 1, 2 * usual, self._resizer.axes[name].other_size), smaller_first):
                yield [{name: size} for size in dict.fromkeys(sizes) if size not in (0, usual)]
        for _, options in self._breaches:
            yield self._few(list(filter(self._is_near, options)))

    def required_leads(self, batch: Batch) -> Iterator[Lead]:
        if self._graph.has_cache:
            yield replace(values.in_steps(batch), is_required=True)
        judged: list[AxisSizes] = []
        refused: list[AxisSizes] = []
        for every in self._near_options():
            options = [sizes for sizes in every if sizes not in refused]
            if not options or options[0] in judged:
                continue
            lead = self._lead(options)
            yield lead
            for sizes, variant in zip(options, lead.variants, strict=True):
                if variant in lead.rejected_by_source:
                    refused.append(sizes)
                elif variant is lead.judged:
                    judged.append(sizes)
                    for name in sizes:
                        self._by_axis[name].append(lead)

    @cached_property
    def _has_attention(self) -> bool:
        """A long input's positions then round in proportion to their number."""
        return self.oracle.survey(self._resizer.with_sizes({})).positions > 0

    def leads(self, batch: Batch) -> Iterator[Lead]:
        yield from super().leads(batch)
        tried: dict[str, Lead] = {}
        for guard, options in self._breaches:
            far = [sizes for sizes in self._few(options) if max(sizes.values()) <= _LONGEST_TRIED]
            if self._is_near(options[0]) or not far:
                continue
            if str(far) not in tried:
                lead = tried[str(far)] = self._lead(far)
                lead.variants = list(map(self.with_samples_first, lead.variants))
                if LENGTH in far[0] and self._has_attention:
                    lead.positions = dict.fromkeys(lead.variants, far[0][LENGTH])
                yield lead
                if self._graph.has_cache and lead.judged:
                    yield Lead(_TOPIC, [replace(lead.judged, order=CallOrder.STEPPED)], is_required=True)
            if tried[str(far)].judged:
                self._tried_far.add(guard)
            rejected = {batch.case for batch in tried[str(far)].rejected_by_source}
            self._rejected += [sizes for sizes in far if in_words(sizes) in rejected]

    def unproven_axes(self) -> list[str]:
        """The axes that could not be judged at any other size."""
        return [name for name, leads in self._by_axis.items() if not leads]

    def untried(self) -> Iterator[Untried]:
        settled = self._tried_far | {guard for guard, options in self._breaches if self._is_near(options[0])}
        for guard, options in self._breaches:
            for sizes in self._few(options):
                if guard in settled or sizes in self._rejected:
                    continue
                if self.oracle.runner.could_take(self._resizer.with_sizes(sizes).inputs):
                    settled.add(guard)
                    yield Untried(guard, sizes)

    def described(self, report: Report) -> Report:
        report = super().described(report)
        if not report.passed or _TOPIC in report.exercised or not any(self._by_axis.values()):
            return report
        return replace(report, exercised=", ".join(filter(None, [_TOPIC, report.exercised])))
