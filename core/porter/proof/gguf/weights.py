"""Check that each tensor of a GGUF file is the source's, rounded to its type."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from porter.formats import gguf_blocks
from porter.formats.checkpoint import Tensor
from porter.formats.gguf_blocks import BF16, F16, F32, Q8_0, BlockType, Encoded
from porter.running.rounding import RoundedWeight
from porter.support.arrays import Array
from porter.verdict.standard import Standard

#: The types that round each value to the nearest of some even steps, each with how many values share those steps.
_GRIDS = dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K"), 32)
_GRIDS |= dict.fromkeys(("Q2_K", "Q3_K", "Q6_K"), 16)
#: With an importance matrix, these fit their scale again after they have rounded.
_REFITTED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1")
_QUANTIZED_BY_PACKAGE = ("TQ1_0", "TQ2_0", "MXFP4")
#: A scale is a float16: this is its relative rounding twice over, and half of its smallest value.
_SCALE_ROUNDING, _SMALLEST_SCALE = 2.0**-10, 2.0**-25
_ROWS_OF_A_HEAD = 32


class Fidelity(IntEnum):
    """How a stored tensor relates to the source's, from the best to the worst."""

    IDENTICAL = auto()
    #: Every value is the source's, rounded.
    ROUNDED = auto()
    #: The type has no such test, but no row is further off than its rounding explains.
    NEAR = auto()
    #: No row is too far off, but some values are not those that the source's round to.
    UNCLEAR = auto()
    WRONG = auto()


@dataclass(frozen=True)
class CheckedTensor:
    fit: Fidelity
    #: The relative L2 error of the whole, and the rows that are wrong. A stack's rows are counted through.
    error: float
    wrong_rows: Array


def row_limit(kind: BlockType, standard: Standard) -> float:
    """The largest relative error that a row of this type can have."""
    if kind.dtype:
        return 2 * 2.0 ** -{F16: 11, BF16: 8}.get(kind, 20)
    bits = int(re.findall(r"\d", kind.name)[0])
    # The coarser IQ types give up the rows that their importance matrix calls unimportant.
    return standard.most_row_errors[bits - 1 - kind.name.startswith(("IQ2", "IQ3"))]


def check(expected: Tensor, stored: Encoded, standard: Standard, *, has_importances: bool = False) -> CheckedTensor:
    """`has_importances` says that the file was quantized with an importance matrix."""
    fit, squares, wrong = Fidelity.IDENTICAL, np.zeros(2), []
    for right, found in zip(gguf_blocks.bands_of(expected), stored.bands(), strict=True):
        with np.errstate(all="ignore"):
            of_band, rows = _of_band(right, found, stored.kind, standard, has_importances)
            squares += [np.square(right - found).sum(dtype=np.float64), np.square(right).sum(dtype=np.float64)]
        fit = max(fit, of_band)
        wrong.append(rows)
    error = float(np.sqrt(squares[0] / squares[1])) if squares[1] else float(squares[0] != 0)
    return CheckedTensor(fit, error, np.flatnonzero(np.concatenate(wrong)))


def _of_band(
    right: Array, found: Array, kind: BlockType, standard: Standard, has_importances: bool
) -> tuple[Fidelity, Array]:
    no_rows = np.zeros(len(right), bool)
    if np.array_equal(right, found):
        return Fidelity.IDENTICAL, no_rows
    if kind.dtype:
        return _of_floats(right, found, kind, standard)
    requantized = (_through(original, kind) for original in _originals(right, kind))
    if kind.name in _QUANTIZED_BY_PACKAGE and any(np.array_equal(values, found) for values in requantized):
        return Fidelity.ROUNDED, no_rows
    wrong = _far_rows(right, found, kind, standard) | (scale_ratios(right, found) > standard.most_scale_share)
    if wrong.any():
        return Fidelity.WRONG, wrong
    if kind.name not in _GRIDS:
        return Fidelity.NEAR, no_rows
    steps = _Steps(found, kind)
    if not all(steps.rows_off(original, 0.5).any() for original in _originals(right, kind)):
        return Fidelity.ROUNDED, no_rows
    if has_importances and kind.name in _REFITTED:
        return Fidelity.NEAR, no_rows
    # Nothing finer than Q8_0 could have been rounded twice.
    wrong = steps.rows_off(right, 0.5 if kind is Q8_0 else standard.gross_steps)
    return Fidelity.WRONG if wrong.any() else Fidelity.UNCLEAR, wrong


def _through(values: Array, kind: BlockType) -> Array:
    return gguf_blocks.decoded(gguf_blocks.encoded(values, kind).reshape(len(values), -1), kind)


def _originals(right: Array, kind: BlockType) -> Iterator[Array]:
    """The source's values, and what they are in each finer file that a quantizer may have started from."""
    yield right
    in_16_bits = [_through(right, F16), _through(right, BF16)]
    yield from in_16_bits
    if not kind.dtype and kind is not Q8_0:
        yield from (_through(values, Q8_0) for values in (right, *in_16_bits))


def _of_floats(right: Array, found: Array, kind: BlockType, standard: Standard) -> tuple[Fidelity, Array]:
    if kind not in (F32, F16, BF16):
        return Fidelity.WRONG, np.ones(len(right), bool)
    if np.array_equal(_through(right, kind), found):
        return Fidelity.ROUNDED, np.zeros(len(right), bool)
    weight = RoundedWeight.of_floats("", "", found, kind.dtype)
    fewest: Array = np.ones(len(right), bool)
    for original in _originals(right, kind):
        wrong = np.asarray(~(weight.steps_from(original) <= standard.most_steps).all(1))
        if not wrong.any():
            return Fidelity.IDENTICAL if kind is F32 and original is right else Fidelity.ROUNDED, wrong
        fewest = min(fewest, wrong, key=np.sum)
    return Fidelity.WRONG, fewest


def _underflow(kind: BlockType) -> float:
    """How far a value can move because its block's scale is too small for a float16. Large blocks have two scales."""
    return _SMALLEST_SCALE * (128 if kind.values <= 32 else 4096)


def _exceed(right: Array, found: Array, width: int, limit: float, kind: BlockType) -> Array:
    gaps, sizes = (np.linalg.norm(values.reshape(-1, width), axis=1) for values in (right - found, right))
    return np.asarray(~(gaps <= limit * np.maximum(sizes, np.median(sizes)) + _underflow(kind) * width**0.5))


def _far_rows(right: Array, found: Array, kind: BlockType, standard: Standard) -> Array:
    """A single damaged block hardly moves a long row, so the finer types are judged by blocks too."""
    limit = row_limit(kind, standard)
    wrong = _exceed(right, found, right.shape[1], limit, kind)
    if limit < standard.most_weight_error:
        of_block = min(standard.gross_steps * limit, 1 - standard.gross)
        wrong |= _exceed(right, found, kind.values, of_block, kind).reshape(len(right), -1).any(1)
    return wrong


def scale_ratios(right: Array, found: Array) -> Array:
    """For each row: how far the rows around it are scaled, as a share of their error. Rounding scales hardly at all."""
    starts = np.arange(0, max(len(right) - _ROWS_OF_A_HEAD + 1, 1), _ROWS_OF_A_HEAD)

    def summed(first: Array, second: Array) -> Array:
        return np.add.reduceat(np.einsum("ij,ij->i", first, second).astype(np.float64), starts)

    gaps, signs, counts = found - right, np.sign(right), np.diff(starts, append=len(right))
    errors = np.sqrt(summed(gaps, gaps) / summed(right, right))
    # One clipped outlier can move the first estimate, and values that round to zero the second.
    by_squares, by_sizes = summed(gaps, right) / summed(right, right), summed(gaps, signs) / summed(right, signs)
    scaled = np.where(by_squares * by_sizes > 0, np.minimum(np.abs(by_squares), np.abs(by_sizes)), 0)
    # The best rounding shrinks by the square of its error, and a few values differ by chance.
    explained = errors**2 + 4 * errors / np.sqrt(counts * right.shape[1]) + 2.0**-8
    return np.repeat(np.nan_to_num((scaled - explained) / errors, neginf=0), counts)


class _Steps:
    """The grid of each block, as far as its values show it. Their smallest gap is a whole number of steps."""

    def __init__(self, found: Array, kind: BlockType) -> None:
        self._values = found.reshape(-1, _GRIDS[kind.name])
        ordered = np.sort(self._values, axis=1)
        gaps = np.diff(ordered)
        self._size = np.where(gaps > 0, gaps, np.inf).min(1, keepdims=True)
        self._lowest, self._highest = ordered[:, :1], ordered[:, -1:]
        self._slack = _SCALE_ROUNDING * np.maximum(-self._lowest, self._highest) + 128 * _SMALLEST_SCALE

    def rows_off(self, original: Array, steps: float) -> Array:
        """The rows in which a value is further off than this many steps. One beyond its block's ends was clipped."""
        within = np.clip(original.reshape(self._values.shape), self._lowest, self._highest)
        is_off = np.abs(within - self._values) > steps * self._size + self._slack
        return np.asarray(is_off.reshape(len(original), -1).any(1))
