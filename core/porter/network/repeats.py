"""Find the blocks that a flat network repeats. Their widths, kernels and strides may vary."""

import collections
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from porter.network.operators.arithmetic import Pointwise, Reduce
from porter.network.operators.control import Nested
from porter.network.operators.layers import Attention, Convolution, MultiheadAttention, Pool, Recurrence
from porter.network.steps import Edge, Owner, Step, free_edges, users
from porter.support.ordering import sources_first

_LONGEST = 160
# A class costs about this many lines besides those of its layers.
_LINES_OF_A_CLASS = 10
_SHORTEST_RUN = 3
_NAMES = {
    "convolution": "conv", "transposed_convolution": "upconv", "batch_norm": "norm", "layer_norm": "norm",
    "group_norm": "norm", "parametric_relu": "prelu", "noise": "dropout", "multihead_attention": "attention",
    "nested": "part", "recurrence": "rnn",
}  # fmt: skip


class _Occurrence(NamedTuple):
    start: int
    stop: int
    #: Whether a tensor goes on along two paths within it.
    has_fork: bool


def _has_weights(step: Step) -> bool:
    inner = (other for body in step.bodies for other in body.steps)
    return bool(step.weights) or any(map(_has_weights, inner))


def _form(step: Step) -> Hashable:
    """Describe a step without the numbers that could be arguments of a class."""
    operator, detail = step.operator, object
    match operator:
        case Convolution(window, _, groups):
            detail = (len(window.size), max(window.size) > 1, groups > 1)  # type: ignore[assignment]
        case Pointwise(detail) | Reduce(detail) | Recurrence(detail) | Pool(is_max=detail):  # type: ignore[misc]
            pass
    inner = tuple(_form(other) for body in step.bodies for other in body.steps)
    return step.kind, detail, tuple(step.weights), inner, step.is_frozen


def _shared_inputs(steps: Sequence[Step]) -> set[Edge]:
    """Find what many blocks are given alike, such as a mask: tensors with several readers and no layer before them."""
    learned: set[Edge] = set()
    for step in steps:
        if _has_weights(step) or not learned.isdisjoint(step.operands):
            learned.update(step.outputs)
    readers = users(steps)
    plain = (edge for edge in readers if edge not in learned and edge.values is None and len(set(readers[edge])) > 1)
    return {edge for edge in plain if not any(map(_has_weights, readers[edge]))}


def _in_order(steps: Sequence[Step], first: set[Edge], outputs: Sequence[Edge]) -> list[Step]:
    makers = {edge: step for step in steps for edge in step.outputs}
    ends = [
        *(step for step in steps if not first.isdisjoint(step.outputs)),
        *(makers[edge] for edge in outputs if edge in makers),
    ]
    return sources_first(ends, lambda step: [makers[edge] for edge in step.sources if edge in makers])


def _occurrences(
    steps: Sequence[Step], shared: set[Edge], outputs: Sequence[Edge]
) -> Iterator[tuple[int, _Occurrence]]:
    """Yield each run of steps that has one input and one result, with a hash of what it does."""
    last_read = {edge: place for place, step in enumerate(steps) for edge in step.operands}
    last_read |= dict.fromkeys(outputs, len(steps))
    calls = collections.Counter(step.key for step in steps)
    forms, weighted = [hash(_form(step)) for step in steps], list(map(_has_weights, steps))
    readers = users(steps)
    for start in range(len(steps)):
        places: dict[Edge, int] = {}
        live: set[Edge] = set()
        digest = inputs = layers = 0
        read: set[Edge] = set()
        has_fork = False
        for place in range(start, min(start + _LONGEST, len(steps))):
            step = steps[place]
            is_tied = calls[step.key] > 1 or any(edge.is_weight and len(readers[edge]) > 1 for edge in step.operands)
            new = {edge for edge in step.operands if edge not in places and edge.values is None and edge not in shared}
            inputs, layers = inputs + len(new), layers + weighted[place]
            if inputs > 1 or is_tied:
                break
            flowing = {edge for edge in step.operands if edge.values is None and edge not in shared}
            has_fork, read = has_fork or not read.isdisjoint(flowing), read | flowing
            places |= dict.fromkeys(new, -1)
            digest = hash((digest, forms[place], *(places.get(edge, -2 - (edge in shared)) for edge in step.operands)))
            places |= {edge: 8 * (place - start) + number for number, edge in enumerate(step.outputs)}
            live = {edge for edge in (*live, *step.outputs) if last_read.get(edge, 0) > place}
            if inputs == 1 and len(live) == 1 and layers > 1:
                yield digest, _Occurrence(start, place + 1, has_fork)


def blocks(steps: Sequence[Step], outputs: Sequence[Edge]) -> tuple[list[Step], list[tuple[Owner, list[Step]]]]:
    """Give the steps in a new order, and the calls of the blocks that save lines. Their layers get plain names."""
    shared = _shared_inputs(steps)
    steps = _in_order(steps, shared, outputs)
    alike: dict[int, list[_Occurrence]] = {}
    for digest, occurrence in _occurrences(steps, shared, outputs):
        alike.setdefault(digest, []).append(occurrence)
    candidates = [found for found in alike.values() if len(found) > 1]
    # Each step is about half a line of `forward`, and each layer also takes a line of `__init__`.
    lines = [0.0]
    for step in steps:
        lines.append(lines[-1] + 0.5 + _has_weights(step))
    taken, calls = [False] * len(steps), []

    def still_free(found: list[_Occurrence]) -> list[_Occurrence]:
        kept: list[_Occurrence] = []
        for one in found:
            if (not kept or kept[-1].stop <= one.start) and not any(taken[one.start : one.stop]):
                kept.append(one)
        return kept

    def saving(found: list[_Occurrence]) -> float:
        return (len(found) - 1) * (lines[found[0].stop] - lines[found[0].start] - 1) if found else 0

    def merit(found: list[_Occurrence]) -> tuple[bool, float, bool]:
        """A block with a skip connection comes before the plain runs of layers within it."""
        # The calls count as free, so that a block comes before a run of several of it.
        return found[0].has_fork, saving(found) + len(found), not isinstance(steps[found[0].start].operator, Pointwise)

    while candidates := [found for found in map(still_free, candidates) if saving(found) >= _LINES_OF_A_CLASS]:
        best = max(candidates, key=merit)
        class_name = _class_name(steps[best[0].start : best[0].stop])
        for start, stop, _ in best:
            taken[start:stop] = [True] * (stop - start)
            _name_plainly(steps[start:stop])
            calls.append((Owner("block", class_name, object()), steps[start:stop]))
    return steps, calls


def _class_name(steps: Sequence[Step]) -> str:
    if any(isinstance(step.operator, Attention | MultiheadAttention) for step in steps):
        return "AttentionBlock"
    given = set(free_edges(steps))
    sums = [step for step in steps if step.operator == Pointwise("add")]
    if any(not given.isdisjoint(step.inputs) for step in sums):
        return "ResidualBlock"
    has_branches = any(len(set(readers)) > 1 and edge.values is None for edge, readers in users(steps).items())
    is_convolving = any(isinstance(step.operator, Convolution) for step in steps)
    return "BranchedBlock" if has_branches else "ConvBlock" if is_convolving else "Block"


def _name_plainly(steps: Sequence[Step]) -> None:
    """Name each step after what it does, so that all calls of a block are written alike."""
    words = [_NAMES.get(step.kind) or str(getattr(step.operator, "function", step.kind)) for step in steps]
    seen = collections.Counter[str]()
    for step, word in zip(steps, words, strict=True):
        seen[word] += 1
        step.name, step.path = f"{word}{seen[word] if words.count(word) > 1 else ''}", ()


def number_runs(steps: Sequence[Step]) -> None:
    """Give consecutive calls of blocks the paths of a list, where each takes the result of the one before it."""
    calls = collections.Counter(step.key for step in steps)
    runs: list[list[Step]] = []
    readers = users(steps)
    for step in steps:
        if not isinstance(step.operator, Nested) or len(step.outputs) > 1 or calls[step.key] > 1:
            continue
        follows = (run for run in runs if step.inputs == [*run[-1].outputs, *run[-1].inputs[1:]])
        alike = (run for run in follows if _family(run[-1]) == _family(step))
        run = next((run for run in alike if len(readers[run[-1].outputs[0]]) == 1), None)
        if run:
            run.append(step)
        else:
            runs.append([step])
    long = [run for run in runs if len(run) >= _SHORTEST_RUN - (run[0].name == "block")]
    for number, run in enumerate(long, 1):
        for place, step in enumerate(run):
            step.path = ("blocks" if len(long) == 1 else f"stage{number}", str(place))


def _family(step: Step) -> str:
    return "" if step.name == "block" else re.sub(r"_?\d+$", "", step.bodies[0].name)
