"""Leads that take a sequence past each limit that the models hold."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from porter.declare.inputs.batch import Batch
from porter.proof.hunt import budget as budgets
from porter.proof.hunt.anatomy import with_samples
from porter.proof.hunt.budget import Budget
from porter.proof.hunt.coverage import SOURCE, TARGET, Sleeper
from porter.proof.hunt.lead import Lead
from porter.proof.hunt.timeline import Timeline
from porter.running.survey import TABLE, Limit, Survey, Work
from porter.support.arrays import sample_count

TOPIC = "other lengths"
#: Gives each model's work for one sample of this many steps.
Estimate = Callable[[int], Sequence[Work]]

# Attention's memory grows with the square of the length, and its cost is not known before the first longer run.
_MOST_ADDED_STEPS = 256
# These are tried where they are cheap, since a model may hold a limit where porter cannot see it.
_USUAL_LIMITS = (Limit(128), Limit(512), Limit(1024))
_MOST_EXACT = 3
_TRAINED = re.compile(r"max_(\w+_)?position\w*|n_positions|n_ctx|(max_)?(context|seq(uence)?)_len\w*|" + TABLE + ".*")
_SHAPES_ATTENTION = re.compile(r".*(window|original_max_position|max_distance).*")


def _case(length: int, given: int) -> str:
    return f"a {'longer' if length > given else 'shorter'} input, of {length:,} step{'s' * (length != 1)}"


class Sequences:
    """The sequences on one timeline."""

    def __init__(self, batch: Batch, timeline: Timeline) -> None:
        self._batch = batch
        self._count = sample_count(batch.inputs) or 1
        self.timeline = timeline
        #: The length of each variant that it has made.
        self.lengths: dict[Batch, int] = {}

    def _resized(self, batch: Batch, length: int, remark: str = "") -> Batch:
        variant = self.timeline.resized(batch, _case(length, self.timeline.length) + remark, length)
        self.lengths[variant] = length
        return variant

    def longer(self) -> list[Batch]:
        """Two samples keep any padding. All of them follow, for a model whose batch has a fixed size."""
        length = self.timeline.length
        added = dict.fromkeys(min(steps, _MOST_ADDED_STEPS) for steps in (3 * length + 1, length, 1))
        batches = [with_samples(self._batch, [0, self._count - 1]), self._batch] if self._count > 2 else [self._batch]
        return [self._resized(batch, length + steps) for steps in added for batch in batches]

    def of_length(self, length: int, count: int = 1, remark: str = "") -> Batch:
        return self._resized(self.timeline.fullest(self._batch, count), length, remark)

    def monotonous(self, length: int, count: int) -> Lead:
        longer = self.timeline.resized(self.timeline.fullest(self._batch, count), "", length)
        variant = replace(self.timeline, length=length).monotonous(longer, f"{length} steps, most of them the same")
        return Lead("repeated steps", [variant], is_guess=True)

    def nearby(self, min_length: int, count: int) -> Iterator[Lead]:
        """The other parity, and short inputs, on which code may take another path."""
        length = self.timeline.length
        yield Lead(TOPIC, [self.of_length(length + 1, count)], is_guess=True)
        short = [steps for steps in dict.fromkeys(length // part for part in (8, 4, 2)) if steps >= min_length]
        yield Lead(TOPIC, [self.of_length(steps, count) for steps in short], is_guess=True)


def limits_of(surveys: Mapping[str, Survey], length: int) -> set[Limit]:
    """In steps of the input. A limit on attention may count larger steps, such as frames of sound."""
    limits = {limit for survey in surveys.values() for limit in survey.limits}
    positions = max(survey.positions for survey in surveys.values())
    stride = round(length / positions) if positions else 1
    if stride > 1:
        limits |= {limit._replace(steps=limit.steps * stride) for limit in limits if limit.name}
    return limits


def limits_behind(before: Iterable[Sleeper], after: Iterable[Sleeper], short: int, long: int) -> Iterator[Limit]:
    """Where a threshold's values grew with the length, find the length at which they would reach its bound."""
    earlier = {sleeper[:2]: sleeper for sleeper in before}
    for sleeper in after:
        first = earlier.get(sleeper[:2])
        if first is None or not sleeper.reach.is_whole:
            continue
        approach = first.distance - sleeper.distance
        if approach >= max(1, (first.reach.high - first.reach.low) / 5):
            steps = long + math.ceil(sleeper.distance * (long - short) / approach)
            yield Limit(steps, str(sleeper))
            # Buckets grow with the logarithm of the length.
            yield Limit(3 * steps)


def _past(limit: Limit) -> int:
    """One key more than a window of thousands would hardly move an output."""
    return limit.steps + max(4, limit.steps // 8) + 1


class FarLengths:
    """One run past the furthest limit passes all the others too, so the search starts there."""

    def __init__(
        self, sequences: Sequences, limits: set[Limit], estimate: Estimate, budget: Budget, count: int
    ) -> None:
        """`count` is the number of samples in a batch."""
        self._sequences = sequences
        self._limits = sorted(limit for limit in limits if limit.steps >= sequences.timeline.length)
        self._estimate = estimate
        self._budget = budget
        self._count = count

    def _works(self, length: int) -> list[Work]:
        return [budgets.scaled(work, self._count) for work in self._estimate(length)]

    def _is_affordable(self, limit: Limit, length: int) -> bool:
        return (self._budget.affords if limit.name else self._budget.is_cheap)(self._works(length))

    def affordable(self, reached: int) -> list[int]:
        """The lengths to try beyond the longest that has been judged, in ascending order."""
        # At its limit, a table is read to its last row.
        wanted = [(limit, steps) for limit in [*self._limits, *_USUAL_LIMITS] for steps in (_past(limit), limit.steps)]
        return sorted({steps for limit, steps in wanted if steps > reached and self._is_affordable(limit, steps)})

    def leads(self, reached: int, surveys: Mapping[str, Survey]) -> Iterator[Lead]:
        lengths = self.affordable(reached)
        far = self._lead(lengths[::-1], surveys)
        far.simpler = [variant for variant in far.variants[::-1] if self._is_past_a_limit(variant)]
        far.is_telling = bool(lengths) and self._budget.is_cheap(self._works(lengths[-1]))
        yield far
        # Code that switches at a limit may do so one step early or late.
        exact = list(dict.fromkeys(limit.steps for limit in self._limits if limit.name))[:_MOST_EXACT]
        for steps in (steps + added for steps in exact for added in (0, 1)):
            is_new = steps != self._sequences.timeline.length and steps not in self._judged(far)
            if is_new and self._budget.is_cheap(self._works(steps)):
                yield self._lead([steps], surveys)

    def _judged(self, lead: Lead) -> list[int]:
        return [self._sequences.lengths[lead.judged]] if lead.judged else []

    def _is_past_a_limit(self, variant: Batch) -> bool:
        return self._sequences.lengths[variant] in map(_past, [*self._limits, *_USUAL_LIMITS])

    def _lead(self, lengths: Sequence[int], surveys: Mapping[str, Survey]) -> Lead:
        trained = min(
            (limit.steps for limit in surveys[SOURCE].limits if _TRAINED.fullmatch(limit.name)), default=math.inf
        )
        remark = f", past the {trained:,} that the source is made for"
        made = {
            self._sequences.of_length(length, self._count, remark * (length > trained)): length for length in lengths
        }
        is_seen = any(survey.work for survey in surveys.values())
        share = max(survey.positions for survey in surveys.values()) / self._sequences.timeline.length if is_seen else 1
        return Lead(
            TOPIC,
            list(made),
            is_guess=True,
            untrained=[batch for batch, length in made.items() if length > trained],
            positions={batch: int(length * min(share, 1)) for batch, length in made.items()},
            too_large=[batch for batch, length in made.items() if not budgets.can_be_traced(self._works(length))],
        )

    def unreached(self, reached: int, rejected: float) -> list[tuple[Limit, int]]:
        """The named limits that the budget kept out of reach, each with the factor that would pay for it."""
        # Nothing lies past the end of a table.
        ends = [limit.steps for limit in self._limits if limit.name.startswith(TABLE) and limit.steps > reached - 1]
        beyond = [
            limit for limit in self._limits if limit.name and reached <= limit.steps <= min(ends, default=math.inf)
        ]
        needs = [(limit, self._budget.factor_needed(self._works(_past(limit)))) for limit in beyond]
        return [
            (limit, math.ceil(factor))
            for limit, factor in needs
            if factor > self._budget.factor and _past(limit) < rejected
        ]


def disputed(surveys: Mapping[str, Survey]) -> set[Limit]:
    """The limits on attention that the two models' settings give differently."""
    theirs, ours = (
        {limit for limit in surveys[role].limits if _SHAPES_ATTENTION.fullmatch(limit.name)}
        for role in (SOURCE, TARGET)
    )
    names = [{limit.name for limit in surveys[role].limits if limit.name} for role in (SOURCE, TARGET)]
    have_like_settings = bool(names[0] & names[1]) or bool(theirs and ours)
    shared = {limit.steps for limit in theirs} & {limit.steps for limit in ours}
    return {limit for limit in theirs | ours if limit.steps not in shared} if have_like_settings else set()
