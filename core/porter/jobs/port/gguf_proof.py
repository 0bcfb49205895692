"""Prove a GGUF file against a source that has a plugin: its weights, its keys and logits, and its tokenizer."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.layers import Settings
from porter.declare.spellings import spelled
from porter.diagnosis import gguf as diagnosis
from porter.diagnosis.gguf import Suspect, WrongTensors
from porter.formats import gguf_files
from porter.formats.checkpoint import Tensor
from porter.formats.gguf_blocks import Encoded
from porter.formats.gguf_files import Gguf
from porter.frameworks.llama_cpp.copies import EMBEDDING, HEAD, LONG_FACTORS, ORIGINAL_CONTEXT, Copy
from porter.jobs.port import gguf_output, gguf_text, lookup
from porter.jobs.port.gguf_verdict import Findings, GgufProof, first_rows
from porter.jobs.port.live_source import LiveSource
from porter.jobs.port.output import planned_tensors
from porter.jobs.port.source import Source
from porter.mapping.plan import Plan, retarget
from porter.mapping.table import expand
from porter.proof import cases
from porter.proof.comparison import Batches
from porter.proof.declared import FlavourOracle, Observations
from porter.proof.gguf import weights
from porter.proof.gguf.comparison import LOGITS, LogitsOracle, Variation
from porter.proof.gguf.weights import CheckedTensor, Fidelity
from porter.proof.hosted import Values
from porter.proof.observation import Observation
from porter.running.survey import Limit
from porter.support import progress
from porter.verdict.report import Report
from porter.verdict.standard import Standard


@dataclass(frozen=True, kw_only=True)
class GgufRequest:
    path: Path
    #: What the verdict calls the file.
    label: str
    standard: Standard
    budget: float
    inputs: files.PathLike | None
    reference: files.PathLike | None = None


def _logits_among(observations: Observations) -> Observation:
    return next(seen for seen in observations if seen.probe == LOGITS)


def _logits_of(values: Values) -> Observation:
    return Observation(LOGITS, LOGITS, values[LOGITS])


def plan_for(source: Source, file: Gguf) -> Plan:
    """The port that this file should be. Some converters write a tied head twice."""
    flavour = next(flavour for flavour in source.model.architecture.flavours if flavour.gguf)
    target = retarget(source.model, flavour)
    plan = source.plan(target.changed(tied=False) if HEAD in file.tensors else target)
    plan.narrow_to_folder()
    return plan


def report_for(registry: Registry, source: Source, request: GgufRequest) -> Report:
    file = gguf_files.contents(request.path)
    plan = plan_for(source, file)
    header, settings = plan.target.flavour.gguf, plan.target.settings
    assert header
    context = min(settings["context"], Copy(file, is_exact=True).context)
    with ExitStack() as stack:
        text = gguf_text.SourceText(source.checkpoint, source.label, source.leaves, settings["vocabulary"], stack)
        given = cases.restartable(source.model, text.with_tokenizer(request.inputs)) if request.inputs else None
        batches = given or text.batches(partial(cases.for_flavour, source.model, None), context)
        oracle: FlavourOracle
        if request.reference:
            oracle = lookup.reference(registry, request.reference, [source.model])
            batches = oracle.batches
        else:
            oracle = LiveSource(source, batches, stack)
            oracle.start_building()

        findings = Findings()
        exact = _Tensors(source, plan, file, request.standard, text.size).exact_copy(findings)
        text.compare(file, request.path, request.label, findings)
        findings.keys += diagnosis.of_keys(file, header.of(settings), is_complete=True)
        messages = gguf_output.departures(plan.target)
        causes = {trait.name: trait.cause for trait in plan.target.architecture.traits}
        for (name, value), message in zip(header.departures(settings).items(), messages, strict=True):
            finding = message
            if steps := header.limits(settings).get(name):
                finding += f". For inputs of up to {steps:,} tokens, port it with --option context={steps}"
            findings.departures.append(Suspect(Variation({name: value}), causes.get(name, "positions"), finding, name))
        findings.notes += _notes_on_context(exact, settings["context"])

        def limits_after(changes: Settings) -> dict[str, int]:
            return {name: steps for name, steps in header.limits({**settings, **changes}).items() if steps < context}

        limits = {Limit(int(context)), *(Limit(steps, name) for name, steps in limits_after({}).items())}
        vary = None
        if isinstance(oracle, LiveSource) and source.model.flavour.model:
            vary = partial(_varied, oracle, batches, limits)
        choices = header.without_choices(settings)
        other_keys = header.of({**settings, **choices}).items() - header.of(settings).items()
        proof = GgufProof(
            LogitsOracle(oracle, _logits_among, batches, limits),
            file,
            exact,
            findings,
            standard=request.standard,
            budget=request.budget,
            context=context,
            vary_source=vary,
            limits_after=limits_after,
            without_choices=Variation(choices, dict(other_keys)) if choices and vary else None,
        )
        return proof.report()


def _varied(source: LiveSource, batches: Batches, limits: set[Limit], settings: Settings) -> LogitsOracle:
    return LogitsOracle(source.variant(settings), _logits_of, batches, limits)


def _notes_on_context(copy: Copy, of_source: int) -> Iterator[str]:
    if copy.context < of_source:
        yield f"The file's context is {copy.context:,} tokens, and the source's {of_source:,}. No input was longer."
    if LONG_FACTORS in copy.file.tensors and type(switch := copy.own(ORIGINAL_CONTEXT)) is int:
        yield (
            f"llama.cpp picks LongRoPE's factors by its context, and not by the input. For inputs of up to {switch:,} "
            f"tokens, start it with -c {switch}."
        )


class _Tensors:
    """Sets the file's tensors beside those that the source gives."""

    def __init__(self, source: Source, plan: Plan, file: Gguf, standard: Standard, tokens: int | None) -> None:
        """`tokens` is the size of the source's tokenizer, if it has one."""
        self._source, self._plan, self._file, self._standard = source, plan, file, standard
        self._derived = expand(plan.target).derived
        self._expected = planned_tensors(source, plan)
        rows = file.tensors[EMBEDDING].shape[0] if EMBEDDING in file.tensors else math.inf
        # A converter may leave out the rows that no token has.
        if tokens is not None and tokens <= rows < self._expected[EMBEDDING].shape[0]:
            for name in self._expected.keys() & {EMBEDDING, HEAD}:
                self._expected[name] = first_rows(self._expected[name], int(rows))

    def exact_copy(self, findings: Findings) -> Copy:
        """The file in float32, with the source's values for each tensor that is their rounding."""
        stored, expected = self._file.tensors, self._expected
        checked = self._checked()
        right = {name for name, result in checked.items() if result.fit < Fidelity.WRONG}
        wrong = [name for name in {**expected, **stored} if name not in right]
        of_rope = [name for name in wrong if name in self._derived]
        findings.keys += [diagnosis.of_rope_tensor(name, expected.get(name), name in stored) for name in of_rope]
        if others := [name for name in wrong if name not in of_rope]:
            findings.wrong = WrongTensors(self._file, expected, checked, others, self._unfolded(), self._standard)
        findings.fits = {name: checked[name].fit for name in right}
        exact = {name: Encoded.of(expected[name] if name in right else stored[name].in_float32()) for name in stored}
        return Copy(Gguf(self._file.keys, exact), is_exact=True, varying=wrong)

    def _checked(self) -> dict[str, CheckedTensor]:
        has_importances = any(key.startswith("quantize.imatrix.") for key in self._file.keys)
        found = {}
        for name, tensor in self._expected.items():
            if name in self._file.tensors and self._file.tensors[name].shape == tensor.shape:
                progress.say("Comparing the weights", name)
                stored = self._file.tensors[name]
                found[name] = weights.check(tensor, stored, self._standard, has_importances=has_importances)
        return found

    def _unfolded(self) -> dict[str, tuple[Tensor, str, str]]:
        source, target, found = self._source, self._plan.target, {}
        for trait in target.architecture.traits:
            theirs, ours = source.model.settings[trait.name], target.settings[trait.name]
            if theirs == ours:
                continue
            plan = source.plan(target.changed(**{trait.name: theirs}))
            what = (
                f"the source has {trait.name}={spelled(theirs)} ({trait.help}) and llama.cpp always {spelled(ours)}, "
                "so the difference must be folded into them"
            )
            tensors = planned_tensors(source, plan)
            for name in self._plan.folded_for(trait.name):
                found[name] = (tensors[name], trait.cause, what)
        return found
