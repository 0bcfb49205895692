"""Why a GGUF file differs from its source: its tensors, its keys, or what llama.cpp makes of them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.formats import gguf_blocks
from porter.formats.checkpoint import Tensor
from porter.formats.gguf_blocks import Encoded
from porter.formats.gguf_files import Gguf
from porter.proof.gguf import weights
from porter.proof.gguf.comparison import Sides, Variation
from porter.proof.gguf.weights import CheckedTensor, Fidelity
from porter.support.arrays import Array, only
from porter.support.errors import some
from porter.verdict.report import Cause
from porter.verdict.standard import Standard

_KINDS_OF_KEYS = {r"epsilon": "norm-epsilon", r"rope|context": "positions", r"attention|attn": "attention"}
#: A soft cap of this size has no effect.
_HUGE_CAP = 1e6
_SEARCHED_ROWS = 16


@dataclass(frozen=True)
class Suspect:
    """A way in which the file differs from one that porter would write, and the change that undoes it."""

    change: Variation
    kind: str
    finding: str
    at: str


def _shown(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _are_same(key: str, expected: object, found: object) -> bool:
    if isinstance(expected, float) and isinstance(found, float):
        are_huge_caps = "softcapping" in key and min(expected, found) >= _HUGE_CAP
        return are_huge_caps or math.isclose(expected, found, rel_tol=1e-6)
    return type(expected) is type(found) and expected == found


def of_keys(file: Gguf, expected: Mapping[str, Any], *, is_complete: bool) -> Iterator[Suspect]:
    """With `is_complete`, a key of the architecture that is not `expected` is a suspect too."""
    own = [key for key in file.keys if key.startswith(f"{file.architecture}.")] if is_complete else []
    for key in dict.fromkeys([*expected, *own]):
        right, found = expected.get(key), file.get(key)
        if _are_same(key, right, found):
            continue
        if found is None:
            finding = f"the file lacks {key}, which must be {_shown(right)}"
        elif right is None:
            finding = f"the file has {key} = {_shown(found)}, and the source has nothing like that"
        elif right == found:
            finding = f"{key} has another type than llama.cpp reads"
        else:
            finding = f"{key} is {_shown(found)}, but the source's is {_shown(right)}"
        kind = next((kind for pattern, kind in _KINDS_OF_KEYS.items() if re.search(pattern, key)), "operation")
        yield Suspect(Variation(keys={key: right}), kind, finding, key)


def of_rope_tensor(name: str, expected: Tensor | None, is_stored: bool) -> Suspect:
    finding = f"{name} holds other divisors of RoPE's frequencies than the source has"
    if expected is None:
        finding = f"the file scales RoPE by {name}, and the source does not"
    elif not is_stored:
        finding = f"the file lacks {name}, and so the source's scaling of RoPE"
    return Suspect(Variation(tensors={name: Encoded.of(expected) if expected else None}), "positions", finding, name)


def smallest_mend(sides: Sides, suspects: Sequence[Suspect], batch: Batch, error: float) -> list[Suspect]:
    """The suspects whose changes together make the models agree, leaving out those that are not needed for that."""

    def mends(chosen: Sequence[Suspect]) -> bool:
        return bool(chosen) and sides.agree(reduce(Variation.__or__, (one.change for one in chosen)), batch, error)

    needed = list(suspects)
    if not mends(needed):
        return []
    for suspect in reversed(suspects):
        if mends(others := [other for other in needed if other is not suspect]):
            needed = others
    return needed


def hidden_by_rounding(sides: Sides, suspects: Sequence[Suspect], batch: Batch) -> Suspect | None:
    """The first wrong key that changes llama.cpp's logits at all, which its own rounding may hide from the proof."""
    runner, ids = sides.target.exact, only(batch.inputs)
    for suspect in suspects:
        if not np.array_equal(
            runner.copy.varied(suspect.change.keys, suspect.change.tensors).logits(ids), runner.logits(ids)
        ):
            return suspect
    return None


def cause_of(mend: Sequence[Suspect]) -> Cause:
    findings = [mend[0].finding, *(f"Also, {suspect.finding}" for suspect in mend[1:])]
    what = "the source changed likewise" if all(suspect.change.settings for suspect in mend) else "that corrected"
    return Cause(mend[0].kind, ".\n".join([*findings, f"With {what}, the logits agree."]))


@dataclass(frozen=True)
class WrongTensors:
    """The tensors of a file that are not the source's."""

    file: Gguf
    expected: Mapping[str, Tensor]
    #: Those that both have in one shape. The others are missing, misshapen or unknown.
    checked: Mapping[str, CheckedTensor]
    names: Sequence[str]
    #: For a tensor into which a trait is folded: its values without that, the kind of cause, and what is missing then.
    unfolded: Mapping[str, tuple[Tensor, str, str]]
    standard: Standard

    def suspect(self) -> Suspect:
        name = self.names[0]
        kind, finding = self._relation(name)
        if len(self.names) > 1:
            finding += f". It is one of {len(self.names)} tensors that differ"
        right = {name: Encoded.of(self.expected[name]) if name in self.expected else None for name in self.names}
        return Suspect(Variation(tensors=right), kind, finding, name)

    def _relation(self, name: str) -> tuple[str, str]:
        if name not in self.file.tensors:
            return "weights-differ", f"the file lacks {name}"
        if name not in self.expected:
            return "weights-differ", f"the file has {name}, and the source has no such tensor"
        stored, expected = self.file.tensors[name], self.expected[name]
        if stored.shape != expected.shape:
            is_transposed = stored.shape == expected.shape[::-1]
            kind = "weights-permuted" if is_transposed else "weights-differ"
            return kind, f"{name} has the shape {stored.shape}, but the source's has {expected.shape}"
        if name in self.unfolded and self._holds(stored, self.unfolded[name][0]):
            _, kind, what = self.unfolded[name]
            return kind, f"{name} holds the source's values as they are, but {what}"
        for other, tensor in self.expected.items():
            if other != name and tensor.shape == stored.shape and self._holds(stored, tensor):
                return "weights-swapped", f"{name} holds the values of {other}"
        return self._by_values(name, expected.read().astype(np.float32), stored.in_float32().read())

    def _limit(self, stored: Encoded) -> float:
        """What two rows may differ by, since a file may also have passed through bfloat16."""
        return max(weights.row_limit(kind, self.standard) for kind in (stored.kind, gguf_blocks.BF16))

    def _holds(self, stored: Encoded, tensor: Tensor) -> bool:
        if not _is_near(next(gguf_blocks.bands_of(tensor)), next(stored.bands()), self._limit(stored)):
            return False
        return weights.check(tensor, stored, self.standard).fit < Fidelity.WRONG

    def _by_values(self, name: str, expected: Array, actual: Array) -> tuple[str, str]:
        checked, limit = self.checked[name], self._limit(self.file.tensors[name])
        if not np.isfinite(actual).all():
            return "non-finite", f"{name} holds NaN or infinity"
        shift = float(np.median(actual - expected)) if expected.ndim == 1 else 0
        if abs(shift) > 0.5 and _is_near(expected + shift, actual, limit):
            return "norm-form" if "norm" in name else "weights-differ", f"{name} is the source's plus {shift:.3g}"
        if checked.error > limit and (rearranged := _rearrangement(name, expected, actual, checked.wrong_rows, limit)):
            return rearranged
        factor = float(np.vdot(expected, actual)) / (float(np.vdot(expected, expected)) or 1)
        if not actual.any():
            return "weights-differ", f"{name} is all zeros"
        if abs(factor - 1) > checked.error / 3 and _is_near(factor * expected, actual, limit):
            digits = 2 if limit > self.standard.gross and abs(factor - 1) > self.standard.gross else 3
            return "weights-differ", f"{name} is {round(factor, digits) or factor:.3g} times the source's"
        rows, count = checked.wrong_rows, expected.size // expected.shape[-1]
        beyond = f"from the source's by more than {self.file.tensors[name].kind.name} rounds"
        if len(rows) <= count / 10:
            return "weights-differ", f"rows {some([str(row) for row in rows])} of {name} differ {beyond}"
        return "weights-differ", f"{name} differs {beyond}: by {checked.error:.2g} in all"


def _is_near(expected: Array, actual: Array, limit: float) -> bool:
    return bool(np.linalg.norm(expected - actual) <= limit * np.linalg.norm(expected))


def _rearrangement(
    name: str, expected: Array, actual: Array, wrong_rows: Array, limit: float
) -> tuple[str, str] | None:
    if expected.ndim == 1:
        is_shuffled = _is_near(np.sort(expected), np.sort(actual), 2.0**-8) and np.ptp(expected) > 0
        return ("weights-permuted", f"{name} has the right values in the wrong order") if is_shuffled else None
    if expected.ndim == 3 and (origins := _origins(expected, actual, np.arange(len(actual)), limit)):
        moved = [f"{place} is {origin}" for place, origin in origins.items() if place != origin]
        return "weights-swapped", f"{name} has the source's experts in another order: {some(moved, 4)}"
    flipped = expected.swapaxes(-1, -2)
    if _is_near(flipped.reshape(actual.shape), actual, limit):
        return "weights-permuted", f"{name} is transposed"
    rows, found = (values.reshape(-1, values.shape[-1]) for values in (expected, actual))
    if len(wrong_rows) > len(rows) / 10 and _origins(rows, found, wrong_rows[:_SEARCHED_ROWS], limit):
        hint = ", as for the other form of RoPE" if re.search(r"attn_[qk]\.", name) else ""
        return "weights-permuted", f"{name} has the right rows in the wrong order{hint}"
    if _origins(rows.T, found.T, np.arange(min(_SEARCHED_ROWS, rows.shape[1])), limit):
        return "weights-permuted", f"{name} has the right columns in the wrong order"
    return None


def _origins(expected: Array, actual: Array, places: Array, limit: float) -> dict[int, int]:
    """For each of these slices of `actual`, the slice of `expected` that it is. Empty unless all are found."""
    right, found = expected.reshape(len(expected), -1), actual.reshape(len(actual), -1)[places]
    nearest = np.argmin(np.square(right).sum(1) - 2 * found @ right.T, axis=1)
    are_found = all(_is_near(right[origin], values, limit) for origin, values in zip(nearest, found, strict=True))
    return dict(zip(places.tolist(), nearest.tolist(), strict=True)) if are_found and (nearest != places).any() else {}
