"""Code whose source is copied into loaders. It may use only `Any`, `Path`, `np` and its own imports."""

from pathlib import Path
from typing import Any

import numpy as np


def with_text_defaults(feed: dict[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
    """Fill in what transformers assumes when it is given token ids alone. `shapes` has each input of the file."""
    ids = feed.get("input_ids")
    if ids is None or ids.ndim != 2:
        return feed
    cache = {name: shape for name, shape in shapes.items() if name.startswith("past_key_values.")}
    past = next((feed[name].shape[2] for name in cache if name in feed), 0)
    count, length = ids.shape
    defaults = {"attention_mask": np.ones((count, past + length), np.int64), "token_type_ids": np.zeros_like(ids)}
    if cache:
        defaults["position_ids"] = np.tile(np.arange(past, past + length), (count, 1))
    for name, shape in cache.items():
        if len(shape) == 4 and isinstance(shape[1], int) and isinstance(shape[3], int):
            defaults[name] = np.zeros((count, shape[1], 0, shape[3]), np.float32)
    return {name: values for name, values in defaults.items() if name in shapes} | feed


class OnnxModel:
    """An onnxruntime session. It takes inputs by position or name, and gives an array, or a list of several.

    A decoder gives its cache only if it was given one.
    """

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self.path = path
        self.session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        shapes = {declared.name: declared.shape for declared in self.session.get_inputs()}
        given = dict(zip(shapes, inputs, strict=False)) | named
        feed = with_text_defaults({name: np.asarray(values) for name, values in given.items()}, shapes)
        names = [declared.name for declared in self.session.get_outputs()]
        if not any(name.startswith("past_key_values.") for name in given):
            names = [name for name in names if not name.startswith("present.")]
        outputs = self.session.run(names, feed)
        return outputs[0] if len(outputs) == 1 else outputs
