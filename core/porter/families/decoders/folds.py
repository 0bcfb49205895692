"""The traits of decoders that one library fixes, and that are folded into the weights."""

from collections.abc import Iterator, Mapping
from functools import partial

from porter.declare.layers import Settings
from porter.declare.rules import Fixed, Fold
from porter.families.decoders import canonical
from porter.families.decoders.description import Decoder
from porter.support.arrays import Array

Roles = Mapping[str, Array]


def _shifted(norms: tuple[str, ...], roles: Roles, source: Settings, target: Settings) -> Roles:
    return {role: roles[role] + source["norm_offset"] - target["norm_offset"] for role in norms}


def of_norm_offset(family: Decoder) -> Iterator[Fixed]:
    if family.norm_offset:
        in_block = tuple(role for role in canonical.block(family) if "norm" in role)
        for kind, norms in {"block": in_block, "norm": ("weight",)}.items():
            yield Fixed("norm_offset", kind, Fold(norms, partial(_shifted, norms)))


def _scaled(trait: str, role: str, roles: Roles, source: Settings, target: Settings) -> Roles:
    return {role: roles[role] * (target[trait] / source[trait]) ** 0.5}


def of_query_scale(family: Decoder) -> Iterator[Fixed]:
    """These must follow `of_norm_offset`, since only a whole gain can be scaled."""
    role = "q_norm.weight" if family.has_head_norms else "q.weight"
    for own in family.traits:
        if own.scales_queries:
            yield Fixed(own.trait.name, "block", Fold((role,), partial(_scaled, own.trait.name, role)))
