"""Each kind of Keras layer, in both versions of Keras."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

from helpers import NEEDS_NEW_KERAS, is_older
from translation_kit import Translated, assert_close, chain, check, first, normal, shaken

LIBRARIES = pytest.mark.parametrize("k", [tf_keras, keras], ids=["keras2", "keras3"])
IMAGE, ANY_IMAGE, SEQUENCE, VOLUME = (9, 8, 4), (None, None, 4), (None, 6), (5, 6, 4, 2)

CHAINS = {
    "convolutions": lambda n: (
        ANY_IMAGE,
        [
            n.Conv2D(6, 3, 2, "same", activation="relu"),
            n.Conv2D(4, (2, 3), padding="same", groups=2),
            n.Conv2D(3, 3, dilation_rate=2, padding="same", use_bias=False),
            n.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
            n.SeparableConv2D(3, 2, padding="same", depth_multiplier=2),
            n.Conv2D(2, 1, 2),
        ],
    ),
    "norm over the width of one row": lambda n: (
        (5, 8, 1),
        [n.Conv2D(2, (4, 1)), n.MaxPooling2D((3, 1), 2, "same"), n.BatchNormalization(axis=2)],
    ),
    "transposed": lambda n: (
        ANY_IMAGE,
        [
            n.Conv2DTranspose(3, 3, 2, "same"),
            n.Conv2DTranspose(3, (4, 2), (2, 3), "valid"),
            n.Conv2DTranspose(2, 2, 1, "same"),
            n.Conv2DTranspose(2, 3, 2, "same", output_padding=0),
            n.Conv2DTranspose(2, 4, 2, "same"),
        ],
    ),
    "sequences": lambda n: (
        SEQUENCE,
        [
            n.Conv1D(4, 3, padding="causal", dilation_rate=2),
            n.BatchNormalization(),
            n.SeparableConv1D(4, 3, 2, "same"),
            n.DepthwiseConv1D(2, padding="same"),
            n.Conv1DTranspose(3, 3, 2, "same"),
            n.UpSampling1D(2),
            n.ZeroPadding1D((1, 2)),
            n.Cropping1D((2, 1)),
            n.MaxPooling1D(3, 2, "same"),
            n.AveragePooling1D(3, 2, "same"),
            n.SpatialDropout1D(0.2),
            n.Dense(3),
        ],
    ),
    "volumes": lambda n: (
        VOLUME,
        [
            n.Conv3D(3, 3, 2, "same"),
            n.BatchNormalization(),
            n.Conv3DTranspose(2, 3, 2, "same"),
            n.MaxPooling3D(2, padding="same"),
            n.UpSampling3D((1, 2, 2)),
            n.ZeroPadding3D(1),
            n.AveragePooling3D(2),
            n.GlobalMaxPooling3D(),
        ],
    ),
    "pools": lambda n: (
        ANY_IMAGE,
        [
            n.MaxPooling2D(3, 1, "same"),
            n.AveragePooling2D(3, 1, "same"),
            n.AveragePooling2D(2, padding="same"),
            n.UpSampling2D(3, interpolation="bilinear"),
            n.MaxPooling2D(3, 2, "same"),
            n.AveragePooling2D((2, 3), (1, 2), "same"),
            n.UpSampling2D((2, 3)),
            n.MaxPooling2D(2, 1, "same"),
            n.GlobalAveragePooling2D(keepdims=True),
        ],
    ),
    "norms": lambda n: (
        IMAGE,
        [
            n.BatchNormalization(scale=False),
            n.LayerNormalization(),
            n.Conv2D(4, 1),
            n.GroupNormalization(2),
            n.BatchNormalization(axis=1, center=False),
            n.LayerNormalization(axis=(1, 2, 3), scale=False),
            n.UnitNormalization(),
            n.GroupNormalization(-1, center=False, scale=False),
        ],
    ),
    "activations": lambda n: (
        IMAGE,
        [
            n.PReLU(shared_axes=(1, 2)),
            n.PReLU(),
            n.LeakyReLU(0.1),
            n.ELU(0.7),
            n.ReLU(3, 0.1, 0.2),
            n.Conv2D(4, 1, activation="hard_sigmoid"),
            *map(n.Activation, ("gelu", "swish", "selu", "softplus", "softsign", "mish", "exponential")),
            n.Conv2D(3, 1, activation="softmax"),
            n.Softmax(axis=1),
        ],
    ),
    "reshapes": lambda n: (
        IMAGE,
        [
            n.Cropping2D(((1, 0), (0, 2))),
            n.ZeroPadding2D(((0, 1), (2, 0))),
            n.Conv2D(2, 1),
            n.Permute((2, 1, 3)),
            n.Reshape((8, -1)),
            n.Dense(3),
            n.Flatten(),
            n.Reshape((2, 3, 4)),
            n.Conv2D(2, 2),
            n.Flatten(),
            n.RepeatVector(3),
        ],
    ),
    "front ends": lambda n: (
        ANY_IMAGE,
        [
            n.Resizing(12, 10),
            n.CenterCrop(8, 7),
            n.Resizing(5, 9, "nearest"),
            n.Rescaling(0.5, -1),
            n.RandomFlip(),
            n.Normalization(mean=[1.0, 2, 3, 4], variance=[4.0, 3, 2, 1]),
            n.GaussianNoise(0.1),
            n.GaussianDropout(0.2),
            n.Conv2D(2, 1),
        ],
    ),
    "recurrent": lambda n: (
        SEQUENCE,
        [
            n.LSTM(4, return_sequences=True),
            n.GRU(4, return_sequences=True, go_backwards=True),
            n.SimpleRNN(4, "relu", return_sequences=True),
            n.GRU(4, reset_after=False, recurrent_activation="hard_sigmoid", return_sequences=True),
            n.LSTM(4, "softsign", use_bias=False, return_sequences=True),
            n.Bidirectional(n.GRU(3, return_sequences=True), "sum"),
            n.RNN(n.LSTMCell(3), return_sequences=True),
            n.Bidirectional(n.LSTM(3)),
        ],
    ),
    "cells": lambda n: (
        (4, 6),
        [n.RNN([n.GRUCell(4), n.LSTMCell(3)], return_sequences=True), n.TimeDistributed(n.Dense(2))],
    ),
}
FOR_FRAMES = {
    "frames": lambda n: (
        (3, 6, 5, 2),
        [
            n.TimeDistributed(n.Conv2D(3, 3)),
            n.TimeDistributed(n.BatchNormalization()),
            n.TimeDistributed(n.Flatten()),
            n.GRU(3),
        ],
    ),
    "convolutional LSTM": lambda n: ((3, 6, 5, 2), [n.ConvLSTM2D(3, 3, padding="same"), n.GlobalAveragePooling2D()]),
}


@LIBRARIES
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_layers(k, name):
    if name == "transposed" and is_older("keras", "3.16"):
        pytest.skip("older versions refuse an output_padding of 0")
    shape, layers = CHAINS[name](k.layers)
    translated = check(chain(k, shape, *layers))
    assert any("gradients of" in note for note in translated.result.report.notes)


@LIBRARIES
@pytest.mark.parametrize("name", FOR_FRAMES)
def test_frames_have_their_channels_after_the_time(k, name):
    shape, layers = FOR_FRAMES[name](k.layers)
    check(chain(k, shape, *layers), layout=lambda values: np.moveaxis(values, -1, 2) if values.ndim == 5 else values)


@LIBRARIES
def test_a_cnn_is_standard_modules_under_its_own_names_with_no_permute(k):
    n, image = k.layers, k.Input((12, 12, 3))
    x = n.BatchNormalization(name="norm", momentum=0.8)(n.Conv2D(8, 3, name="stem", padding="same")(image))
    gate = n.Conv2D(8, 1, activation="sigmoid", name="excite")(n.Reshape((1, 1, 8))(n.GlobalAveragePooling2D()(x)))
    x = n.Concatenate()([n.Multiply()([x, gate]), n.Rescaling([1.0, 2, 3])(image)])
    x = n.Dropout(0.25, name="drop")(n.Flatten()(n.MaxPooling2D(name="pool")(x)))
    x = n.BatchNormalization(name="late")(n.Concatenate()([x, n.GlobalMaxPooling2D()(image)]))
    translated = check(shaken(k.Model(image, n.Dense(5, name="head")(x))))
    modules = dict(translated.model.named_children())
    assert {name: type(module).__name__ for name, module in modules.items()} == {
        "stem": "Conv2d",
        "norm": "BatchNorm2d",
        "excite": "Conv2d",
        "pool": "MaxPool2d",
        "drop": "Dropout",
        "late": "BatchNorm1d",
        "head": "Linear",
    }
    assert (modules["drop"].p, modules["norm"].momentum) == (0.25, 0.2)
    assert "permute" not in translated.text and "transpose" not in translated.text


@LIBRARIES
def test_flattened_features_that_are_an_output_keep_the_sources_order(k):
    image = k.Input((4, 5, 2))
    features = k.layers.Flatten()(k.layers.Conv2D(3, 2)(image))
    check(shaken(k.Model(image, [k.layers.Dense(2)(features), features])))


@LIBRARIES
def test_same_padding_holds_at_every_size(k):
    n = k.layers
    model = chain(
        k, ANY_IMAGE, n.Conv2D(3, 4, 3, "same"), n.MaxPooling2D(3, 2, "same"), n.AveragePooling2D(3, 2, "same")
    )
    translated = Translated(model)
    for size in range(5, 20):
        x = normal(1, size, size + 4, 4)
        assert_close(translated(first(x)), first(np.asarray(model(x))))


@LIBRARIES
@pytest.mark.usefixtures("channels_first_convolutions")
def test_keep_layout_and_a_source_with_channels_first(k):
    check(chain(k, IMAGE, k.layers.Conv2D(3, 3)), layout=np.asarray, keep_layout=True)
    n, options = k.layers, {"data_format": "channels_first"}
    model = chain(k, (3, 8, 7), n.Conv2D(4, 3, **options), n.BatchNormalization(axis=1), n.MaxPooling2D(**options))
    assert "permute" not in check(model, layout=np.asarray).text


@LIBRARIES
def test_merges(k):
    n, (a, b) = k.layers, (k.Input((4, 3), name=name) for name in "ba")
    merged = [kind()([a, n.Dense(3)(b)]) for kind in (n.Add, n.Subtract, n.Average, n.Maximum, n.Minimum)]
    check(
        shaken(k.Model([a, b], [n.Concatenate(1)(merged), n.Dot(2, normalize=True)([a, b])])),
        normal(2, 4, 3),
        normal(2, 4, 3, seed=1),
    )


@LIBRARIES
def test_masks_reach_every_layer_that_takes_one(k):
    n, ids = k.layers, k.Input((None,), dtype="int32")
    x = n.Embedding(11, 4, mask_zero=True)(ids)
    both = n.Bidirectional(n.GRU(2, return_sequences=True))(x)
    outputs = [both, *n.LSTM(3, return_sequences=True, return_state=True)(x), n.GlobalAveragePooling1D()(x)]
    outputs += [n.SimpleRNN(2, go_backwards=True)(x), n.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)]
    check(shaken(k.Model(ids, outputs)), np.array([[3, 0, 4, 9, 0, 0], [0, 0, 1, 2, 0, 10]], np.int32))


@LIBRARIES
def test_an_encoder_hands_its_state_to_a_decoder(k):
    n, source, target = k.layers, k.Input((None, 3)), k.Input((None, 2))
    encoded, *states = n.LSTM(4, return_state=True, return_sequences=True)(source)
    decoded = n.LSTM(4, return_sequences=True)(target, initial_state=states)
    outputs = [n.Attention(use_scale=True)([decoded, encoded]), n.AdditiveAttention()([decoded, encoded])]
    translated = check(shaken(k.Model([source, target], outputs)), normal(2, 5, 3), normal(2, 4, 2))
    assert translated.kinds.count("LSTM") == 2


@LIBRARIES
@pytest.mark.parametrize(("key_dim", "kind"), [(4, "MultiheadAttention"), (3, "Linear")])
def test_attention_is_torchs_own_where_that_is_equal(k, key_dim, kind):
    query, memory = k.Input((None, 8)), k.Input((None, 5))
    output, scores = k.layers.MultiHeadAttention(2, key_dim, dropout=0.1)(query, memory, return_attention_scores=True)
    model = shaken(k.Model([query, memory], [output, scores]))
    assert kind in check(model, normal(2, 3, 8), normal(2, 6, 5), layout=np.asarray).kinds


@LIBRARIES
def test_a_stateful_layer_goes_on_where_it_stopped(k):
    n = k.layers
    model = chain(
        k,
        (3, 2),
        n.LSTM(3, stateful=True, return_sequences=True),
        n.GRU(2, stateful=True, reset_after=False),
        batch_size=2,
    )
    translated = Translated(model)
    for seed in range(3):
        assert_close(translated(normal(2, 3, 2, seed=seed)), model(normal(2, 3, 2, seed=seed)))
    # Older versions give an exported LSTM's state one axis too many.
    if not is_older("torch", "2.8"):
        torch.export.export(translated.model, (torch.ones(2, 3, 2),))


@LIBRARIES
def test_nested_models_are_classes_and_shared_layers_stay_shared(k):
    n, tied = k.layers, k.layers.Dense(4, name="tied")
    tower = k.Sequential([k.Input((5, 5, 2)), n.Conv2D(2, 3), n.Flatten(), n.Dense(4), tied], name="tower")
    left, right = k.Input((5, 5, 2), name="left"), k.Input((5, 5, 2), name="right")
    model = shaken(k.Model([left, right], tied(n.Subtract()([tower(left), tower(right)])), name="twins"))
    translated = check(model, normal(2, 5, 5, 2), normal(2, 5, 5, 2, seed=1))
    assert (type(translated.model).__name__, type(translated.model.tower).__name__) == ("Twins", "Tower")
    assert translated.model.tied is translated.model.tower.tied
    assert sum(weight.numel() for weight in translated.model.parameters()) == model.count_params()
    assert "def forward(self, left, right):" in translated.text


def test_operations_between_layers():
    import tensorflow as tf

    x = tf_keras.Input((6, 4))
    y = tf.concat([tf.nn.l2_normalize(x[:, ::-2], -1), tf.reduce_mean(x, 1, keepdims=True) ** 2], 1) / 3
    check(shaken(tf_keras.Model(x, tf_keras.layers.Dense(2)(y)[..., 0])))
    x, ops = keras.Input((6, 4)), keras.ops
    y = ops.concatenate([ops.tanh(x[:, ::-2]), ops.max(x, 1, keepdims=True) * 2], 1)
    check(shaken(keras.Model(x, ops.transpose(keras.layers.Dense(2)(y), (0, 2, 1)))))


@LIBRARIES
def test_a_subclassed_model_with_a_tied_head(k):
    import tensorflow as tf

    class Block(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.mix, self.norm = k.layers.Dense(6, "gelu"), k.layers.LayerNormalization()
            self.gain = self.add_weight(name="gain", shape=(6,))

        def call(self, x):
            return x + self.gain * self.mix(self.norm(x))

    class Writer(k.Model):
        def __init__(self):
            super().__init__()
            self.words, self.places = k.layers.Embedding(9, 6), k.layers.Embedding(60, 6)
            self.blocks = [Block(), Block()]

        def call(self, ids):
            x = self.words(ids) + self.places(tf.range(tf.shape(ids)[1]))
            for block in self.blocks:
                x = block(x)
            return tf.matmul(x, self.words.embeddings, transpose_b=True)

    model, ids = Writer(), np.arange(10).reshape(2, 5) % 9
    model(ids)
    translated = check(shaken(model), ids[:, :3], inputs=ids)
    assert translated.text.count("class Block") == 1 and "self.mix = nn.Linear(6, 6)" in translated.text
    assert sum(weight.numel() for weight in translated.model.parameters()) == model.count_params()


@NEEDS_NEW_KERAS
@LIBRARIES
def test_a_crop_enlarges_an_image_that_is_too_small(k):
    model = chain(k, ANY_IMAGE, k.layers.Conv2D(4, 1), k.layers.GroupNormalization(2), k.layers.CenterCrop(24, 20))
    translated = Translated(model)
    for x in (normal(2, 20, 31, 4), normal(2, 29, 7, 4), normal(2, 27, 25, 4)):
        assert_close(translated(first(x)), first(np.asarray(model(x))))


@LIBRARIES
def test_a_model_of_texts_is_translated_from_its_ids_on(k):
    vectorize = k.layers.TextVectorization(output_sequence_length=6, name="words")
    vectorize.adapt(["the cat sat", "the dog ran", "a café"])
    layers = [k.layers.Embedding(12, 4), k.layers.GlobalAveragePooling1D(), k.layers.Dense(2)]
    model = k.Sequential([k.Input((1,), dtype="string"), vectorize, *layers])
    translated, saved = Translated(model), json.loads(Path("net.vocabulary.json").read_text(encoding="utf-8"))
    words = saved["layers"]["words"]["vocabulary"]
    ids = np.array([[*map(words.index, ["the", "café", "[UNK]"]), 0, 0, 0]])
    assert_close(translated(ids), model(tf.constant([["the café flew"]])))
    assert "net.vocabulary.json has the vocabulary" in str(translated.result)


def test_a_repeated_block_is_written_once_and_numbers_read_as_they_were_meant():
    image = keras.Input((8, 8, 3))
    x = keras.layers.Conv2D(8, 1)(keras.layers.Rescaling(1 / 255)(image))
    for width in (4, 8, 12, 4, 6):
        branch = keras.layers.Conv2D(8, 3, padding="same")(keras.layers.Conv2D(width, 1, activation="relu")(x))
        x = keras.layers.ReLU()(x + keras.layers.BatchNormalization()(branch))
    translated = check(shaken(keras.Model(image, keras.layers.Cropping2D(((1, 0), (0, 2)))(x))))
    assert translated.kinds.count("ResidualBlock") == 5 and translated.text.count("nn.Conv2d") == 3
    assert "1 / 255" in translated.text and "# Crop" in translated.text
