"""Faults in layers before the site that had no partner, or found the wrong one. The whole target is rerun."""

import itertools
from collections.abc import Iterator

from porter.diagnosis import relation
from porter.diagnosis.site import Finding, Site
from porter.parity import views
from porter.running.trace import Call
from porter.support.arrays import Array

_MOST_TRIALS = 40
Trial = tuple[dict[str, Array], Finding]


def _exchanges(layers: list[Call]) -> Iterator[Trial]:
    """Two branches with each other's weights both look right, until they meet."""
    for one, other in itertools.combinations(layers, 2):
        if [w.shape for w in one.weights.values()] == [w.shape for w in other.weights.values()]:
            weights = dict(
                zip([*one.weights, *other.weights], [*other.weights.values(), *one.weights.values()], strict=True)
            )
            message = f"{one.name} and {other.name} hold each other's weights. Exchanged, they agree."
            yield weights, Finding("weights-swapped", message, one.name)


def _regroupings(call: Call) -> Iterator[Trial]:
    """A fused projection whose rows go by head where they should go by block, or the reverse."""
    axis = -1 if call.conventions.outputs_last else 0
    rows = next(iter(call.weights.values())).shape[axis]

    def regrouped(groups: tuple[int, int], order: tuple[int, ...] = ()) -> dict[str, Array]:
        def one(values: Array) -> Array:
            split = values.swapaxes(0, axis).reshape(*groups, -1, *values.swapaxes(0, axis).shape[1:])
            moved = split[list(order)] if order else split.swapaxes(0, 1)
            return moved.reshape(values.swapaxes(0, axis).shape).swapaxes(0, axis)

        return {name: one(values) for name, values in call.weights.items()}

    for heads in [count for count in (2, 4, 8, 12, 16, 3, 6, 32) if rows % (3 * count) == 0]:
        for groups, words in (
            ((heads, 3), "by head, but is read by block"),
            ((3, heads), "by block, but is read by head"),
        ):
            message = f"{call.name} fuses Q, K and V {words} ({heads} heads). Regrouped, it agrees."
            yield regrouped(groups), Finding("weights-permuted", message, call.name)
    for order in list(itertools.permutations(range(3)))[1:] if rows % 3 == 0 else ():
        message = f"{call.name} has Q, K and V in the wrong order. In the order {order}, it agrees."
        yield regrouped((3, 1), order), Finding("weights-permuted", message, call.name)


def _transposes(call: Call) -> Iterator[Trial]:
    for name, values in call.weights.items():
        if values.ndim == 2 and values.shape[0] == values.shape[1]:
            yield (
                {name: values.T},
                Finding("weights-permuted", f"{name} must be transposed; then it agrees.", call.name),
            )


def _from_source(site: Site, call: Call) -> Iterator[Trial]:
    """The source's tensors of the same size, for a layer that the source has inside a larger one."""
    theirs = {name: one for other in [site.source, *site.source.ancestors()] for name, one in other.weights.items()}
    for name, ours in call.weights.items():
        if any(views.same_values(one, ours) for one in theirs.values()):
            continue
        for one in (one for one in theirs.values() if one.size == ours.size):
            expected = {
                name: one.reshape(ours.shape[::-1]).T
                if call.conventions.outputs_last != site.source.conventions.outputs_last
                else one.reshape(ours.shape)
            }
            kind, message = relation.classify([name], expected, call.weights, {})
            yield expected, Finding(kind, f"{message} With the source's values, it agrees.", call.name)


def exchanged_before(site: Site) -> Finding | None:
    """Two layers that read the same tensor and have each other's weights make the *next* layers look swapped."""
    consumers, order = site.pairing.consumers, site.pairing.target.calls.index
    for call in (one for one in site.target.ancestors(lambda one: not one.weights) if one.weights):
        siblings = {one for parent in call.parents for one in consumers[parent] if one.weights and one is not call}
        for sibling in sorted(siblings, key=order):
            for weights, finding in _exchanges(sorted([call, sibling], key=order)):
                if site.outputs_restored_by(weights):
                    return finding
    return None


def explain(site: Site) -> Finding | None:
    pairing = site.pairing
    upstream = [call for call in site.target.ancestors(lambda one: one not in pairing.agreed) if call.weights]
    upstream.sort(key=pairing.target.calls.index)
    unpaired = [call for call in upstream if call not in pairing.agreed and call not in pairing.partners]
    # A branch's activation agrees with the other branch's too, so look through those.
    branches = [call for call in site.target.ancestors(lambda one: not one.weights) if call.weights]
    siblings = sorted({*upstream, *branches}, key=pairing.target.calls.index)
    dense = [call for call in unpaired if call.kind == "dense"]
    trials = itertools.chain(
        _exchanges(siblings),
        *map(_transposes, unpaired),
        *map(_regroupings, dense),
        *(_from_source(site, call) for call in unpaired),
    )
    return next(
        (finding for weights, finding in itertools.islice(trials, _MOST_TRIALS) if site.model_restored_by(weights)),
        None,
    )
