"""Join a module's repeated calls along time, so that a run in steps or chunks can be set beside a whole pass."""

import collections
import heapq
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from porter.proof import views
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Shape

# The parts make up a value of the other model if they are this close to it.
_SAME = 1e-3
_MOST_TRIED = 8


class Steps(NamedTuple):
    """How a run cuts its sequence."""

    lengths: tuple[int, ...]
    samples: int


#: By their number.
Cuts = Mapping[int, Steps]


def _groups(trace: Trace) -> list[list[Call]]:
    """The calls that one place in the model's code made."""
    found = collections.defaultdict(list)
    for call in trace.calls:
        if call.kind not in ("input", "output"):
            found[call.identity, call.line].append(call)
    return list(found.values())


def _sizes(group: Sequence[Call]) -> tuple[int, ...]:
    return tuple(call.outputs[0].size for call in group)


def cuts_of(trace: Trace, other: Trace) -> Cuts:
    """Find the layers that run several times, on parts of what the other model handles otherwise."""
    repeated = [group for group in _groups(trace) if len(group) > 1 and group[0].weights]
    if not repeated:
        return {}
    cut_alike = {_sizes(group) for group in _groups(other) if group[0].weights}
    wholes = collections.defaultdict(list)
    for values in (values for call in other.calls for values in call.outputs):
        wholes[values.size].append(values)
    found: dict[int, Steps] = {}
    tried = collections.Counter[int]()
    for group in repeated:
        tried[len(group)] += 1
        if len(group) in found or tried[len(group)] > _MOST_TRIED or _sizes(group) in cut_alike:
            continue
        inputs = [call.inputs[0] for call in group if call.inputs]
        for parts in (inputs, [call.outputs[0] for call in group]):
            if len(parts) == len(group) and (steps := _steps_making(parts, wholes[sum(part.size for part in parts)])):
                found.setdefault(len(group), steps)
    return found


def _steps_making(parts: Sequence[Array], wholes: Sequence[Array]) -> Steps | None:
    for axis in _joinable_axes(parts) if wholes else ():
        if views.closest(wholes, [np.concatenate(parts, axis)]).error <= _SAME:
            return Steps(tuple(part.shape[axis] for part in parts), len(parts[0]) if axis else 1)
    return None


def _joinable_axes(parts: Sequence[Array]) -> list[int]:
    """The first axis comes last, since it is usually the batch."""
    axes = [*range(1, parts[0].ndim), 0] if parts[0].ndim else []
    return [axis for axis in axes if len({(part.ndim, *np.delete(part.shape, axis)) for part in parts}) == 1]


def _time_axis(parts: Sequence[Array], steps: Steps, shapes: Collection[Shape]) -> int | None:
    """The axis that grows as the steps do. `shapes` are the other model's, which settle it among equal steps."""
    if len({part.ndim for part in parts}) > 1:
        return None
    best, best_rank = None, (False, False)
    for axis in _joinable_axes(parts):
        lengths = [part.shape[axis] for part in parts]
        if len({length / step for length, step in zip(lengths, steps.lengths, strict=True)}) > 1:
            continue
        whole = (*parts[0].shape[:axis], sum(lengths), *parts[0].shape[axis + 1 :])
        rank = (whole in shapes or len(set(lengths)) > 1, lengths[0] == steps.lengths[0])
        if rank > best_rank:
            best, best_rank = axis, rank
    return best


def _concatenated(parts: Sequence[Array], axis: int, steps: Steps) -> Array:
    """A dense layer may see the steps of all the samples as one axis of rows."""
    if axis == 0 and parts[0].ndim > 1 and len(parts[0]) == steps.samples * steps.lengths[0]:
        by_sample = [part.reshape(steps.samples, -1, *part.shape[1:]) for part in parts]
        return np.concatenate(by_sample, 1).reshape(-1, *parts[0].shape[1:])
    return np.concatenate(parts, axis)


def _joined_call(calls: list[Call], steps: Steps, shapes: Collection[Shape]) -> Call | None:
    if len({len(call.outputs) for call in calls}) > 1:
        return None
    columns = list(zip(*(call.outputs for call in calls), strict=True))
    axes = [_time_axis(parts, steps, shapes) for parts in columns]
    if axes[0] is None:
        return None
    # An output that has no time axis is a state, of which the last counts.
    both = zip(columns, axes, strict=True)
    outputs = [parts[-1] if axis is None else _concatenated(parts, axis, steps) for parts, axis in both]
    return replace(calls[0], outputs=outputs, steps=calls, time_axis=axes[0])


def joined(trace: Trace, cuts: Cuts, other: Trace) -> Trace:
    """Give a copy of the trace in which each place's calls are one, where their values can be joined."""
    if not cuts:
        return trace
    shapes = {values.shape for call in other.calls for values in call.outputs}
    new: dict[Call, Call] = {}
    steps_of: dict[Call, Steps] = {}
    for group in _groups(trace):
        # One line may run several times in a step, as for the queries and then for the keys.
        fitting = [count for count in cuts if len(group) == count or not (len(group) % count or group[0].weights)]
        per_step = len(group) // max(fitting) if fitting else 0
        for calls in (group[rank::per_step] for rank in range(per_step)):
            if call := _joined_call(calls, cuts[len(calls)], shapes):
                new |= dict.fromkeys(calls, call)
                steps_of[call] = cuts[len(calls)]
    new = {call: new.get(call) or replace(call, steps=[call]) for call in trace.calls}
    calls = list(dict.fromkeys(new.values()))
    for call in calls:
        parents = (new[parent] for step in call.steps for parent in step.parents)
        call.parents = [parent for parent in dict.fromkeys(parents) if parent is not call]
        if call in steps_of:
            call.inputs = _joined_inputs(call, steps_of[call], shapes)
    # Outputs without names are paired by their order, so they keep it.
    inner = [call for call in _in_order(calls) if call.kind != "output"]
    return replace(trace, calls=inner + [call for call in calls if call.kind == "output"], unjoined=trace)


def _joined_inputs(call: Call, steps: Steps, shapes: Collection[Shape]) -> list[Array]:
    """Where a joined parent made an input, it is that parent's own array, by which a diagnosis finds the parent."""
    made = {
        id(part): whole
        for parent in call.parents
        if parent.time_axis is not None
        for part, whole in zip(parent.steps[0].outputs, parent.outputs, strict=True)
    }
    inputs = []
    for parts in zip(*(step.inputs for step in call.steps), strict=False):
        axis = None if id(parts[0]) in made else _time_axis(parts, steps, shapes)
        inputs.append(made.get(id(parts[0]), parts[0]) if axis is None else _concatenated(parts, axis, steps))
    return inputs


def _in_order(calls: list[Call]) -> list[Call]:
    """Put each call after its parents. A state that one step hands to the next makes a cycle, which is cut."""
    places = {call: place for place, call in enumerate(calls)}
    waiting = {call: len(call.parents) for call in calls}
    readers = Trace(calls).consumers()
    ready = [places[call] for call in calls if not call.parents]
    done: dict[Call, None] = {}
    earliest = itertools.filterfalse(done.__contains__, calls)
    while len(done) < len(calls):
        call = calls[heapq.heappop(ready)] if ready else next(earliest)
        call.parents = [parent for parent in call.parents if parent in done]
        done[call] = None
        for reader in readers[call]:
            waiting[reader] -= 1
            if not waiting[reader] and reader not in done:
                heapq.heappush(ready, places[reader])
    return list(done)
