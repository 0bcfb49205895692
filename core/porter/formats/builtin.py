"""porter's own formats, in the order in which they are tried: the surest signs first."""

from dataclasses import replace

from porter.formats import (
    keras_files,
    numpy_files,
    onnx_weights,
    safetensors,
    shards,
    tf_bundle,
    tf_graph,
    tf_v1,
    torch_legacy,
    torch_zip,
)

FORMATS = (
    torch_zip.FORMAT,
    keras_files.ARCHIVE,
    numpy_files.NPZ,
    numpy_files.NPY,
    keras_files.HDF5,
    torch_legacy.STREAM,
    torch_legacy.TAR,
    replace(safetensors.FORMAT, write=shards.write_safetensors),
    tf_bundle.FORMAT,
    tf_v1.FORMAT,
    shards.FORMAT,
    numpy_files.PICKLE,
    tf_graph.FORMAT,
    onnx_weights.FORMAT,
)
