"""Choose the fold that makes up for a tensor that a layer lacks, such as a bias before a batch norm."""

from collections.abc import Collection
from typing import NamedTuple

from porter.declare.folds import fold_bias, fold_gamma, fold_sum
from porter.declare.rules import Fold
from porter.jobs.match.unit import WeightUnit
from porter.running.slots import is_only_summed


class Choice(NamedTuple):
    fold: Fold
    #: The same fold, as a plugin writes it.
    code: str


def norm_after(unit: WeightUnit) -> WeightUnit | None:
    """Return the batch norm that directly follows the unit, if nothing else reads the unit."""
    if len(unit.children) != 1 or unit.readers != 1:
        return None
    (child,) = unit.children
    return child if child.kind == "batch_norm" and child.call.parents == [unit.call] else None


def choose_fold(lacking: str, kind: str, held: Collection[str]) -> Choice | None:
    """Choose a fold for the role `lacking`. `held` has the roles of the layer and of the batch norm after it."""
    if is_only_summed(kind, lacking):
        into = lacking.replace("_hh", "_ih")
        if into in held:
            return Choice(fold_sum(lacking, into), f'fold_sum("{lacking}", "{into}")')
    if lacking == "bias" and "mean" in held:
        return Choice(fold_bias(), "fold_bias()")
    if lacking == "gamma" and kind in ("conv", "dense") and "mean" in held and "weight" in held:
        if "bias" in held:
            return Choice(fold_gamma(bias=True), "fold_gamma(bias=True)")
        return Choice(fold_gamma(), "fold_gamma()")
    return None
