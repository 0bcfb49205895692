"""Pair what a file's own model gives with the probes of its rebuild."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from porter.declare.tolerance import TOLERANCE
from porter.proof.hosted import Values
from porter.support.arrays import Array, Inputs
from porter.verdict.measure import relative_error
from porter.verdict.standard import Pair, judge, outputs_agree

# Far above what another batch size does to the rounding, and far below what training mode does.
_UNSTEADY = 1e-2


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


#: What a model may end in that its port leaves to the user.
_VIEWS: Mapping[str, Callable[[Array], Array]] = {
    "": lambda logits: logits,
    "softmax": lambda logits: np.exp(_log_softmax(logits)),
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "log-softmax": _log_softmax,
}


@dataclass(frozen=True)
class FileOutputs:
    """The own model's values, in the canonical layout."""

    values: Values
    fed: Inputs
    #: It was fed pixels, and not what the rebuild takes.
    is_raw: bool


@dataclass(frozen=True)
class Agreement:
    probes: Sequence[str]
    is_raw: bool
    #: For each probe, the view of it that the own model gives.
    views: Sequence[str] = ()
    #: The own model's other outputs.
    unpaired: Sequence[str] = ()


def with_every(answer: FileOutputs, outputs: Values, nudged: Values | None = None) -> Agreement | None:
    """If it gives each of the rebuild's outputs. `nudged` is a second run of the rebuild, which shows its noise."""
    views, paired = [], set()
    for probe, values in outputs.items():
        found = [
            (view, name)
            for view in (_VIEWS if values.ndim > 1 else [""])
            for name, own in answer.values.items()
            if _agree(own, values, nudged[probe] if nudged else None, view)
        ]
        if not found:
            return None
        views.append(found[0][0])
        paired |= {name for _, name in found}
    unpaired = [name for name in answer.values if name not in paired]
    return Agreement(list(outputs), answer.is_raw, views, unpaired) if outputs else None


def deepest(answers: Iterable[FileOutputs], probes: Values, nudged: Values | None = None) -> Agreement | None:
    """At the last probe that any of its values equals."""
    for answer in answers:
        for probe, values in reversed(probes.items()):
            if any(_agree(own, values, nudged[probe] if nudged else None) for own in answer.values.values()):
                return Agreement([probe], answer.is_raw)
    return None


def least_gap(answers: Sequence[FileOutputs], outputs: Values, probes: Values) -> float | None:
    """The relative error of the closest pair. None if no output of its own has a probe's shape."""
    candidates = [_flat(values) for values in probes.values()]
    candidates += [_viewed(values, view) for values in outputs.values() if values.ndim > 1 for view in _VIEWS]
    floats = [_flat(own) for answer in answers for own in answer.values.values() if own.dtype.kind == "f"]
    gaps = [relative_error(own, values) for own in floats for values in candidates if own.shape == values.shape]
    return min(gaps, default=None)


def vary(in_batch: Values, alone: Values) -> bool:
    """Whether the first sample gets another answer by itself."""
    pairs = [(in_batch[name][:1], values) for name, values in alone.items() if values.ndim and values.dtype.kind == "f"]
    return any(first.shape == again.shape and relative_error(first, again) > _UNSTEADY for first, again in pairs)


def _flat(values: Array) -> Array:
    """Some libraries keep a vector as a 1×1 map."""
    return values[:, :, 0, 0] if values.shape[2:] == (1, 1) else values


def _viewed(values: Array, view: str) -> Array:
    return _VIEWS[view](_flat(values).astype(np.float64)).astype(np.float32) if view else _flat(values)


def _agree(own: Array, rebuilt: Array, nudged: Array | None, view: str = "") -> bool:
    if _flat(own).shape != _flat(rebuilt).shape:
        return False
    expected, actual = _flat(own), _viewed(rebuilt, view)
    if nudged is None:
        return outputs_agree(expected, actual)
    noise = np.abs(actual - _viewed(nudged, view))
    return judge(Pair("output", "", "", expected, actual, output=True, noise=noise), TOLERANCE).passed
