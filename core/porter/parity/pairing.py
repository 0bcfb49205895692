"""Pair the calls of two runs by their activations, their dataflow and their weights. Never by position."""

import collections
import math
import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from porter.parity import contract, masking, units, views
from porter.parity.judging import Pair
from porter.parity.measure import relative_error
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


class _Output(NamedTuple):
    call: Call
    values: Array
    norm: float


def _outputs(trace: Trace) -> list[_Output]:
    """Of the inner calls. Zeros would equal any other zeros, so they are left out."""
    found = []
    with np.errstate(all="ignore"):
        for call in trace.calls:
            for values in call.outputs:
                if call.kind != "output" and values.any():
                    found.append(_Output(call, values, math.sqrt(np.square(np.abs(values)).sum(dtype=np.float64))))
    return found


def fingerprint(values: Array) -> tuple[float, ...]:
    """Equal for a tensor in any layout."""
    return values.size, float(values.min()), float(values.max()), float(f"{np.abs(values).sum(dtype=np.float64):.9e}")


def _size(call: Call) -> int:
    return max(values.size for values in (units.canonical(call) or call.weights).values())


def _anchors(call: Call) -> set[Call]:
    """The nearest inputs and weighted calls upstream."""
    upstream = call.ancestors(lambda step: not step.weights)
    return {ancestor for ancestor in upstream if ancestor.weights or ancestor.kind == "input"}


class Pairing:
    def __init__(self, source: Trace, target: Trace, tolerance: float) -> None:
        self.source = source
        self.target = target
        self.tolerance = tolerance
        self.consumers = source.consumers() | target.consumers()
        #: For each of the target's calls, those of the source that gave the same values.
        self.twins: dict[Call, list[Call]] = {}
        #: For each of the target's weighted calls, the source's that stands in its place.
        self.partners: dict[Call, Call] = {}
        #: The layers whose outputs differ for a reason that a later layer undoes.
        self.excused: list[Call] = []
        self.outputs = contract.pair_outputs(source, target, tolerance)
        self._by_values()
        self.agreed = set(self.twins).union(*self.twins.values())
        self._by_dataflow()
        self.links = self._links()

    def _by_values(self) -> None:
        by_size = collections.defaultdict(list)
        for theirs in _outputs(self.source):
            by_size[theirs.values.size].append(theirs)
        for ours in _outputs(self.target):
            for theirs in by_size[ours.values.size]:
                near = abs(ours.norm - theirs.norm) <= (self.tolerance + 1e-6) * theirs.norm
                if near and views.closest([theirs.values], [ours.values]).error <= self.tolerance:
                    self.twins.setdefault(ours.call, []).append(theirs.call)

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
                    self.partners[call] = twin
                    free.remove(twin)
        for call in ours:
            if call in self.twins:
                continue
            upstream = self._in_source(anchors(call))
            scores = {}
            for other in free:
                if other.kind == call.kind and other not in self.agreed:
                    flows = bool(upstream & anchors(other))
                    alike = bool(prints(call) & prints(other))
                    if (flows and size(call) == size(other)) or alike:
                        scores[other] = (flows, alike, upstream == anchors(other))
            best = [other for other, score in scores.items() if score == max(scores.values())]
            if len(best) > 1:
                best.sort(key=lambda other: views.closest(other.outputs, call.outputs).error)
            if best:
                self.partners[call] = best[0]
                free.remove(best[0])

    def _in_source(self, calls: set[Call]) -> set[Call]:
        """The source's anchors that stand for these of the target."""
        found: set[Call] = set()
        for call in calls:
            if call.kind == "input":
                found |= {other for other in self.source.calls if other.kind == "input"}
            if call in self.partners:
                found.add(self.partners[call])
            elif call in self.twins:
                twin = self.twins[call][0]
                found |= {twin} if twin.weights else _anchors(twin)
            elif call.weights and len(anchors := _anchors(call)) == 1:
                found |= self._in_source(anchors)
        return found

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
            roles = units.canonical(norms[0]) if norms else None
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
        may_be_swallowed = self.reached() if contract.all_agree(self.outputs, self.tolerance) else set()

        def add(name: str, other: Call, call: Call, compared: views.Closest, *, advisory: bool = True) -> None:
            counts[name] += 1
            if counts[name] > 1:
                name += f" ({counts[name]})"
            _, expected, actual = compared
            if expected is None:
                expected, actual = other.outputs[0], call.outputs[0]
            links.append(
                Link(Pair(name, other.name, call.name, expected, actual, call in finals, advisory), other, call)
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
            elif call in may_be_swallowed and masking.is_swallowed(
                call, after, self.consumers, self.agreed, self.tolerance
            ):
                add(call.name, other, call, after, advisory=False)
                continue
            elif self.folded_into_norm(call) or (call in healed and self._reparameterised(call, after)):
                self.excused.append(call)
                continue
            add(call.name, other, call, after)
        return links + [Link(contract.as_pair(other, call), other, call) for other, call in self.outputs]
