"""Small untrained Keras and TensorFlow models that are easy to translate wrongly.

Each case saves a model into an existing folder and returns the original library's outputs for it.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import porter
from porter.support.modules import execute
from translations import graph_cases, keras2_cases, keras3_cases
from translations.case_tools import Case

CASES: dict[str, Callable[[Path], Case]] = {
    case.__name__: case for case in (*keras2_cases.ALL, *keras3_cases.ALL, *graph_cases.ALL)
}


TOLERANCE = 1e-4


def fault(name: str, folder: Path) -> str:
    """Empty if the translation is right."""
    case = CASES[name](folder)
    try:
        result = porter.translate(case.source, folder / "net.pt", keep_layout=True, **case.options)
    except porter.PorterError as error:
        return f"refused: {error}"
    if not result.loader:
        return f"not proven: {result}"
    with torch.no_grad():
        outputs = execute(result.loader).load()(*map(torch.tensor, case.inputs))
    for ours, theirs in zip(outputs if isinstance(outputs, tuple) else [outputs], case.outputs, strict=True):
        if ours.shape != theirs.shape or not np.allclose(ours.numpy(), theirs, rtol=TOLERANCE, atol=TOLERANCE):
            return "PROVEN BUT WRONG"
    return ""
