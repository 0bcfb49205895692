"""What a translation writes, and what it gives back."""

import glob
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.formats import onnx_locations
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import reading
from porter.jobs.delivery import ModelOutput, Outcome
from porter.jobs.translate.draft import Draft
from porter.jobs.translate.request import TranslateRequest, paths_among
from porter.mapping.plan import PlanStep
from porter.support import hashing
from porter.support.staging import Stage


@dataclass(kw_only=True, repr=False)
class Translation(Outcome):
    """What `porter.translate` did. Its `adaptations` list what only training uses, and was not carried over."""

    _source: str = field(repr=False)
    _framework: str = field(repr=False)
    _class_name: str = field(repr=False)
    #: The shapes that the new model takes and gives, in words.
    _inputs: list[str] = field(repr=False)
    _outputs: list[str] = field(repr=False)
    _arguments: list[str] = field(repr=False)
    _steps: list[PlanStep] = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "architecture": self._class_name,
            "source": self._source,
            "untrained": False,
            "from": self._framework,
            "to": "torch",
            "settings": {"inputs": self._inputs, "outputs": self._outputs},
            "stock": {},
            **super().to_json(),
            "plan": [vars(step) for step in self._steps],
        }


class TranslationOutput(ModelOutput):
    """The weights, and a loader that holds the new class."""

    def __init__(self, registry: Registry, request: TranslateRequest) -> None:
        path = request.out.expanduser()
        self._registry = registry
        super().__init__(path, files.format_for(registry, path).name, cache(partial(_source_hash, request)))
        self.vocabulary = path.with_name(f"{path.stem}.vocabulary.json")

    def write(self, stage: Stage, draft: Draft, vocabularies: Mapping[str, object]) -> str:
        """Write a draft in place of any earlier one, and give the name of its class."""
        text, class_name = draft.text(self.path.name)
        (stage.folder / self.loader.name).write_text(text, encoding="utf-8")
        (stage.folder / self.path.name).unlink(missing_ok=True)
        write_weights(self._registry, draft, stage.folder / self.path.name)
        if vocabularies:
            stage.check(Path(self.vocabulary.name))
            content = json.dumps({"version": 1, "layers": vocabularies}, ensure_ascii=False, indent=1, default=str)
            (stage.folder / self.vocabulary.name).write_text(content + "\n", encoding="utf-8")
        return class_name


def write_weights(registry: Registry, draft: Draft, path: Path) -> None:
    checkpoint = Checkpoint({name: Tensor.of(values) for name, values in draft.tensors().items()})
    files.write(files.format_for(registry, path), checkpoint, path)


def _source_hash(request: TranslateRequest) -> str:
    """The hash is empty for a model that is in no file."""
    found = [file for path in paths_among(request.source, request.opening.weights) for file in _files_of(path)]
    hashes = [hashing.of_file(file) for file in found if file.is_file()]
    return hashing.of_json(hashes) if hashes else ""


def _files_of(path: Path) -> list[Path]:
    """Two models may differ only in the files that hold their weights."""
    if not path.is_file():
        parts = path.parent.glob(f"{glob.escape(path.name)}.data-*")
        return sorted([*path.glob("saved_model.*"), *path.glob("variables/*"), *parts])
    if path.suffix.lower() != ".onnx":
        return [path]
    with reading(path):
        return [path, *(path.parent / name for name in sorted(onnx_locations.locations(path)) if _is_beside(name))]


def _is_beside(location: str) -> bool:
    """The reader refuses any other place."""
    return not Path(location).is_absolute() and ".." not in Path(location).parts


def plan(draft: Draft) -> Iterator[PlanStep]:
    for name, member, path in draft.root.tensors():
        if member.is_borrowed:
            yield PlanStep("map", "the backbone", name, "by the plugin's key map")
        elif member.weights and path not in member.fixed and path != "num_batches_tracked":
            # A recurrent layer's tensors lie in a wrapper, and have the number of their layer.
            own = member.weights.get(re.sub(r"rnn\.|cell\.|_l0", "", path))
            edges = [own] if own else member.weights.values()
            sources = dict.fromkeys(original.name for edge in edges for original in edge.originals())
            yield PlanStep("map", ", ".join(sources), name)
        else:
            yield PlanStep("fill", None, name, "a constant")
