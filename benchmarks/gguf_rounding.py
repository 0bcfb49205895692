"""How far llama-quantize moves the rows of a trained model, SmolLM2-135M-Instruct: python benchmarks/gguf_rounding.py

It prints what `Standard.most_row_errors` and `Standard.most_scale_share` bound, for each type.
"""

import collections
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import porter
from porter.formats import gguf_files
from porter.proof.gguf.weights import scale_ratios

SOURCE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = ("Q2_K", "Q3_K_S", "Q4_0", "Q4_K_S", "IQ4_XS", "Q5_K_S", "Q6_K")
WITH_IMPORTANCES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_M", "Q2_K", "IQ3_XXS", "Q3_K_S", "Q4_0", "Q4_K_S", "IQ4_XS")


def llama_cpp(program, *arguments):
    subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True)


def main(folder):
    whole, importances, quantized = folder / "f16.gguf", folder / "importances.gguf", folder / "quantized.gguf"
    porter.port("auto", SOURCE, to="gguf", out=whole, dtype="f16", verify=False)
    text = Path(__file__).resolve().parents[1] / "LICENSE"
    llama_cpp("imatrix", "-m", whole, "-f", text, "-c", 256, "--chunks", 6, "-o", importances)
    source, figures = gguf_files.contents(whole).tensors, collections.defaultdict(list)
    for kinds, flags in ((PLAIN, ()), (WITH_IMPORTANCES, ("--imatrix", importances))):
        for kind in kinds:
            llama_cpp("quantize", *flags, whole, quantized, kind)
            for name, tensor in gguf_files.contents(quantized).tensors.items():
                if not tensor.kind.dtype:
                    right, found = source[name].in_float32().read(), tensor.in_float32().read()
                    sizes = np.linalg.norm(right, axis=1)
                    errors = np.linalg.norm(right - found, axis=1) / np.maximum(sizes, np.median(sizes))
                    shares = [scale_ratios(right, found * factor).max() for factor in (1, 0.94)]
                    figures[tensor.kind.name].append([errors.max(), *shares])
    print("| Type | Worst row | Largest share of a scale | The smallest, with 6% too little |\n|---|---|---|---|")
    for kind, rows in sorted(figures.items()):
        (error, share, _), (*_, of_fault) = np.max(rows, axis=0), np.min(rows, axis=0)
        print(f"| {kind} | {error:.3f} | {share:.2f} | {of_fault:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
