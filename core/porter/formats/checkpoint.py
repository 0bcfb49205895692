"""What a format reads and writes: named tensors, loaded on demand."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from porter.formats.dtypes import DType
from porter.formats.faults import MAX_RANK, Damaged, reading
from porter.formats.spans import Bytes, Span
from porter.support.arrays import in_c_order
from porter.support.errors import PorterError

Array = NDArray[Any]
Shape = tuple[int, ...]


def checked_shape(sizes: Iterable[Any]) -> Shape:
    shape = tuple(sizes)
    if len(shape) > MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise Damaged("a tensor's shape is not valid")
    if math.prod(size or 1 for size in shape) >= 1 << 56:
        raise Damaged(f"a tensor claims the shape {shape}")
    return shape


@dataclass(eq=False, slots=True)
class Tensor:
    """A lazily loaded tensor: its shape, its dtype and a function that reads its values."""

    shape: Shape
    dtype: DType
    load: Callable[[], Array]
    stream: Callable[[], Iterator[Bytes]] | None = None

    @classmethod
    def of(cls, values: Array) -> "Tensor":
        return cls(
            values.shape, values.dtype.newbyteorder("=") if not values.dtype.isnative else values.dtype, lambda: values
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> Array:
        """Read the values, in C order and native byte order."""
        return in_c_order(np.asarray(self.load(), self.dtype))

    def chunks(self) -> Iterator[Bytes]:
        """Yield the bytes of `read()`, in bounded memory where the format allows it."""
        return self.stream() if self.stream else iter([self.read().reshape(-1).view(np.uint8)])

    def sha256(self) -> str:
        import hashlib

        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk.data)
        return digest.hexdigest()


def stored_tensor(span: Span, shape: Iterable[Any], dtype: DType, start: int = 0, *, fortran: bool = False) -> Tensor:
    """Make a lazy tensor whose values are stored contiguously in `span`, from the byte `start`."""
    sizes = checked_shape(shape)
    size = math.prod(sizes) * dtype.itemsize
    if start < 0 or (size and start + size > span.size):
        raise Damaged(f"a tensor of shape {sizes} needs {start + size:,} bytes, but has {span.size:,}")
    start = min(start, span.size)

    def load() -> Array:
        return span.read(start, size).view(dtype).reshape(sizes, order="F" if fortran else "C")

    if dtype.isnative and not fortran:
        return Tensor(sizes, dtype, load, lambda: span.chunks(start, size))
    return Tensor(sizes, dtype.newbyteorder("="), load)


@dataclass(eq=False, repr=False)
class Checkpoint(Mapping[str, Array]):
    """Named tensors in a file. Indexing reads one; nothing is kept in memory."""

    tensors: dict[str, Tensor]
    #: Strings and plain numbers, such as `epoch`.
    metadata: dict[str, Any] = field(default_factory=dict)
    #: The names that the model itself uses, where the stored ones differ.
    real_names: dict[str, str] = field(default_factory=dict)
    #: Pickled objects that were not executed, and their classes.
    objects: dict[str, str] = field(default_factory=dict)
    #: Tensors of a kind that porter cannot read, and the kind.
    unreadable: dict[str, str] = field(default_factory=dict)
    #: The model's stored configuration: Keras's, or a hub `config.json`.
    config: dict[str, Any] | None = None
    #: The nested containers that held the tensors, where the format has any.
    tree: Any = None
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    format: str = ""
    path: Path = Path()
    #: Those of the `unreadable` tensors that are quantized, as the real numbers that they stand for.
    quantized: dict[str, Tensor] = field(default_factory=dict)
    #: Whether the file holds its own config and tokenizer, so that those in its folder are another model's.
    stands_alone: bool = False

    def dequantized(self) -> "Checkpoint":
        if not self.quantized:
            return self
        unreadable = {name: kind for name, kind in self.unreadable.items() if name not in self.quantized}
        notes = [*self.notes, f"Its {len(self.quantized)} quantized tensors are read as float32."]
        return replace(self, tensors=self.tensors | self.quantized, unreadable=unreadable, quantized={}, notes=notes)

    def __getitem__(self, name: str) -> Array:
        if name in self.unreadable and name not in self.tensors:
            kind = self.unreadable[name]
            raise PorterError(f"cannot read {name} in {self.path}: {kind}. Use a file that holds it as a plain tensor.")
        tensor = self.tensors[name]
        with reading(self.path):
            return tensor.read()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A checkpoint holds no open file, so `with` is allowed but not needed."""

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r}: {self.format}, {len(self)} tensors>"


@dataclass(frozen=True)
class Format:
    """A file format: how to detect it, read it and optionally write it."""

    name: str
    #: Given the path and its first 1024 bytes, is the file of this kind?
    detect: Callable[[Path, bytes], bool]
    read: Callable[[Path], Checkpoint]
    write: Callable[[Checkpoint, Path], None] | None = None
    #: The file extensions that select this format for writing.
    extensions: tuple[str, ...] = ()
