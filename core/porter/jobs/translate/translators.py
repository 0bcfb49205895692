"""The translators that plugins register, and porter's own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from porter.catalogue.hooks import hookimpl
from porter.catalogue.registry import Registry
from porter.jobs.translate.code import Code
from porter.jobs.translate.values import Value
from porter.jobs.translate.writers import (
    arithmetic,
    containers,
    dense,
    images,
    indexing,
    joining,
    norms,
    recurrent,
    reshaping,
    windows,
)
from porter.network.reading import Example, Needs
from porter.network.steps import Foreign, Step
from porter.network.translator import Translator

_OWN = "porter's layers"
_HOMES = (arithmetic, containers, dense, images, indexing, joining, norms, recurrent, reshaping, windows)


def _with_operator(write: Callable[..., Any], code: Code, step: Step, *inputs: Value) -> Any:
    return write(code, step.operator, *inputs)


class _BuiltInTranslators:
    @hookimpl
    def porter_layers(self) -> Sequence[Translator]:
        writers = [item for home in _HOMES for item in home.WRITERS.items()]
        return [
            Translator(kind.class_kind(), partial(_with_operator, write), any_layout=True) for kind, write in writers
        ]


class Translators:
    """A plugin's translators write the steps that are left in their library's terms, and porter's own the others."""

    def __init__(self, registry: Registry) -> None:
        registry.add_own(_OWN, _BuiltInTranslators())
        self._by_kind: dict[tuple[str, bool], list[Translator]] = {}
        for declared in registry.declared("porter_layers", Translator):
            self._by_kind.setdefault((declared.item.name, declared.plugin != _OWN), []).append(declared.item)

    def needs(self, example: Example) -> Needs:
        kinds = frozenset(kind for kind, is_foreign in self._by_kind if is_foreign)
        return Needs(kinds, lambda step: self.find(step) is not None, example)

    def find(self, step: Step) -> Translator | None:
        candidates = self._by_kind.get((step.kind, isinstance(step.operator, Foreign)), ())
        return next((found for found in candidates if found.accepts is None or found.accepts(step)), None)
