"""A flavour's rules, expanded for one model into a table that can be read both ways."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from porter.declare.layers import Layer, Settings
from porter.declare.model import Model
from porter.declare.rules import Absent, Counter, Derived, Map, NormCounter, Tied
from porter.mapping.layout import Layout, parse
from porter.support.arrays import Array
from porter.support.errors import PorterError, some


@dataclass(frozen=True, slots=True)
class Row:
    """One stored tensor, and the canonical tensors that it holds."""

    stored: str
    canonical: tuple[str, ...]
    rule: Map
    #: The canonical shape, with a first axis for the stack if the row fuses several tensors.
    sizes: tuple[int | str, ...]
    part: str | None

    @property
    def fused(self) -> bool:
        return not isinstance(self.rule.canonical, str)

    @property
    def layout(self) -> Layout:
        return parse(self.rule.layout, len(self.sizes))

    def _axes(self, model: Model) -> dict[str, int]:
        return {
            axis: length(model.settings) if callable(length) else model.shape((length,))[0]
            for axis, length in self.rule.axes.items()
        }

    def shapes(self, model: Model) -> list[tuple[int, ...]]:
        """List the accepted stored shapes. The first is used for writing."""
        layouts = (parse(layout, len(self.sizes)) for layout in (self.rule.layout, *self.rule.also))
        return [self._stored_shape(layout, model) for layout in layouts]

    def _stored_shape(self, layout: Layout, model: Model) -> tuple[int, ...]:
        shape = model.shape(self.sizes)
        # A file is recognised before its traits are known, and `axes` may need those.
        if self.rule.axes and len(shape) == len(layout.canonical) and (origins := layout.origins()) is not None:
            return tuple(1 if origin is None else shape[origin] for origin in origins)
        return layout.stored_shape(shape, self._axes(model))

    def read(self, stored: Array, model: Model) -> dict[str, Array]:
        values = stored.reshape(self.shapes(model)[0])
        values = self.layout.read(values, model.shape(self.sizes), self._axes(model))
        return dict(zip(self.canonical, values if self.fused else [values], strict=True))

    def write(self, canonical: Sequence[Array], model: Model) -> Array:
        return self.layout.write(np.stack(canonical) if self.fused else canonical[0], self._axes(model))

    def dimensions(self, shape: tuple[int, ...]) -> Iterator[tuple[str, int]]:
        """Yield the named dimensions that can be read from a stored tensor of this shape."""
        stored = [set(group) for group in self.layout.stored]
        if len(shape) == len(stored):
            for group, size in zip(self.layout.canonical, self.sizes, strict=False):
                if isinstance(size, str) and set(group) in stored:
                    yield size, shape[stored.index(set(group))]


@dataclass(frozen=True, slots=True)
class Tie:
    """A canonical tensor that shares another's values, and so has no row of its own."""

    #: The canonical tensor that it is tied to, and the name of the row that stores that.
    to: str
    first: str
    #: That row's second name, if it has one.
    second: str
    in_folders: bool = True


@dataclass
class Table:
    rows: dict[str, Row] = field(default_factory=dict)
    absent: dict[str, Absent] = field(default_factory=dict)
    counters: list[str] = field(default_factory=list)
    #: Each canonical tensor's layer and role.
    owners: dict[str, tuple[Layer, str]] = field(default_factory=dict)
    ties: dict[str, Tie] = field(default_factory=dict)
    #: The stored names that may or may not be tied, each with the setting that decides.
    conditions: dict[str, str] = field(default_factory=dict)
    derived: dict[str, Derived] = field(default_factory=dict)

    @property
    def aliases(self) -> dict[str, str]:
        """The second name of each tied tensor, mapped to the name of its row."""
        return {tie.second: tie.first for tie in self.ties.values() if tie.second}

    def derived_values(self, settings: Settings) -> dict[str, Array]:
        computed = {name: rule.values(settings) for name, rule in self.derived.items()}
        return {name: np.asarray(values) for name, values in computed.items() if values is not None}

    def homes(self) -> dict[str, Row]:
        """Map each canonical tensor to the row that stores it."""
        return {name: row for row in self.rows.values() for name in row.canonical}


@cache
def _kind(template: str) -> str | None:
    found = re.search(r"\{(\w+)\}", template)
    return found[1] if found else None


def holds(rule: Tied, settings: Settings) -> bool:
    return not rule.when or bool(settings.get(rule.when))


class Canonical:
    """A model's canonical tensors, for templates to be matched against."""

    def __init__(self, model: Model) -> None:
        self.owners: dict[str, tuple[Layer, str]] = {}
        self.by_kind: dict[str, list[Layer]] = {}
        for layer in model.layers():
            self.by_kind.setdefault(layer.kind, []).append(layer)
            for role in layer.tensors:
                self.owners[f"{layer.name}.{role}"] = (layer, role)

    def matches(self, *templates: str) -> Iterator[tuple[str, ...]]:
        """Yield the templates filled in for each layer that has the first template's tensor."""
        kind = _kind(templates[0])
        if kind is None:
            if templates[0] in self.owners:
                yield templates
            return
        for layer in self.by_kind.get(kind, []):
            names = tuple(template.replace(f"{{{kind}}}", layer.name) for template in templates)
            if names[0] in self.owners:
                yield names

    def sizes(self, name: str) -> tuple[int | str, ...]:
        layer, role = self.owners[name]
        return layer.tensors[role]


def expand(model: Model) -> Table:
    """Expand the flavour's rules for a model. Raise if a canonical tensor has no rule, or a name has two."""
    return _Expansion(model).run()


class _Expansion:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.canonical = Canonical(model)
        self.table = Table(owners=self.canonical.owners)
        self.claimed: set[str] = set()
        self.stored: set[str] = set()
        self.fields: dict[str, Settings] = {}

    def run(self) -> Table:
        table, rules = self.table, self.model.flavour.rules
        for rule in rules:
            if isinstance(rule, Map):
                self._map(rule)
            elif isinstance(rule, Absent):
                self._absent(rule)
            elif isinstance(rule, Counter):
                self._counter(rule)
            elif isinstance(rule, Derived):
                table.derived[rule.stored] = rule
        # Last, since a tie needs the row of the tensor that it is tied to.
        if ties := [rule for rule in rules if isinstance(rule, Tied)]:
            homes = table.homes()
            for rule in ties:
                self._tied(rule, homes)
        if unmapped := [name for name in table.owners if name not in self.claimed]:
            raise self._fault(f"has no rule for {some(unmapped)}")
        order = {name: position for position, name in enumerate(table.owners)}
        rows = sorted(table.rows.values(), key=lambda row: order[row.canonical[0]])
        table.rows = {row.stored: row for row in rows}
        return table

    def _map(self, rule: Map) -> None:
        templates = (rule.canonical,) if isinstance(rule.canonical, str) else rule.canonical
        for names in self.canonical.matches(*templates):
            for name in names:
                self._claim(name)
            layer, role = self.table.owners[names[0]]
            sizes = layer.tensors[role]
            if not isinstance(rule.canonical, str):
                sizes = (len(names), *sizes)
            stored = self._claim_stored(rule.stored, layer)
            self.table.rows[stored] = Row(stored=stored, canonical=names, rule=rule, sizes=sizes, part=layer.part)

    def _absent(self, rule: Absent) -> None:
        for (name,) in self.canonical.matches(rule.canonical):
            self._claim(name)
            self.table.absent[name] = rule

    def _counter(self, rule: Counter) -> None:
        if isinstance(rule, NormCounter):
            layers = [self.table.owners[name][0] for (name,) in self.canonical.matches(rule.beside)]
        else:
            layers = self.canonical.by_kind.get(rule.kind, [])
        self.table.counters += [self._stored_name(rule.stored, layer) for layer in layers]

    def _tied(self, rule: Tied, homes: dict[str, Row]) -> None:
        if rule.when and not rule.stored:
            raise self._fault(f"ties {rule.canonical} only when {rule.when}, but has no `stored` name for it")
        for name, to in self.canonical.matches(rule.canonical, rule.to):
            if name == to:
                continue  # every layer of a kind is tied to one of them
            self._claim(name)
            if to not in homes:
                raise self._fault(f"ties {name} to {to}, which has no Map")
            if self.canonical.sizes(name) != self.canonical.sizes(to):
                raise self._fault(f"ties {name} to {to}, which has another shape")
            if rule.stored and homes[to].fused:
                raise self._fault(f"gives a second name to {to}, which is only a piece of {homes[to].stored}")
            layer, _ = self.table.owners[name]
            second = self._claim_stored(rule.stored, layer) if rule.stored else ""
            if rule.when:
                self.table.conditions[second] = rule.when
            if holds(rule, self.model.settings):
                self.table.ties[name] = Tie(to=to, first=homes[to].stored, second=second, in_folders=rule.in_folders)
            else:
                self.table.rows[second] = replace(homes[to], stored=second, canonical=(name,), part=layer.part)

    def _claim(self, name: str) -> None:
        if name in self.claimed or name not in self.table.owners:
            raise self._fault(f"has two rules for {name}, or names a tensor that does not exist")
        self.claimed.add(name)

    def _claim_stored(self, template: str, layer: Layer) -> str:
        stored = self._stored_name(template, layer)
        if stored in self.stored:
            raise self._fault(f"has two rules for {stored}")
        self.stored.add(stored)
        return stored

    def _stored_name(self, template: str, layer: Layer) -> str:
        if layer.name not in self.fields:
            names, settings = self.model.flavour.names, self.model.settings
            own = names(layer, settings) if names else layer.name
            if isinstance(own, str):
                own = {layer.kind: own}
            self.fields[layer.name] = {**settings, **own}
        return template.format_map(self.fields[layer.name])

    def _fault(self, problem: str) -> PorterError:
        return PorterError(f"the key map of {self.model} {problem}. Correct the plugin's rules.")


def whole(model: Model) -> Model:
    """Return the model with all its flavour's optional parts, and with weights tied wherever no setting decides."""
    parts = {layer.part for layer in model.architecture.layers(model.settings) if layer.part}
    changes = {part: part not in model.flavour.lacks for part in sorted(parts)}
    for rule in model.flavour.rules:
        if isinstance(rule, Tied) and rule.when and rule.when not in model.settings:
            changes[rule.when] = True
    return model.changed(**changes)
