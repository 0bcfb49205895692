"""Edit an ONNX graph, and prove the edit in onnxruntime.

porter.onnx.edit("face.onnx", [Preprocess(mean=127.5, std=127.5), Rename(tensor="x", to="data")], "fixed.onnx")
"""

from porter.jobs.onnx.edit import Edited, edit
from porter.jobs.onnx.edits import Batch, Cut, Insert, Preprocess, Remove, Rename, SetAttribute
from porter.jobs.onnx.recipe import read_recipe

__all__ = ["Batch", "Cut", "Edited", "Insert", "Preprocess", "Remove", "Rename", "SetAttribute", "edit", "read_recipe"]
