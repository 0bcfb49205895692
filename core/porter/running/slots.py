"""Which roles a layer's stored tensors play, in no framework's names or layouts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from porter.mapping.layout import Layout, parse
from porter.support.arrays import Array

NORMS = ("batch_norm", "layer_norm", "group_norm")
RECURRENT = ("lstm", "gru", "rnn")
#: The kinds of layer that work on the last axis in every framework.
FEATURES_LAST = ("dense", "layer_norm", "embedding", "attention", *RECURRENT)

_WEIGHT_AND_BIAS = ("conv", "conv_transpose", "dense", "embedding", "prelu")
_ROLES = {
    "weight": "weight", "kernel": "weight", "depthwise_kernel": "weight", "embeddings": "weight", "alpha": "weight",
    "bias": "bias",
}  # fmt: skip
_NORM_ROLES = {
    "weight": "gamma", "gamma": "gamma", "bias": "beta", "beta": "beta", "running_mean": "mean", "moving_mean": "mean",
    "running_var": "variance", "moving_variance": "variance",
}  # fmt: skip


@dataclass(frozen=True)
class Slot:
    """One stored tensor: the roles stacked in it, and their layout."""

    name: str
    roles: tuple[str, ...]
    layout: str = ""
    axes: Mapping[str, int] = field(default_factory=dict)
    #: The stored axes that run backwards.
    flipped: tuple[int, ...] = ()

    @property
    def _stacked(self) -> bool:
        return len(self.roles) > 1

    def read(self, stored: Array) -> dict[str, Array]:
        layout = parse(self.layout, stored.ndim)
        known = dict(self.axes)
        if self._stacked and len(layout.canonical[0]) == 1:
            known[layout.canonical[0][0]] = len(self.roles)
        values = Layout(layout.stored, layout.canonical).write(self._flip(stored), known)
        return dict(zip(self.roles, values if self._stacked else [values], strict=True))

    def write(self, roles: Mapping[str, Array]) -> Array:
        values = np.stack([roles[role] for role in self.roles]) if self._stacked else roles[self.roles[0]]
        return self._flip(parse(self.layout, values.ndim).write(values, self.axes))

    def _flip(self, stored: Array) -> Array:
        return np.flip(stored, self.flipped) if self.flipped else stored


def short_name(name: str) -> str:
    return re.split(r"[./]", name)[-1]


def usual_role(kind: str, name: str) -> str | None:
    """For a norm, or a layer of one weight and a bias."""
    if kind in NORMS:
        return _NORM_ROLES.get(short_name(name))
    if kind in _WEIGHT_AND_BIAS:
        return _ROLES.get(short_name(name))
    return None


def gate_roles(parts: tuple[str, ...], gates: str, *, backward: bool) -> tuple[str, ...]:
    """Such as `reverse_weight_ih_f`, for a recurrent layer."""
    direction = "reverse_" if backward else ""
    return tuple(f"{direction}{part}_{gate}" for part in parts for gate in gates)


def is_only_summed(kind: str, role: str) -> bool:
    """Whether a cell uses this bias only in a sum with its input's. A GRU's reset gate comes between one such pair."""
    return "bias_hh" in role and (kind != "gru" or role.endswith(("_r", "_z")))
