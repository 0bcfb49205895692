"""Time the export and the proof of trained DistilBERT, against the export alone: python benchmarks/export_speed.py"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from timing import PORTER, heading, in_turns, measure, row

UNPROVEN = """
import sys, torch, transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1]).eval()
inputs = {"input_ids": torch.randint(30522, (2, 12)), "attention_mask": torch.ones(2, 12, dtype=torch.int64)}
axes = {name: {0: "batch", 1: "length"} for name in inputs}
torch.onnx.export(model, (), sys.argv[2], kwargs=inputs, dynamic_shapes=axes, opset_version=18, external_data=False)
"""


def main() -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    source = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        baseline = partial(measure, sys.executable, "-c", UNPROVEN, source, Path(folder, "theirs.onnx"))
        ours = partial(measure, *PORTER, "onnx", "export", source, "-o", Path(folder, "ours.onnx"), "--force")
        heading()
        row("`onnx export` trained DistilBERT, against the export alone", *in_turns(3, baseline, ours), ratio=2)


if __name__ == "__main__":
    main()
