"""Pair two models' units: by hints, by structure, and for what is left, by activations."""

import itertools
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from porter.jobs.match import colours, graph, open_choices
from porter.jobs.match.colours import Group
from porter.jobs.match.placement import Pairs, flattened, place
from porter.jobs.match.trials import Trials
from porter.jobs.match.unit import WeightUnit
from porter.proof import views
from porter.proof.pairing import Pairing
from porter.running.runner import Runner
from porter.running.trace import Call, Trace
from porter.support import progress
from porter.support.arrays import Array, Inputs
from porter.support.errors import PorterError, unknown
from porter.verdict.standard import WithinTolerance

# Every order of this many is tried.
_MOST_PERMUTED = 4
# A map flattened in the wrong order is off by about 1, whatever small faults lie upstream.
_ROUGHLY = 0.4


@dataclass(frozen=True)
class Doubt:
    """Units that nothing told apart."""

    group: Group
    #: Whether each order gave the source's outputs, so that the choice does not matter.
    harmless: bool


class _Score(NamedTuple):
    outputs_agree: bool
    #: If they do not: how many steps give values that the source has too.
    agreeing_steps: int


class Search:
    def __init__(
        self,
        source: Trace,
        target: Trace,
        runner: Runner,
        inputs: Inputs,
        tolerance: float,
        *,
        is_exported: bool = False,
    ) -> None:
        self.source = source
        self.target = target
        self._runner = runner
        self._inputs = inputs
        self._tolerance = tolerance
        self._features = colours.structural_features(source, target)
        theirs, ours = graph.build(source, target, is_exported=is_exported)
        self._source_units, self._target_units = theirs.units, ours.units
        #: The constants of the source and of the target that the other has no place for.
        self.left = theirs.left, ours.left
        self._flattened: set[WeightUnit] = set()
        self.groups = colours.initial(self._source_units, self._target_units)
        self.doubts: list[Doubt] = []

    def run(self, hints: Mapping[str, str]) -> Pairs:
        hinted = {
            _named(ours, self._target_units, "target"): _named(theirs, self._source_units, "source")
            for ours, theirs in hints.items()
        }
        for ours, theirs in hinted.items():
            if ours.colour() != theirs.colour() or list(hinted.values()).count(theirs) > 1:
                raise PorterError(
                    f"the hint {ours.name}={theirs.name} pairs layers of other kinds or shapes, or one layer twice."
                )
        if hinted:
            # A hint overrules the order in which layers follow one another.
            units = tuple(self._source_units), tuple(self._target_units)
            hinted_apart = {(group, ours) for group in self.groups for ours in group.target if ours in hinted}
            if any(hinted[ours] not in group.source for group, ours in hinted_apart):
                self.groups = colours.by(WeightUnit.colour, Group(*units))
        self.groups = self._with(hinted)
        waiting = open_choices.find(self._target_units, self.groups)
        while waiting:
            waiting = self._settle_sites(waiting)
        while group := self._first_open():
            self.groups = self._with(self._settle(group))
        self._follow_flattening()
        return self._pairs(self.groups, complete=False)

    def _settle_sites(self, waiting: list[open_choices.OpenChoice]) -> list[open_choices.OpenChoice]:
        """Those before the first open group that is in none, or else that group. Gives the sites that are left."""
        group = self._first_open(apart_from={unit for site in waiting for unit in site.units})
        ready = [site for site in waiting if not group or site.units[0].bit < group.target[0].bit]
        if group and not ready:
            self.groups = self._with(self._settle(group))
            return [
                site
                for site in open_choices.find(self._target_units, self.groups)
                if site.end.bit >= waiting[0].end.bit
            ]
        self._follow_flattening()
        with self._runner.put_back(self._tried_weights()):
            trials = Trials(
                self._runner, self._inputs, self._tolerance, self.source.consumers() | self.target.consumers()
            )
            trials.load(self._pairs(self.groups))
            self.groups = self._with(trials.settle(ready))
        return waiting[len(ready) :]

    def _tried_weights(self) -> dict[str, Array]:
        """The weights that trials write to. Tied ones come once."""
        variables = self._runner.variables()
        stored = {slot.name: unit.call.weights[slot.name] for unit in self._target_units for slot in unit.slots}
        return {name: values for name, values in stored.items() if variables[name].tied_to not in stored}

    def _with(self, pairs: Pairs) -> list[Group]:
        marks = {unit: number for number, pair in enumerate(pairs.items()) for unit in pair}
        groups = [part for group in self.groups for part in colours.split(marks.get, group)]
        return colours.refined(groups, self._features)

    def _first_open(self, apart_from: Container[WeightUnit] = ()) -> Group | None:
        found = [group for group in self.groups if group.open and group.target[0].slots]
        found = [group for group in found if group.target[0] not in apart_from]
        return min(found, key=lambda group: group.target[0].bit, default=None)

    def _pairs(self, groups: list[Group], *, complete: bool = True) -> Pairs:
        """For a trial, what is still open is paired in any order."""
        found: dict[WeightUnit, WeightUnit] = {}
        for group in groups:
            if group.settled or (complete and group.open):
                found.update(zip(group.target, group.source, strict=True))
        return {unit: found[unit] for unit in self._target_units if unit in found and unit.slots}

    def _trial(self, groups: list[Group]) -> Trace:
        return self._runner.trace(self._inputs, place(self._pairs(groups)).weights)

    def _again(self, call: Call, trace: Trace) -> Call:
        return self.target.same_call(call, trace) or call

    def _next_after_flatten(self) -> tuple[WeightUnit, WeightUnit] | None:
        for ours, theirs in self._pairs(self.groups, complete=False).items():
            if ours.kind == "dense" and theirs not in self._flattened and _follows_flatten(theirs.call):
                return ours, theirs
        return None

    def _follow_flattening(self) -> None:
        """One at a time, since each dense layer's input depends on those before it."""
        while pair := self._next_after_flatten():
            ours, theirs = pair
            self._flattened.add(theirs)
            call = self._again(ours.call, self._trial(self.groups))
            found = views.flatten_order(theirs.call, call, self._tolerance)
            found = found or views.flatten_order(theirs.call, call, _ROUGHLY)
            if found:
                theirs = theirs.whole or theirs
                self._flattened.update(theirs.parts)
                theirs.slots = [flattened(slot, found) if slot.roles == ("weight",) else slot for slot in theirs.slots]

    def _settle(self, group: Group) -> Pairs:
        progress.say("Telling look-alike layers apart")
        self._follow_flattening()
        return self._by_input(group) or self._by_trying_orders(group)

    def _by_input(self, group: Group) -> Pairs:
        """A pair whose input no other unit of the group gets, if there is one."""
        trace = self._trial(self.groups)
        for ours in group.target:
            call = self._again(ours.call, trace)
            alike = [theirs for theirs in group.source if self._fed_alike(theirs.call, call)]
            rivals = [rival for rival in group.target if self._fed_alike(self._again(rival.call, trace), call)]
            if len(alike) == len(rivals) == 1:
                return {ours: alike[0]}
        return {}

    def _fed_alike(self, other: Call, call: Call) -> bool:
        return views.closest(other.inputs[:1], call.inputs[:1]).error <= self._tolerance

    def _by_trying_orders(self, group: Group) -> Pairs:
        best: list[Pairs] = []
        harmless = False
        if len(group.source) <= _MOST_PERMUTED:
            orders = [dict(zip(group.target, order, strict=True)) for order in itertools.permutations(group.source)]
            scores = [self._score(order) for order in orders]
            best = [order for order, score in zip(orders, scores, strict=True) if score == max(scores)]
            harmless = max(scores).outputs_agree
        if len(best) == 1:
            return best[0]
        # Names decide only among orders that the activations cannot.
        named = {
            ours: theirs for ours in group.target for theirs in group.source if _words(ours.name) == _words(theirs.name)
        }
        if len(set(named.values())) == len(group.source) and (named in best or not best):
            return named
        chosen = best[0] if best else dict(zip(group.target, group.source, strict=True))
        tied = [ours for ours in group.target if not best or any(order[ours] is not chosen[ours] for order in best)]
        self.doubts.append(Doubt(Group(tuple(chosen[ours] for ours in tied), tuple(tied)), harmless))
        return chosen

    def _score(self, order: Pairs) -> _Score:
        pairing = Pairing(self.source, self._trial(self._with(order)), WithinTolerance(self._tolerance))
        agree = pairing.contract.all_agree(pairing.outputs, self._tolerance)
        return _Score(agree, 0 if agree else len(pairing.twins))


def _named(name: str, units: list[WeightUnit], side: str) -> WeightUnit:
    """The unit with this name, or with a tensor of this name."""
    known: dict[str, WeightUnit] = {}
    for unit in units:
        if unit.slots:
            known |= {slot.name: unit for slot in unit.slots}
            known[unit.name] = unit
    if name not in known:
        raise unknown(f"layer of the {side}:", name, [unit.name for unit in known.values()])
    return known[name]


def _words(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _follows_flatten(call: Call) -> bool:
    """Whether a map with more than one real axis became this layer's rows."""
    size = call.inputs[0].size if call.inputs and call.inputs[0].ndim == 2 else None
    steps = call.ancestors(lambda step: not step.weights and step.outputs[0].size == size)
    shapes = (values.shape for step in steps for values in step.outputs if values.size == size)
    return any(sum(length > 1 for length in shape[1:]) > 1 for shape in shapes)
