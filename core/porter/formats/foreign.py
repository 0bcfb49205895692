"""Recognise model formats that porter cannot read, so that the error can name the format and say how to convert it."""

import re
from pathlib import Path

_ORIGINAL = "Use the model that it was made from."
_TO_ONNX = "Convert it to ONNX first."
_EARLY_ORBAX = ("an Orbax checkpoint without a _METADATA file", "Restore it with Orbax, and save it again.")
_CAFFE = ("a Caffe model", "Convert it to ONNX, or save its blobs with numpy.savez.")
_CORE_ML = ("a Core ML model", _ORIGINAL)
_TORCH7 = ("a Lua Torch7 file", "Convert it to PyTorch first.")
_LENGTH = rb"[\x80-\xff]{0,4}[\0-\x7f]"
_SIGNATURES = {
    rb"....E[TH]\d\d": ("an ExecuTorch program", _ORIGINAL),
    rb"....ORTM": ("an ONNX Runtime .ort model", "Use the .onnx file that it was made from."),
    rb"....PTMF": ("a PyTorch Mobile model", _ORIGINAL),
    rb"[fp]trt": ("a TensorRT engine", _ORIGINAL),
    rb"lmgg|fmgg|tjgg|algg": ("a GGML file, the format before GGUF", _ORIGINAL),
    rb"\x0c\xdb(\x3a\x2a|\x20\xde|\x12\x34)": ("one data file of an Orbax checkpoint", "Name its folder."),
    rb"\x08[\1-\x0f]\x12" + _LENGTH + rb"\x0a" + _LENGTH + rb"\x0a": _CORE_ML,
    rb"\x12\x01\0{14}": ("an MXNet parameter file", "Load it with mxnet.nd.load, and save it with numpy.savez."),
    rb"\0{16}[\2-\x40]\0\0\0\x08": ("a PaddlePaddle parameter file", _TO_ONNX),
    rb"\0{4}[\1\2]\0{3}[\0-\5]\0{3}": ("a Darknet weights file", _TO_ONNX),
    rb"\x04\0{3}\x01\0{3}\x03\0{3}V 1|\x03\0{3}\x01\0{3}..\0\0[\1\2]\0{3}": _TORCH7,
    rb"7767517\s": ("an ncnn model", _ORIGINAL),
    rb"\s*(<\?xml[^>]*>\s*)?<net\s": ("an OpenVINO model", _ORIGINAL),
    rb'\s*\{.*"(modelTopology|weightsManifest)"': ("a TensorFlow.js model", "Convert it with tensorflowjs_converter."),
    rb"\xba\x16\x4f\x2f": ("a fastText model", "Save its matrices with numpy.savez."),
    rb'\{(L\0{7}\x07|\s*")learner': ("an XGBoost model", "It holds trees, not tensors."),
    rb"ZF0x": ("a compressed file of joblib before 0.10", "Load it and save it again with a newer joblib."),
}
# Files and subfolders that identify a folder's format.
_MARKS = {
    "manifest.ocdbt": _EARLY_ORBAX,
    "*/.zarray": ("a folder of Zarr arrays, as T5X writes", "Restore it, and save it with numpy.savez."),
    "Data/com.apple.CoreML": _CORE_ML,
    "coremldata.bin": _CORE_ML,
}
# The endings of member names that identify a zip archive's format.
_MEMBERS = {
    ".data/extern_modules": ("a torch.package", "Load it with PackageImporter, and save the model's state_dict()."),
    "MAR-INF/MANIFEST.json": ("a TorchServe archive", "Unzip it, and name the weights file in it."),
}


def _sentence(what: str, advice: str) -> str:
    return f"is {what}, which porter does not read. {advice}"


def of_file(head: bytes) -> str | None:
    found = next((kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)
    if found is None and _is_caffe(head):
        found = _CAFFE
    return _sentence(*found) if found else None


def of_archive(members: list[str]) -> str | None:
    found = (kind for ending, kind in _MEMBERS.items() if any(name.endswith(ending) for name in members))
    return next((_sentence(*kind) for kind in found), None)


def of_folder(folder: Path) -> str | None:
    return next((_sentence(*kind) for mark, kind in _MARKS.items() if any(folder.glob(mark))), None)


def _is_caffe(head: bytes) -> bool:
    """Detect Caffe's NetParameter: an optional name and inputs, then a layer in field 100 (field 2 in old files)."""
    rest = head
    while field := re.match(rb"[\x0a\x1a\x32\x42]([\0-\x7f])|[\x20\x28\x38]" + _LENGTH, rest):
        rest = rest[field.end() + (ord(field[1]) if field[1] else 0) :]
    layer = rb"\xa2\x06" + _LENGTH + rb"\x0a"
    # The first version wraps each layer once more.
    old_layer = rb"\x12" + _LENGTH + rb"([\x12\x1a\x22]|\x0a" + _LENGTH + rb"\x0a)"
    return bool(re.match(rb"(" + layer + rb"|" + old_layer + rb")[\1-\x7f][ -~]", rest))
