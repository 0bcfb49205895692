"""Time the translation of MiniLM's ONNX file, and then the class: python benchmarks/onnx_translation_speed.py

It needs onnx2pytorch, which porter does not install.
"""

import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from timing import PORTER, heading, in_turns, measure, row

UNPROVEN = """
import sys, onnx, torch
from onnx2pytorch import ConvertModel
ids = torch.randint(30522, (1, 12))
ConvertModel(onnx.load(sys.argv[1])).eval()(ids, torch.ones_like(ids), torch.zeros_like(ids))
"""


def time_the_class(loader: Path) -> None:
    import torch
    import transformers

    from translated_speed import compare

    theirs = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    ids = torch.randint(30522, (16, 128))
    inputs = ids, torch.ones_like(ids), torch.zeros_like(ids)
    compare("transformers'", theirs, runpy.run_path(str(loader))["load"](), *inputs)


def main() -> None:
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        baseline = partial(measure, sys.executable, "-c", UNPROVEN, source)
        ours = partial(measure, *PORTER, "translate", source, "-o", Path(folder, "minilm.pt"), "--force")
        heading()
        row("`translate` MiniLM from ONNX, against onnx2pytorch with no proof", *in_turns(3, baseline, ours), ratio=3)
        time_the_class(Path(folder, "minilm_pt.py"))


if __name__ == "__main__":
    main()
