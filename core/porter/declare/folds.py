"""The usual folds, for a layer whose roles are weight, bias, gamma, beta, mean and variance."""

from collections.abc import Mapping

from porter.declare.layers import Settings
from porter.declare.rules import Fold
from porter.support.arrays import Array

Roles = Mapping[str, Array]


def fold_bias() -> Fold:
    """Fold a layer's bias into the mean of the batch norm after it."""

    def apply(roles: Roles, source: Settings, target: Settings) -> Roles:
        return {"mean": roles["mean"] - roles["bias"]}

    return Fold(("mean",), apply)


def fold_gamma(*, bias: bool = False) -> Fold:
    """Fold a batch norm's gamma into its mean, and into the weight and any `bias` of the layer before it."""
    into = ("weight", "bias", "mean") if bias else ("weight", "mean")

    def apply(roles: Roles, source: Settings, target: Settings) -> Roles:
        # Transposed, so that gamma runs along the first axis.
        return {role: (roles[role].T * roles["gamma"]).T for role in into}

    return Fold(into, apply, inference_only=True)


def fold_epsilon(trait: str = "epsilon") -> Fold:
    """Fold a change of epsilon into a batch norm's gamma. Folding it into the variance could make that negative."""

    def apply(roles: Roles, source: Settings, target: Settings) -> Roles:
        ratio = (roles["variance"] + target[trait]) / (roles["variance"] + source[trait])
        return {"gamma": roles["gamma"] * ratio**0.5}

    return Fold(("gamma",), apply, inference_only=True)


def fold_sum(role: str, into: str) -> Fold:
    """Add one tensor to another where the model only ever uses their sum, as with an LSTM's two biases."""

    def apply(roles: Roles, source: Settings, target: Settings) -> Roles:
        return {into: roles[into] + roles[role]}

    return Fold((into,), apply)
