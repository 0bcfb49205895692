"""Put rows whose scores tie into one order, since no framework promises any."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from porter.running.survey import Ranking
from porter.running.surveyor import are_tied
from porter.support.arrays import Array
from porter.verdict.pair import Key

Values = Mapping[Key, Array]
# Matching takes the square of the number of tied rows.
_MOST_TIED = 4096


@dataclass(frozen=True)
class Ties:
    """The outputs that list one ranking's rows, as the source gave them."""

    ranking: Ranking
    listed: Values
    same_values: float

    def _rows(self, values: Values) -> Array:
        """Each ranked row's values from all the outputs, as (lists, rows, values)."""
        count = self.ranking.scores.shape[-1]
        lists = self.ranking.scores.size // count
        return np.concatenate([values[key].reshape(lists, count, -1).astype(np.float64) for key in self.listed], -1)

    def aligned(self, values: Values) -> tuple[dict[Key, Array], bool]:
        """Give the values in the source's order, and whether some rows could not be compared at all."""
        if any(key not in values or values[key].shape != listed.shape for key, listed in self.listed.items()):
            return {}, False
        expected, actual = self._rows(self.listed), self._rows(values)
        scores, is_cut = self.ranking.scores.reshape(expected.shape[:2]), self.ranking.is_cut.ravel()
        scale = np.abs(np.nan_to_num(expected)).max((0, 1)) + 1e-30
        has_gaps = False
        for which in np.flatnonzero((expected != actual).any((1, 2))):
            theirs, ours = expected[which], actual[which]
            for run in _tied_runs(scores[which]):
                ours[run] = ours[run][_nearest_order(theirs[run] / scale, ours[run] / scale)]
            if is_cut[which]:
                # Of the rows that tie for the last places, each model may list others. Only their score must agree.
                last = are_tied(scores[which, -1], scores[which])
                differing = last & (np.abs(theirs - ours) > self.same_values * scale).any(1)
                is_score = are_tied(scores[which][:, None], theirs).all(0)
                ours[np.ix_(differing, ~is_score)] = theirs[np.ix_(differing, ~is_score)]
                has_gaps |= bool(differing.any())
        widths = np.cumsum([listed.size // scores.size for listed in self.listed.values()])
        parts = zip(self.listed, np.split(actual, widths[:-1], -1), strict=True)
        return {key: part.reshape(values[key].shape).astype(values[key].dtype) for key, part in parts}, has_gaps


def _tied_runs(scores: Array) -> Iterator[Array]:
    starts = np.flatnonzero(~are_tied(scores[:-1], scores[1:])) + 1
    return (run for run in np.split(np.arange(len(scores)), starts) if 1 < len(run) <= _MOST_TIED)


def _nearest_order(expected: Array, actual: Array) -> Array:
    """For each expected row, a row of `actual`. The closest pairs are taken first."""
    distances = np.stack([np.abs(actual - row).max(1) for row in expected])
    order = np.zeros(len(expected), int)
    for row in np.argsort(distances.min(1), kind="stable"):
        order[row] = np.argmin(np.nan_to_num(distances[row], nan=np.finfo(float).max, posinf=np.inf))
        distances[:, order[row]] = np.inf
    return order


def among(outputs: Values, rankings: Sequence[Ranking], same_values: float) -> Iterator[Ties]:
    """Find the outputs that list a ranking with ties. They have its shape, or show some of its scores in order."""
    taken: set[Key] = set()
    for ranking in [*_shown_in(outputs, rankings), *rankings]:
        # An argmax has no axis for its one row.
        shape = ranking.scores.shape[:-1] if ranking.scores.shape[-1] == 1 else ranking.scores.shape
        listed = {key: values for key, values in outputs.items() if values.shape[: len(shape)] == shape and values.size}
        if listed and taken.isdisjoint(listed):
            taken.update(listed)
            yield Ties(ranking, listed, same_values)


def _shown_in(outputs: Values, rankings: Sequence[Ranking]) -> Iterator[Ranking]:
    """Later steps may drop some of the ranked rows, or stack the rankings of several samples."""
    if not rankings:
        return
    ranked = np.concatenate([ranking.scores.ravel() for ranking in rankings])
    for values in outputs.values():
        if values.dtype.kind != "f" or not values.size:
            continue
        columns = list(np.moveaxis(values, -1, 0)) if values.ndim > 1 and values.shape[-1] <= 64 else []
        for scores in [values, *columns]:
            if scores.ndim and scores.shape[-1] > 1 and scores.any() and _falls_through(scores, ranked):
                cuts = [np.isin(scores[..., -1], _tied_past_the_end(ranking, scores)) for ranking in rankings]
                yield Ranking(scores, np.asarray(np.any(cuts, 0)))


def _falls_through(scores: Array, ranked: Array) -> bool:
    """Rows of zeros may fill a list up."""
    return bool((np.diff(scores) <= 0).all() and np.isin(scores[scores != 0], ranked).all())


def _tied_past_the_end(ranking: Ranking, shown: Array) -> Array:
    """The scores at which the ranking, or a slice of it to the length that is shown, cut through a tie."""
    scores, count = ranking.scores, shown.shape[-1]
    at_own_end = scores[..., -1][ranking.is_cut]
    if scores.shape[-1] <= count:
        return np.asarray(at_own_end).ravel()
    return np.asarray(scores[..., count - 1][are_tied(scores[..., count - 1], scores[..., count])]).ravel()
