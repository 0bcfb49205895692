"""Run a GGUF file in float32, as the source of a proof."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from porter.declare.probes import Tap
from porter.formats.checkpoint import Tensor
from porter.formats.gguf_blocks import Encoded
from porter.frameworks.llama_cpp import CONVENTIONS
from porter.frameworks.llama_cpp.copies import Copy
from porter.running.calling import NotSupported
from porter.running.runner import Runner, Weights
from porter.running.survey import Survey
from porter.running.trace import Trace
from porter.support.arrays import Array, Inputs, only


class LlamaCppRunner(Runner):
    conventions = CONVENTIONS
    taps_can_change_outputs = False

    def __init__(self, copy: Copy) -> None:
        self.copy = copy
        self._latest: tuple[bytes, tuple[int, ...], Array] | None = None

    def logits(self, ids: Array) -> Array:
        """The latest are kept, since a proof asks again for a nudge, which cannot move ids."""
        if self._latest is None or self._latest[:2] != (ids.tobytes(), ids.shape):
            self._latest = None
            self._latest = ids.tobytes(), ids.shape, self.copy.logits(ids)
        return self._latest[2]

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        return {tap.probe: self.logits(only(inputs)) for tap in taps}

    def kernel_rounding(self, inputs: Inputs) -> float:
        ids = only(inputs)
        return self.copy.kernel_rounding(ids, self.logits(ids))

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        raise NotSupported("llama.cpp's programs show only the logits")

    def survey(self, inputs: Inputs, *, in_depth: bool = False) -> Survey:
        return Survey()

    def nudged(self, seed: int) -> AbstractContextManager[None]:
        return nullcontext()

    def weights_named(self, names: Sequence[str]) -> dict[str, Array]:
        tensors = self.copy.file.tensors
        return {name: tensors[name].in_float32().read() for name in names if name in tensors}

    def assign(self, weights: Mapping[str, Array]) -> None:
        self.copy = self.copy.varied({}, {name: Encoded.of(Tensor.of(values)) for name, values in weights.items()})
        self._latest = None
