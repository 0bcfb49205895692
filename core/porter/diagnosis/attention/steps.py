"""Find the attention before a site. That of a decoder's steps is put together into the one that they stand for."""

from collections.abc import Mapping, Sequence

import numpy as np

from porter.diagnosis.alignment import Stretch, common_name
from porter.diagnosis.attention import core
from porter.diagnosis.attention.core import Core, Habit, Operand
from porter.running.trace import Call, Trace
from porter.support.arrays import Array


def is_top_left(hidden: Array) -> bool:
    """Whether a causal mask starts at the first key, although the queries are the last of more keys."""
    rows, columns = hidden.shape[1:]
    return rows < columns and np.array_equal(hidden.all(0), ~np.tri(rows, columns, dtype=bool))


def _key_positions(step: Core, start: int, known: dict[bytes, int]) -> tuple[Array, Habit | None]:
    """The position of each of a step's keys, or -1 for an empty slot. A cache may hold them in any order."""
    count, columns = step.shares.shape[1], np.moveaxis(step.keys.heads, 1, 0)
    marks = [column.tobytes() if column.any() else None for column in columns]
    new = [mark for mark in marks if mark and mark not in known]
    if len(set(new)) == len(new) == count:
        known.update({mark: start + place for place, mark in enumerate(new)})
        return np.array([known[mark] if mark else -1 for mark in marks]), None
    positions = np.arange(start + count - len(marks), start + count)
    known.update({mark: int(position) for mark, position in zip(marks, positions, strict=True) if mark})
    return np.maximum(positions, -1), Habit.CHANGES_KEYS if len(new) > count else None


def _assembled(steps: Sequence[Core], joined: Mapping[Call, Call]) -> Core | None:
    """`joined` gives the call of the joined trace that stands for each call of a step."""
    if len({(len(step.shares), step.keys.heads.shape[2]) for step in steps}) > 1:
        return None
    queries = np.concatenate([step.queries.heads for step in steps], 1)
    heads, length, _ = queries.shape
    keys, values = np.zeros(queries.shape), np.zeros((heads, length, steps[0].values.heads.shape[2]))
    scores, shares = np.full((heads, length, length), -np.inf), np.zeros((heads, length, length))
    held = np.zeros((length, length), bool)
    known: dict[bytes, int] = {}
    habit, start = None, 0
    for step in steps:
        rows = slice(start, start + step.shares.shape[1])
        positions, changes = _key_positions(step, start, known)
        filled, is_new = positions >= 0, positions >= start
        keys[:, positions[is_new]], values[:, positions[is_new]] = (
            step.keys.heads[:, is_new],
            step.values.heads[:, is_new],
        )
        scores[:, rows, positions[filled]] = step.scores[..., filled]
        shares[:, rows, positions[filled]] = step.shares[..., filled]
        held[rows, positions[filled]] = True
        habit = habit or changes or (Habit.TOP_LEFT if is_top_left(step.hidden) and filled.all() else None)
        habit = habit or (Habit.SEES_EMPTY_SLOTS if step.shares[..., ~filled].any() else None)
        start = rows.stop
    last = steps[-1]
    return Core(
        softmax=joined[last.softmax],
        mix=joined[last.mix],
        queries=Operand(joined[last.queries.call], queries),
        keys=Operand(joined[last.keys.call], keys),
        values=Operand(joined[last.values.call], values),
        scores=scores,
        shares=shares,
        held=held,
        habit=habit,
    )


def before_end(side: Stretch) -> Core | None:
    """Find the first attention between the last layers that agree and the value that differs."""

    def goes_on(call: Call) -> bool:
        return not (call.weights and side.has_twin(call))

    softmaxes = [call for call in side.end.ancestors(goes_on) if common_name(call) == "softmax"]
    if side.trace.unjoined:
        places = dict.fromkeys((softmax.name, softmax.line) for softmax in side.in_order(softmaxes))
        return next(filter(None, (_of_all_steps(side.trace, place) for place in places)), None)
    return next(filter(None, (core.around(side.trace, softmax) for softmax in side.in_order(softmaxes))), None)


def _of_all_steps(trace: Trace, place: tuple[str, str]) -> Core | None:
    assert trace.unjoined
    calls = [
        call for call in trace.unjoined.calls if (call.name, call.line) == place and common_name(call) == "softmax"
    ]
    steps = list(filter(None, (core.around(trace.unjoined, softmax) for softmax in calls)))
    joined = {step: call for call in trace.calls for step in call.steps}
    return _assembled(steps, joined) if len(steps) == len(calls) else None
