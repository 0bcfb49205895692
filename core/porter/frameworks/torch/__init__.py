"""PyTorch."""

from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

from porter.declare.conventions import Conventions
from porter.frameworks.framework import READERS, Framework, Opening, Sketch, inherits
from porter.frameworks.torch import folders, pieces
from porter.mapping.allowances import Allowances
from porter.running.runner import Runner
from porter.running.streams import Streams

CONVENTIONS = Conventions("torch", keeps_dtypes=True, step_counter="num_batches_tracked")
_IDLE_IN_INFERENCE = ("Identity", "Drop")


class Torch(Framework):
    conventions = CONVENTIONS
    title = "PyTorch"
    requires = MappingProxyType({"torch": "torch"})
    writes = MappingProxyType({".pt": "torch-zip"})
    readers = MappingProxyType(
        {**READERS, "torch-zip": pieces.read_torch, "safetensors": pieces.read_safetensors_for_torch}
    )
    exports_with = MappingProxyType({"onnxscript": "onnx"})
    fill = staticmethod(pieces.fill_torch)

    def owns(self, model: object) -> bool:
        return inherits(model, "torch", "Module")

    def runner(self, model: object) -> Runner:
        from porter.frameworks.torch.runner import TorchRunner

        return TorchRunner(model)

    def streamed_runner(self, build: Callable[[], Any], streams: Streams) -> Runner:
        from porter.frameworks.torch.streaming import StreamedRunner

        return StreamedRunner(build, streams)

    def holds_model(self, path: Path) -> bool:
        return folders.read(path) is not None

    def open_model(self, path: Path, opening: Opening) -> object:
        from porter.frameworks.torch.opening import open_model

        return open_model(path, opening)

    def allowances(self, model: Any) -> Allowances:
        from porter.frameworks.torch.allowances import allowances

        return allowances(model)

    def sketch(self, model: Any) -> Sketch:
        leaves = {name: module for name, module in model.named_modules() if not list(module.children())}
        words = {name: repr(module).removesuffix("()") for name, module in leaves.items()}
        return Sketch(layers={name: kind for name, kind in words.items() if not kind.startswith(_IDLE_IN_INFERENCE)})

    def returning(self, array: str) -> str:
        return f"import torch\n\nreturn torch.from_numpy({array})"
