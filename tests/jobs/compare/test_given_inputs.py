"""The user's files reach a model with no plugin in a form that it takes; and the reader of the output may leave."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import porter
from helpers import COMMAND
from porter.catalogue.registry import Registry
from porter.proof import cases
from porter.support import progress

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)


def network(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.Flatten(), nn.Linear(144, 5)).eval()


def batches(model, path):
    runner = Registry().runner_for(model)
    return [batch.inputs for batch in cases.for_runners(runner, runner, path)]


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_an_image_gets_the_channels_that_the_model_takes(mode, channels):
    grey = PIXELS[..., 0]
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save("image.png")
    (batch,) = batches(network(channels), "image.png")
    assert batch.shape == (1, channels, 8, 8) and batch.dtype == np.float32 and np.array_equal(batch[0, 0], grey)


def test_a_model_that_would_take_channels_for_samples_gets_one():
    Image.fromarray(PIXELS[..., 0]).save("image.png")
    assert batches(lambda x: x.reshape(-1, 64), "image.png")[0].shape == (1, 8, 8, 1)


def test_a_folder_of_images_and_arrays():
    Path("data").mkdir()
    for number in range(2):
        Image.fromarray(PIXELS + number).save(f"data/{number}.png")
        np.save(f"data/{number}.npy", PIXELS[..., :3].T.astype("f4"))
    np.save("data/labels.npy", np.arange(4))
    said = []
    token = progress.listener.set(lambda stage, _: said.append(stage))
    try:
        assert sum(map(len, batches(network(), "data"))) == 4
    finally:
        progress.listener.reset(token)
    assert "labels.npy" in said[0]


def test_a_batch_axis_is_added_or_not_doubled():
    sample, model = PIXELS[..., :3].T.astype("f4"), network()
    assert porter.compare(model, model, sample).to_json()["samples"]["count"] == 1
    Path("data").mkdir()
    np.save("data/0.npy", sample[None])
    assert batches(model, "data")[0].shape == (1, 3, 8, 8)


@pytest.mark.parametrize(("target", "status"), [("same", 0), ("other", 1), ("absent", 2)])
def test_the_verdict_decides_the_status_in_a_closed_pipe(target, status):
    Path("models.py").write_text("same = lambda: lambda x: print(x) or x\nother = lambda: lambda x: -x")
    np.save("batch.npy", PIXELS[0].astype("f4"))
    reader, writer = os.pipe()
    os.close(reader)
    words = ["compare", "models.py:same", f"models.py:{target}", "--input", "batch.npy", "--json"]
    done = subprocess.run([*COMMAND, *words], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status
