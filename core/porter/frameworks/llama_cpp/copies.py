"""Temporary copies of a GGUF file that take token ids, and that are cheap to vary.

llama.cpp's programs take only text, so a copy has a vocabulary in which each token spells its id. It is split in two.
The first part holds the keys and the small tensors, so that variants can share the second.
"""

import itertools
import math
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from porter.formats import gguf_writer
from porter.formats.checkpoint import Tensor
from porter.formats.gguf_blocks import Encoded
from porter.formats.gguf_files import ARCHITECTURE, Gguf, KeyValue
from porter.frameworks.llama_cpp import programs
from porter.running.calling import RunFailed
from porter.support import progress
from porter.support.arrays import Array
from porter.support.errors import PorterError

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
LONG_FACTORS = "rope_factors_long.weight"
WINDOW, ORIGINAL_CONTEXT = "attention.sliding_window", "rope.scaling.original_context_length"
#: Without these, llama.cpp rounds its cache and its attention to 16 bits.
_EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
#: With larger batches, a build on BLAS skips the rounding of activations that generation has.
_AS_IN_GENERATION = ("-ub", "16")
#: llama.cpp rounds a context up to a multiple of this.
_CONTEXT_STEP = 256
#: llama-results can abort on other numbers of tokens, since it reserves no room to align its arrays.
_LENGTH_STEP = 4
_IMPLIED = {f"gemma2.{WINDOW}": 4096}
#: The architectures that have a GELU, which llama.cpp looks up in a float16 table.
_WITH_GELU = re.compile(r"gemma.*|gpt2|gptneox|gptj|starcoder2?|phi2|falcon|bloom|mpt|codeshell|grok")
_FLOAT16_UNIT, _FLOAT32_UNIT = 2.0**-11, 2.0**-23
_USUAL_BASE, _USUAL_HEAD = 10000.0, 128
_NOT_COPIED = ("tokenizer.", "general.", "split.", "quantize.")
_SPARE_BYTES = 256 << 20


def require_room(size: int, label: str) -> None:
    """Refuse early if the temporary folder cannot hold this many bytes."""
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if size + _SPARE_BYTES > free:
        raise PorterError(
            f"proving {label} takes {(size + _SPARE_BYTES) / 2**30:.1f} GiB of temporary files, since it runs in "
            f"float32, but {folder} has {free / 2**30:.1f} GiB free. Make room, or set TMPDIR to a larger disk."
        )


def room_for(file: Gguf) -> int:
    """The bytes of a copy in float32, and of one as it is."""
    return sum(4 * math.prod(tensor.shape) + tensor.nbytes for tensor in file.tensors.values())


class _SecondPart:
    """It is written when it is first needed, and removed with the last copy that shares it."""

    def __init__(self, architecture: KeyValue, tensors: Mapping[str, Encoded]) -> None:
        self.tensors = tensors
        self._architecture = architecture
        self._numbers = itertools.count()

    @cached_property
    def _path(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="porter-"), "shared")
        weakref.finalize(self, shutil.rmtree, path.parent, ignore_errors=True)
        progress.say("Writing a copy for llama.cpp")
        gguf_writer.write(path, {ARCHITECTURE: self._architecture, **gguf_writer.of_part(1, 2, 0)}, self.tensors)
        return path

    def new_first_part(self) -> Path:
        """Where to write a first part, so that llama.cpp finds this one beside it."""
        number = next(self._numbers)
        self._path.with_name(f"{number}-00002-of-00002.gguf").hardlink_to(self._path)
        return self._path.with_name(f"{number}-00001-of-00002.gguf")


class Copy:
    def __init__(self, file: Gguf, *, is_exact: bool, varying: Collection[str] = (), like: Self | None = None) -> None:
        """With `is_exact`, llama.cpp rounds as little as it can. `varying` names tensors that variants will change."""
        self.file = file
        self._is_exact = is_exact
        self._second: _SecondPart
        if like and all(file.tensors.get(name) is tensor for name, tensor in like._second.tensors.items()):
            self._second = like._second
        else:
            large = {name: tensor for name, tensor in file.tensors.items() if len(tensor.shape) > 1}
            shared = {name: tensor for name, tensor in large.items() if name not in varying}
            self._second = _SecondPart(file.keys[ARCHITECTURE], shared)

    @classmethod
    def in_float32(cls, file: Gguf) -> Self:
        tensors = {name: Encoded.of(tensor.in_float32()) for name, tensor in file.tensors.items()}
        require_room(sum(tensor.nbytes for tensor in tensors.values()), "a GGUF file")
        return cls(Gguf(file.keys, tensors), is_exact=True)

    def own(self, key: str, default: Any = None) -> Any:
        """The value that llama.cpp takes for one of the architecture's keys."""
        whole_key = f"{self.file.architecture}.{key}"
        return self.file.get(whole_key, _IMPLIED.get(whole_key, default))

    @property
    def vocabulary(self) -> int:
        return self.file.tensors[EMBEDDING].shape[0] if EMBEDDING in self.file.tensors else 1

    @property
    def context(self) -> float:
        stated = self.own("context_length")
        return stated if type(stated) is int and stated > 0 else math.inf

    def limits(self) -> dict[str, int]:
        """The keys that hold a number of tokens past which the model computes something else."""
        found = {WINDOW: self.own(WINDOW)}
        if LONG_FACTORS in self.file.tensors:
            found[ORIGINAL_CONTEXT] = self.own(ORIGINAL_CONTEXT)
        prefix = self.file.architecture
        return {f"{prefix}.{key}": steps for key, steps in found.items() if type(steps) is int and steps > 0}

    def varied(self, keys: Mapping[str, Any], tensors: Mapping[str, Encoded | None]) -> Self:
        """The copy with some keys and tensors changed. None removes one."""
        if not keys and not tensors:
            return self
        stated = gguf_writer.entries({key: value for key, value in keys.items() if value is not None})
        kept = {key: entry for key, entry in self.file.keys.items() if key not in keys}
        held = {name: tensor for name, tensor in {**self.file.tensors, **tensors}.items() if tensor is not None}
        return type(self)(Gguf(kept | stated, held), is_exact=self._is_exact, varying=tensors, like=self)

    @cached_property
    def _path(self) -> Path:
        keys = {key: entry for key, entry in self.file.keys.items() if not key.startswith(_NOT_COPIED)}
        spelled = [f"{number};" for number in range(self.vocabulary)]
        keys |= gguf_writer.entries({"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": spelled})
        keys |= {ARCHITECTURE: self.file.keys[ARCHITECTURE], **gguf_writer.of_part(0, 2, len(self.file.tensors))}
        own = {name: tensor for name, tensor in self.file.tensors.items() if name not in self._second.tensors}
        try:
            path = self._second.new_first_part()
            gguf_writer.write(path, keys, own)
        except OSError as error:
            raise PorterError(
                f"cannot write a copy for llama.cpp in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room, or set TMPDIR to another folder."
            ) from None
        return path

    def logits(self, ids: Array) -> Array:
        """For a batch of ids: the logits at every position."""
        rows = [self._of_one(sample) for sample in ids]
        return rows[0][None] if len(rows) == 1 else np.stack(rows)

    def _of_one(self, ids: Array) -> Array:
        context = len(ids) + -len(ids) % _CONTEXT_STEP
        arguments = ["-c", str(context), "-b", str(context), *(_EXACT if self._is_exact else _AS_IN_GENERATION)]
        # llama.cpp picks LongRoPE's factors by its context, which is longer than the input.
        original = f"{self.file.architecture}.{ORIGINAL_CONTEXT}"
        if len(ids) <= self.limits().get(original, context) < context:
            arguments += ["--override-kv", f"{original}=int:{context}"]
        padded = np.pad(ids, (0, -len(ids) % _LENGTH_STEP))
        read, logits = programs.results(self._path, "".join(f"{number};" for number in padded), arguments)
        if not np.array_equal(read, padded):
            raise RunFailed(f"it has only {self.vocabulary} tokens, and the input has the id {ids.max()}")
        return logits[: len(ids)]

    @property
    def has_gelu_table(self) -> bool:
        return bool(_WITH_GELU.fullmatch(self.file.architecture))

    @cached_property
    def _rounded_otherwise(self) -> Self:
        return self.varied(self._moved_base(), self._moved_norms() if self.has_gelu_table else {})

    def _moved_base(self) -> dict[str, float]:
        """llama.cpp gets each rotary angle from the one before, so each is one rounding further off."""
        base, width = self.own("rope.freq_base", _USUAL_BASE), self.own("rope.dimension_count", _USUAL_HEAD)
        if type(base) is not float or type(width) is not int:
            return {}
        return {f"{self.file.architecture}.rope.freq_base": base * (1 + width / 2 * _FLOAT32_UNIT)}

    def _moved_norms(self) -> dict[str, Encoded]:
        """The input of each MLP is moved as far as the rounding of GELU's table moves it."""
        norms = [name for name in self.file.tensors if re.fullmatch(r"blk\..*norm\.weight", name)]
        generator, moved = np.random.default_rng(0), {}
        for name in [name for name in norms if ".ffn_norm." in name] or norms:
            values = self.file.tensors[name].in_float32().read()
            factors = 1 + generator.uniform(-_FLOAT16_UNIT, _FLOAT16_UNIT, values.shape)
            moved[name] = Encoded.of(Tensor.of((values * factors).astype(np.float32)))
        return moved

    def kernel_rounding(self, ids: Array, logits: Array) -> float:
        """How far llama.cpp's own rounding can move the worst position of these logits."""
        moved = self._rounded_otherwise.logits(ids)
        moved -= logits
        return float(np.nan_to_num(position_norms(moved) / position_norms(logits), posinf=0).max())


def position_norms(logits: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("...i,...i", logits, logits)))
