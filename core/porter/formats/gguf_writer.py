"""Write a GGUF file with the `gguf` package, in bounded memory."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import numpy as np

from porter.formats.gguf_blocks import CODES, Encoded
from porter.formats.gguf_files import ARCHITECTURE, KeyValue


def entries(values: Mapping[str, Any]) -> dict[str, KeyValue]:
    """Give each value the type in which llama.cpp expects such a value."""
    from gguf import GGUFValueType as Kind

    of_one = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}
    in_lists = of_one | {int: Kind.INT32}
    return {
        key: KeyValue(value, Kind.ARRAY, in_lists[type(value[0])])
        if isinstance(value, list)
        else KeyValue(value, of_one[type(value)])
        for key, value in values.items()
    }


def of_part(number: int, count: int, tensors: int) -> dict[str, KeyValue]:
    """The keys that make a file one part of a model that has this many `tensors` in all."""
    from gguf import GGUFValueType as Kind

    return {
        "split.no": KeyValue(number, Kind.UINT16),
        "split.count": KeyValue(count, Kind.UINT16),
        "split.tensors.count": KeyValue(tensors, Kind.INT32),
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
    import gguf

    with closing(gguf.GGUFWriter(path, keys[ARCHITECTURE].value)) as writer:
        for key, entry in keys.items():
            # The package cannot write an empty list, which means the same as no key.
            if key != ARCHITECTURE and entry.value != []:
                inner = None if entry.inner is None else gguf.GGUFValueType(entry.inner)
                writer.add_key_value(key, entry.value, gguf.GGUFValueType(entry.kind), inner)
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
