"""What the user asks of a port, or of a verification."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from porter.catalogue import files
from porter.frameworks.onnx.flavour import is_asked_for
from porter.support.errors import PorterError
from porter.verdict.standard import standard_for


@dataclass(frozen=True, kw_only=True)
class PortRequest:
    """Everything about a port but its source."""

    to: str | None = None
    out: files.PathLike | None = None
    reference: files.PathLike | None = None
    inputs: files.PathLike | None = None
    tolerance: float | None = None
    verify: bool = True
    dry_run: bool = False
    force: bool = False
    into: str | None = None
    opset: int | None = None
    #: For a GGUF file: the type of its matrices.
    dtype: str | None = None
    #: Whether to measure what the stock class would make of the weights.
    try_stock: bool = True
    #: Whether the source's activations may come from the cache.
    cached: bool = True
    #: It multiplies the work of the hunt. With 0, only the given inputs are tried.
    budget: float = 1
    #: For a fine-tuned model: the user's own functions and classes, by their names in the file.
    layers: Mapping[str, object] = field(default_factory=dict)
    #: Entered before such a model runs, which it does in the caller's process.
    in_this_process: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def is_for_onnx(self) -> bool:
        return is_asked_for(self.to) if self.to else Path(self.out or "").suffix.lower() == ".onnx"

    def check(self) -> None:
        standard_for(self.tolerance)
        if self.reference and self.inputs:
            raise PorterError("a reference brings its own input. Give --reference or --input, not both.")
        if not self.verify and (self.reference or self.inputs):
            raise PorterError("--reference and --input are for the proof, which --no-verify skips. Leave one out.")


@dataclass(frozen=True)
class VerifyRequest:
    arch: str
    checkpoint: files.PathLike
    _: KW_ONLY
    against: files.PathLike | None
    reference: files.PathLike | None
    from_: str | None
    to: str | None
    inputs: files.PathLike | None
    options: Mapping[str, object] | None
    tolerance: float | None
    #: It multiplies the work of the hunt. With 0, only the given inputs are tried.
    budget: float = 1
