"""Translate public ONNX and Lite files, and judge each by its runtime's outputs on a plausible input.

    python benchmarks/public_graphs.py FOLDER [NAME...]

`public_graphs.json` lists the files. FOLDER holds each as `files/OWNER+REPO/PATH`, and `NAME.npz` with the runtime's
`input0`, `output0` and so on, as real numbers. Neither is in this repository.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import porter

#: The runtime's own outputs for a quantized file have its rounding, so they show only a gross fault.
LIMITS = {"float32": 1e-4, "float16": 5e-3, "int8": 0.25}


def gap(actual, expected):
    return (
        np.abs(actual - expected).max() / max(np.abs(expected).max(), 0.01)
        if actual.shape == expected.shape
        else np.inf
    )


def outcome(name, model, folder):
    source = folder / "files" / model["repo"].replace("/", "+") / model["source"]
    with tempfile.TemporaryDirectory() as scratch:
        result = porter.translate(source, Path(scratch, "out.pt"), keep_layout=True)
        if not result.passed:
            return f"not proven: {result}"
        translated = runpy.run_path(str(result.loader))["load"]()
    recorded = np.load(folder / f"{name}.npz")
    outputs = translated(*(torch.tensor(recorded[f"input{place}"]) for place in range(len(model["inputs"]))))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    worst = max(gap(output.detach().numpy(), recorded[f"output{place}"]) for place, output in enumerate(outputs))
    limit = max(LIMITS[model["weights"]], 5 * model["runtime_gap"])
    return f"{'right' if worst < limit else 'WRONG'}: off by {worst:.1e}"


def main():
    models, right = json.loads(Path(__file__).with_suffix(".json").read_text()), 0
    names = sys.argv[2:] or list(models)
    for name in names:
        try:
            found = outcome(name, models[name], Path(sys.argv[1]))
        except Exception as error:
            found = f"{'refused' if isinstance(error, porter.PorterError) else 'crashed'}: {error!r}"
        right += found.startswith("right")
        print(f"{name}: {found}", flush=True)
    print(f"{right} of {len(names)} right")


if __name__ == "__main__":
    main()
