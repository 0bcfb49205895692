"""Pair the calls of two runs by their activations, their dataflow and their weights. Never by position."""

import collections
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from porter.proof import joining, swallowed, views, weight_roles
from porter.proof.contract import OutputContract
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.verdict.measure import relative_error
from porter.verdict.pair import Pair
from porter.verdict.standard import Standard

_SATURATING = re.compile(r"(?i)softmax|sigmoid|tanh")
# A difference that shrinks this much in one step was undone on purpose; a fault only fades.
_SHARP = 30


@dataclass(frozen=True)
class Link:
    """A probe, and the two calls that it stands on."""

    pair: Pair
    source: Call
    target: Call | None


@dataclass
class _Output:
    """Values, and every call that gave exactly these."""

    calls: list[Call]
    values: Array
    #: The L2 norm, then the L1 norm and the sum, both scaled so that an error moves them no more than it.
    sums: tuple[float, float, float]


def _outputs(trace: Trace) -> list[_Output]:
    """The distinct results of the inner calls. Zeros would equal any other zeros, so they are left out."""
    found = collections.defaultdict[object, list[_Output]](list)
    for call in trace.calls:
        for values in call.outputs:
            if call.kind == "output" or not values.any() or not all(map(math.isfinite, sums := _sums(values))):
                continue
            alike = found[values.shape, sums]
            if same := next((output for output in alike if np.array_equal(output.values, values)), None):
                same.calls.append(call)
            else:
                alike.append(_Output([call], values, sums))
    return [output for alike in found.values() for output in alike]


def _without_wrapping(values: Array) -> Array:
    """The square of an integer, or even its absolute value, may not fit its own dtype."""
    return values.astype(np.float64) if values.dtype.kind in "biu" else values


def _sums(values: Array) -> tuple[float, float, float]:
    with np.errstate(all="ignore"):
        values = _without_wrapping(values)
        sizes, root = np.abs(values), math.sqrt(values.size)
        norm = math.sqrt(np.square(sizes).sum(dtype=np.float64))
        return norm, float(sizes.sum(dtype=np.float64)) / root, float(values.real.sum(dtype=np.float64)) / root


def fingerprint(values: Array) -> tuple[float, ...]:
    """A few numbers that are the same for a tensor in any layout."""
    return values.size, float(values.min()), float(values.max()), float(f"{np.abs(values).sum(dtype=np.float64):.9e}")


def _size(call: Call) -> int:
    return max(values.size for values in (weight_roles.canonical(call) or call.weights).values())


def _is_anchor(call: Call) -> bool:
    return bool(call.weights) or call.kind == "input"


class _Anchors:
    """Each call's nearest inputs and weighted calls upstream, as a bit set, since a residual stream has them all."""

    def __init__(self, trace: Trace) -> None:
        self.calls = list(filter(_is_anchor, trace.calls))
        self.bit = {call: 1 << number for number, call in enumerate(self.calls)}
        self.inputs = sum(self.bit[call] for call in self.calls if call.kind == "input")
        self.of: dict[Call, int] = {}
        for call in trace.calls:
            self.of[call] = _gathered(call, self.bit, self.of)


def _gathered(call: Call, own: Mapping[Call, int], upstream: Mapping[Call, int]) -> int:
    """The bits of the call's parents, and of what lies behind those that have no weights."""
    bits = 0
    for parent in call.parents:
        bits |= own.get(parent, 0) | (0 if parent.weights else upstream.get(parent, 0))
    return bits


@dataclass
class _Free:
    """The source's weighted calls that have neither a partner nor a twin, with their places in the run."""

    places: dict[Call, int]

    @cached_property
    def by_print(self) -> dict[tuple[float, ...], list[Call]]:
        found = collections.defaultdict(list)
        for call in self.places:
            for mark in _prints(call):
                found[mark].append(call)
        return found

    @cached_property
    def by_size(self) -> dict[tuple[str, int], list[Call]]:
        found = collections.defaultdict(list)
        for call in self.places:
            found[call.kind, _size(call)].append(call)
        return found

    def with_weights_of(self, call: Call) -> set[Call]:
        marked = (other for mark in _prints(call) for other in self.by_print[mark])
        return {other for other in marked if other.kind == call.kind and other in self.places}

    def with_size_of(self, call: Call) -> list[Call]:
        return [other for other in self.by_size[call.kind, _size(call)] if other in self.places]


def _prints(call: Call) -> set[tuple[float, ...]]:
    roles = weight_roles.canonical(call) or call.weights
    return {fingerprint(values) for values in roles.values() if not views.is_constant(values)}


class Pairing:
    """Which of the target's calls stand for which of the source's, and the probes that follow from that."""

    def __init__(
        self, source: Trace, target: Trace, standard: Standard, contract: OutputContract | None = None
    ) -> None:
        source, target = source.unjoined or source, target.unjoined or target
        #: How each side cuts its sequence into steps, where the other does not do the same.
        self.cuts = joining.cuts_of(source, target), joining.cuts_of(target, source)
        self.source, self.target = source, target = self.joined(source, target)
        self.standard = standard
        self.tolerance = standard.tolerance
        self.contract = contract or OutputContract()
        self.consumers = source.consumers() | target.consumers()
        #: For each of the target's calls, those of the source that gave the same values.
        self.twins: dict[Call, list[Call]] = {}
        #: For each of the target's weighted calls, the source's that stands in its place.
        self.partners: dict[Call, Call] = {}
        #: The layers whose outputs differ for a reason that a later layer undoes.
        self.excused: list[Call] = []
        self.outputs = self.contract.paired(source, target, self.tolerance)
        self._by_values()
        self.agreed = set(self.twins).union(*self.twins.values())
        self._by_dataflow()
        self.links = self._links()

    def joined(self, source: Trace, target: Trace) -> tuple[Trace, Trace]:
        """Join the repeated calls in these traces of the two models."""
        return joining.joined(source, self.cuts[0], target), joining.joined(target, self.cuts[1], source)

    def _by_values(self) -> None:
        by_size = collections.defaultdict(list)
        for theirs in _outputs(self.source):
            by_size[theirs.values.size].append(theirs)
        tables = {size: np.array([theirs.sums for theirs in alike]) for size, alike in by_size.items()}
        places = {call: place for place, call in enumerate(self.source.calls)}
        found: dict[Call, list[Call]] = {}
        for ours in _outputs(self.target):
            if (table := tables.get(ours.values.size)) is None:
                continue
            # The norm alone would not do: every output of an RMS norm has the same.
            near = (np.abs(table - ours.sums) <= (self.tolerance + 1e-6) * table[:, :1]).all(1)
            candidates = (by_size[ours.values.size][number] for number in np.flatnonzero(near))
            equal = [
                theirs for theirs in candidates if views.closest([theirs.values], [ours.values]).error <= self.tolerance
            ]
            if twins := sorted((call for theirs in equal for call in theirs.calls), key=places.__getitem__):
                for call in ours.calls:
                    found[call] = sorted(found[call] + twins, key=places.__getitem__) if call in found else twins
        self.twins = {call: found[call] for call in self.target.calls if call in found}

    def _by_dataflow(self) -> None:
        taken: set[Call] = set()
        for call, twins in self.twins.items():
            # With an equal twin of another kind, as for a norm folded into its convolution, none is needed.
            alike = (twin for twin in twins if twin.weights and twin not in taken and twin.kind == call.kind)
            if call.weights and (twin := next(alike, None)):
                self.partners[call] = twin
                taken.add(twin)
        theirs, ours = _Anchors(self.source), _Anchors(self.target)
        fused = self._fused()
        placed = self.agreed.union(*fused.values())
        free = _Free({call: bit for call, bit in theirs.bit.items() if call.weights and call not in placed})
        # The source's anchors that stand for each of the target's, and for all those of each call.
        standing: dict[Call, int] = {}
        upstream: dict[Call, int] = {}
        for call in self.target.calls:
            upstream[call] = _gathered(call, standing, upstream)
            if call.weights and call not in self.twins and call not in fused and free.places:
                self._take_partner(call, upstream[call], theirs, free)
            if call in self.partners:
                standing[call] = theirs.bit[self.partners[call]]
            elif call in fused:
                standing[call] = sum(theirs.bit[other] for other in fused[call])
            elif call in self.twins and _is_anchor(call):
                twin = self.twins[call][0]
                standing[call] = theirs.bit[twin] if twin.weights else theirs.of[twin]
            elif call.weights and ours.of[call].bit_count() == 1:
                standing[call] = upstream[call]
            if call.kind == "input":
                standing[call] = standing.get(call, 0) | theirs.inputs

    def _fused(self) -> dict[Call, list[Call]]:
        """Find the target's dense layers that give in one piece what the source gives in several, or the reverse."""

        def readers(calls: list[Call]) -> list[Call]:
            found = (reader for call in calls for reader in self.consumers[call])
            return [reader for reader in dict.fromkeys(found) if reader.kind == "dense" and reader not in self.agreed]

        fused: dict[Call, list[Call]] = {}
        for call, twins in self.twins.items():
            ours, theirs = readers([call]), readers(twins)
            if ours and theirs and len(ours) != len(theirs):
                expected, actual = (
                    np.concatenate([part.outputs[0].ravel() for part in side]) for side in (theirs, ours)
                )
                if views.same_values(expected, actual, self.tolerance):
                    fused |= dict.fromkeys(ours, theirs)
        return fused

    def _take_partner(self, call: Call, upstream: int, anchors: _Anchors, free: _Free) -> None:
        """Prefer a call that reads the same layers and has the same weights, and then one that has their size."""
        alike = free.with_weights_of(call)
        best = [other for other in alike if upstream & anchors.of[other]]
        best = best or [other for other in free.with_size_of(call) if upstream & anchors.of[other]] or list(alike)
        best = sorted([other for other in best if upstream == anchors.of[other]] or best, key=free.places.__getitem__)
        if len(best) > 1:
            best.sort(key=lambda other: views.closest(other.outputs, call.outputs).error)
        if best:
            self.partners[call] = best[0]
            del free.places[best[0]]

    def _healed(self) -> set[Call]:
        """The calls from which every path leads to values that agree."""
        healed: set[Call] = set()
        for call in reversed(self.target.calls):
            agrees = call in self.twins and not _SATURATING.search(call.label)
            after = self.consumers[call]
            if call.kind != "output" and (agrees or (after and all(consumer in healed for consumer in after))):
                healed.add(call)
        return healed

    def folded_into_norm(self, call: Call) -> bool:
        """Whether the norm after the layer has taken over its bias, or has handed it its gamma."""
        sides = []
        for layer in (self.partners[call], call):
            norms = [consumer for consumer in self.consumers[layer] if consumer.kind == "batch_norm"]
            roles = weight_roles.canonical(norms[0]) if norms else None
            if not roles or "mean" not in roles or layer.outputs[0].ndim < 2:
                return False
            values = np.moveaxis(views.channels_first(layer.outputs[0], norms[0]), 1, -1)
            if values.shape[-1:] != roles["mean"].shape:
                return False
            sides.append((values - roles["mean"], roles.get("gamma", 1)))
        (theirs, their_gamma), (ours, our_gamma) = sides
        error = min(relative_error(theirs, ours), relative_error(theirs * their_gamma, ours * our_gamma))
        return error <= self.tolerance

    def _reparameterised(self, call: Call, compared: views.Closest) -> bool:
        """Whether the difference is of a kind that later weights can make up for."""
        _, expected, actual = compared
        if expected is None or actual is None or call.kind in ("other", "op"):
            return True
        if views.same_values(expected, actual, self.tolerance):
            return True
        axes = (1, -1) if actual.ndim > 1 else ()
        fits = (views.affine_fit(views.by_channel(actual, axis), views.by_channel(expected, axis)) for axis in axes)
        return any(fit.error <= self.tolerance for fit in fits)

    def reached(self) -> set[Call]:
        """The target's calls that the compared outputs depend on."""
        return {call for _, output in self.outputs if output for call in output.ancestors()}

    def _finals(self) -> set[Call]:
        """The input of a final softmax shows better than its output whether anything depends on the input."""
        finals: set[Call] = set()
        for output in self.target.outputs.values():
            for last in output.parents:
                if _SATURATING.search(last.label):
                    finals.update(last.parents)
        return finals

    def _links(self) -> list[Link]:
        links = []
        healed = self._healed()
        finals = self._finals()
        counts = collections.Counter[str]()
        may_be_swallowed = self.reached() if self.contract.all_agree(self.outputs, self.tolerance) else set()

        def add(name: str, other: Call, call: Call, compared: views.Closest, *, advisory: bool = True) -> None:
            counts[name] += 1
            if counts[name] > 1:
                name += f" ({counts[name]})"
            _, expected, actual = compared
            if expected is None:
                expected, actual = other.outputs[0], call.outputs[0]
            links.append(
                Link(
                    Pair(name, other.name, call.name, expected, actual, output=call in finals, advisory=advisory),
                    other,
                    call,
                )
            )

        for call in self.target.calls:
            other = self.partners.get(call)
            if other is None and call in self.twins and (call.is_layer or call in finals):
                other = next((twin for twin in self.twins[call] if twin.kind == call.kind), self.twins[call][0])
            if other is None:
                continue
            after = views.closest(other.outputs, call.outputs)
            if after.error <= self.tolerance:
                if call in self.partners:
                    before = views.closest(other.inputs[:1], call.inputs[:1])
                    if self.tolerance < before.error < _SHARP * after.error:
                        add(f"{call.name} (its input)", other, call, before)
            elif call in may_be_swallowed and swallowed.is_swallowed(
                call, after, self.consumers, self.agreed, self.standard
            ):
                add(call.name, other, call, after, advisory=False)
                continue
            elif self.folded_into_norm(call) or (call in healed and self._reparameterised(call, after)):
                self.excused.append(call)
                continue
            add(call.name, other, call, after)
        return links + [Link(self.contract.as_pair(other, call), other, call) for other, call in self.outputs]
