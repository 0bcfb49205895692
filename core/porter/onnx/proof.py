"""Run the written file beside the original. Whatever no edit changed on purpose must be equal."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from porter.frameworks.onnx.runner import OnnxRunner, RuntimeFailed
from porter.onnx.draft import Draft, reads
from porter.parity.measure import TOLERANCE, relative_error
from porter.parity.report import Cause, Report
from porter.parity.tally import Pair, Tally
from porter.support.arrays import Array
from porter.support.errors import PorterError

_INNER_PROBES = 24
Feed = dict[str, Array]


def _as_array(value: Any) -> Array:
    """Sequences are joined, and strings and maps are compared through their text."""
    if isinstance(value, list):
        return np.concatenate([np.zeros(0), *(_as_array(item).ravel() for item in value)])
    if isinstance(value, dict):
        return np.array(list(value.values()))
    values = np.asarray(value)
    return np.frombuffer(repr(values.tolist()).encode(), np.uint8) if values.dtype.kind in "OUS" else values


class EditProof:
    def __init__(self, draft: Draft, original: Path, edited: Path) -> None:
        self._draft, self._original, self._edited = (
            draft,
            OnnxRunner(original, lean=True, mend=True),
            OnnxRunner(edited, lean=True),
        )
        changed = draft.downstream(draft.changed)
        #: Each output's name now and in the original.
        self._outputs = {
            one.name or "": draft.stand_ins.get(one) or draft.origins.get(one, "") for one in draft.graph.outputs
        }
        self._moving = {
            one.name or ""
            for one in draft.graph.outputs
            if one in changed or draft.origins.get(one) != self._outputs[one.name or ""]
        }
        variable = draft.downstream(set(draft.inputs()))
        steady = [
            one
            for node in draft.graph
            for one in node.outputs
            if one in variable and one not in changed and one in draft.origins
        ]
        frontier = {one for node in draft.graph if node.outputs[0] in changed for one in reads(node)}
        step = max(1, math.ceil(len(steady) / _INNER_PROBES))
        self._inner = {
            one.name or "": draft.origins[one]
            for number, one in enumerate(steady)
            if number % step == 0 or one in frontier or one.name in self._moving
        }
        self.moved: dict[str, float | None] = {}

    def _run_original(self, feed: Feed, names: list[str]) -> dict[str, Array]:
        draft, fed = self._draft, {}
        for value in draft.inputs():
            origin, values = draft.stand_ins.get(value) or draft.origins[value], feed[value.name or ""]
            for step in draft.preprocessing.get(origin, ()):
                values = step(values)
            fed[origin] = values
        fed = self._original.completed(fed)
        fixed = self._original.fixed_batch() if draft.rebatched else None
        if not fixed:
            return {name: _as_array(one) for name, one in self._original.run(fed, names).items()}
        # The original takes one batch size only, so it gets the samples a few at a time.
        count = len(max(fed.values(), key=np.ndim))
        parts = []
        for start in range(0, count, fixed):
            rows = np.arange(start, start + fixed) % count
            parts.append(
                self._original.run(
                    {name: one[rows] if one.shape[:1] == (count,) else one for name, one in fed.items()}, names
                )
            )
        joined = {name: np.concatenate([np.atleast_1d(_as_array(part[name])) for part in parts]) for name in names}
        return {name: one[: len(one) * count // (len(parts) * fixed)] for name, one in joined.items()}

    def run(self, guesses: Iterable[list[Feed]]) -> Report:
        names, complaint = (
            [name for name in dict.fromkeys([*self._outputs.values(), *self._inner.values()]) if name],
            None,
        )
        for feeds in guesses:
            try:
                expected = [self._run_original(feed, names) for feed in feeds]
            except RuntimeFailed as error:
                complaint = complaint or str(error)
                continue
            if all(np.isfinite(run[name]).all() for run in expected for name in self._outputs.values() if name):
                return self._judge(feeds, expected)
            complaint = complaint or "its outputs are not finite"
        raise PorterError(
            f"the edit cannot be proven, since the original does not run in onnxruntime: {complaint}\n"
            "Give inputs that it takes with --input, or skip the proof with --no-verify."
        )

    def _judge(self, feeds: list[Feed], runs: list[dict[str, Array]]) -> Report:
        tally, seen = Tally(TOLERANCE), []
        for feed, expected in zip(feeds, runs, strict=True):
            try:
                actual = {
                    name: _as_array(one) for name, one in self._edited.run(feed, [*self._inner, *self._outputs]).items()
                }
            except RuntimeFailed as failure:
                return Report(False, cause=Cause("unknown", f"the edited model does not run: {failure}"))
            seen.append(actual)
            # An inner tensor need not have its samples on the first axis, or be finite.
            inner = {
                name: origin
                for name, origin in self._inner.items()
                if expected[origin].size and np.isfinite(expected[origin]).all()
                if not self._draft.rebatched
                or (expected[origin].shape == actual[name].shape and expected[origin].ndim > 1)
            }
            steady = inner | {name: origin for name, origin in self._outputs.items() if name not in self._moving}
            tally.add(
                "input", [Pair(name, origin, name, expected[origin], actual[name]) for name, origin in steady.items()]
            )
            for name in self._moving:
                error = relative_error(expected[origin], actual[name]) if (origin := self._outputs[name]) else math.inf
                self.moved.setdefault(name, error if math.isfinite(error) else None)
                if not np.isfinite(actual[name]).all():
                    return Report(
                        False,
                        first_divergence=name,
                        cause=Cause("non-finite", f"after the edits, {name} is not finite"),
                    )
        # The graph is the same between the probes, so any tensor may show that the input matters.
        stacked = {
            name: np.stack([one[name] for one in seen])
            for name in seen[0]
            if seen[0][name].shape == seen[-1][name].shape
        }
        tally.observe(
            [Pair("any tensor", name, name, None, values, True) for name, values in stacked.items()], afresh=True
        )
        report = tally.report()
        if report.passed and not any(relative_error(seen[0][name], seen[-1][name]) for name in self._outputs):
            report.notes.append("The outputs do not depend on the input, so the proof rests on the inner tensors.")
        return report
