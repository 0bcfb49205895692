"""The rules that make up a flavour's key map.

A canonical name is `LAYER.ROLE`. In a rule, `{kind}` stands for every layer of that kind. The stored
side may also use the fields that the flavour's `names` gives for the layer, and any setting.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


class Declared:
    """The base of a plugin's declarations. pydantic validates them later, so that defining one does not import it."""

    __pydantic_config__: Any = {"revalidate_instances": "always"}  # noqa: RUF012


@dataclass(frozen=True)
class Map(Declared):
    """One stored tensor holds one canonical tensor, or several stacked along a new first axis."""

    canonical: str | tuple[str, ...]
    stored: str
    #: From the canonical axes to the stored ones: "o i h w -> h w i o".
    layout: str = ""
    #: Other layouts that are accepted on reading. They may differ only in axes of size one.
    also: tuple[str, ...] = ()
    #: The lengths of axes that the layout splits off: a number, a setting's name, or a function of the settings.
    axes: Mapping[str, int | str | Callable[[Mapping[str, Any]], int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Fold(Declared):
    """Moves something that a flavour cannot hold into other tensors of the same layer, exactly."""

    #: The roles that change.
    into: tuple[str, ...]
    #: (the layer's tensors by role, the source's settings, the target's) -> the changed tensors by role
    apply: Callable[[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]], Mapping[str, Any]]
    inference_only: bool = False


@dataclass(frozen=True)
class Absent(Declared):
    """The flavour has no such tensor, and computes as if it held `value` everywhere."""

    canonical: str
    value: float
    fold: Fold | None = None


@dataclass(frozen=True)
class Fixed(Declared):
    """The flavour's class offers one value of this trait. Another is folded into each layer of `kind`."""

    trait: str
    kind: str
    fold: Fold


@dataclass(frozen=True)
class Counter(Declared):
    """A step count beside each layer of `kind`. It may be absent on reading, and is written as zero."""

    kind: str
    stored: str


@dataclass(frozen=True)
class NormCounter(Counter):
    """A batch norm's step count, written beside each tensor that `beside` matches, whatever the layer's `kind`."""

    beside: str


@dataclass(frozen=True)
class Ignore(Declared):
    """Stored tensors that match this glob are not weights, and are dropped."""

    stored: str
    reason: str


@dataclass(frozen=True)
class Tied(Declared):
    """The flavour holds one tensor for two canonical ones: `canonical` is always `to`."""

    canonical: str
    #: A tensor of the same shape, which has a `Map`.
    to: str
    #: The tensor's second name, if the flavour has one. It may be absent on reading, and is always written.
    stored: str = ""
    #: The setting that says whether they are tied. If it is false, `stored` is a tensor of its own, laid out as
    #: `to` is. It is true for a file that lacks `stored`, unless a trait or `Flavour.stated` gives it.
    when: str = ""
    #: False leaves `stored` out of a folder, for a library that ties the two as it loads.
    in_folders: bool = True


@dataclass(frozen=True)
class Derived(Declared):
    """A stored tensor that follows from the settings. It may be absent on reading, and is written unless None."""

    stored: str
    values: Callable[[Mapping[str, Any]], Any]


Rule = Map | Absent | Fixed | Counter | Ignore | Tied | Derived
