"""The built-in formats, in the order in which they are tried: those with the most reliable signatures come first."""

from dataclasses import replace
from pathlib import Path

from porter.formats import on_demand, onnx_weights, safetensors, shards, tf_bundle, tf_graph, tf_v1


def _is_onnx(path: Path, head: bytes) -> bool:
    if not onnx_weights.FORMAT.detect(path, head):
        return False
    from porter.formats import foreign

    return foreign.of_file(head) is None  # Core ML starts with the same fields


FORMATS = (
    on_demand.DISTRIBUTED,
    on_demand.TORCH_ZIP,
    on_demand.EXPORTED,
    on_demand.KERAS_ARCHIVE,
    on_demand.NPZ,
    on_demand.NPY,
    on_demand.GGUF,
    on_demand.LITE,
    on_demand.ORBAX,
    on_demand.KERAS_HDF5,
    on_demand.TORCH_STREAM,
    on_demand.TORCH_TAR,
    replace(safetensors.FORMAT, write=shards.write_safetensors),
    tf_bundle.FORMAT,
    tf_v1.FORMAT,
    shards.FORMAT,
    on_demand.JOBLIB,
    on_demand.PICKLE,
    on_demand.FLAX,
    tf_graph.FORMAT,
    replace(onnx_weights.FORMAT, detect=_is_onnx),
)
