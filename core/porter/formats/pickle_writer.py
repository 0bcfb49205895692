"""Write pickles by hand, so that they name only what their readers expect and can be streamed."""

import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from porter.formats.checkpoint import Tensor
from porter.formats.tree import Placeholder, StateDict


@dataclass(frozen=True)
class Raw:
    """Pickle instructions that are already encoded."""

    pieces: Iterable[Any]


def named(module: str, name: str) -> Raw:
    return Raw([pickle.GLOBAL + f"{module}\n{name}\n".encode()])


def call(function: Raw, *arguments: Any, state: Any = None) -> Raw:
    def pieces() -> Iterator[Any]:
        yield from function.pieces
        yield from encode(arguments)
        yield pickle.REDUCE
        if state is not None:
            yield from encode(state)
            yield pickle.BUILD

    return Raw(pieces())


def dump(tree: Any, protocol: int, tensor: Callable[[Tensor], Raw]) -> Iterator[Any]:
    """Yield the bytes of a whole pickle, piece by piece. A placeholder is written as the data that was read from it."""
    yield pickle.PROTO + bytes([protocol])
    yield from encode(tree, tensor)
    yield pickle.STOP


def encode(value: Any, tensor: Callable[[Tensor], Raw] | None = None) -> Iterator[Any]:
    if isinstance(value, Raw):
        yield from value.pieces
    elif isinstance(value, Tensor) and tensor:
        yield from tensor(value).pieces
    elif isinstance(value, Placeholder):
        yield from encode(value.contents, tensor)
    elif isinstance(value, Mapping):
        # A plain dict takes no attributes.
        yield from (
            call(named("collections", "OrderedDict")).pieces if isinstance(value, StateDict) else [pickle.EMPTY_DICT]
        )
        yield pickle.MARK
        for pair in value.items():
            for part in pair:
                yield from encode(part, tensor)
        yield pickle.SETITEMS
        if isinstance(value, StateDict):
            yield from encode({"_metadata": value.versions}, tensor)
            yield pickle.BUILD
    elif isinstance(value, list | tuple):
        yield pickle.MARK if isinstance(value, tuple) else pickle.EMPTY_LIST + pickle.MARK
        for item in value:
            yield from encode(item, tensor)
        yield pickle.TUPLE if isinstance(value, tuple) else pickle.APPENDS
    elif isinstance(value, bytes):
        yield from call(named("_codecs", "encode"), value.decode("latin-1"), "latin1").pieces
    elif isinstance(value, complex):
        yield from call(named("builtins", "complex"), value.real, value.imag).pieces
    elif isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        yield pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    else:
        # None, a bool, an int or a float: one instruction, between the protocol and the stop.
        yield pickle.dumps(value, 2)[2:-1]
