"""TensorFlow run eagerly by a plugin's function, on the variables of a TensorFlow 1 checkpoint."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from porter.declare.conventions import Conventions
from porter.declare.source_code import renamed
from porter.declare.spellings import EAGER
from porter.frameworks.framework import Framework
from porter.frameworks.keras import Keras
from porter.frameworks.pieces import read_tf_checkpoint
from porter.frameworks.tf_eager import pieces
from porter.running.runner import Runner
from porter.running.streams import Streams

CONVENTIONS = Conventions(EAGER, channels_last=True, outputs_last=True, shows_layers=False, keeps_dtypes=True)

_BUILD = """def build(settings: Any) -> Any:
    return EagerModel(network, settings)


def from_folder(path: Path, settings: Any) -> Any:
    (index,) = path.glob("*.index")
    return _fill(build(settings), _read_checkpoint(index.with_suffix("")))"""


class TensorFlowEager(Framework):
    conventions = CONVENTIONS
    title = "TensorFlow"
    requires = MappingProxyType({"tensorflow": "tf"})
    environment = Keras.environment
    writes = MappingProxyType({".ckpt": "tf-bundle"})
    writes_weights = None
    fill = staticmethod(pieces.fill_eager)

    def owns(self, model: object) -> bool:
        """Each loader has a class of its own."""
        return type(model).__name__ == pieces.EagerModel.__name__ and hasattr(model, "network")

    def runner(self, model: Any) -> Runner:
        from porter.frameworks.tf_eager.runner import EagerRunner

        return EagerRunner(model)

    def streamed_runner(self, build: Callable[[], Any], streams: Streams) -> Runner:
        model = build()
        model.weights = streams
        return self.runner(model)

    def definitions(self) -> list[str]:
        model, read = renamed(pieces.EagerModel, "EagerModel"), renamed(read_tf_checkpoint, "_read_checkpoint")
        return [*super().definitions(), model, read, _BUILD]
