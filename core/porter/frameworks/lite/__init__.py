"""TensorFlow Lite files, in LiteRT."""

from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from porter.declare.conventions import Conventions
from porter.formats import on_demand
from porter.formats.detect import head_of
from porter.frameworks.framework import Framework, Opening, inherits
from porter.frameworks.opening import refuse_cuts, refuse_weights
from porter.running.runner import Runner

if TYPE_CHECKING:
    from porter.network.reading import Needs, Reading

CONVENTIONS = Conventions("tflite", channels_last=True, either_order=True)


class Lite(Framework):
    conventions = CONVENTIONS
    title = "TensorFlow Lite"
    requires = MappingProxyType({"ai_edge_litert": "tflite"})
    writes_weights = None

    def owns(self, model: object) -> bool:
        return inherits(model, "porter", "LiteModel")

    def runner(self, model: Any) -> Runner:
        from porter.frameworks.lite.runner import LiteRunner

        return LiteRunner(model)

    def runner_with_weights(self, model: object) -> None:
        return None

    def readings(self, model: Any, needs: "Needs") -> Iterator["Reading"]:
        from porter.frameworks.lite.lowering import readings

        return readings.readings(model, needs)

    def holds_model(self, path: Path) -> bool:
        return path.is_file() and on_demand.LITE.detect(path, head_of(path))

    def open_model(self, path: Path, opening: Opening) -> object:
        from porter.frameworks.lite.model import LiteModel

        refuse_cuts(path, opening)
        refuse_weights(path, opening)
        return LiteModel.of_file(path)
