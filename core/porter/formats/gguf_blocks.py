"""The types in which a GGUF file stores tensors. The `gguf` package quantizes and dequantizes their blocks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from porter.formats import dtypes
from porter.formats.checkpoint import Array, Shape, Tensor
from porter.formats.spans import Bytes
from porter.support import requirements
from porter.support.errors import PorterError

REQUIRES = {"gguf": "gguf"}
# Small enough to stay in the processor's cache.
_BAND = 1 << 17


class BlockType(NamedTuple):
    name: str
    #: The number of values in a block, and of its bytes.
    values: int
    size: int
    #: For a plain type, the name of its dtype.
    dtype: str = ""


#: By their codes in a file.
TYPES = {
    0: BlockType("F32", 1, 4, "float32"), 1: BlockType("F16", 1, 2, "float16"), 30: BlockType("BF16", 1, 2, "bfloat16"),
    28: BlockType("F64", 1, 8, "float64"), 24: BlockType("I8", 1, 1, "int8"), 25: BlockType("I16", 1, 2, "int16"),
    26: BlockType("I32", 1, 4, "int32"), 27: BlockType("I64", 1, 8, "int64"),
    2: BlockType("Q4_0", 32, 18), 3: BlockType("Q4_1", 32, 20), 6: BlockType("Q5_0", 32, 22),
    7: BlockType("Q5_1", 32, 24), 8: BlockType("Q8_0", 32, 34), 9: BlockType("Q8_1", 32, 36),
    10: BlockType("Q2_K", 256, 84), 11: BlockType("Q3_K", 256, 110), 12: BlockType("Q4_K", 256, 144),
    13: BlockType("Q5_K", 256, 176), 14: BlockType("Q6_K", 256, 210), 15: BlockType("Q8_K", 256, 292),
    16: BlockType("IQ2_XXS", 256, 66), 17: BlockType("IQ2_XS", 256, 74), 18: BlockType("IQ3_XXS", 256, 98),
    19: BlockType("IQ1_S", 256, 50), 20: BlockType("IQ4_NL", 32, 18), 21: BlockType("IQ3_S", 256, 110),
    22: BlockType("IQ2_S", 256, 82), 23: BlockType("IQ4_XS", 256, 136), 29: BlockType("IQ1_M", 256, 56),
    34: BlockType("TQ1_0", 256, 54), 35: BlockType("TQ2_0", 256, 66), 39: BlockType("MXFP4", 32, 17),
    40: BlockType("NVFP4", 64, 36), 41: BlockType("Q1_0", 128, 18),
}  # fmt: skip
CODES = {kind.name: code for code, kind in TYPES.items()}
F32, F16, BF16, Q8_0 = (TYPES[CODES[name]] for name in ("F32", "F16", "BF16", "Q8_0"))


@dataclass(frozen=True, eq=False)
class Encoded:
    """A tensor as a GGUF file stores it. Its bytes are read or made on demand."""

    shape: Shape
    kind: BlockType
    chunks: Callable[[], Iterable[Bytes]]

    @classmethod
    def of(cls, tensor: Tensor, kind: BlockType = F32) -> Self:
        if kind.dtype == dtypes.name_of(tensor.dtype):
            return cls(tensor.shape, kind, tensor.chunks)
        return cls(tensor.shape, kind, lambda: (encoded(band, kind) for band in bands_of(tensor)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.kind.values * self.kind.size

    def bands(self) -> Iterator[Array]:
        """Its values in float32, a few rows at a time."""
        row_bytes = self.shape[-1] // self.kind.values * self.kind.size
        for band in _regrouped(self.chunks(), _rows_in_band(self.shape) * row_bytes):
            yield decoded(band.reshape(-1, row_bytes), self.kind)

    def in_float32(self) -> Tensor:
        def load() -> Array:
            whole, filled = np.empty(self.shape, np.float32), 0
            for band in self.bands():
                whole.reshape(-1)[filled : filled + band.size] = band.reshape(-1)
                filled += band.size
            return whole

        def stream() -> Iterator[Bytes]:
            return (band.reshape(-1).view(np.uint8) for band in self.bands())

        return Tensor(self.shape, np.dtype(np.float32), load, stream)


def _rows_in_band(shape: Shape) -> int:
    return max(_BAND // max(shape[-1], 1), 1)


def bands_of(tensor: Tensor) -> Iterator[Array]:
    """A tensor's values in float32, in the same bands of rows as `Encoded.bands` gives."""
    width = tensor.shape[-1]
    for band in _regrouped(tensor.chunks(), _rows_in_band(tensor.shape) * width * tensor.dtype.itemsize):
        yield band.view(tensor.dtype).reshape(-1, width).astype(np.float32, copy=False)


def _regrouped(chunks: Iterable[Bytes], size: int) -> Iterator[Bytes]:
    rest = np.empty(0, np.uint8)
    for chunk in chunks:
        if rest.size:
            missing = size - rest.size
            rest, chunk = np.concatenate([rest, chunk[:missing]]), chunk[missing:]
            if rest.size < size:
                continue
            yield rest
        whole = chunk.size - chunk.size % size if size else 0
        yield from (chunk[start : start + size] for start in range(0, whole, size or 1))
        rest = chunk[whole:]
    if rest.size:
        yield rest


def encoded(rows: Array, kind: BlockType) -> Bytes:
    """Raises NotImplementedError for the types that only llama-quantize writes."""
    with np.errstate(all="ignore"):
        if kind.dtype:
            return rows.astype(dtypes.named(kind.dtype)).reshape(-1).view(np.uint8)
        import gguf

        # The package works on 16 rows at a time, which is slow for short ones.
        blocks: Array = gguf.quants.quantize(rows.reshape(1, -1), gguf.GGMLQuantizationType(CODES[kind.name]))
    return blocks.reshape(-1)


def decoded(rows: Bytes, kind: BlockType) -> Array:
    if kind.dtype:
        return np.asarray(rows.view(dtypes.named(kind.dtype)), np.float32)
    if kind.name == "Q1_0":
        return _signs_times_scale(rows.reshape(-1, kind.size)).reshape(len(rows), -1)
    requirements.require(REQUIRES, f"reading {kind.name} tensors")
    import gguf

    try:
        with np.errstate(all="ignore"):
            values: Array = gguf.quants.dequantize(rows.reshape(1, -1), gguf.GGMLQuantizationType(CODES[kind.name]))
    except (NotImplementedError, ValueError):
        raise PorterError(
            f"the gguf package cannot read {kind.name} tensors. Upgrade it, or use another type."
        ) from None
    return values.reshape(len(rows), -1)


def _signs_times_scale(blocks: Bytes) -> Array:
    """The package has no reader for Q1_0, whose blocks are a float16 scale and a bit for each sign."""
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scales, -scales)
