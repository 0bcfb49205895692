"""Keep count of what the inputs have exercised in both models, and say what stayed asleep."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from porter.running.survey import Operation, Reach, Routing, Survey, Threshold
from porter.support.errors import some

SOURCE, TARGET = "source", "target"


class Sleeper(NamedTuple):
    """A threshold whose values have all been on one side of its bound."""

    role: str
    threshold: Threshold
    reach: Reach

    @property
    def distance(self) -> float:
        return max(self.threshold.bound - self.reach.high, self.reach.low - self.threshold.bound)

    @property
    def gain_needed(self) -> float:
        """By how much its values must grow to reach the bound. Infinite if growing takes them away from it."""
        bound = self.threshold.bound
        nearest = self.reach.high if bound > 0 else self.reach.low
        return bound / nearest if nearest and bound / nearest >= 1 else math.inf

    def __str__(self) -> str:
        return f"{self.threshold.operation} (bound {self.threshold.bound:g})"


class Coverage:
    def __init__(self, surveys: Mapping[str, Survey]) -> None:
        """`surveys` are by role, and were made on the same batch."""
        self._reaches = {role: dict(survey.thresholds) for role, survey in surveys.items()}
        self._routings = {role: dict(survey.routings) for role, survey in surveys.items()}
        self._idle_methods = set(surveys[TARGET].idle_methods)
        self._idle_parameters = [name for name, is_left_out in surveys[TARGET].parameters.items() if is_left_out]
        self._shared = {
            (role, threshold)
            for role, other in ((SOURCE, TARGET), (TARGET, SOURCE))
            for _, threshold, reach in self.sleepers(role)
            if _has_like(threshold, reach, surveys[other].thresholds)
        }

    def add(self, role: str, survey: Survey) -> None:
        reaches, routings = self._reaches[role], self._routings[role]
        for threshold in reaches.keys() & survey.thresholds.keys():
            reaches[threshold] = reaches[threshold].joined(survey.thresholds[threshold])
        for operation in routings.keys() & survey.routings.keys():
            count, chosen = routings[operation]
            routings[operation] = Routing(count, chosen | survey.routings[operation].chosen)
        if role == TARGET:
            self._idle_methods &= survey.idle_methods

    def used(self, *parameters: str) -> None:
        self._idle_parameters = [name for name in self._idle_parameters if name not in parameters]

    def sleepers(self, role: str) -> list[Sleeper]:
        reaches = self._reaches[role].items()
        return [Sleeper(role, threshold, reach) for threshold, reach in reaches if not reach.crosses(threshold.bound)]

    def one_sided(self) -> list[Sleeper]:
        """The sleepers that the other model shows no sign of, the nearest to waking first."""
        every = [*self.sleepers(SOURCE), *self.sleepers(TARGET)]
        return sorted((sleeper for sleeper in every if sleeper[:2] not in self._shared), key=lambda s: s.gain_needed)

    def idle_experts(self, role: str) -> dict[Operation, list[int]]:
        routings = self._routings[role].items()
        idle = {operation: sorted(set(range(count)) - chosen) for operation, (count, chosen) in routings}
        return {operation: experts for operation, experts in idle.items() if experts}

    def is_worth_a_survey(self, role: str) -> bool:
        return bool(self.sleepers(role) or self.idle_experts(role))

    def asleep(self) -> Iterator[str]:
        for role in (SOURCE, TARGET):
            if own := _folded([sleeper for sleeper in self.one_sided() if sleeper.role == role]):
                yield f"no value crossed the {role}'s {some(own, 3)}"
        if shared := _folded([sleeper for sleeper in self.sleepers(TARGET) if sleeper[:2] in self._shared]):
            yield f"no value crossed {some(shared, 2)}, which both models have"
        if idle := self.idle_experts(SOURCE) or self.idle_experts(TARGET):
            operation, experts = next(iter(idle.items()))
            others = f", nor some in {len(idle) - 1} more places" if len(idle) > 1 else ""
            yield f"{operation} never chose {some([str(expert) for expert in experts])}{others}"
        if self._idle_parameters:
            yield f"the target never got the arguments {some(self._idle_parameters, 6)}"
        if self._idle_methods:
            yield f"the target never ran {some(sorted(self._idle_methods))}"


def _has_like(threshold: Threshold, reach: Reach, others: Mapping[Threshold, Reach]) -> bool:
    """Whether one of the others has the same bound, and comes as near to it."""
    nearest = 1 if threshold.bound >= reach.high else 0
    alike = (seen for other, seen in others.items() if math.isclose(other.bound, threshold.bound, rel_tol=1e-5))
    return any(math.isclose(seen[nearest], reach[nearest], rel_tol=1e-2, abs_tol=1e-12) for seen in alike)


def _folded(sleepers: list[Sleeper]) -> list[str]:
    """One line of code is one entry, in however many blocks it runs."""
    return list(dict.fromkeys(map(str, sleepers)))
