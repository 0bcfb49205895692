"""Translate ONNX's own conformance cases without a proof, and judge each by the outputs that come with it.

Integer and one-element inputs after the first, such as axes and shapes, are fixed as constants, as in real files.
If porter still refuses a case, all its inputs after the first are fixed, as a layer's weights are.

A case is right if it is within its own tolerance. Some allow less than the rounding of their dtype, which torch's own
functions do not meet. Such a case counts as "rounded" if it is off by at most `ROUNDING` of that dtype, and
not as right.
"""

import runpy
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import porter
from porter.frameworks.onnx import quantized

ORDINARY = (
    "float16",
    "float32",
    "float64",
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
ROUNDING = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-15}


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def cases():
    """Yield the cases whose inputs and outputs are all tensors of an ordinary dtype."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        collected = collect_testcases(None)
    for case in collected:
        inputs, outputs = ([_array(value) for value in side] for side in case.data_sets[0])
        if all(
            isinstance(value, np.ndarray | np.generic) and value.dtype.name in ORDINARY for value in inputs + outputs
        ):
            yield case.name, case.model.SerializeToString(), inputs, outputs, case.rtol, case.atol


def _translated(content, inputs, is_fixed, folder):
    model = onnx.load_from_string(content)
    declared, fed = list(model.graph.input), []
    for place, (value, values) in enumerate(zip(declared, map(np.asarray, inputs), strict=False)):
        if place and is_fixed(values):
            model.graph.initializer.append(numpy_helper.from_array(values, value.name))
        else:
            fed.append(values)
    onnx.save(model, folder / "case.onnx")
    result = porter.translate(folder / "case.onnx", folder / "case.pt", verify=False, force=True)
    return runpy.run_path(str(result.loader))["load"](), fed


def _as_tensor(values):
    """A translation computes in float32 and int64, unless the source needs more or says otherwise."""
    import torch

    wider = {"float16": "float32", "uint16": "int64", "uint32": "int64", "uint64": "int64", "int32": "int64"}
    return torch.tensor(values.astype(wider.get(values.dtype.name, values.dtype)))


def judge(case):
    """Give the case's name, its operators, whether it is right, rounded, wrong, refused or crashed, and the details."""
    name, content, inputs, expected, rtol, atol = case
    nodes = onnx.load_from_string(content).graph.node
    operators = sorted({node.op_type for node in nodes})
    if any(map(quantized.rounds, nodes)):
        return name, operators, "refused", "a quantized operator becomes a float one, which these outputs cannot judge"
    if any(operator.startswith(("Random", "Bernoulli")) for operator in operators):
        return name, operators, "refused", "it draws random numbers"
    try:
        with tempfile.TemporaryDirectory() as folder:
            try:
                model, fed = _translated(content, inputs, lambda x: x.dtype.kind in "iu" or x.size == 1, Path(folder))
            except porter.PorterError:
                model, fed = _translated(content, inputs, lambda _: True, Path(folder))
        outputs = model(*map(_as_tensor, fed))
    except porter.PorterError as error:
        return name, operators, "refused", " ".join(str(error).splitlines()[1:2] or [str(error)]).strip()
    except Exception as error:
        return name, operators, "crashed", f"{type(error).__name__}: {error}"
    for place, (actual, wanted) in enumerate(
        zip(outputs if isinstance(outputs, tuple) else [outputs], expected, strict=True)
    ):
        actual = actual.detach().numpy()
        # An integer of the source's wraps round where an int64 does not.
        actual = actual.astype(wanted.dtype) if actual.dtype.kind == "i" and wanted.dtype.kind == "u" else actual
        if actual.shape != wanted.shape or not np.allclose(actual, wanted, rtol, atol, equal_nan=True):
            gap = np.abs(actual.astype(float) - wanted).max() if actual.shape == wanted.shape else actual.shape
            is_rounded = actual.shape == wanted.shape and gap <= ROUNDING.get(wanted.dtype.name, 0)
            return (
                name,
                operators,
                "rounded" if is_rounded else "wrong",
                f"output {place} of the shape {wanted.shape}: {gap}",
            )
    return name, operators, "right", ""


def results(words=()):
    chosen = [case for case in cases() if not words or any(word in case[0] for word in words)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        return list(pool.map(judge, chosen, chunksize=20))
