"""What a proof takes on trust is listed, and what both sides state is used."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers

import porter

pytestmark = pytest.mark.nightly


@pytest.mark.parametrize(("size", "stays_assumed"), [(65, True), (64, False)])
def test_a_reference_confirms_a_trait_only_if_it_tells_its_values_apart(size, stays_assumed):
    torch.manual_seed(0)
    model, images = torchvision.models.resnet18().eval(), torch.randn(2, 3, size, size)
    torch.save(model.state_dict(), "source.pt")
    np.savez("reference.npz", input=images.numpy(), output=model(images).detach().numpy())
    result = porter.port("resnet", "source.pt", to="timm", reference="reference.npz", out="out.pt")
    assert result.passed
    assert any(line.startswith("pool=") for line in result.report.assumptions) == stays_assumed
    assert ("pool" in json.loads(result.record.read_text())["source"]["assumed"]) == stays_assumed


def test_verify_feeds_each_side_as_its_own_folder_says():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.1, **sizes)
    model = transformers.ViTForImageClassification(config)
    for folder, mean in (("source", 0.5), ("hand", 0.45)):
        model.save_pretrained(folder)
        processor = {"image_mean": [mean] * 3, "image_std": [0.5] * 3}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    report = porter.verify("vit", "hand", against="source")
    assert (report.passed, report.cause.kind) == (False, "input-convention")
