"""Detect permuted, swapped, rounded or otherwise wrong weights in the first layer that differs."""

import itertools
from collections.abc import Iterator

import numpy as np

from porter.diagnosis import relation
from porter.diagnosis.site import Finding, Site
from porter.proof import views, weight_roles
from porter.running.trace import Call
from porter.support.arrays import Array


def _by_shape(source: Call, target: Call) -> Iterator[dict[str, Array]]:
    """Yield each way to pair the tensors by shape, for a kind of layer that porter does not know."""
    candidates = [view for theirs in source.weights.values() for view in (theirs, theirs.T)]
    options = []
    for ours in target.weights.values():
        options.append([view for view in candidates if np.squeeze(view).shape == np.squeeze(ours).shape])
    for choice in itertools.islice(itertools.product(*options), 64):
        yield {
            name: values.reshape(ours.shape)
            for (name, ours), values in zip(target.weights.items(), choice, strict=True)
        }


def explain(site: Site) -> Finding | None:
    source, target = site.source, site.target
    if not source.weights or not target.weights:
        return None
    roles = weight_roles.canonical(source)
    if roles and target.kind == "dense" and (flattened := views.flatten_order(source, target, site.tolerance)):
        plain = weight_roles.fill(target, roles)
        roles["weight"] = views.reordered(roles["weight"], flattened.shape, flattened.order)
        right = weight_roles.fill(target, roles)
        holds_plain = plain and not relation.differing(plain.weights, target.weights)
        if holds_plain and right and site.restored_by(right.weights):
            shape = "×".join(map(str, flattened.shape))
            message = f"the {shape} map is flattened in another order, and {target.name} was not reordered to match."
            return Finding("weights-permuted", f"{message} Reordered, the layer agrees.")
    if roles and "mean" in roles and any(parent in site.pairing.excused for parent in target.parents):
        own = weight_roles.canonical(target) or {}
        roles["mean"] = own.get("mean", roles["mean"])
    filled = weight_roles.fill(target, roles) if roles else None
    candidates = [filled.weights] if filled else _by_shape(source, target)
    for expected in candidates:
        wrong = _wrong_tensors(target, expected)
        if wrong and _restores(site, expected):
            kind, message = relation.classify(wrong, expected, target.weights, _other_tensors(site, expected))
            return _confirmed(site, expected, kind, message)
    if filled and filled.leftover and not _wrong_tensors(target, filled.weights) and _lacks_only(site, filled.leftover):
        role = next(iter(filled.leftover))
        return Finding(
            "weights-differ",
            f"the source's {source.name} has a {role}, which {target.name} lacks. Without it, they agree.",
        )
    return None


def _confirmed(site: Site, expected: dict[str, Array], kind: str, message: str) -> Finding:
    """Check the corrected weights on the whole model, since they may differ on purpose to suit a later layer."""
    if site.outputs_restored_by(expected):
        return Finding(kind, f"{message}\nWith the source's values, the outputs agree.")
    every = dict(expected)
    for ours, theirs in site.pairing.partners.items():
        filled = None if ours in site.pairing.agreed else weight_roles.fill(ours, weight_roles.canonical(theirs) or {})
        if filled and ours is not site.target and ours not in site.pairing.excused:
            every |= {name: filled.weights[name] for name in _wrong_tensors(ours, filled.weights)}
    if len(every) > len(expected) and site.outputs_restored_by(every):
        others = f"{len(every) - len(expected)} more tensors differ."
        return Finding(kind, f"{message}\n{others} With the source's values in all, the outputs agree.")
    if site.next_restored_by(every):
        return Finding(kind, f"{message}\nWith the source's values, the models agree up to a later fault.")
    return Finding(kind, f"{message}\nWith the source's values this layer agrees, but the next does not.", partial=True)


def _wrong_tensors(target: Call, expected: dict[str, Array]) -> list[str]:
    wrong = relation.differing(expected, target.weights)
    biases = [name for name in wrong if "bias" in name]
    if target.kind in ("lstm", "rnn") and biases:
        # It does not matter how the sum is split over the two biases.
        theirs = np.asarray(sum(expected[name] for name in biases))
        ours = np.asarray(sum(target.weights[name] for name in biases))
        if not relation.differing({"sum": theirs}, {"sum": ours}):
            return [name for name in wrong if name not in biases]
    return wrong


def _restores(site: Site, expected: dict[str, Array]) -> bool:
    """Whether these weights make the layer agree, allowing for a wrong epsilon or a bias that was folded elsewhere."""
    if site.restored_by(expected):
        return True
    epsilon = site.source.config.get("epsilon")
    if epsilon and epsilon != site.target.config.get("epsilon") and site.restored_by(expected, epsilon=epsilon):
        return True
    filled = weight_roles.fill(site.target, weight_roles.canonical(site.source) or {})
    return bool(filled and filled.leftover and _lacks_only(site, filled.leftover, expected))


def _lacks_only(site: Site, leftover: dict[str, Array], expected: dict[str, Array] | None = None) -> bool:
    """Whether the layers agree once the source's `leftover` tensors, which the target lacks, are made neutral."""
    roles = {
        role: values for role, values in (weight_roles.canonical(site.source) or {}).items() if role not in leftover
    }
    without = weight_roles.fill(site.source, roles)
    theirs = site.rerun(site.source, without.weights) if without else []
    ours = site.rerun(site.target, expected) if expected else site.target.outputs
    return views.closest(theirs, ours).error <= site.tolerance


def _other_tensors(site: Site, expected: dict[str, Array]) -> dict[str, Array]:
    """Collect the tensors that may have been loaded by mistake: this layer's others, and other source layers'."""
    names = {theirs: ours.name for ours, theirs in site.pairing.partners.items()}
    others = {name: expected[name] for name in relation.differing(expected, site.target.weights)}
    for call in site.pairing.source.calls:
        if call is not site.source:
            meant = f" (meant for {names[call]})" if call in names else ""
            others |= {f"{name} in the source{meant}": values for name, values in call.weights.items()}
    return others
