"""A flavour's rules, expanded for one model into a table that can be read both ways."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from porter.declare.layers import Layer
from porter.declare.model import Model
from porter.declare.rules import Absent, Counter, Map
from porter.mapping.layout import Layout, parse
from porter.support.errors import PorterError, some


@dataclass(frozen=True, slots=True)
class Row:
    """One stored tensor."""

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
        return dict(zip(self.rule.axes, model.shape(tuple(self.rule.axes.values())), strict=True))

    def shapes(self, model: Model) -> list[tuple[int, ...]]:
        """The stored shapes that are accepted. The first is written."""
        layouts = (parse(layout, len(self.sizes)) for layout in (self.rule.layout, *self.rule.also))
        return [layout.stored_shape(model.shape(self.sizes), self._axes(model)) for layout in layouts]

    def read(self, stored: NDArray[Any], model: Model) -> dict[str, NDArray[Any]]:
        values = stored.reshape(self.shapes(model)[0])
        values = self.layout.read(values, model.shape(self.sizes), self._axes(model))
        return dict(zip(self.canonical, values if self.fused else [values], strict=True))

    def write(self, canonical: Sequence[NDArray[Any]], model: Model) -> NDArray[Any]:
        return self.layout.write(np.stack(canonical) if self.fused else canonical[0], self._axes(model))

    def dimensions(self, shape: tuple[int, ...]) -> Iterator[tuple[str, int]]:
        """The named dimensions that a stored tensor of this shape reveals."""
        layout = self.layout
        if len(shape) == len(layout.stored):
            for group, size in zip(layout.canonical, self.sizes, strict=False):
                if isinstance(size, str) and group in layout.stored:
                    yield size, shape[layout.stored.index(group)]


@dataclass
class Table:
    rows: dict[str, Row] = field(default_factory=dict)
    absent: dict[str, Absent] = field(default_factory=dict)
    counters: list[str] = field(default_factory=list)
    #: Each canonical tensor's layer and role.
    owners: dict[str, tuple[Layer, str]] = field(default_factory=dict)


@cache
def _kind(template: str) -> str | None:
    found = re.search(r"\{(\w+)\}", template)
    return found[1] if found else None


def expand(model: Model) -> Table:
    """Refuses a map that leaves a canonical tensor out, or has two rules on one name."""
    flavour, layers, table = model.flavour, model.layers(), Table()
    by_kind: dict[str, list[Layer]] = {}
    fields: dict[str, Mapping[str, Any]] = {}
    for layer in layers:
        by_kind.setdefault(layer.kind, []).append(layer)
        table.owners.update({f"{layer.name}.{role}": (layer, role) for role in layer.tensors})
        own = flavour.names(layer, model.settings) if flavour.names else layer.name
        fields[layer.name] = {**model.settings, **({layer.kind: own} if isinstance(own, str) else own)}
    claimed: set[str] = set()

    def fault(problem: str) -> PorterError:
        return PorterError(f"the key map of {model} {problem}. Correct the plugin's rules.")

    def matches(templates: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        kind = _kind(templates[0])
        for name in [layer.name for layer in by_kind.get(kind, [])] if kind else [""]:
            names = tuple(template.replace(f"{{{kind}}}", name) for template in templates)
            if names[0] in table.owners:
                for canonical in names:
                    if canonical in claimed or canonical not in table.owners:
                        raise fault(f"has two rules for {canonical}, or names a tensor that does not exist")
                    claimed.add(canonical)
                yield names

    for rule in flavour.rules:
        if isinstance(rule, Absent):
            table.absent.update({names[0]: rule for names in matches((rule.canonical,))})
        elif isinstance(rule, Counter):
            table.counters += [rule.stored.format_map(fields[one.name]) for one in by_kind.get(rule.kind, [])]
        elif isinstance(rule, Map):
            fused = not isinstance(rule.canonical, str)
            for names in matches((rule.canonical,) if isinstance(rule.canonical, str) else rule.canonical):
                layer, role = table.owners[names[0]]
                stored = rule.stored.format_map(fields[layer.name])
                if stored in table.rows:
                    raise fault(f"has two rules for {stored}")
                sizes = (len(names), *layer.tensors[role]) if fused else layer.tensors[role]
                table.rows[stored] = Row(stored, names, rule, sizes, layer.part)
    if unmapped := [name for name in table.owners if name not in claimed]:
        raise fault(f"has no rule for {some(unmapped)}")
    order = {name: position for position, name in enumerate(table.owners)}
    table.rows = dict(sorted(table.rows.items(), key=lambda item: order[item[1].canonical[0]]))
    return table


def whole(model: Model) -> Model:
    """The same model with every optional part that its flavour has."""
    parts = {layer.part for layer in model.architecture.layers(model.settings) if layer.part}
    return model.changed(**{part: part not in model.flavour.lacks for part in sorted(parts)})
