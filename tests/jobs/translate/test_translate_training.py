"""A translation trains as its source does, and exports."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

import porter
from helpers import NEEDS_NEW_KERAS
from translation_kit import Translated, assert_close, chain, first, normal, shaken

LIBRARIES = pytest.mark.parametrize("k", [tf_keras, keras], ids=["keras2", "keras3"])


def classifier(k):
    n = k.layers
    base = k.Sequential([k.Input((8, 8, 3)), n.Conv2D(4, 3, 2, "same"), n.BatchNormalization(), n.ReLU()], name="base")
    base.trainable = False
    layers = [
        base,
        n.SeparableConv2D(5, 2),
        n.BatchNormalization(scale=False),
        n.PReLU(shared_axes=(1, 2)),
        n.Flatten(),
    ]
    return chain(k, (8, 8, 3), *layers, n.Dense(3)), normal(6, 8, 8, 3)


def tagger(k):
    n = k.layers
    layers = [
        n.Embedding(9, 4, mask_zero=True),
        n.Bidirectional(n.LSTM(3, return_sequences=True)),
        n.LayerNormalization(),
    ]
    return chain(k, (5,), *layers, n.GRU(3, reset_after=False), dtype="int32"), np.arange(30, dtype=np.int32).reshape(
        6, 5
    ) % 9


def reader(k):
    n = k.layers
    return chain(k, (5, 4), n.LSTM(4, return_sequences=True), n.Bidirectional(n.GRU(2)), n.Dense(3)), normal(6, 5, 4)


@LIBRARIES
@pytest.mark.parametrize("make", [classifier, tagger, reader])
def test_plain_sgd_gives_the_same_losses_and_the_model_exports(k, make):
    (source, x), wanted, rate = make(k), normal(6, 3, seed=3), 0.1
    translated = Translated(source)
    model, fed = translated.model, torch.tensor(np.ascontiguousarray(first(x)))
    exported = torch.export.export(model, (fed,)).module()
    assert_close([exported(fed).detach().numpy()], source(x, training=False))

    optimiser, ours, theirs = torch.optim.SGD(model.train().parameters(), rate), [], []
    for _ in range(5):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((source(x, training=True) - wanted) ** 2)
        for variable, slope in zip(
            source.trainable_weights, tape.gradient(loss, source.trainable_weights), strict=True
        ):
            variable.assign_sub(rate * tf.convert_to_tensor(slope))
        theirs.append(float(loss))
        optimiser.zero_grad()
        loss = ((model(fed) - torch.tensor(wanted)) ** 2).mean()
        loss.backward()
        optimiser.step()
        ours.append(loss.item())
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[-1] < 0.99 * ours[0]


def test_a_base_that_is_called_for_inference_stays_so():
    n, image = tf_keras.layers, tf_keras.Input((4,))
    base = tf_keras.Sequential([n.BatchNormalization(name="norm"), n.Dropout(0.5, name="drop")], name="base")
    model = Translated(
        shaken(tf_keras.Model(image, n.Dropout(0.5, name="free")(base(image, training=False))))
    ).model.train()
    assert (model.base.norm.training, model.base.drop.training, model.free.training) == (False, False, True)
    assert model.base.norm.weight.requires_grad


@LIBRARIES
def test_what_does_not_carry_over_is_listed(k):
    n = k.layers
    layers = [
        n.RandomFlip(name="flip"),
        n.Dropout(0.5, (None, 1, 1, 1)),
        n.Reshape((4, 6)),
        n.GRU(2, recurrent_dropout=0.1, name="gru"),
    ]
    translated = Translated(chain(k, (4, 3, 2), *layers, n.Dense(2, activity_regularizer="l1", name="head")))
    assert sorted(translated.result.adaptations) == [
        "random augmentation (flip)",
        "recurrent dropout (gru)",
        "regularisers (head)",
    ]
    torch.manual_seed(0)
    dropped = next(translated.model.train().children())(torch.ones(40, 2, 4, 3))
    assert set(dropped.sum((1, 2, 3)).tolist()) == {0, 48}


@NEEDS_NEW_KERAS
def test_a_path_that_only_training_takes_is_listed():
    k = keras

    class Noisy(k.layers.Layer):
        def call(self, x, training=None):
            return tf.nn.dropout(x, 0.5) if training else x

    class Passing(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.drop = k.layers.Dropout(0.5)

        def call(self, x, training=None):
            return self.drop(2 * x, training=training)

    n = k.layers
    layers = [
        n.RandomCrop(3, 3, name="crop"),
        Noisy(name="noisy"),
        Passing(),
        n.SpectralNormalization(n.Dense(2), name="bound"),
    ]
    assert sorted(Translated(chain(k, (4, 4, 2), *layers)).result.adaptations) == [
        "random augmentation (crop)",
        "what a layer does only in training (noisy, bound)",
    ]


def test_arithmetic_on_shapes_exports():
    frames = tf_keras.layers.Lambda(lambda x: tf.signal.frame(x, 8, 3, pad_end=True))
    torch.export.export(Translated(chain(tf_keras, (None,), frames)).model, (torch.ones(2, 20),))
    counts = chain(keras, (3,), keras.layers.CategoryEncoding(5, "multi_hot"), keras.layers.Dense(2), dtype="int32")
    torch.export.export(Translated(counts).model, (torch.ones(2, 3).long(),))


def test_a_layer_that_computes_with_its_training_flag():
    assert Translated(chain(tf_keras, (4, 4, 2), tf_keras.layers.RandomCrop(3, 3))).result.adaptations


def test_gradients_that_are_all_zero_are_not_said_to_agree():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(1, activation="sigmoid")])
    model.layers[-1].bias.assign([1000.0])
    notes = " ".join(porter.translate(model, "net.pt").report.notes)
    assert "gradients are all zero" in notes and "agree too" not in notes
