"""TensorFlow graphs and their sessions: built by a plugin, or read from a file."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from porter.declare.conventions import Conventions
from porter.declare.source_code import renamed
from porter.frameworks.framework import Framework, Opening, Sketch, inherits
from porter.frameworks.keras import Keras
from porter.frameworks.tf_graph import files, pieces
from porter.running.runner import Runner
from porter.support import requirements
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.network.reading import Needs, Reading

CONVENTIONS = Conventions("graph", channels_last=True, outputs_last=True, shows_layers=False, sums_in_order=True)


class TensorFlowGraph(Framework):
    conventions = CONVENTIONS
    title = "TensorFlow"
    family = "tf"
    requires = MappingProxyType({"tensorflow": "tf"})
    environment = Keras.environment
    writes = MappingProxyType({".ckpt": "tf-bundle"})
    writes_weights = None
    fill = staticmethod(pieces.fill_graph)

    def owns(self, model: object) -> bool:
        """Each loader has a `GraphModel` class of its own."""
        has_session = inherits(getattr(model, "session", None), "tensorflow", "Session")
        return has_session and (hasattr(model, "outputs") or inherits(model, "porter", "SavedGraph"))

    def runner(self, model: Any) -> Runner:
        if inherits(model, "porter", "SavedGraph"):
            from porter.frameworks.tf_graph.saved_runner import SavedGraphRunner

            return SavedGraphRunner(model)
        from porter.frameworks.tf_graph.runner import GraphRunner

        return GraphRunner(model)

    def holds_model(self, path: Path) -> bool:
        return files.find(path) is not None

    def open_model(self, path: Path, opening: Opening) -> object:
        stored = files.find(path)
        if stored is None:
            raise PorterError(f"{path} holds no TensorFlow graph. Name a SavedModel, a frozen graph or a .meta file.")
        if opening.layers:
            raise PorterError(f"{path} holds the operations of all its layers, so it needs no --layer. Leave that out.")
        requirements.require(self.requires, f"running {path}")
        from porter.frameworks.tf_graph.opening import open_graph

        return open_graph(stored, opening)

    def readings(self, model: Any, needs: "Needs") -> Iterator["Reading"]:
        from porter.frameworks.tf_graph.lowering.readings import readings

        return readings(model, needs) if inherits(model, "porter", "SavedGraph") else iter(())

    def sketch(self, model: Any) -> Sketch:
        names = list(model.ends.inputs.values()) if inherits(model, "porter", "SavedGraph") else []
        shape = model.tensor(names[0]).shape if len(names) == 1 else None
        return Sketch(tuple(shape.as_list())) if shape is not None and shape.rank else Sketch()

    def weight_name(self, stored: str) -> str:
        return stored.removesuffix(":0")

    def definitions(self) -> list[str]:
        build = "def build(settings: Any) -> Any:\n    return GraphModel(network, settings)"
        return [*super().definitions(), renamed(pieces.GraphModel, "GraphModel"), build]
