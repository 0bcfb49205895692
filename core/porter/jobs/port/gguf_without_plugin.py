"""Prove a GGUF file against a transformers folder that no plugin takes, as far as that needs no key map."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from porter.catalogue.files import PathLike
from porter.catalogue.registry import Registry
from porter.declare.inputs import reading
from porter.declare.inputs.batch import Batch
from porter.declare.probes import Tap
from porter.diagnosis import gguf as diagnosis
from porter.formats import gguf_files
from porter.formats.checkpoint import Checkpoint
from porter.formats.gguf_blocks import BF16, F16, F32
from porter.formats.gguf_files import Gguf
from porter.frameworks.framework import Opening
from porter.frameworks.llama_cpp.copies import EMBEDDING, WINDOW, Copy
from porter.jobs.port import gguf_text
from porter.jobs.port.gguf_proof import GgufRequest
from porter.jobs.port.gguf_verdict import Findings, GgufProof
from porter.proof import unreached
from porter.proof.comparison import Batches, Look, Oracle
from porter.proof.gguf.comparison import LOGITS, LogitsOracle
from porter.proof.observation import Observation
from porter.running.calling import into_model, reporting_model_errors
from porter.running.rounding import Precision
from porter.running.runner import Runner
from porter.running.survey import Limit
from porter.running.worker import Pending
from porter.support.arrays import Array, only
from porter.support.errors import PorterError
from porter.verdict.report import Cause, Report
from porter.verdict.standard import Standard
from porter.verdict.tally import Tally

_SHAPES = {"a short batch": (2, 16), "a long input": (1, 256)}
#: The keys that mean the same in every architecture, each with the names that configs have for it.
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps")
_USUAL_KEYS = {
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "attention.layer_norm_epsilon": _EPSILONS,
    "rope.freq_base": ("rope_theta",),
}
_CONTEXTS = ("max_position_embeddings", "n_positions", "max_seq_len")
_OF_TYPES = {F16: Precision.FLOAT16, BF16: Precision.BFLOAT16}


class _OwnClass(Oracle[Observation]):
    description = "the source's own class in transformers"

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def start(self, batch: Batch, look: Look) -> Pending[Observation]:
        taps = [Tap(LOGITS, LOGITS, output=LOGITS)]
        with reporting_model_errors("the source failed"):
            values = into_model(self._runner.tap_batch, batch.inputs, taps, batch.nudge, batch.order)
        if LOGITS not in values:
            raise PorterError(
                "the source gives no logits, and porter proves only GGUF files of models that generate text."
            )
        return lambda: Observation(LOGITS, LOGITS, values[LOGITS])


def report_for(
    registry: Registry, source: Checkpoint, label: str, why: str, leave: Sequence[str], request: GgufRequest
) -> Report:
    """`why` says why no plugin takes the source."""
    framework = next((found for found in registry.frameworks.values() if found.holds_model(source.path)), None)
    if framework is None or "model_type" not in (source.config or {}):
        raise PorterError(
            f"{why}\nWithout a plugin, a GGUF file can only be verified against a folder of transformers."
        )
    file, config = gguf_files.contents(request.path), _text_config(source.config or {})
    exact, findings = Copy.in_float32(file), Findings()
    findings.notes.append(
        f"No plugin has a key map for this pair, so the tensors were not compared one by one: {why.splitlines()[0]}"
    )
    context = min([exact.context, *(config[name] for name in _CONTEXTS if type(config.get(name)) is int)])
    with ExitStack() as stack:
        text = gguf_text.SourceText(source, label, leave, exact.vocabulary, stack)
        text.compare(file, request.path, request.label, findings)
        if coarse := sorted(
            {tensor.kind.name for tensor in file.tensors.values() if tensor.kind not in (F32, *_OF_TYPES)}
        ):
            return _without_logits(findings, coarse, request.standard)
        runner = framework.runner(framework.open_model(source.path, Opening()))
        _round_like(runner, file)
        findings.keys += diagnosis.of_keys(file, _usual_keys(file, config), is_complete=False)
        findings.objections += _of_embedding(runner, file, request.standard)
        given = _given(text.with_tokenizer(request.inputs), exact.vocabulary)
        batches = given or text.batches(partial(_random_batches, exact.vocabulary), context)
        limits = _windows(config, context)
        named = {Limit(int(steps), name) for name, steps in {**limits, "": context}.items() if steps < math.inf}
        proof = GgufProof(
            LogitsOracle(_OwnClass(runner), lambda seen: seen, batches, named),
            file,
            exact,
            findings,
            standard=request.standard,
            budget=request.budget,
            context=context,
            limits_after=lambda _: limits,
        )
        return proof.report()


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the language model, with those of its RoPE among them."""
    own = {**config, **(config.get("text_config") or {})}
    return own | (own.get("rope_parameters") or {})


def _without_logits(findings: Findings, types: Sequence[str], standard: Standard) -> Report:
    tally = Tally(standard)
    for cause, at in findings.objections:
        tally.refute(cause, at)
    tally.doubt(
        f"without a key map, the rounding of {' and '.join(types)} cannot be told from a fault, so the logits were "
        "left out. Verify the F32, F16 or BF16 file that this one was made from, or write a plugin for the family."
    )
    return replace(tally.report(), notes=[*findings.notes, *findings.doubts])


def _round_like(runner: Runner, file: Gguf) -> None:
    """Give the source its weights as the file has rounded them. Tensors are told by their sizes and sums."""
    types = [tensor.kind for tensor in file.tensors.values() if tensor.kind in _OF_TYPES]
    if not types:
        return
    precision = _OF_TYPES[max(set(types), key=types.count)]
    unrounded = {_mark(tensor.in_float32().read()) for tensor in file.tensors.values() if tensor.kind is F32}
    for name, values in runner.stored_floats().items():
        if values.ndim > 1 and name in runner.variables() and _mark(values) not in unrounded:
            runner.assign({name: precision.rounded(values)})


def _mark(values: Array) -> tuple[int, int]:
    """It does not depend on the order of the values."""
    return values.size, int(np.asarray(values, np.float32).view(np.uint32).sum(dtype=np.uint64))


def _of_embedding(runner: Runner, file: Gguf, standard: Standard) -> Iterator[tuple[Cause, str]]:
    """No input looks up every row. The source's table is the tensor that most rows agree with."""
    if EMBEDDING not in file.tensors:
        return
    table = file.tensors[EMBEDDING].in_float32().read()
    for values in runner.stored_floats().values():
        if values.shape[1:] == table.shape[1:] and len(values) >= len(table):
            bands = zip(*(np.array_split(side, 64) for side in (values[: len(table)], table)), strict=True)
            differs = np.concatenate(
                [unreached.differing_rows(right, found, standard.gross) for right, found in bands if len(right)]
            )
            if 0 < differs.mean() < 0.5:
                yield Cause("weights-differ", unreached.of_rows(EMBEDDING, np.flatnonzero(differs)).message), EMBEDDING


def _usual_keys(file: Gguf, config: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, names in _USUAL_KEYS.items():
        values = [config[name] for name in names if type(config.get(name)) in (int, float)]
        if values and (f"{file.architecture}.{key}" in file.keys or "rope" in key):
            found[f"{file.architecture}.{key}"] = float(values[0])
    if f"{file.architecture}.{WINDOW}" in file.keys and (windows := _windows(config, math.inf)):
        found[f"{file.architecture}.{WINDOW}"] = windows["sliding_window"]
    return found


def _windows(config: Mapping[str, Any], context: float) -> dict[str, int]:
    size = config.get("sliding_window")
    is_used = config.get("use_sliding_window", True) and "sliding_attention" in config.get(
        "layer_types", ["sliding_attention"]
    )
    return {"sliding_window": size} if is_used and type(size) is int and 0 < size < context else {}


def _random_batches(vocabulary: int) -> Iterator[Batch]:
    generator = np.random.default_rng(0)
    return (Batch(case, generator.integers(vocabulary, size=shape)) for case, shape in _SHAPES.items())


def _given(inputs: PathLike | None, vocabulary: int) -> Batches | None:
    if inputs is None:
        return None
    batches = []
    for samples in reading.read(inputs, ["input_ids"]):
        ids = only(samples.inputs) if not isinstance(samples.inputs, tuple) else samples.inputs[0]
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary:
            raise PorterError(
                f"{samples.label} must hold token ids below {vocabulary}, in the shape (samples, length)."
            )
        batches.append(Batch("input", ids.astype(np.int64), samples.names))
    return partial(iter, batches)
