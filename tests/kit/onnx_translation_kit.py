"""Translate an ONNX file, and judge the class by ONNX Runtime on inputs that porter has not seen."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

import porter


def normal(*shape, seed=5):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def saved(text, opset=18, **stored):
    """`text` is a graph in ONNX's own syntax, perhaps with functions after it."""
    domains = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{domains}]> {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(stored[name]), name) for name in stored)
    onnx.save(model, "model.onnx")
    return "model.onnx"


class Checked:
    def __init__(self, source, **options):
        self.source = source
        self.result = porter.translate(source, "net.pt", force=True, **options)
        assert self.result, str(self.result)
        self.text = Path("net_pt.py").read_text(encoding="utf-8")
        self.model = runpy.run_path("net_pt.py")["load"]()
        self.kinds = [type(module).__name__ for module in self.model.modules()][1:]

    def __call__(self, *arrays):
        outputs = self.model(*(torch.tensor(np.asarray(values)) for values in arrays))
        return [tensor.detach().numpy() for tensor in (outputs if isinstance(outputs, tuple) else [outputs])]

    def agrees_on(self, *arrays):
        session = onnxruntime.InferenceSession(self.source)
        expected = session.run(
            None, {fed.name: np.asarray(x) for fed, x in zip(session.get_inputs(), arrays, strict=True)}
        )
        for ours, theirs in zip(self(*arrays), expected, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)
        return self
