"""The key maps of two flavours, joined for one checkpoint. Every tensor on both sides has a step."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from porter.declare.flavour import Flavour, stock_traits
from porter.declare.layers import Layer
from porter.declare.model import Model
from porter.declare.rules import Fixed, Fold, Tied
from porter.mapping.layout import spelled
from porter.mapping.table import Row, expand, holds
from porter.mapping.ties import check_ties, same_bits
from porter.support.arrays import Array
from porter.support.errors import PorterError, some


@dataclass(frozen=True)
class PlanStep:
    action: Literal["map", "fill", "fold", "drop", "tie"]
    source: str | None
    target: str | None
    detail: str = ""


def retarget(source: Model, flavour: Flavour, *, trim: bool = False) -> Model:
    """Return the model of another flavour that computes the same function."""
    architecture = source.architecture
    if not flavour.offers(source.settings):
        size = ", ".join(f"{key} {source.settings[key]}" for key in architecture.sizes[0])
        having = [other.name for other in architecture.flavours if other.offers(source.settings)]
        raise PorterError(f"{flavour.name} has no {architecture.name} of {size}. These have: {', '.join(having)}")
    if flavour.cannot and (reason := flavour.cannot(source.settings)):
        raise PorterError(f"{flavour.name} cannot hold this {architecture.name}: {reason}. Port to another flavour.")
    changes: dict[str, Any] = dict.fromkeys(flavour.lacks, False)
    for rule in flavour.rules:
        if isinstance(rule, Fixed):
            changes[rule.trait] = stock_traits(flavour, source.settings)[rule.trait]
    if flavour.name != source.flavour.name:
        changes |= {trait.name: flavour.traits[trait.name] for trait in architecture.traits if not trait.carried}
    if trim and architecture.trim:
        length = architecture.trim.length
        changes |= {name: length - 1 for name in architecture.trim.dimensions if source.settings[name] == length}
        if len(source.settings.get("label_names", ())) == length:
            changes["label_names"] = source.settings["label_names"][1:]
    return Model(
        architecture, flavour, {**source.settings, **changes, **_inherited_ties(source, flavour)}
    ).without_omitted_parts()


def _inherited_ties(source: Model, flavour: Flavour) -> dict[str, bool]:
    """Tie the target's weights as the source does, where the target could go either way and no setting decides."""
    tied = {rule.canonical for rule in source.flavour.rules if isinstance(rule, Tied) and holds(rule, source.settings)}
    settings: dict[str, bool] = {}
    for rule in flavour.rules:
        if isinstance(rule, Tied) and rule.when and rule.when not in source.settings:
            settings[rule.when] = settings.get(rule.when, True) and rule.canonical in tied
    return settings


@dataclass(frozen=True)
class _Roles(Mapping[str, Array]):
    """A layer's tensors, read on demand, since a fold may need only the smallest of a large block's."""

    layer: str
    roles: tuple[str, ...]
    read: Callable[[str], Array]

    def __getitem__(self, role: str) -> Array:
        if role not in self.roles:
            raise KeyError(role)
        return self.read(f"{self.layer}.{role}").astype(np.float64)

    def __iter__(self) -> Iterator[str]:
        return iter(self.roles)

    def __len__(self) -> int:
        return len(self.roles)


class Plan:
    def __init__(
        self,
        source: Model,
        target: Model,
        read: Callable[[str], Array],
        labels: Mapping[str, str] | None = None,
        dropped: Mapping[str, str] | None = None,
    ) -> None:
        """`read` takes the source flavour's names. `labels` gives the file's own, for the steps."""
        self.source, self.target, self._read, self._labels = source, target, read, labels or {}
        self._from, self._to = expand(source), expand(target)
        if labels:
            check_ties(source, self._from, read, labels)
        self._origins, self._homes = self._from.homes(), self._to.homes()
        #: For each second name under which a tied tensor is written, its first.
        self.aliases = self._to.aliases
        self._folds: dict[str, list[tuple[str, Fold]]] = {}
        self._folded_layer = lru_cache(maxsize=1)(self._fold_layer)
        #: What was folded, and whether that holds only in inference.
        self.folds: dict[str, bool] = {}
        leaving = self._settle_absent()
        self._settle_traits()
        self.steps = [self._step(name, row) for name, row in self._homes.items()]
        self.steps += self._settle_ties()
        self.steps += [PlanStep("fill", None, name, "a counter, 0") for name in self._to.counters]
        self._derived = self._to.derived_values(target.settings)
        self.steps += [PlanStep("fill", None, name, "from the settings") for name in self._derived]
        self.steps += leaving
        self.steps += [PlanStep("drop", name, None, why) for name, why in (dropped or {}).items()]

    def narrow_to_folder(self) -> None:
        """Leave out the duplicate names of tied tensors, which the library restores when it loads a folder."""
        left_out = {tie.second for tie in self._to.ties.values() if not tie.in_folders}
        self.aliases = {second: first for second, first in self.aliases.items() if second not in left_out}
        self.steps = [replace(step, target=None) if step.target in left_out else step for step in self.steps]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the name and shape of each tensor to write."""
        shapes = {name: row.shapes(self.target)[0] for name, row in self._to.rows.items()}
        shapes |= {second: shapes[first] for second, first in self.aliases.items()}
        shapes |= {name: values.shape for name, values in self._derived.items()}
        return shapes | dict.fromkeys(self._to.counters, ())

    def dtype(self, name: str, source_dtypes: Mapping[str, np.dtype[Any]]) -> np.dtype[Any]:
        """Keep the source's dtype if the tensor is only copied and the target accepts it. Otherwise use float32."""
        row = self._to.rows.get(self.aliases.get(name, name))
        if row is None:
            return self.tensor(name).dtype
        kinds = set()
        for canonical in row.canonical:
            origin = self._origins.get(self._untied(canonical))
            if origin is None or self._folded_into(canonical):
                return np.dtype(np.float32)
            kinds.add(source_dtypes[origin.stored])
        if len(kinds) == 1 and self.target.conventions.keeps_dtypes:
            return kinds.pop()
        return np.dtype(np.float32)

    def tensor(self, name: str) -> Array:
        row = self._to.rows.get(self.aliases.get(name, name))
        if row is None:
            return self._derived.get(name, np.zeros((), np.int64))
        return row.write([self._target_values(canonical) for canonical in row.canonical], self.target)

    def unchanged(self, name: str) -> str | None:
        """Name the source tensor of which this one is an exact copy, in the same layout, if there is one."""
        row = self._to.rows.get(self.aliases.get(name, name))
        if row is None or row.fused or row.rule.layout or self._folded_into(row.canonical[0]):
            return None
        origin = self._origins.get(self._untied(row.canonical[0]))
        if origin is None or origin.fused or origin.rule.layout:
            return None
        return origin.stored if origin.shapes(self.source)[0] == row.shapes(self.target)[0] else None

    def folded_for(self, trait: str) -> list[str]:
        """Name the target's tensors into which another value of this trait is folded."""
        folded = [name for name in self._homes if any(what.startswith(f"{trait} ") for what in self._folded_into(name))]
        return [self._homes[name].stored for name in folded]

    def _untied(self, name: str) -> str:
        """Return the canonical name under which the source holds this tensor."""
        tie = self._from.ties.get(name)
        return tie.to if tie else name

    def _canonical(self, name: str) -> Array:
        name = self._untied(name)
        if name in self._origins:
            row = self._origins[name]
            return row.read(self._read(row.stored), self.source)[name]
        layer, role = self._from.owners[name]
        return np.full(self.source.shape(layer.tensors[role]), self._from.absent[name].value, np.float32)

    def _folded_into(self, name: str) -> list[str]:
        layer, role = self._to.owners[name]
        return [what for what, fold in self._folds.get(layer.name, []) if role in fold.into]

    def _fold_layer(self, name: str, roles: tuple[str, ...]) -> dict[str, Array]:
        changed: dict[str, Array] = {}
        stored: Any = _Roles(name, roles, self._canonical)
        for _, fold in self._folds[name]:
            changed |= fold.apply(ChainMap(changed, stored), self.source.settings, self.target.settings)
        return changed

    def _target_values(self, name: str) -> Array:
        layer, role = self._to.owners[name]
        folded = self._folded_layer(layer.name, tuple(layer.tensors)) if self._folded_into(name) else {}
        values = folded[role].astype(np.float32) if role in folded else self._canonical(name)
        # The target is smaller only when a leading entry, such as a background class, is trimmed.
        shape = self.target.shape(layer.tensors[role])
        return values[tuple(slice(have - want, None) for have, want in zip(values.shape, shape, strict=True))]

    def _label(self, name: str) -> str | None:
        """Return the file's name for a canonical tensor, or None if the file does not hold it."""
        if name in self._origins:
            stored = self._origins[name].stored
            return self._labels.get(stored, stored)
        if name in self._from.ties:
            return self._labels.get(self._from.ties[name].second)
        return None

    def _add_fold(self, layer: Layer, what: str, fold: Fold) -> str:
        homes = [self._homes.get(f"{layer.name}.{role}") for role in fold.into]
        if not all(homes):
            raise PorterError(f"{self.target} folds {what} into a tensor that it lacks. Correct the plugin's rules.")
        self._folds.setdefault(layer.name, []).append((what, fold))
        into = f"{layer.name}.{fold.into[0]}" if len(layer.tensors) == 1 else " and ".join(fold.into)
        self.folds[f"{what} into {into}"] = fold.inference_only
        return ", ".join(home.stored for home in homes if home)

    def _settle_absent(self) -> list[PlanStep]:
        """Drop each tensor that the target lacks if it equals the assumed constant. Otherwise fold it, or raise."""
        steps, refused, flavour = [], [], self.target.flavour.name
        whose = f"this class of {flavour}" if self.target.flavour.omits else flavour
        for name, (layer, role) in self._from.owners.items():
            label = self._label(name)
            rule = self._to.absent.get(name)
            if name not in self._to.owners:
                steps.append(PlanStep("drop", label, None, f"{whose} has no {layer.part} part"))
            elif rule and (self._canonical(name) == rule.value).all():
                steps.append(PlanStep("drop", label, None, f"all {rule.value:g}, as {flavour} assumes"))
            elif rule and rule.fold:
                steps.append(PlanStep("fold", label, None, f"into {self._add_fold(layer, role, rule.fold)}"))
            elif rule:
                refused.append(label or name)
        if refused:
            raise PorterError(f"{flavour} has no place for {some(refused)}. Port to another flavour.")
        return [step for step in steps if step.source]

    def _settle_traits(self) -> None:
        for rule in self.target.flavour.rules:
            if isinstance(rule, Fixed) and self.source.settings[rule.trait] != self.target.settings[rule.trait]:
                for layer in self.target.layers():
                    if layer.kind == rule.kind:
                        self._add_fold(layer, f"{rule.trait} {self.source.settings[rule.trait]:g}", rule.fold)

    def _settle_ties(self) -> list[PlanStep]:
        """Check that the tensors that the target ties are also tied, or at least equal, in the source."""
        steps, flavour = [], self.target.flavour.name
        for name, tie in self._to.ties.items():
            label = self._label(name)
            known_equal = self._untied(name) == self._untied(tie.to) and not self._folded_into(tie.to)
            if not known_equal and not same_bits(self._target_values(name), self._target_values(tie.to)):
                raise PorterError(
                    f"{flavour} has one tensor for {label or name} and {self._label(tie.to) or tie.to}, "
                    "but their values differ. Port to another flavour."
                )
            if label or tie.second:
                steps.append(PlanStep("tie", label, tie.second or None, f"the same tensor as {tie.first}"))
        return steps

    def _step(self, name: str, row: Row) -> PlanStep:
        folded = [f"with {what} folded in" for what in self._folded_into(name)]
        if name in self._origins:
            details = [*_layouts(self._origins[name], row), *folded]
            return PlanStep("map", self._label(name), row.stored, ", ".join(details))
        if name in self._from.ties:
            to = self._from.ties[name].to
            details = [f"a copy of {self._label(to)}", *_layouts(self._origins[to], row), *folded]
            return PlanStep("tie", self._label(name) or self._label(to), row.stored, ", ".join(details))
        return PlanStep("fill", None, row.stored, ", ".join([f"all {self._from.absent[name].value:g}", *folded]))


def _layouts(origin: Row, home: Row) -> list[str]:
    if origin.rule.layout == home.rule.layout:
        return []
    before = spelled(origin.layout.stored if origin.rule.layout else home.layout.canonical)
    after = spelled(home.layout.stored if home.rule.layout else origin.layout.canonical)
    return [f"{before} -> {after}"]
