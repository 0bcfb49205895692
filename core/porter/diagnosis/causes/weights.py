"""Weights that are permuted, swapped, rounded or simply other, in the layer at the site."""

import itertools
from collections.abc import Iterator

import numpy as np

from porter.diagnosis import relation
from porter.diagnosis.site import Finding, Site
from porter.parity import units, views
from porter.running.trace import Call
from porter.support.arrays import Array

_CONFIRMED = " With the source's values, the layer agrees."


def _by_shape(source: Call, target: Call) -> Iterator[dict[str, Array]]:
    """For layers that porter does not know: each way to take the source's tensors by their sizes."""
    options = [
        [
            view
            for theirs in source.weights.values()
            for view in (theirs, theirs.T)
            if np.squeeze(view).shape == np.squeeze(ours).shape
        ]
        for ours in target.weights.values()
    ]
    for choice in itertools.islice(itertools.product(*options), 64):
        yield {
            name: values.reshape(ours.shape)
            for (name, ours), values in zip(target.weights.items(), choice, strict=True)
        }


def explain(site: Site) -> Finding | None:
    source, target = site.source, site.target
    if not source.weights or not target.weights:
        return None
    roles = units.canonical(source)
    if roles and target.kind == "dense" and (flattened := views.flatten_order(source, target, site.tolerance)):
        plain, roles = units.fill(target, roles), roles | {"weight": views.reordered(roles["weight"], *flattened)}
        right = units.fill(target, roles)
        if (
            plain
            and right
            and not relation.differing(plain.weights, target.weights)
            and site.restored_by(right.weights)
        ):
            shape = "×".join(map(str, flattened[0]))
            message = f"the {shape} map is flattened in another order, and {target.name} was not reordered to match."
            return Finding("weights-permuted", f"{message} Reordered, the layer agrees.")
    if roles and "mean" in roles and any(parent in site.pairing.excused for parent in target.parents):
        roles |= {role: values for role, values in (units.canonical(target) or {}).items() if role == "mean"}
    filled = units.fill(target, roles) if roles else None
    for expected in [filled.weights] if filled else _by_shape(source, target):
        wrong = _wrong(target, expected)
        if wrong and _restores(site, expected):
            kind, message = relation.classify(wrong, expected, target.weights, _elsewhere(site, expected))
            return Finding(kind, message + _CONFIRMED)
    if filled and filled.leftover and not _wrong(target, filled.weights) and _lacks_only(site, filled.leftover):
        role = next(iter(filled.leftover))
        return Finding(
            "weights-differ",
            f"the source's {source.name} has a {role}, which {target.name} lacks. Without it, they agree.",
        )
    return None


def _wrong(target: Call, expected: dict[str, Array]) -> list[str]:
    wrong = relation.differing(expected, target.weights)
    biases = [name for name in wrong if "bias" in name]
    if target.kind in ("lstm", "rnn") and biases:
        # It does not matter how the sum is split over the two biases.
        sums = [{"sum": sum(side[name] for name in biases)} for side in (expected, target.weights)]
        return wrong if relation.differing(*sums) else [name for name in wrong if name not in biases]  # type: ignore[arg-type]
    return wrong


def _restores(site: Site, expected: dict[str, Array]) -> bool:
    """Also when the layer has a second fault in its epsilon, or a bias that was folded elsewhere."""
    if site.restored_by(expected):
        return True
    epsilon = site.source.config.get("epsilon")
    if epsilon and epsilon != site.target.config.get("epsilon") and site.restored_by(expected, epsilon=epsilon):
        return True
    filled = units.fill(site.target, units.canonical(site.source) or {})
    return bool(filled and filled.leftover) and _lacks_only(site, filled.leftover if filled else {}, expected)


def _lacks_only(site: Site, leftover: dict[str, Array], expected: dict[str, Array] | None = None) -> bool:
    """Whether the source's layer equals the target's once those roles are made neutral."""
    roles = {role: values for role, values in (units.canonical(site.source) or {}).items() if role not in leftover}
    without = units.fill(site.source, roles)
    theirs = site.rerun(site.source, without.weights) if without else []
    ours = site.rerun(site.target, expected) if expected else site.target.outputs
    return views.closest(theirs, ours)[0] <= site.tolerance


def _elsewhere(site: Site, expected: dict[str, Array]) -> dict[str, Array]:
    """The layer's other roles, and the source's other layers under the target's names where known."""
    names = {theirs: ours.name for ours, theirs in site.pairing.partners.items()}
    others = {
        f"{name} in the source" + (f" (meant for {names[call]})" if call in names else ""): values
        for call in site.pairing.source.calls
        if call is not site.source
        for name, values in call.weights.items()
    }
    return {name: expected[name] for name in relation.differing(expected, site.target.weights)} | others
