"""Find the places where structure alone cannot decide the pairing, and list the options at each."""

import collections
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from porter.jobs.match import fused_layers
from porter.jobs.match.colours import Group
from porter.jobs.match.fused_layers import FusedCut
from porter.jobs.match.unit import Power, RowOrder, WeightUnit
from porter.running.slots import NORMS

_MOST_PAIRINGS = 120
# How many of the best orders are tried with every reordering of rows.
_MOST_COMBINED = 12
# How many units ahead to look for the point where parallel branches meet.
_REACH = 40
_POWERS = (0.5, 2.0, -0.5, -1.0, -2.0)
_NARROWEST_HEAD = 4


class Option(NamedTuple):
    """One way to settle an open choice. It holds only positions, so it also applies to the same choice elsewhere."""

    #: For each group, the order of its source's units.
    pairing: tuple[tuple[int, ...], ...]
    #: How each fused layer is cut.
    cuts: tuple[FusedCut, ...]
    change: RowOrder | Power | None = None
    #: The positions of the target's units that the change is for.
    changed: tuple[int, ...] = ()


@dataclass(eq=False)
class OpenChoice:
    """Parallel branches whose pairing is undecided, such as q, k and v, up to the unit where they meet."""

    groups: list[Group]
    #: The target's unit where they meet, and the source's that may be its partner.
    end: WeightUnit
    source_ends: tuple[WeightUnit, ...]

    @property
    def units(self) -> list[WeightUnit]:
        return [unit for group in self.groups for unit in group.target]

    @property
    def fused(self) -> list[WeightUnit]:
        return list(dict.fromkeys(unit.whole for group in self.groups for unit in group.units if unit.whole))

    def likeness(self) -> Hashable:
        """Return a key that is equal for the same choice in another block."""
        return tuple(
            (unit.colour(), len(group.target), unit.whole and unit.whole.parts.index(unit))
            for group in self.groups
            for unit in group.units
        )

    def apply(self, option: Option) -> dict[WeightUnit, WeightUnit]:
        for whole, cut in zip(self.fused, option.cuts, strict=True):
            fused_layers.arrange(whole, cut)
        for position, unit in enumerate(self.units):
            unit.change = option.change if position in option.changed else None
        orders = zip(self.groups, option.pairing, strict=True)
        return dict(zip(self.units, (group.source[number] for group, order in orders for number in order), strict=True))

    def plain_options(self) -> list[Option]:
        """List every pairing with every order of fused parts. The first keeps the order of both models."""
        pairings = itertools.product(*(itertools.permutations(range(len(group.source))) for group in self.groups))
        cuts = itertools.product(*(map(FusedCut, fused_layers.orders(whole)) for whole in self.fused))
        return list(itertools.starmap(Option, itertools.product(pairings, cuts)))

    def further_options(self, errors: Mapping[Option, float]) -> Iterator[Option]:
        """Yield options that also interleave or transform the weights, the likeliest first.

        `errors` holds the errors of the plain options. The caller adds each further one as it is tried.
        """
        plain = sorted(errors, key=errors.__getitem__)
        changes, interleaved = list(self._changes()), list(self._interleaved(plain))
        whole_heads = [
            (change, changed)
            for change, changed in changes
            if isinstance(change, Power) or change.turned == change.head
        ]
        yield from _with_changes(plain[:_MOST_COMBINED], whole_heads)
        yield from interleaved
        nearest = sorted([*plain, *interleaved], key=errors.__getitem__)[:_MOST_COMBINED]
        yield from (option for option in _with_changes(nearest, changes) if option not in errors)

    def _interleaved(self, plain: Sequence[Option]) -> Iterator[Option]:
        for position, whole in enumerate(self.fused):
            for runs, option in itertools.product(fused_layers.run_counts(whole), plain):
                cuts = list(option.cuts)
                cuts[position] = FusedCut(cuts[position].order, runs)
                yield option._replace(cuts=tuple(cuts))

    def _changes(self) -> Iterator[tuple[RowOrder | Power, tuple[int, ...]]]:
        units = self.units
        for position, unit in enumerate(units):
            if unit.is_constant or any(other.is_constant for other in self.groups[0].source):
                yield from ((Power(exponent), (position,)) for exponent in _POWERS)
        dense = [position for position, unit in enumerate(units) if unit.kind == "dense"]
        if len(dense) < 3:
            return
        # A norm between a projection and its rotation follows the projection's rows.
        norms = [position for position, unit in enumerate(units) if unit.kind in (*NORMS, "tensor")]
        norms = [position for position in norms if len(units[position].shape) == 1 and not units[position].is_constant]
        for head, turned in self._head_widths():
            for two, to_pairs in itertools.product(itertools.combinations(dense, 2), (True, False)):
                changed = (*two, *norms)
                if all(units[position].shape[0] % head == 0 for position in changed):
                    yield RowOrder(head, turned, to_pairs), changed

    def _head_widths(self) -> list[tuple[int, int]]:
        """Guess (head size, rotary size) pairs from the shapes between the projections and the meeting point."""
        starts = {unit.call for group in self.groups for unit in group.units}
        shapes: list[tuple[int, ...]] = []
        for end in (self.end, *self.source_ends):
            steps = itertools.islice(end.call.ancestors(lambda step: step not in starts), 5 * _REACH)
            shapes += [values.shape for step in steps for values in step.outputs if values.ndim > 1]
        # Heads nearly always have an axis of their own.
        widths = collections.Counter(shape[-1] for shape in [shape for shape in shapes if len(shape) > 3] or shapes)
        even = [width for width, _ in widths.most_common() if width % 2 == 0 and width >= _NARROWEST_HEAD]
        partly = [(head, turned) for head in even for turned in even if turned < head]
        return [(head, head) for head in even] + partly


def _with_changes(
    options: Sequence[Option], changes: Sequence[tuple[RowOrder | Power, tuple[int, ...]]]
) -> Iterator[Option]:
    for option, (change, changed) in itertools.product(options, changes):
        yield option._replace(change=change, changed=changed)


def _meeting_point(
    units: Sequence[WeightUnit], order: Sequence[WeightUnit], group_of: Mapping[WeightUnit, Group]
) -> WeightUnit | None:
    """Find the first unit that depends on all of these in both models.

    One model is not enough, since a reader of one part of a fused layer seems to depend on all its parts.
    """
    bits = sum(unit.bit for unit in units)
    their_bits = sum({other.bit for unit in units for other in group_of[unit].source})
    for unit in order[bits.bit_length() : bits.bit_length() + _REACH]:
        others = group_of[unit].source
        if unit.upstream & bits == bits and any(other.upstream & their_bits == their_bits for other in others):
            return unit
    return None


def _choice_at(
    seeds: Sequence[WeightUnit], order: Sequence[WeightUnit], group_of: Mapping[WeightUnit, Group]
) -> OpenChoice | None:
    members = list(dict.fromkeys(unit for seed in seeds for unit in group_of[seed].target))
    end = _meeting_point(members, order, group_of)
    if end is None:
        return None
    bits = sum(unit.bit for unit in members)
    between = order[min(unit.bit for unit in members).bit_length() - 1 : end.bit.bit_length() - 1]
    inside = [unit for unit in between if (unit.upstream | unit.bit) & bits and unit.bit & end.upstream]
    groups = list(dict.fromkeys(group_of[unit] for unit in inside))
    choice = OpenChoice(groups, end, group_of[end].source)
    if not all(group.settled or group.open for group in groups) or end in choice.units:
        return None
    held = {unit for group in groups for unit in group.units}
    if not all(held.issuperset(whole.parts) for whole in choice.fused):
        return None
    return choice if math.prod(math.factorial(len(group.target)) for group in groups) <= _MOST_PAIRINGS else None


def _seeds(order: Sequence[WeightUnit], group_of: Mapping[WeightUnit, Group]) -> Iterator[list[WeightUnit]]:
    for family in fused_layers.siblings(order):
        is_fused = any(other.whole for unit in family for other in group_of[unit].units)
        if len(family) > 1 and (is_fused or family[0].kind == "dense"):
            yield family
    # The statistics of one normalisation, though the target may use them one after the other.
    statistics = collections.defaultdict(list)
    for unit in order:
        group = group_of[unit]
        if unit.kind == "tensor" and group.source and (group.open or any(other.is_constant for other in group.units)):
            statistics[group.source[0].call].append(unit)
    yield from statistics.values()


def find(order: Sequence[WeightUnit], groups: Sequence[Group]) -> list[OpenChoice]:
    """Find the open choices. `order` lists the target's units, and no two choices share a unit."""
    group_of = {unit: group for group in groups for unit in group.target}
    found: list[OpenChoice] = []
    taken: set[WeightUnit] = set()
    for seeds in sorted(_seeds(order, group_of), key=lambda seeds: seeds[0].bit):
        if (choice := _choice_at(seeds, order, group_of)) and taken.isdisjoint(choice.units):
            found.append(choice)
            taken.update(choice.units)
    return found
