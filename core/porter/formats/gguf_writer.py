"""Write a GGUF file with the `gguf` package, in bounded memory."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np

from porter.formats.gguf_blocks import CODES, Encoded
from porter.formats.gguf_files import ARCHITECTURE, KeyValue

_KINDS = gguf.GGUFValueType
_OF_ONE = {bool: _KINDS.BOOL, int: _KINDS.UINT32, float: _KINDS.FLOAT32, str: _KINDS.STRING}
_IN_LISTS = _OF_ONE | {int: _KINDS.INT32}


def entries(values: Mapping[str, Any]) -> dict[str, KeyValue]:
    """Give each value the type in which llama.cpp expects such a value."""
    return {
        key: KeyValue(value, _KINDS.ARRAY, _IN_LISTS[type(value[0])])
        if isinstance(value, list)
        else KeyValue(value, _OF_ONE[type(value)])
        for key, value in values.items()
    }


def of_part(number: int, count: int, tensors: int) -> dict[str, KeyValue]:
    """The keys that make a file one part of a model that has this many `tensors` in all."""
    return {
        "split.no": KeyValue(number, _KINDS.UINT16),
        "split.count": KeyValue(count, _KINDS.UINT16),
        "split.tensors.count": KeyValue(tensors, _KINDS.INT32),
    }


class _Streamed:
    """All that the package's writer asks of an array."""

    def __init__(self, tensor: Encoded) -> None:
        self._tensor = tensor
        self.nbytes = tensor.nbytes

    def tofile(self, file: IO[bytes]) -> None:
        for chunk in self._tensor.chunks():
            file.write(chunk.data)


def write(path: Path, keys: Mapping[str, KeyValue], tensors: Mapping[str, Encoded]) -> None:
    with closing(gguf.GGUFWriter(path, keys[ARCHITECTURE].value)) as writer:
        for key, entry in keys.items():
            # The package cannot write an empty list, which means the same as no key.
            if key != ARCHITECTURE and entry.value != []:
                inner = None if entry.inner is None else _KINDS(entry.inner)
                writer.add_key_value(key, entry.value, _KINDS(entry.kind), inner)
        for name, tensor in tensors.items():
            kind = gguf.GGMLQuantizationType(CODES[tensor.kind.name])
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            writer.write_tensor_data(_Streamed(tensor))
        if not tensors:
            writer.write_padding(writer.fout[0], writer.fout[0].tell())
