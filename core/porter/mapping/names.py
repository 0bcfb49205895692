"""What a tensor's name says about it, and how to list many names briefly."""

import re
from collections.abc import Hashable, Iterable, Iterator

OPTIMIZER, EMA, TRAINING = "optimizer state", "EMA copy", "training state"

_OPTIMIZER = re.compile(
    r"(^|/)_?(\w*_)?(optimizers?|optim|opt)(_\w*)?/|\.OPTIMIZER_SLOT/|(^|/)beta[12]_power(_\d+)?$"
    r"|/(Adam|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|AdamW|Nadam)(_\d+)?$",
)
_EMA = re.compile(r"(^|[/.])(\w*_)?(?i:ema)(_\w*)?[/.]|/ExponentialMovingAverage$|(^|[/.])(averaged|swa)_model[/.]")
_TRAINING = re.compile(
    r"(^|/)(global_step|save_counter|step)(/\.ATTRIBUTES/VARIABLE_VALUE)?$"
    r"|^(\w*_)?(schedulers?|scaler|callbacks|loops|rng_states?|metrics|keras_api)(/|$)"
    r"|/(avg|biased|local_step)$"
)


def role(name: str) -> str | None:
    """Why a tensor is not one of the model's weights, if its name says so."""
    for pattern, reason in ((_OPTIMIZER, OPTIMIZER), (_EMA, EMA), (_TRAINING, TRAINING)):
        if pattern.search(name):
            return reason
    return None


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into a prefix of whole segments and the rest."""
    yield "", name
    for separator in re.finditer(r"[/.]", name):
        yield name[: separator.end()], name[separator.end() :]


def folded(rows: Iterable[tuple[str, Hashable]]) -> list[tuple[str, Hashable, int]]:
    """Merge rows that differ in one number only: (`layer.{0..11}.weight`, the value, 12)."""
    current = [(re.split(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])", name), value, 1) for name, value in rows]
    for slot in range(1, min(max((len(parts) for parts, _, _ in current), default=0), 16), 2):
        groups: dict[Hashable, list[tuple[list[str], Hashable, int]]] = {}
        for row in current:
            parts, value, _ = row
            key = (*parts[:slot], *parts[slot + 1 :], len(parts), value) if slot < len(parts) else id(row)
            groups.setdefault(key, []).append(row)
        current = []
        for group in groups.values():
            parts, value, _ = group[0]
            if len(group) > 1:
                parts = [*parts[:slot], _ranges([int(row[0][slot]) for row in group]), *parts[slot + 1 :]]
            current.append((parts, value, sum(count for _, _, count in group)))
    return [("".join(parts), value, count) for parts, value, count in current]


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
