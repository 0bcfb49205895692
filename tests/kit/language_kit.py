"""Tiny checkpoints that Google's, OpenAI's and Meta's own code wrote and ran, and ways to judge their ports."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

import porter
from helpers import DATA

MADE = DATA / "language"
ARCHITECTURES = {"bert-pretraining": "bert", "bert-classifier": "bert", "gpt2": "gpt2", "llama-two-shards": "llama"}


def ported(name, out="out", **arguments):
    """With no proof, which the test then makes itself."""
    porter.port(ARCHITECTURES[name], MADE / name, out=out, verify=False, **arguments)
    return Path(out)


def copied(name):
    return Path(shutil.copytree(MADE / name, name))


def loaded(folder, auto):
    """By transformers alone."""
    model, report = getattr(transformers, auto).from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def expected(name):
    """The inputs as tensors, and the outputs."""
    arrays = dict(np.load(MADE / name / "expected.npz"))
    inputs = {key: torch.tensor(values).long() for key, values in arrays.items() if values.dtype.kind == "i"}
    return inputs, {key: values for key, values in arrays.items() if key not in inputs}


def edit_json(path, **fields):
    """None removes a field."""
    document = json.loads(Path(path).read_text()) | fields
    Path(path).write_text(json.dumps({key: value for key, value in document.items() if value is not None}))


def edit_weights(folder, change):
    path = Path(folder, "model.safetensors")
    weights = {name: values.clone() for name, values in safetensors.torch.load_file(path).items()}
    change(weights)
    safetensors.torch.save_file(weights, path, {"format": "pt"})


def saved_by_transformers(class_name, folder="source", dtype=torch.float32, **fields):
    """Seeded and untrained, with no weight left at 0 or 1."""
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if "GPT2" not in class_name:
        sizes["intermediate_size"] = 48
    model = kind(kind.config_class(**sizes | {"max_position_embeddings": 300} | fields))
    with torch.no_grad():
        for values in model.parameters():
            values += 0.15 * torch.randn_like(values)
    model.to(dtype).save_pretrained(folder)
    return Path(folder)
