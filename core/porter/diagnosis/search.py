"""Find where two traces part, and test each family of causes there."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from porter.diagnosis import relation
from porter.diagnosis.causes import (
    activation,
    adapter,
    attention,
    chunks,
    convolution,
    input_convention,
    non_finite,
    norm_epsilon,
    norm_form,
    operation,
    outputs,
    pooling,
    positions,
    precision,
    recurrence,
    resize,
    training_mode,
    unread,
    upstream_weights,
    weights,
)
from porter.diagnosis.site import Finding, Site
from porter.proof import views, weight_roles
from porter.proof.pairing import Link, Pairing
from porter.running.runner import Runner
from porter.running.trace import Call
from porter.support.arrays import Inputs
from porter.verdict.report import Cause
from porter.verdict.standard import WithinTolerance


@dataclass(frozen=True)
class Divergence:
    #: The target's name for the place.
    at: str
    cause: Cause
    #: Whether only the output was seen to differ, and nothing inside.
    at_output: bool


# The surest and cheapest first.
_FAMILIES = (
    non_finite.explain,
    training_mode.explain,
    norm_epsilon.explain,
    adapter.explain,
    weights.explain,
    chunks.explain,
    convolution.explain,
    positions.of_embedding,
    input_convention.explain,
    pooling.explain,
    recurrence.explain,
    activation.explain,
    precision.explain,
    unread.explain,
    attention.explain,
    positions.of_lookups,
    norm_form.explain,
    resize.explain,
    input_convention.try_exchanged,
    upstream_weights.explain,
    input_convention.try_usual,
)
_VAGUE = ("unknown", "operation")
# An error that grows this much at one layer, and beyond rounding, began there.
_SUDDEN, _ROUNDING = 10, 2e-6
_SLIGHT = 1e-2
_LATER_LINKS = 3


def explain(
    pairing: Pairing, runners: tuple[Runner, Runner], inputs: tuple[Inputs, Inputs], *, surely_differ: bool = False
) -> Divergence | None:
    """Give None if the two traces agree. `surely_differ` says that the outputs differ, if only in a slice."""
    with np.errstate(all="ignore"):
        found = _CauseSearch(pairing, runners, inputs).first()
        if (not found or found.cause.kind in _VAGUE) and (finer := _finer_tolerance(pairing)):
            sharper = _CauseSearch(
                Pairing(pairing.source, pairing.target, WithinTolerance(finer), pairing.contract), runners, inputs
            ).first()
            no_gain = _VAGUE if found and found.cause.kind == "operation" else ("unknown",)
            if sharper and sharper.cause.kind not in no_gain:
                return sharper
        return found or (_CauseSearch(pairing, runners, inputs).drowned() if surely_differ else None)


def _finer_tolerance(pairing: Pairing) -> float | None:
    """A tolerance for a slight fault, which is still within the usual one at the layer where it arises."""
    highest = _ROUNDING / _SUDDEN
    for link in pairing.links:
        error = link.pair.error
        if not error <= _SUDDEN * highest:
            finer = min(error / 3, max(math.sqrt(error * highest), error / 30))
            return finer if finer < pairing.tolerance / 2 and error < _SLIGHT else None
        highest = max(highest, error)
    return None


class _CauseSearch:
    def __init__(self, pairing: Pairing, runners: tuple[Runner, Runner], inputs: tuple[Inputs, Inputs]) -> None:
        self._pairing = pairing
        self._runners = runners
        self._inputs = inputs
        by_whole_tensors = WithinTolerance(pairing.tolerance)  # so that no noise is needed
        self._failing = (link for link in pairing.links if not by_whole_tensors.judge(link.pair).passed)

    def _site(self, link: Link) -> Site:
        assert link.target
        return Site(self._pairing, link.source, link.target, *self._runners, *self._inputs)

    def first(self) -> Divergence | None:
        link = next(self._failing, None)
        return _divergence(link, self._at(link)) if link else None

    def drowned(self) -> Divergence | None:
        ends = [link for link in self._pairing.links if link.source.kind == "output" and link.target]
        link = max(ends, key=lambda end: end.pair.error, default=None)
        finding = operation.explain_drowned(self._site(link)) if link else None
        return _divergence(link, finding) if link and finding else None

    def _at(self, link: Link) -> Finding:
        structure = outputs.explain(self._pairing, link.source, link.target) if link.source.kind == "output" else None
        if link.target is None or (structure and not structure.partial):
            assert structure
            return structure
        site, unconfirmed = self._site(link), structure
        for family in _FAMILIES:
            finding = family(site)
            if finding and finding.kind == "weights-swapped" and not finding.at:
                finding = upstream_weights.exchanged_before(site) or finding
            if finding and not finding.partial:
                return finding
            unconfirmed = unconfirmed or finding
        # Rows that are reordered for another form of RoPE differ rightly, and so does one direction of two.
        is_in_doubt = unconfirmed or views.closest(site.source.outputs, site.target.outputs).expected is None
        later = self._at_later_links() if is_in_doubt else None
        return later or unconfirmed or self._by_operations(site) or _evidence(site)

    def _by_operations(self, site: Site) -> Finding | None:
        """A step that one side has inside the module may follow the module on the other side."""
        finding = operation.explain(site)
        if finding and finding.partial and site.fed_alike:
            following = (operation.explain(later) for later in self._later_sites[:1])
            return next((found for found in following if found and not found.partial), finding)
        return finding

    @cached_property
    def _later_sites(self) -> list[Site]:
        return [self._site(link) for link in itertools.islice(self._failing, _LATER_LINKS) if link.target]

    def _at_later_links(self) -> Finding | None:
        for site, family in itertools.product(self._later_sites, (attention.explain, recurrence.explain)):
            if not site.fed_alike and (finding := family(site)):
                return replace(finding, at=finding.at or site.target.name)
        return None


def _divergence(link: Link, finding: Finding) -> Divergence:
    at = finding.at or link.pair.target
    return Divergence(at, Cause(finding.kind, finding.message), link.source.kind == "output" and at == link.pair.target)


def _state_of_weights(site: Site) -> str:
    filled = weight_roles.fill(site.target, weight_roles.canonical(site.source) or {})
    if not filled:
        return "could not be compared"
    return "differ too" if relation.differing(filled.weights, site.target.weights) else "are equal"


def _steps_before(site: Site, call: Call) -> str:
    return ", ".join(step.label for step in site.lead_up(call).steps[:8]) or "nothing"


def _evidence(site: Site) -> Finding:
    source, target = site.source, site.target
    error, expected, _ = views.closest(source.outputs, target.outputs)
    if expected is None:
        how = f"has the shape {target.outputs[0].shape}, not {source.outputs[0].shape}"
    else:
        how = f"is off by {error:.1e}"
    if target.kind == "output" and not site.pairing.partners:
        return Finding("unknown", f"{target.name} {how}, and no inner layers could be paired.")
    if site.fed_alike and target.kind != "output":
        message = f"the input of {target.name} agrees, but its output {how}. Its weights {_state_of_weights(site)}."
        settings = ("stride", "dilation", "groups", "heads")
        if changed := [key for key in settings if source.config.get(key) != target.config.get(key)]:
            message += f" Its {' and '.join(changed)} differs from the source's."
        return Finding("unknown", message)
    return Finding(
        "unknown",
        f"{target.name} {how}, and its input differs already. Since the last values that agree, "
        f"the source runs {_steps_before(site, source)}; the target runs {_steps_before(site, target)}.",
    )
