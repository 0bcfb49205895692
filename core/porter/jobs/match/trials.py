"""Settle open choices by trying their options in the target.

One choice is searched with partial runs. Its answer is then checked on all similar choices in one full run.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from porter.jobs.match.folds import norm_after
from porter.jobs.match.open_choices import OpenChoice, Option
from porter.jobs.match.placement import Pairs, place
from porter.jobs.match.roles import role_of
from porter.jobs.match.unit import WeightUnit
from porter.proof import views
from porter.running import recorder
from porter.running.runner import Runner
from porter.running.trace import Call
from porter.support import progress
from porter.support.arrays import Inputs

_MOST_TRIALS = 600
# If no option agrees, as in a faulty port, the best is chosen only if its error is below this share of the others'.
_CLEARLY = 0.5


class _Answer(NamedTuple):
    option: Option
    agrees: bool
    #: Whether no other pairing did as well.
    is_clear: bool


class Trials:
    """Tries pairings by overwriting the target's weights. The caller must restore them."""

    def __init__(self, runner: Runner, inputs: Inputs, tolerance: float, consumers: Mapping[Call, list[Call]]) -> None:
        """`consumers` holds the calls of both models."""
        self._consumers = consumers
        self._runner = runner
        self._inputs = inputs
        self._tolerance = tolerance
        self._pairs: dict[WeightUnit, WeightUnit] = {}

    def load(self, pairs: Pairs) -> None:
        self._pairs = dict(pairs)
        self._runner.assign(place(pairs).weights)

    def settle(self, choices: Sequence[OpenChoice]) -> Pairs:
        """Settle the choices in execution order, and return the pairs that are certain. Call `load` first."""
        certain: dict[WeightUnit, WeightUnit] = {}
        likeness = {choice: choice.likeness() for choice in choices}
        answers: dict[OpenChoice, _Answer] = {}
        errors: Callable[[OpenChoice], float] | None = None
        for number, choice in enumerate(choices):
            answer = answers.get(choice)
            if answer and answer.agrees:
                errors = errors or self._run(None)
                answer = answer if errors(choice) <= self._tolerance else None
            if answer is None:
                progress.say("Telling look-alike layers apart", choice.units[0].name)
                answer, errors = self._search(choice, answers.get(choice)), None
                for other in choices[number:]:
                    if likeness[other] == likeness[choice]:
                        answers[other] = answer
                        self._load_option(other, answer.option)
            if answer.is_clear:
                certain |= choice.apply(answer.option)
        return certain

    def _load_option(self, choice: OpenChoice, option: Option) -> None:
        pairs = choice.apply(option)
        self._pairs |= pairs
        # A bias may be folded into the norm that follows.
        norms = [norm for unit in pairs if (norm := norm_after(unit)) and norm in self._pairs]
        self._runner.assign(place(pairs | {norm: self._pairs[norm] for norm in norms}).weights)

    def _run(self, until: Call | None) -> Callable[[OpenChoice], float]:
        """Run the target as far as `until`. Return a function that gives the error at a choice's meeting point."""
        first: dict[tuple[str, ...], Call] = {}
        for call in recorder.calls_until(until, lambda: self._runner.trace(self._inputs)):
            first.setdefault(call.identity, call)

        def error(choice: OpenChoice) -> float:
            ours = first.get(choice.end.call.identity)
            return min((_error(unit.call, ours) for unit in choice.source_ends if ours), default=math.inf)

        return error

    def _try(self, choice: OpenChoice, option: Option) -> float:
        self._load_option(choice, option)
        return self._run(choice.end.call)(choice)

    def _search(self, choice: OpenChoice, carried: _Answer | None) -> _Answer:
        plain = choice.plain_options()[:_MOST_TRIALS]
        errors = {option: self._try(choice, option) for option in plain}
        for option in itertools.islice(choice.further_options(errors), _MOST_TRIALS):
            if min(errors.values()) <= min(views.ROUNDING, self._tolerance):
                break
            errors[option] = self._try(choice, option)
        best = min(errors, key=errors.__getitem__)
        if errors[best] <= self._tolerance:
            return _Answer(best, agrees=True, is_clear=bool(choice.fused) or _stands_out(best, errors))
        # The target has a fault here or upstream. The nearest plain option lets the proof show where.
        if carried:
            return carried._replace(agrees=False)
        by_roles = [option for option in plain if self._keeps_roles(choice, option)]
        # Several keep the roles if a layer was cut into parts. The first keeps their order too.
        is_settled = len(by_roles) == 1 or (bool(by_roles) and bool(choice.fused))
        if is_settled and not errors[best] < _CLEARLY**2 * errors[by_roles[0]]:
            return _Answer(by_roles[0], agrees=False, is_clear=True)
        nearest = min(plain, key=errors.__getitem__)
        if all(unit.whole for group in choice.groups for unit in group.units):
            nearest = plain[0]
        best = best if errors[best] < _CLEARLY * errors[nearest] else nearest
        return _Answer(best, agrees=False, is_clear=bool(choice.fused) or _stands_out(best, errors))

    def _keeps_roles(self, choice: OpenChoice, option: Option) -> bool:
        """Whether each layer is used as its partner is, as a query or a gate for example."""
        pairs = choice.apply(option).items()
        return all(
            role_of(ours.call, self._consumers) == role_of(theirs.call, self._consumers) for ours, theirs in pairs
        )


def _stands_out(best: Option, errors: Mapping[Option, float]) -> bool:
    rivals = [error for option, error in errors.items() if option.pairing != best.pairing]
    return not rivals or max(errors[best], views.ROUNDING / 10) < _CLEARLY * min(rivals)


def _error(theirs: Call, ours: Call) -> float:
    """Compare two calls by their inputs, or by their outputs if the unit is inside a larger layer such as attention."""
    after = views.closest(theirs.outputs[:1], ours.outputs[:1]).error
    if {"attention", "op"} & {theirs.kind, ours.kind}:
        return after
    before = views.closest(theirs.inputs[:1], ours.inputs[:1]).error
    return before if math.isfinite(before) else after
