"""ViT, on the trained model that the transformers library publishes."""

import runpy

import numpy as np
import pytest
import torch
import transformers
from skimage import data, transform

import porter
from helpers import error, run, same_bits

NAME = "google/vit-base-patch16-224"


@pytest.mark.nightly
@pytest.mark.parametrize("back", [False, True])
def test_the_trained_vit_ports_to_timm(back):
    result = run("port", "vit", f"hf://{NAME}", "--json").json
    assert (result["to"], result["assumptions"], len(result["probes"])) == ("timm", [], 112)
    photo = transform.resize(data.chelsea(), (224, 224), preserve_range=True).astype(np.uint8)
    loader = runpy.run_path(result["loader"])
    with torch.no_grad():
        inputs = transformers.AutoImageProcessor.from_pretrained(NAME)(photo, return_tensors="pt")
        expected = transformers.AutoModelForImageClassification.from_pretrained(NAME)(**inputs).logits
        assert error(expected, loader["load"]()(loader["preprocess"](photo[None]))) < 5e-5
    if back:
        same_bits(
            porter.open(run("port", "vit", result["output"], "--json").json["output"]), porter.open(f"hf://{NAME}")
        )


def test_a_pt_file_from_timm_is_for_torchvision():
    assert run("port", "vit", "--from", "timm", "-o", "out.pt", "--dry-run", "--json").json["to"] == "torchvision"


@pytest.mark.nightly
def test_vit_exports_at_its_own_size():
    assert run("port", "vit", "--to", "onnx", "--json").json["passed"]
