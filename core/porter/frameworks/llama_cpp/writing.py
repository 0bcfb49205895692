"""Write a model as a GGUF file, with the type that llama.cpp expects for each tensor."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from porter.declare.model import Model
from porter.formats import dtypes
from porter.formats.checkpoint import Tensor
from porter.formats.gguf_blocks import BF16, F16, F32, Q8_0, BlockType, Encoded
from porter.formats.gguf_files import ARCHITECTURE
from porter.formats.spans import Bytes
from porter.frameworks.llama_cpp.vocabulary import NO_TOKENIZER
from porter.running.rounding import FLOAT16_MAX
from porter.support.errors import PorterError

#: The types that porter writes, each with llama.cpp's code for a file that mostly has it.
_FILE_TYPES = {F32: 0, F16: 1, BF16: 32, Q8_0: 7}
_SYNONYMS = {kind.dtype: kind for kind in (F32, F16, BF16)}
#: A small error in a router changes which experts run.
_ROUTER = "ffn_gate_inp.weight"


def type_named(name: str) -> BlockType:
    known = {kind.name.lower(): kind for kind in _FILE_TYPES}
    if kind := (known | _SYNONYMS).get(name.lower()):
        return kind
    raise PorterError(
        f"--dtype takes {', '.join(known)}, not {name!r}. For another type, write f16 or bf16, quantize that with "
        "llama-quantize, and prove the result with `porter verify`."
    )


def usual_type(tensors: Mapping[str, Tensor]) -> BlockType:
    """The type that keeps the dtype of the largest tensor."""
    largest = max(tensors.values(), key=lambda tensor: tensor.size)
    return _SYNONYMS.get(dtypes.name_of(largest.dtype), F32)


def _type_for(name: str, tensor: Tensor, wanted: BlockType) -> BlockType:
    if len(tensor.shape) < 2 or name.endswith(_ROUTER):
        return F32
    return F16 if tensor.shape[-1] % wanted.values else wanted


def _checked(name: str, tensor: Tensor, kind: BlockType) -> Encoded:
    """Refuse a value that float16 would turn into an infinity."""
    encoded = Encoded.of(tensor, kind)
    if kind is not F16 or tensor.dtype == np.float16:
        return encoded

    def chunks() -> Iterator[Bytes]:
        for chunk in encoded.chunks():
            if ((chunk.view(np.uint16) & 0x7FFF) == 0x7C00).any():
                raise PorterError(
                    f"{name} has values above {FLOAT16_MAX:,.0f}, which float16 cannot hold. Use --dtype bf16."
                )
            yield chunk

    return Encoded(encoded.shape, kind, chunks)


def write(
    path: Path,
    model: Model,
    tensors: Mapping[str, Tensor],
    kind: BlockType = F32,
    text_keys: Mapping[str, Any] = NO_TOKENIZER,
) -> None:
    from porter.formats import gguf_writer

    header = model.flavour.gguf
    assert header
    keys = {ARCHITECTURE: header.architecture, "general.type": "model", "general.file_type": _FILE_TYPES[kind]}
    keys |= {"general.quantization_version": 2, **header.of(model.settings), **text_keys}
    encoded = {name: _checked(name, tensor, _type_for(name, tensor, kind)) for name, tensor in tensors.items()}
    gguf_writer.write(path, gguf_writer.entries(keys), encoded)
