"""porter's own formats, in the order in which they are tried."""

from porter.formats import numpy_files, safetensors, torch_zip

FORMATS = (safetensors.FORMAT, torch_zip.FORMAT, numpy_files.NPZ, numpy_files.NPY, numpy_files.PICKLE)
