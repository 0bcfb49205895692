"""TensorFlow 1 graphs and their sessions."""

from types import MappingProxyType

from porter.declare.conventions import Conventions
from porter.declare.source_code import renamed
from porter.frameworks.framework import Framework, inherits
from porter.frameworks.keras import Keras
from porter.frameworks.tf_graph import pieces
from porter.running.runner import Runner

CONVENTIONS = Conventions("graph", channels_last=True, outputs_last=True, shows_layers=False)


class TensorFlowGraph(Framework):
    conventions = CONVENTIONS
    family = "tf"
    requires = MappingProxyType({"tensorflow": "tf"})
    environment = Keras.environment
    writes = MappingProxyType({".ckpt": "tf-bundle"})
    writes_weights = None
    fill = staticmethod(pieces.fill_graph)

    def owns(self, model: object) -> bool:
        """Each loader has a `GraphModel` class of its own."""
        return inherits(getattr(model, "session", None), "tensorflow", "Session") and hasattr(model, "outputs")

    def runner(self, model: object) -> Runner:
        from porter.frameworks.tf_graph.runner import GraphRunner

        return GraphRunner(model)

    def weight_name(self, stored: str) -> str:
        return stored.removesuffix(":0")

    def definitions(self) -> list[str]:
        build = "def build(settings: Any) -> Any:\n    return GraphModel(network, settings)"
        return [*super().definitions(), renamed(pieces.GraphModel, "GraphModel"), build]
