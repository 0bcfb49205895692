"""The three files of a translation: its weights, its class and its record."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from porter.catalogue import files
from porter.catalogue import record as records
from porter.catalogue.registry import Registry
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.frameworks.compose import loader_name
from porter.jobs.translate.draft import Draft
from porter.jobs.translate.request import TranslateRequest, paths_among
from porter.jobs.translate.result import Translation
from porter.mapping.plan import PlanStep
from porter.support import hashing, requirements
from porter.support.errors import PorterError
from porter.support.staging import Stage


class TranslationOutput:
    def __init__(self, registry: Registry, request: TranslateRequest) -> None:
        self._request = request
        self.weights = request.out.expanduser()
        self.loader = self.weights.with_name(loader_name(self.weights))
        self.record = self.weights.with_name(self.weights.name + records.SUFFIX)
        self._format = files.format_for(registry, self.weights)

    @cached_property
    def _source_hash(self) -> str:
        """Empty for a model that is not one file, or one SavedModel."""
        found: list[Path] = []
        for path in paths_among(self._request.source, self._request.opening.weights):
            found += [path] if path.is_file() else sorted([*path.glob("saved_model.*"), *path.glob("variables/*")])
        return hashing.of_json([hashing.of_file(file) for file in found]) if found else ""

    def may_replace(self, path: Path) -> bool:
        """An earlier translation of the same source, unless it was edited since."""
        if self._request.force:
            return True
        try:
            earlier = records.read(self.record)
        except PorterError:
            return False
        return bool(self._source_hash) and earlier.source_hash == self._source_hash and earlier.vouches_for(path)

    def write(self, stage: Stage, draft: Draft) -> str:
        """Gives the name of the class."""
        text, class_name = draft.text(self.weights.name)
        (stage.folder / self.loader.name).write_text(text, encoding="utf-8")
        (stage.folder / self.weights.name).unlink(missing_ok=True)
        checkpoint = Checkpoint({name: Tensor.of(values) for name, values in draft.tensors().items()})
        files.write(self._format, checkpoint, stage.folder / self.weights.name)
        return class_name

    def commit(self, stage: Stage, result: Translation) -> None:
        summary = result.to_json()
        written = {path.name: hashing.of_file(stage.folder / path.name) for path in (self.weights, self.loader)}
        source = {"name": Path(self._request.label).name, "sha256": self._source_hash, "flavour": summary["from"]}
        target = {"flavour": summary["to"], "format": self._format.name, "settings": summary["settings"]}
        content = {
            **{key: summary[key] for key in ("architecture", "stock", "adaptations", "plan")},
            "source": {**source, "settings": {}, "assumed": [], "untrained": False},
            "target": {**target, "trimmed": False, "files": written},
            "versions": requirements.versions("tensorflow", "keras", "tf_keras", "torch"),
            "parity": result.report.to_json(),
        }
        records.write(stage.folder / self.record.name, content)
        stage.commit()
        result.output, result.loader, result.record = self.weights, self.loader, self.record


def plan(draft: Draft) -> Iterator[PlanStep]:
    for name, member, path in draft.root.tensors():
        if member.is_borrowed:
            yield PlanStep("map", "the backbone", name, "by the plugin's key map")
        elif member.sources and path not in member.fixed and path != "num_batches_tracked":
            yield PlanStep("map", ", ".join(member.sources), name)
        else:
            yield PlanStep("fill", None, name, "a constant")
