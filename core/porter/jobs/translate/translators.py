"""The translators that plugins register, and porter's own."""

from collections.abc import Sequence

from porter.catalogue.hooks import hookimpl
from porter.catalogue.registry import Registry
from porter.jobs.translate import known_settings
from porter.jobs.translate.layers import activations, containers, convolutions, dense, noise, norms, pooling, recurrent
from porter.jobs.translate.operations import (
    audio,
    images,
    indexing,
    joining,
    lengths,
    pointwise,
    products,
    reductions,
    reshaping,
)
from porter.network.steps import Step
from porter.network.translator import Translator

_OWN = "porter's layers"
_HOMES = (
    activations, containers, convolutions, dense, noise, norms, pooling, recurrent,
    audio, images, indexing, joining, lengths, pointwise, products, reductions, reshaping,
)  # fmt: skip


class _BuiltInTranslators:
    @hookimpl
    def porter_layers(self) -> Sequence[Translator]:
        return [translator for home in _HOMES for translator in home.TRANSLATORS]


class Translators:
    def __init__(self, registry: Registry) -> None:
        registry.add_own(_OWN, _BuiltInTranslators())
        self._by_kind: dict[str, list[tuple[Translator, bool]]] = {}
        for declared in sorted(registry.declared("porter_layers", Translator), key=lambda found: found.plugin == _OWN):
            self._by_kind.setdefault(declared.item.name, []).append((declared.item, declared.plugin == _OWN))

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(self._by_kind)

    def find(self, step: Step) -> Translator | None:
        for translator, is_own in self._by_kind.get(step.kind, ()):
            if is_own and known_settings.unread(step):
                continue
            if translator.accepts is None or translator.accepts(step):
                return translator
        return None
