"""Code whose source is copied into loaders. It may use only `Any`, `Path`, `np` and its own imports."""

from pathlib import Path
from typing import Any

import numpy as np


class OnnxModel:
    """An onnxruntime session. It takes inputs by position or name, and gives an array, or a list of several."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self.path = path
        self.session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        names = [declared.name for declared in self.session.get_inputs()]
        feed = dict(zip(names, inputs, strict=False)) | named
        outputs = self.session.run(None, {name: np.asarray(values) for name, values in feed.items()})
        return outputs[0] if len(outputs) == 1 else outputs
