"""Find where two traces part, and test each family of causes there."""

from dataclasses import dataclass

import numpy as np

from porter.diagnosis import relation
from porter.diagnosis.causes import (
    activation,
    convolution,
    input_convention,
    non_finite,
    norm_epsilon,
    outputs,
    pooling,
    precision,
    training_mode,
    upstream_weights,
    weights,
)
from porter.diagnosis.site import Finding, Site
from porter.parity import units, views
from porter.parity.judging import judge
from porter.parity.pairing import Link, Pairing
from porter.parity.report import Cause
from porter.running.runner import Runner
from porter.running.trace import Call
from porter.support.arrays import Inputs


@dataclass(frozen=True)
class Divergence:
    #: The target's name for the place.
    at: str
    cause: Cause
    #: Nothing inside was seen to differ.
    at_output: bool


# The surest and cheapest first.
_FAMILIES = (
    non_finite.explain,
    training_mode.explain,
    norm_epsilon.explain,
    weights.explain,
    convolution.explain,
    input_convention.explain,
    pooling.explain,
    activation.explain,
    precision.explain,
    upstream_weights.explain,
    input_convention.try_usual,
)


def explain(pairing: Pairing, runners: tuple[Runner, Runner], inputs: tuple[Inputs, Inputs]) -> Divergence | None:
    """None if the two traces agree."""
    whole = float(pairing.tolerance)  # as if it were stated, so that no noise is needed
    link = next((link for link in pairing.links if not judge(link.pair, whole).passed), None)
    if link is None:
        return None
    finding = _at(link, pairing, runners, inputs)
    return Divergence(
        finding.at or link.pair.target, Cause(finding.kind, finding.message), link.source.kind == "output"
    )


def _at(link: Link, pairing: Pairing, runners: tuple[Runner, Runner], inputs: tuple[Inputs, Inputs]) -> Finding:
    structure = outputs.explain(pairing, link.source, link.target) if link.source.kind == "output" else None
    if link.target is None or (structure and not structure.partial):
        assert structure
        return structure
    site = Site(pairing, link.source, link.target, *runners, *inputs)
    with np.errstate(all="ignore"):
        finding = next(filter(None, (family(site) for family in _FAMILIES)), None)
        if finding and finding.kind == "weights-swapped" and not finding.at:
            finding = upstream_weights.exchanged_before(site) or finding
        return finding or structure or _evidence(site)


def _state_of_weights(site: Site) -> str:
    filled = units.fill(site.target, units.canonical(site.source) or {})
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
