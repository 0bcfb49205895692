"""Export a torch model to ONNX or edit an ONNX graph, and prove the result in onnxruntime.

porter.onnx.export(model, images, "face.onnx")
porter.onnx.edit("face.onnx", [Preprocess(mean=127.5, std=127.5), Rename(tensor="x", to="data")], "fixed.onnx")
"""

from porter.jobs.onnx.edit import Edited, edit
from porter.jobs.onnx.edits import Batch, Cut, Insert, Preprocess, Remove, Rename, SetAttribute
from porter.jobs.onnx.export.job import Exported, export
from porter.jobs.onnx.recipe import read_recipe

__all__ = [
    "Batch",
    "Cut",
    "Edited",
    "Exported",
    "Insert",
    "Preprocess",
    "Remove",
    "Rename",
    "SetAttribute",
    "edit",
    "export",
    "read_recipe",
]
