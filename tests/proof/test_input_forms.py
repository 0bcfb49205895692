"""The models get the user's inputs: all of them, and in their own dtype."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from PIL import Image
from torch import nn

import porter

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 6, 7, 3), np.uint8)


class Centred(nn.Module):
    def __init__(self, centre):
        super().__init__()
        self.centre = centre

    def forward(self, x):
        return self.centre(x) / 128


def test_bytes_that_wrap_round_are_seen_in_either_layout():
    source = keras.Sequential([keras.Input((6, 7, 3)), keras.layers.Rescaling(1 / 128, -1)])
    right, wrong = Centred(lambda x: x.float() - 128), Centred(lambda x: (x - 128).float())
    for model in (source, right):
        assert porter.compare(model, right, PIXELS, only_given_inputs=True).passed
        assert porter.compare(model, wrong, PIXELS, only_given_inputs=True).passed is False


def test_a_model_that_takes_only_floats_gets_bytes_as_floats():
    source, target = keras.Sequential([keras.Input((6, 7, 3)), keras.layers.Conv2D(2, 1)]), nn.Conv2d(3, 2, 1)
    assert porter.match(source, target, PIXELS).passed


def test_timestamps_are_not_rounded_to_float32():
    seconds = 1.7e9 + np.random.default_rng(0).uniform(0, 1e6, (4, 3))
    source = Centred(lambda x: (x.double() % 60).float())
    assert porter.compare(source, Centred(lambda x: (x % 60).float()), seconds, only_given_inputs=True).passed
    assert not porter.compare(source, Centred(lambda x: x.float() % 60), seconds, only_given_inputs=True).passed


def test_integers_whose_squares_overflow():
    counts = np.random.default_rng(0).uniform(50_000, 60_000, (4, 3))
    first, second = (nn.Sequential(Centred(lambda x: x.int() * 2), nn.Linear(3, 3)) for _ in range(2))
    assert porter.compare(first, second, counts).passed is False


def test_a_free_size_of_a_graph_is_tried():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (None, None, None, 3))
        tf.reduce_mean(tf.nn.max_pool2d(x, 2, 2, "SAME"), (1, 2))
    Path("model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    images = np.random.default_rng(0).normal(size=(2, 8, 8, 3))
    for rounds_up in (True, False):
        target = nn.Sequential(nn.MaxPool2d(2, ceil_mode=rounds_up), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        assert porter.compare("model.pb", target, images).passed is rounds_up


def test_a_chosen_output_that_differs_is_not_called_missing():
    x = np.random.default_rng(0).normal(size=(4, 3))
    report = porter.compare(lambda x: {"a": x, "b": 2 * x}, lambda x: {"a": torch.tensor(1.01 * x)}, x, outputs=["a"])
    assert report.passed is False and "missing" not in report.cause.message


def test_linked_subfolders_are_read_once_and_a_broken_link_is_refused():
    for number in range(5):
        folder = Path("data/cats" if number < 2 else "store")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(PIXELS[0], number)).save(folder / f"{number}.png")
    Path("data/dogs").symlink_to("../store")
    Path("data/cats/all").symlink_to("..")
    assert porter.compare(np.sqrt, np.sqrt, "data").to_json()["samples"]["count"] == 5
    Path("data/birds").symlink_to("../gone")
    with pytest.raises(porter.PorterError, match="birds is a link"):
        porter.compare(np.sqrt, np.sqrt, "data")
