"""The hunt: read both models for what the first batch left asleep, and list inputs that may wake it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from porter.declare.inputs.batch import Batch
from porter.proof.comparison import Comparison, Side
from porter.proof.hunt import budget as budgets
from porter.proof.hunt import images, lengths, timeline, values
from porter.proof.hunt.anatomy import Anatomy, Meaning, with_samples
from porter.proof.hunt.budget import Budget, Measured, size_of
from porter.proof.hunt.coverage import SOURCE, TARGET, Coverage, Sleeper
from porter.proof.hunt.lead import Lead
from porter.proof.hunt.lengths import FarLengths, Sequences
from porter.running.calling import CANNOT_RUN
from porter.running.survey import CACHE_PARAMETERS, Limit, Survey, Work
from porter.support.arrays import sample_count

# Of a larger batch, one sample is surveyed.
_MOST_SURVEYED = 1 << 16
# One more than the usual sizes of a batch, in which a model may process its samples.
_MANY_SAMPLES, _SAMPLES_FOR_EXPERTS = (33, 9), (257, 65, 17)
# A threshold that is further than this from its values is taken for a safeguard that real inputs do not reach.
_MOST_GAIN = 16
_MOST_DRIVEN = 4
# A larger number in a model's code is hardly the side of an image, and would make one too large to study.
_MOST_PIXELS = 512**2
# This many equal steps all go to the same experts, which shows any limit on an expert's load.
_MONOTONOUS = 257
_HARMLESS_GAIN = 0.5


class Hunt:
    """The proof takes its leads one by one, and tells each what came of it before it asks for the next."""

    def __init__(self, comparison: Comparison[Any, Any], target: Side[Any], batch: Batch, factor: float) -> None:
        """`factor` multiplies the usual budget."""
        self._comparison = comparison
        self._sides: Mapping[str, Side[Any]] = {SOURCE: comparison.oracle, TARGET: target}
        self._given = batch
        self._batch = comparison.with_samples_first(batch)
        self._count = sample_count(self._batch.inputs) or 1
        self._space = comparison.oracle.input_space()
        self._surveyed, self._surveys = self._first_surveys()
        self._anatomy = Anatomy(self._batch, list(self._surveys.values()))
        self._coverage = Coverage(self._surveys)
        self._budget = Budget.beside(self._works(self._batch), factor, keeps_values=comparison.keeps_values)
        self._sequences: list[Sequences] = []
        self._images: images.ImageSizes | None = None
        self._all_in_one: Lead | None = None
        self._tried: list[Lead] = []
        self._unaffordable: list[str] = []
        #: For each variant as the models take it, the batch that it was made as.
        self._made_as: dict[Batch, Batch] = {}
        self._unreached: list[tuple[Limit, int]] = []

    def _first_surveys(self) -> tuple[Batch, dict[str, Survey]]:
        if size_of(self._batch) > _MOST_SURVEYED and self._count > 1:
            first = with_samples(self._batch, [0])
            surveys = {role: self._survey(role, first) for role in self._sides}
            if all(survey is not None for survey in surveys.values()):
                return first, {role: survey or Survey() for role, survey in surveys.items()}
        return self._batch, {role: self._survey(role, self._batch) or Survey() for role in self._sides}

    def _survey(self, role: str, batch: Batch) -> Survey | None:
        try:
            fed = self._comparison.as_given(batch, self._given)
            return self._sides[role].survey(fed) if fed else None
        except CANNOT_RUN:
            return None

    @property
    def limits(self) -> dict[str, set[Limit]]:
        """The named limits of each model, by its role."""
        return {role: {limit for limit in survey.limits if limit.name} for role, survey in self._surveys.items()}

    def _works(self, batch: Batch) -> list[Work]:
        """Each model's work on a batch whose sequences are not much longer. One that cannot be seen does not count."""
        share = size_of(batch) / size_of(self._surveyed)
        seen = [budgets.scaled(survey.work, share) for survey in self._surveys.values() if survey.work]
        return seen or [_guessed_work(size_of(batch), 1)]

    def _usable(self, lead: Lead) -> Lead:
        """Keep the variants that the source is meant for, in the form in which the models take them."""
        # Declared shapes that the given inputs themselves do not have say nothing about other inputs.
        is_declared = self._space.holds(self._given)
        fed = {}
        for made in lead.variants:
            variant = self._comparison.as_given(made, self._given)
            if variant and (self._space.holds(variant) or not is_declared):
                fed[made] = variant
                self._made_as[variant] = made

        def as_fed(batches: Iterable[Batch]) -> list[Batch]:
            return [fed[batch] for batch in batches if batch in fed]

        lead.variants, lead.simpler = as_fed(lead.variants), as_fed(lead.simpler)
        lead.untrained, lead.too_large = as_fed(lead.untrained), as_fed(lead.too_large)
        lead.positions = {fed[batch]: count for batch, count in lead.positions.items() if batch in fed}
        lead.control = lead.control and self._comparison.as_given(lead.control, self._given)
        return lead

    def _paid_for(self, leads: Iterable[Lead]) -> Iterator[Lead]:
        for lead in map(self._usable, leads):
            affordable = [variant for variant in lead.variants if self._budget.affords(self._works(variant))]
            if affordable:
                self._budget.spend(self._works(affordable[0]))
                lead.variants = affordable
                yield lead
            elif lead.variants:
                self._unaffordable.append(lead.variants[0].case)

    @cached_property
    def first_leads(self) -> list[Lead]:
        """The leads that do not depend on what others show, so that a waiting target can run them ahead."""
        return list(self._paid_for(self._first_leads()))

    def _first_leads(self) -> Iterator[Lead]:
        batch, anatomy = self._batch, self._anatomy
        yield from values.other_calls(batch)
        if self._surveys[TARGET].has_cache:
            yield values.in_steps(batch)
        # The target's own inputs may have another scale and other axes.
        if batch.target_inputs is not None:
            return
        masked = values.with_attention_mask(anatomy, batch, self._surveys[SOURCE], self._surveys[TARGET])
        if not self._budget.is_cheap(self._works(batch)):
            self._all_in_one = values.all_in_one(anatomy, batch)
        if self._all_in_one:
            yield self._all_in_one
        else:
            with_mask = (Anatomy(masked, list(self._surveys.values())), masked) if masked else None
            yield from values.one_by_one(anatomy, batch, with_mask)
        yield from values.other_values(anatomy, batch)
        yield from values.special_ids(anatomy, batch, self._surveys[SOURCE], self._surveys[TARGET])
        seen = [survey.takes_images for survey in self._surveys.values() if survey.work]
        self._images = images.of(batch, self._space, takes_images=any(seen) if seen else None)
        of_images = self._images is not None or self._space.free_axes(batch) is not None
        for timelines in timeline.candidates(anatomy, batch, of_images=of_images):
            options = [Sequences(batch, line) for line in timelines]
            self._sequences += options
            longer = [variant for sequences in options for variant in sequences.longer()]
            # A row of features is no sequence, so its refusal is worth no word.
            is_guess = len(timelines) == 1 and not timelines[0].has_ids
            yield Lead(lengths.TOPIC, longer, is_guess=is_guess, is_telling=True)
        if self._images:
            yield from self._images.first_leads()

    def leads(self) -> Iterator[Lead]:
        yield from self._noted(self.first_leads)
        if self._batch.target_inputs is None:
            yield from self._noted(self._further_leads())

    def _noted(self, leads: Iterable[Lead]) -> Iterator[Lead]:
        for lead in leads:
            if lead.variants:
                self._tried.append(lead)
                yield lead

    def _further_leads(self) -> Iterator[Lead]:
        if self._all_in_one and not self._all_in_one.judged:
            yield from self._paid_for(values.one_by_one(self._anatomy, self._batch))
        yield from self._paid_for(self._comparison.leads(self._batch))
        before = self._coverage.one_sided() + self._coverage.sleepers(SOURCE)
        for lead in list(self._tried):
            if lead.is_telling and lead.judged and lead.topic != lengths.TOPIC:
                self._cover(self._made(lead))
        longer = [lead for lead in self._tried if lead.topic == lengths.TOPIC and lead.judged]
        growths = [(lead, self._cover(self._made(lead), always=self._may_go_far(self._made(lead)))) for lead in longer]
        yield from self._more_samples()
        yield from self._waking()
        for lead, surveys in growths:
            yield from self._other_lengths(self._made(lead), surveys, before)
        yield from self._larger_images()

    def _made(self, lead: Lead) -> Batch:
        assert lead.judged
        return self._made_as[lead.judged]

    def _may_go_far(self, longer: Batch) -> bool:
        """Whether any limit is within reach if the work grows in proportion. If not, its growth does not matter."""
        sequences = self._sequences_of(longer)
        estimate = partial(self._work_at, sequences.timeline.length, longer, sequences.lengths[longer], {})
        limits = lengths.limits_of(self._surveys, sequences.timeline.length)
        return bool(FarLengths(sequences, limits, estimate, self._budget, 1).affordable(sequences.lengths[longer]))

    def _sequences_of(self, batch: Batch) -> Sequences:
        return next(sequences for sequences in self._sequences if batch in sequences.lengths)

    def _cover(self, batch: Batch, *, always: bool = False) -> dict[str, Survey]:
        """Survey a batch that was judged, to see what it woke."""
        surveys = {}
        for role, first in self._surveys.items():
            is_wanted = first.work and (always or self._coverage.is_worth_a_survey(role))
            if is_wanted and (survey := self._survey(role, batch)):
                self._coverage.add(role, survey)
                surveys[role] = survey
        return surveys

    def _more_samples(self) -> Iterator[Lead]:
        if not sample_count(self._batch.inputs):
            return
        has_idle_experts = any(map(self._coverage.idle_experts, self._sides))
        may_try = self._budget.affords if has_idle_experts else self._budget.is_cheap
        for count in _SAMPLES_FOR_EXPERTS if has_idle_experts else _MANY_SAMPLES:
            # Half of what is left is kept for lengths.
            works = [budgets.scaled(work, 2 * count / self._count) for work in self._works(self._batch)]
            if count > self._count and may_try(works) and budgets.can_be_traced(works):
                lead = Lead("other batches", [values.other_samples(self._anatomy, self._batch, count)], is_guess=True)
                yield from self._paid_for([lead])
                if lead.judged:
                    self._cover(self._made(lead))
                return

    def _waking(self) -> Iterator[Lead]:
        """Make the values grow that a threshold of only one model sees."""
        for sleeper in self._coverage.one_sided()[:_MOST_DRIVEN]:
            for lead in self._leads_for(sleeper):
                # What it needs counts from the first batch, but a threshold that another input woke is done.
                if any(sleeper[:2] == other[:2] for other in self._coverage.one_sided()):
                    yield from self._paid_for([lead])
                    if lead.judged:
                        self._cover(self._made(lead))

    def _leads_for(self, sleeper: Sleeper) -> Iterator[Lead]:
        if (
            sleeper.reach.is_whole
            or sleeper.gain_needed > _MOST_GAIN
            or sleeper.threshold.bound == self._anatomy.ceiling
        ):
            return
        on_first_batch = sleeper._replace(reach=self._surveys[sleeper.role].thresholds[sleeper.threshold])
        gain = float(f"{2 * min(on_first_batch.gain_needed, _MOST_GAIN):.2g}")
        drives = list(self._comparison.drives(sleeper.role == SOURCE, sleeper.threshold.operation))
        for layer, drive in drives:
            case = f"the output of {layer} times {gain:g} in both models, which wakes the {sleeper.role}'s {sleeper}"
            driven = replace(self._batch, case=case, samples=(), drive=drive._replace(gain=gain))
            control = replace(driven, drive=drive._replace(gain=_HARMLESS_GAIN))
            yield Lead("amplified layers", [driven], is_guess=True, control=control)
        if not drives and self._anatomy.where(Meaning.SIGNAL):
            yield Lead("other magnitudes", [values.scaled(self._anatomy, self._batch, gain)], is_guess=True)

    def _other_lengths(self, longer: Batch, surveys: Mapping[str, Survey], before: Sequence[Sleeper]) -> Iterator[Lead]:
        """`longer` is the first longer batch that was judged, and `surveys` were made on it."""
        sequences = self._sequences_of(longer)
        given, reached = sequences.timeline.length, sequences.lengths[longer]
        takes_one = any(lead.judged and sample_count(self._made(lead).inputs) == 1 for lead in self._tried)
        count = 1 if takes_one else self._count
        yield from self._paid_for(sequences.nearby(self._space.min_length, count))
        limits = lengths.limits_of(self._surveys, given)
        after = self._coverage.one_sided() + self._coverage.sleepers(SOURCE)
        limits |= set(lengths.limits_behind(before, after, given, reached))
        estimate = partial(self._work_at, given, longer, reached, surveys)
        far = FarLengths(sequences, limits, estimate, self._budget, count)
        if any(survey.routings for survey in self._surveys.values()) and self._budget.is_cheap(estimate(_MONOTONOUS)):
            yield self._usable(sequences.monotonous(_MONOTONOUS, count))
        rejected = math.inf
        for lead in map(self._usable, far.leads(reached, self._surveys)):
            yield lead
            rejected = min([rejected, *(sequences.lengths[self._made_as[batch]] for batch in lead.rejected_by_source)])
            if lead.judged and (length := sequences.lengths[self._made(lead)]) > reached:
                reached = length
                yield from self._after_far(lead, estimate(length))
        self._unreached += far.unreached(reached, rejected)

    def _after_far(self, lead: Lead, works: Sequence[Work]) -> Iterator[Lead]:
        self._budget.spend(works)
        if self._budget.is_cheap(works):
            self._cover(self._made(lead))
        # A cache that is trimmed to a window can only go wrong past it.
        if all(survey.has_cache for survey in self._surveys.values()) and self._budget.affords(works):
            self._budget.spend(works)
            stepped = self._usable(values.in_steps(self._made(lead)))
            stepped.positions = dict.fromkeys(stepped.variants, max(lead.positions.values()))
            stepped.too_large = () if budgets.can_be_traced(works) else stepped.variants
            yield stepped

    def _work_at(
        self, given: int, longer: Batch, reached: int, surveys: Mapping[str, Survey], length: int
    ) -> list[Work]:
        """Each model's work for one sample of this length. `surveys` are those of the longer batch, if it has any."""
        counts = [sample_count(batch.inputs) or 1 for batch in (self._surveyed, longer)]
        # Other inputs, such as the sound that a decoder's tokens go with, do not grow.
        sizes = [size_of(batch) / count for batch, count in zip((self._surveyed, longer), counts, strict=True)]
        growth = 1 + (sizes[1] / sizes[0] - 1) * (length - given) / (reached - given)
        works = []
        for role, first in self._surveys.items():
            if not first.work:
                continue
            short = Measured(given, budgets.scaled(first.work, 1 / counts[0]))
            if second := surveys.get(role, Survey()).work:
                long = Measured(reached, budgets.scaled(second, 1 / counts[1]))
                works.append(budgets.extrapolated(short, long, length))
            else:
                works.append(budgets.in_proportion(short.work, growth))
        return works or [_guessed_work(int(sizes[0] * growth), length)]

    def _larger_images(self) -> Iterator[Lead]:
        """Go past the largest number in the models' code that may be a size, or else to twice the size."""
        if not self._images or not any(lead.judged and lead.topic == images.TOPIC for lead in self._tried):
            return
        side = min(self._images.sides)
        numbers = {limit.steps for survey in self._surveys.values() for limit in survey.limits}
        limits = [number for number in numbers if side < number and number ** len(self._images.sides) <= _MOST_PIXELS]
        for limit in [*sorted(limits, reverse=True), side]:
            growth = (limit // side + 1) ** len(self._images.sides)
            works = [budgets.scaled(work, growth / self._count) for work in self._works(self._batch)]
            # Attention over the pixels grows with the square of their number.
            if self._budget.is_cheap([work._replace(scores=work.scores * growth * 8) for work in works]):
                yield from self._paid_for([self._images.larger_than(limit)])
                return

    def exercised(self) -> str:
        """What the judged inputs exercised, in one line."""
        judged = [lead for lead in self._tried if lead.judged]
        topics = list(dict.fromkeys(lead.topic for lead in judged))
        steps = [sequences.lengths.get(self._made(lead)) for lead in judged for sequences in self._sequences]
        if known := [length for length in steps if length]:
            topics[topics.index(lengths.TOPIC)] = f"lengths up to {max(known):,}"
        if {"padding on the left", "padding on the right"} <= set(topics):
            topics.remove("padding on the left")
            topics[topics.index("padding on the right")] = "padding on both sides"
        return ", ".join(topics)

    def asleep(self) -> list[str]:
        for lead in self._tried:
            if lead.judged and isinstance(lead.judged.inputs, Mapping):
                self._coverage.used(*lead.judged.inputs)
            elif lead.judged and lead.topic.startswith("padding"):
                self._coverage.used("attention_mask")
            if lead.judged and lead.topic == "cached decoding":
                self._coverage.used(*CACHE_PARAMETERS)
        found = [f"no input was longer than {_described(*beyond)}" for beyond in self._first_unreached()]
        if values.is_padded_on_right(self._anatomy, self._batch):
            found.append("no input was padded on the left, since yours have no mask and are padded on the right")
        if self._unaffordable:
            found.append(f"the budget did not allow {'; '.join(self._unaffordable)}")
        return found + list(self._coverage.asleep())

    def _first_unreached(self) -> list[tuple[Limit, int]]:
        return list({limit.steps: (limit, factor) for limit, factor in reversed(self._unreached)}.values())[::-1][:2]

    def doubt(self) -> str | None:
        """Why the proof may have missed a difference that the models' settings point to."""
        disputed = lengths.disputed(self._surveys)
        for limit, factor in self._unreached:
            if limit in disputed:
                role = SOURCE if limit in self._surveys[SOURCE].limits else TARGET
                return f"only the {role} has a limit of {_described(limit, factor)}."
        return None


def _described(limit: Limit, factor: int) -> str:
    return f"{limit.steps:,} steps ({limit.name}); --budget {factor} would go past it"


def _guessed_work(size: int, length: int) -> Work:
    """For models whose operations cannot be seen: a small transformer's, which keeps lengths to about a thousand."""
    return Work(operations=100, values=1000 * size + 100 * min(length, size) ** 2, scores=100 * length**2)
