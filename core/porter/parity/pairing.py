"""Pair the calls of two runs by their activations, their dataflow and their weights. Never by position."""

import collections
import math
import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from porter.parity import contract, units, views
from porter.parity.measure import relative_error
from porter.parity.tally import Pair
from porter.running.trace import Call, Trace
from porter.support.arrays import Array

_SATURATING = re.compile(r"(?i)softmax|sigmoid|tanh")
# A difference that shrinks this much in one step was undone on purpose; a fault only fades.
_SHARP = 30


@dataclass(frozen=True)
class Link:
    """A probe, and the two calls that it stands on."""

    pair: Pair
    source: Call
    target: Call | None


def fingerprint(values: Array) -> tuple[float, ...]:
    """Equal for a tensor in any layout."""
    return values.size, float(values.min()), float(values.max()), float(f"{np.abs(values).sum(dtype=np.float64):.9e}")


def _size(call: Call) -> int:
    return max(values.size for values in (units.canonical(call) or call.weights).values())


def _anchors(call: Call) -> set[Call]:
    """The nearest inputs and weighted calls upstream."""
    return {one for one in call.ancestors(lambda one: not one.weights) if one.weights or one.kind == "input"}


class Pairing:
    def __init__(self, source: Trace, target: Trace, tolerance: float) -> None:
        self.source, self.target, self.tolerance = source, target, tolerance
        self.consumers = source.consumers() | target.consumers()
        #: For each of the target's calls, those of the source that gave the same values.
        self.twins: dict[Call, list[Call]] = {}
        #: For each of the target's weighted calls, the source's that stands in its place.
        self.partners: dict[Call, Call] = {}
        #: The layers whose outputs differ for a reason that a later layer undoes.
        self.excused: list[Call] = []
        self.outputs = contract.pair_outputs(source, target, tolerance)
        self._by_values()
        self.agreed = {*self.twins, *(one for twins in self.twins.values() for one in twins)}
        self._by_dataflow()
        self.links = self._links()

    def _by_values(self) -> None:
        def entries(trace: Trace) -> list[tuple[Call, Array, float]]:
            found = [(call, one) for call in trace.calls if call.kind != "output" for one in call.outputs]
            with np.errstate(all="ignore"):
                return [
                    (call, one, math.sqrt(np.square(np.abs(one)).sum(dtype=np.float64)))
                    for call, one in found
                    if one.any()
                ]

        by_size = collections.defaultdict(list)
        for entry in entries(self.source):
            by_size[entry[1].size].append(entry)
        for call, values, norm in entries(self.target):
            for other, expected, theirs in by_size[values.size]:
                near = abs(norm - theirs) <= (self.tolerance + 1e-6) * theirs
                if near and views.closest([expected], [values])[0] <= self.tolerance:
                    self.twins.setdefault(call, []).append(other)

    def _by_dataflow(self) -> None:
        free = [call for call in self.source.calls if call.weights]
        size, anchors = cache(_size), cache(_anchors)

        @cache
        def prints(call: Call) -> set[tuple[float, ...]]:
            roles = units.canonical(call) or call.weights
            return {fingerprint(values) for values in roles.values() if not views.is_constant(values)}

        ours = [call for call in self.target.calls if call.weights]
        for call in ours:
            # With an equal twin of another kind, as for a norm folded into its convolution, none is needed.
            for twin in self.twins.get(call, []):
                if twin in free and twin.kind == call.kind and call not in self.partners:
                    free.remove(self.partners.setdefault(call, twin))
        for call in ours:
            if call in self.twins:
                continue
            upstream = self._in_source(anchors(call))
            scores = {}
            for other in free:
                if other.kind == call.kind and other not in self.agreed:
                    flows, alike = bool(upstream & anchors(other)), bool(prints(call) & prints(other))
                    if (flows and size(call) == size(other)) or alike:
                        scores[other] = (flows, alike, upstream == anchors(other))
            best = [other for other, score in scores.items() if score == max(scores.values())]
            if best:
                nearest = (
                    min(best, key=lambda one: views.closest(one.outputs, call.outputs)[0]) if best[1:] else best[0]
                )
                free.remove(self.partners.setdefault(call, nearest))

    def _in_source(self, calls: set[Call]) -> set[Call]:
        found: set[Call] = set()
        for call in calls:
            if call.kind == "input":
                found |= {one for one in self.source.calls if one.kind == "input"}
            for other in [self.partners[call]] if call in self.partners else self.twins.get(call, [])[:1]:
                found |= {other} if other.weights else _anchors(other)
            if call.weights and call not in self.partners and call not in self.twins:
                found |= self._in_source(_anchors(call)) if len(_anchors(call)) == 1 else set()
        return found

    def _healed(self) -> set[Call]:
        """The calls from which every path leads to values that agree."""
        healed: set[Call] = set()
        for call in reversed(self.target.calls):
            agrees = call in self.twins and not _SATURATING.search(call.label)
            after = self.consumers[call]
            if call.kind != "output" and (agrees or (after and all(one in healed for one in after))):
                healed.add(call)
        return healed

    def folded_into_norm(self, call: Call) -> bool:
        """Whether the norm after the layer has taken over its bias, or has handed it its gamma."""
        sides = []
        for layer in (self.partners[call], call):
            norms = [one for one in self.consumers[layer] if one.kind == "batch_norm"]
            roles = units.canonical(norms[0]) if norms else None
            if not roles or "mean" not in roles or layer.outputs[0].ndim < 2:
                return False
            values = np.moveaxis(views.channels_first(layer.outputs[0], norms[0]), 1, -1)
            if values.shape[-1:] != roles["mean"].shape:
                return False
            sides.append((values - roles["mean"], roles.get("gamma", 1)))
        (theirs, their_gamma), (ours, our_gamma) = sides
        return (
            min(relative_error(theirs, ours), relative_error(theirs * their_gamma, ours * our_gamma)) <= self.tolerance
        )

    def _reparameterised(self, call: Call, expected: Array | None, actual: Array | None) -> bool:
        """Whether the difference is of a kind that later weights can make up for."""
        if expected is None or actual is None or call.kind in ("other", "op"):
            return True
        if views.same_values(expected, actual, self.tolerance):
            return True
        axes = (1, -1) if actual.ndim > 1 else ()
        fits = (views.affine_fit(views.by_channel(actual, axis), views.by_channel(expected, axis)) for axis in axes)
        return any(fit[2] <= self.tolerance for fit in fits)

    def _links(self) -> list[Link]:
        links, healed, counts = [], self._healed(), collections.Counter[str]()
        # The input of a final softmax shows better than its output whether anything depends on the input.
        outputs = self.target.outputs.values()
        finals = {
            one for out in outputs for last in out.parents if _SATURATING.search(last.label) for one in last.parents
        }

        def add(other: Call, call: Call, expected: Array | None, actual: Array | None, suffix: str = "") -> None:
            counts[call.name + suffix] += 1
            name = call.name + suffix + (f" ({number})" if (number := counts[call.name + suffix]) > 1 else "")
            if expected is None:
                expected, actual = other.outputs[0], call.outputs[0]
            links.append(Link(Pair(name, other.name, call.name, expected, actual, call in finals), other, call))

        for call in self.target.calls:
            other = self.partners.get(call)
            if other is None and call in self.twins and (call.is_layer or call in finals):
                other = next((one for one in self.twins[call] if one.kind == call.kind), self.twins[call][0])
            if other is None:
                continue
            error, expected, actual = views.closest(other.outputs, call.outputs)
            if error <= self.tolerance:
                before, *sides = (
                    views.closest(other.inputs[:1], call.inputs[:1]) if call in self.partners else (0, None, None)
                )
                if self.tolerance < before < _SHARP * error:
                    add(other, call, *sides, suffix=" (its input)")  # type: ignore[misc]
            elif self.folded_into_norm(call) or (call in healed and self._reparameterised(call, expected, actual)):
                self.excused.append(call)
                continue
            add(other, call, expected, actual)
        return links + [Link(contract.as_pair(other, call), other, call) for other, call in self.outputs]
