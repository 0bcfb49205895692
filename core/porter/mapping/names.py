"""What a tensor's name says about it, and how to list many names briefly."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

OPTIMIZER, EMA, TRAINING = "optimizer state", "EMA copy", "training state"
COUNTER = "num_batches_tracked"

_OPTIMIZER = re.compile(
    r"(^|/)_?(\w*_)?(optimizers?|optim|opt)(_\w*)?/|\.OPTIMIZER_SLOT/|(^|/)beta[12]_power(_\d+)?$"
    r"|/(Adam|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|AdamW|Nadam|adam_[mv]|AdamWeightDecayOptimizer)(_\d+)?$",
)
_EMA = re.compile(r"(^|[/.])(\w*_)?(?i:ema)(_\w*)?[/.]|/ExponentialMovingAverage$|(^|[/.])(averaged|swa)_model[/.]")
_TRAINING = re.compile(
    r"(^|/)(global_step|save_counter|step)(/\.ATTRIBUTES/VARIABLE_VALUE)?$"
    r"|^(\w*_)?(schedulers?|scaler|callbacks|loops|rng_states?|metrics|keras_api)(/|$)"
    r"|/(avg|biased|local_step)$"
)
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_MOST_PIECES = 16
_MOST_LINES = 6


def role(name: str) -> str | None:
    """Classify a name as optimizer state, an EMA copy or training state. Return None for an ordinary weight."""
    for pattern, reason in ((_OPTIMIZER, OPTIMIZER), (_EMA, EMA), (_TRAINING, TRAINING)):
        if pattern.search(name):
            return reason
    return None


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a name into a prefix and the rest, at a `/` or a `.`."""
    yield "", name
    for separator in re.finditer(r"[/.]", name):
        yield name[: separator.end()], name[separator.end() :]


class _Folded(NamedTuple):
    #: The name, cut so that its numbers are at the odd positions.
    pieces: list[str]
    value: Hashable
    rows: int


def folded(rows: Iterable[tuple[str, Hashable]]) -> list[tuple[str, Hashable, int]]:
    """Merge rows that differ in one number only: (`layer.{0..11}.weight`, the value, 12)."""
    current = [_Folded(_NUMBER.split(name), value, 1) for name, value in rows]
    longest = max((len(row.pieces) for row in current), default=0)
    for slot in range(1, min(longest, _MOST_PIECES), 2):
        current = _merged_at(slot, current)
    return [("".join(row.pieces), row.value, row.rows) for row in current]


def _merged_at(slot: int, rows: list[_Folded]) -> list[_Folded]:
    groups: dict[Hashable, list[_Folded]] = {}
    for position, row in enumerate(rows):
        key: Hashable = position
        if slot < len(row.pieces):
            key = (*row.pieces[:slot], *row.pieces[slot + 1 :], row.value)
        groups.setdefault(key, []).append(row)
    merged = []
    for group in groups.values():
        pieces = list(group[0].pieces)
        if len(group) > 1:
            pieces[slot] = _ranges([int(row.pieces[slot]) for row in group])
        merged.append(_Folded(pieces, group[0].value, sum(row.rows for row in group)))
    return merged


def headed(heading: str, items: Sequence[str], hint: Callable[[str], str] = lambda _: "") -> list[str]:
    """Format the first few items under a heading, for an error message. `hint` adds a remark to an item."""
    lines = [f"  {heading:8} {item}{hint(item)}" for item in items[:_MOST_LINES]]
    if len(items) > _MOST_LINES:
        lines.append(f"  {'':8} and {len(items) - _MOST_LINES} more")
    return lines


def brief(names: Iterable[str]) -> list[str]:
    return [name for name, _, _ in folded((name, None) for name in names)]


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return "{" + ",".join(str(low) if low == high else f"{low}..{high}" for low, high in runs) + "}"
