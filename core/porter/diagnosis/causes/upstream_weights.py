"""Detect wrong weights in earlier layers that were unpaired or wrongly paired, by rerunning the whole target."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from porter.diagnosis import relation
from porter.diagnosis.site import Finding, Site
from porter.proof import views, weight_roles
from porter.running.trace import Call
from porter.support.arrays import Array

_MOST_TRIALS = 40


class WeightChange(NamedTuple):
    weights: dict[str, Array]
    #: What to report if the target agrees with those weights.
    finding: Finding


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [values.shape for values in call.weights.values()]


def _exchanges(layers: list[Call]) -> Iterator[WeightChange]:
    """Try swapping the weights of parallel layers. Swapped branches both look right until they meet."""
    for first, second in itertools.combinations(layers, 2):
        if _shapes(first) == _shapes(second) and not set(first.parents).isdisjoint(second.parents):
            weights = dict(zip(first.weights, second.weights.values(), strict=True))
            weights.update(zip(second.weights, first.weights.values(), strict=True))
            message = f"{first.name} and {second.name} hold each other's weights. Exchanged, they agree."
            yield WeightChange(weights, Finding("weights-swapped", message, first.name))


def _regroupings(call: Call) -> Iterator[WeightChange]:
    """Try other row orders for a fused projection, such as by head instead of by block."""
    axis = -1 if call.conventions.outputs_last else 0
    rows = next(iter(call.weights.values())).shape[axis]

    def regrouped(groups: tuple[int, int], order: tuple[int, ...] = ()) -> dict[str, Array]:
        weights = {}
        for name, values in call.weights.items():
            rows_first = values.swapaxes(0, axis)
            split = rows_first.reshape(*groups, -1, *rows_first.shape[1:])
            moved = split[list(order)] if order else split.swapaxes(0, 1)
            weights[name] = moved.reshape(rows_first.shape).swapaxes(0, axis)
        return weights

    for shards in [count for count in (2, 4, 8) if rows % (2 * count) == 0]:
        for groups, words in (
            ((shards, 2), "shard by shard, but are read as two halves"),
            ((2, shards), "as two halves, but are read shard by shard"),
        ):
            message = f"the gate and up rows of {call.name} are stored {words} ({shards} shards). Regrouped, it agrees."
            yield WeightChange(regrouped(groups), Finding("weights-permuted", message, call.name))
    if rows % 2 == 0:
        message = f"the two halves of {call.name} are exchanged. In the other order, it agrees."
        yield WeightChange(regrouped((2, 1), (1, 0)), Finding("weights-permuted", message, call.name))
    if rows % 3:
        return
    for heads in [count for count in (2, 4, 8, 12, 16, 3, 6, 32) if rows % (3 * count) == 0]:
        for groups, words in (
            ((heads, 3), "by head, but is read by block"),
            ((3, heads), "by block, but is read by head"),
        ):
            message = f"{call.name} fuses Q, K and V {words} ({heads} heads). Regrouped, it agrees."
            yield WeightChange(regrouped(groups), Finding("weights-permuted", message, call.name))
    for order in list(itertools.permutations(range(3)))[1:]:
        message = f"{call.name} has Q, K and V in the wrong order. In the order {order}, it agrees."
        yield WeightChange(regrouped((3, 1), order), Finding("weights-permuted", message, call.name))


def _transposes(call: Call) -> Iterator[WeightChange]:
    for name, values in call.weights.items():
        if values.ndim == 2 and values.shape[0] == values.shape[1]:
            message = f"{name} must be transposed; then it agrees."
            yield WeightChange({name: values.T}, Finding("weights-permuted", message, call.name))
    roles = weight_roles.canonical(call) if call.kind == "dense" else None
    # A kernel with an axis for its heads can be reshaped from a matrix of any shape.
    if roles and (name := next((name for name, values in call.weights.items() if values.ndim > 2), "")):
        filled = weight_roles.fill(call, {**roles, "weight": roles["weight"].T.reshape(roles["weight"].shape)})
        message = f"{name} was reshaped from a matrix that had to be transposed first; then it agrees."
        yield from [WeightChange(filled.weights, Finding("weights-permuted", message, call.name))] if filled else ()


def _from_source(site: Site, call: Call) -> Iterator[WeightChange]:
    """Try the source's tensors of the same size, for a layer that is part of a larger one in the source."""
    candidates: dict[str, Array] = {}
    for other in [site.source, *site.source.ancestors()]:
        candidates |= other.weights
    transposed = call.conventions.outputs_last != site.source.conventions.outputs_last
    for name, ours in call.weights.items():
        same_size = [theirs for theirs in candidates.values() if theirs.size == ours.size]
        if any(views.same_values(theirs, ours) for theirs in same_size):
            continue
        for theirs in same_size:
            expected = {name: theirs.reshape(ours.shape[::-1]).T if transposed else theirs.reshape(ours.shape)}
            kind, message = relation.classify([name], expected, call.weights, {})
            yield WeightChange(expected, Finding(kind, f"{message} With the source's values, it agrees.", call.name))


def _agrees_with_namesake(site: Site, call: Call) -> bool:
    """Whether the layer agrees with the source's layer of the same name, which shows that its weights are right."""
    words = re.split(r"[./]", call.name.strip("/"))
    twins = (re.split(r"[./]", twin.name) for twin in site.pairing.twins.get(call, ()) if twin.weights)
    return any(twin == words[: len(twin)] for twin in twins)


def _nearest_layers(call: Call) -> list[Call]:
    """Return the nearest upstream layers that have weights."""
    return [layer for layer in call.ancestors(lambda step: not step.weights) if layer.weights]


def exchanged_before(site: Site) -> Finding | None:
    """Detect swapped weights in two layers that read the same tensor, which make the *next* layers look swapped."""
    for call in _nearest_layers(site.target):
        readers = {reader for parent in call.parents for reader in site.pairing.consumers[parent] if reader.weights}
        for sibling in sorted(readers - {call}, key=site.position):
            for trial in _exchanges(sorted([call, sibling], key=site.position)):
                if site.outputs_restored_by(trial.weights):
                    return trial.finding
    return None


def explain(site: Site) -> Finding | None:
    pairing = site.pairing
    upstream = [call for call in site.target.ancestors(lambda step: step not in pairing.agreed) if call.weights]
    upstream.sort(key=site.position)
    unpaired = [call for call in upstream if call not in pairing.agreed and call not in pairing.partners]
    if site.target.weights and site.target.kind != site.source.kind:
        # It is the last part of a larger layer of the source, so its weights were not compared.
        unpaired.insert(0, site.target)
    # A branch's activation agrees with the other branch's too, so look through those.
    siblings = sorted({*upstream, *_nearest_layers(site.target)}, key=site.position)
    dense = [call for call in unpaired if call.kind == "dense"]
    trials = itertools.chain(
        _exchanges([call for call in siblings if not _agrees_with_namesake(site, call)]),
        *map(_transposes, unpaired),
        *map(_regroupings, dense),
        *(_from_source(site, call) for call in unpaired),
    )
    for trial in itertools.islice(trials, _MOST_TRIALS):
        if site.model_restored_by(trial.weights):
            return trial.finding
    return None
