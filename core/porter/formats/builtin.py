"""porter's own formats, in the order in which they are tried: the surest signs first."""

from dataclasses import replace
from pathlib import Path

from porter.formats import (
    keras_files,
    numpy_files,
    on_demand,
    onnx_weights,
    safetensors,
    shards,
    tf_bundle,
    tf_graph,
    tf_v1,
    torch_legacy,
    torch_zip,
)


def _is_onnx(path: Path, head: bytes) -> bool:
    if not onnx_weights.FORMAT.detect(path, head):
        return False
    from porter.formats import foreign

    return foreign.of_file(head) is None  # Core ML starts with the same fields


FORMATS = (
    on_demand.DISTRIBUTED,
    torch_zip.FORMAT,
    on_demand.EXPORTED,
    keras_files.ARCHIVE,
    numpy_files.NPZ,
    numpy_files.NPY,
    on_demand.GGUF,
    keras_files.HDF5,
    torch_legacy.STREAM,
    torch_legacy.TAR,
    replace(safetensors.FORMAT, write=shards.write_safetensors),
    tf_bundle.FORMAT,
    tf_v1.FORMAT,
    shards.FORMAT,
    on_demand.JOBLIB,
    replace(numpy_files.PICKLE, read=on_demand.read_pickle),
    on_demand.FLAX,
    tf_graph.FORMAT,
    replace(onnx_weights.FORMAT, detect=_is_onnx),
)
