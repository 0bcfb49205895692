"""Score `onnx export` on the blind cases: python benchmarks/export_cases/score.py [NAME...]

A file is right if ONNX Runtime gives torch's outputs on each of the case's other inputs whose shapes it declares.
"""

import collections
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from cases import CASES, Case

import porter

LIMIT = 1e-4


def declares(session: onnxruntime.InferenceSession, tensors: tuple[torch.Tensor, ...]) -> bool:
    named: dict[str, int] = {}
    for given, tensor in zip(session.get_inputs(), tensors, strict=True):
        for declared, size in zip(given.shape, tensor.shape, strict=True):
            if size != (named.setdefault(declared, size) if isinstance(declared, str) else declared):
                return False
    return True


def agrees(session: onnxruntime.InferenceSession, case: Case, tensors: tuple[torch.Tensor, ...]) -> bool:
    with torch.no_grad():
        result = case.build()(*tensors)
    expected = [output.numpy().astype(float) for output in (result if isinstance(result, tuple) else [result])]
    feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), tensors, strict=True)}
    try:
        actual = session.run(None, feed)
    except Exception:  # the runtime's errors share no base class
        return False
    return all(
        theirs.shape == ours.shape and np.linalg.norm(theirs - ours) <= LIMIT * np.linalg.norm(theirs)
        for theirs, ours in zip(expected, actual, strict=True)
    )


def outcome(case: Case, path: Path) -> tuple[str, str]:
    try:
        exported = porter.onnx.export(case.build(), case.inputs(), path)
    except porter.PorterError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    if not exported.passed:
        return "not proven", str(exported)
    session, others = onnxruntime.InferenceSession(path), case.others()
    declared = [tensors for tensors in others if declares(session, tensors)]
    detail = f"takes {len(declared)} of {len(others)} other inputs; {exported.inputs}; {exported.fixed}"
    if not all(agrees(session, case, tensors) for tensors in [case.inputs(), *declared]):
        return "proven but wrong", detail
    return "right, on every other input" if len(declared) == len(others) else "right, with an axis fixed", detail


def main() -> None:
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    counts: collections.Counter[str] = collections.Counter()
    for case in CASES:
        if case.name in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                kind, detail = outcome(case, Path(folder, "model.onnx"))
            counts[kind] += 1
            print(f"{case.name}: {kind}\n  {detail}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
