"""TensorFlow graphs: their operations, and the layers that are recovered from them."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import porter
from translation_kit import Translated, assert_close, chain, check, first, normal, shaken

v1 = tf.compat.v1


def saved(function, *shapes, dtype=tf.float32):
    module = tf.Module()
    module.run = tf.function(
        function, input_signature=[tf.TensorSpec(shape, dtype) for shape in shapes], autograph=False
    )
    tf.saved_model.save(module, "saved", signatures=module.run)
    return "saved"


def weight(name, *shape, offset=0.0):
    values = (
        normal(*shape, seed=len(name) + sum(shape)) / (np.sqrt(np.prod(shape[:-1])) if len(shape) > 1 else 4) + offset
    )
    return v1.get_variable(name, initializer=values.astype(np.float32), use_resource=False)


def version_1(build, x, *, shape=None, frozen=True):
    """Writes `graph.pb` or a checkpoint. Gives its path, and what TensorFlow computes."""
    with tf.Graph().as_default() as graph, v1.Session() as session:
        given = v1.placeholder(tf.as_dtype(x.dtype), shape, "given")
        result = tf.identity(build(given), "result")
        session.run(v1.global_variables_initializer())
        switches = {
            f"{op.name}:0": op.name != "is_training"
            for op in graph.get_operations()
            if op.name in ("is_training", "keep_prob")
        }
        expected = session.run(result, {given: x, **switches})
        if not frozen:
            return v1.train.Saver().save(session, "./model.ckpt"), expected
        definition = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["result"])
    Path("graph.pb").write_bytes(definition.SerializeToString())
    return "graph.pb", expected


@pytest.fixture
def old_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


OPERATIONS = {
    "arithmetic": lambda x: (
        tf.math.erf(x) * tf.math.rsqrt(1 + tf.square(x)) - tf.clip_by_value(x, -0.5, 0.7),
        tf.math.divide_no_nan(x, tf.round(x)),
        tf.where(x > 0.2, tf.math.log1p(tf.abs(x)), -x),
        tf.add_n([tf.maximum(x, x[:, :1]), tf.minimum(0.3, x), 2.0**x]),
        tf.cast(tf.cast(x * 3, tf.int32) % 2, tf.float32),
        tf.nn.leaky_relu(x) + tf.stop_gradient(x),
    ),
    "reductions": lambda x: (
        tf.reduce_prod(x, [1, 2]),
        tf.reduce_logsumexp(x, 1),
        tf.argmax(x, 2),
        tf.cumsum(x, 1, exclusive=True, reverse=True),
        *tf.math.top_k(x, 2),
        tf.nn.log_softmax(x, 1),
        tf.math.reduce_std(x, [1], keepdims=True),
        tf.reduce_any(x > 2, 1),
    ),
    "indexing": lambda x: (
        x[:, -2:0:-1, None, 1],
        x[..., 1::2],
        tf.slice(x, [0, 1, 0], [-1, 2, 3]),
        tf.gather(x, [2, 0, 2], axis=2),
        tf.gather(x, tf.argmax(x[..., 0], 1), batch_dims=1),
        tf.reverse(x, [1]),
        tf.roll(x, 2, 1),
        x[:, tf.shape(x)[1] // 2],
        tf.gather_nd(x, tf.stack([tf.range(tf.shape(x)[0]), tf.argmax(x[..., 0], 1, tf.int32)], 1)),
        tf.linalg.band_part(x, 1, 0),
    ),
    "joining": lambda x: (
        tf.stack(tf.unstack(x, axis=2)[::-1], 1),
        tf.concat(tf.split(x, [1, -1], 2)[::-1], 2),
        tf.split(x, 2, 2)[1],
        tf.pad(x, [[0, 0], [1, 2], [2, 0]], "SYMMETRIC"),
        tf.pad(x, [[0, 0], [0, 0], [2, 1]], "REFLECT"),
        tf.pad(x, [[0, 0], [1, 0], [0, 0]], constant_values=2),
        tf.tile(x, [1, 2, 1]),
        tf.one_hot(tf.argmax(x, 2), 3),
        tf.broadcast_to(x[:, :1], tf.shape(x)) + tf.ones(tf.shape(x)),
        tf.reshape(x, [tf.shape(x)[0], -1]) / tf.cast(tf.shape(x)[1], tf.float32),
    ),
    "products": lambda x: (
        tf.matmul(x, x, transpose_b=True),
        tf.einsum("btc,btd->bcd", x, x),
        tf.tensordot(x, normal(4, 3), 1),
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_on_sequences(name):
    x = normal(2, 5, 4)
    assert_close(Translated(saved(OPERATIONS[name], (None, None, 4)))(x), OPERATIONS[name](tf.constant(x)))


def test_operations_on_images():
    def run(x):
        old = v1.image
        return (
            tf.image.resize(x, (9, 11)),
            tf.image.resize(x, (4, 3), antialias=True),
            tf.image.resize(x, tf.shape(x)[1:3] * 2, "bicubic"),
            old.resize_bilinear(x, (9, 5)),
            old.resize_bilinear(x, (9, 5), True),
            old.resize_nearest_neighbor(x, (9, 5)),
            old.resize_nearest_neighbor(x, (9, 5), True),
            tf.nn.depth_to_space(x, 2),
            tf.nn.space_to_depth(x, 2),
            tf.nn.lrn(x, 2, alpha=0.3),
            tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME"),
            tf.image.rgb_to_grayscale(x[..., :3]),
            tf.image.per_image_standardization(x),
            tf.nn.conv2d(x, x[0, :2, :2, :, None], 1, "SAME"),
        )

    x = normal(2, 6, 8, 8)
    translated = Translated(saved(run, (None, 6, 8, 8)))
    assert_close(translated(first(x)), [first(tensor.numpy()) for tensor in run(tf.constant(x))])


def test_an_audio_front_end():
    def run(wave):
        spectrum = tf.signal.stft(wave, 64, 24, pad_end=True)
        mel = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(10, 33)
        return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-3)), tf.signal.irfft(spectrum)

    x = normal(2, 300)
    assert_close(Translated(saved(run, (None, None)))(x), run(tf.constant(x)))


@pytest.mark.parametrize("frozen", [True, False])
def test_layers_are_recovered_under_their_scopes(frozen, old_control_flow):
    def build(x):
        training, keep = v1.placeholder(tf.bool, (), "is_training"), v1.placeholder(tf.float32, (), "keep_prob")
        with v1.variable_scope("net"):
            with v1.variable_scope("conv1"):
                x = tf.nn.conv2d(x, weight("weights", 3, 3, 2, 4), 2, "SAME") + weight("biases", 4)
            with v1.variable_scope("norm"):
                parts = [weight(name, 4, offset=1) for name in ("gamma", "beta", "moving_mean", "moving_variance")]
                norm = v1.nn.fused_batch_norm
                x = tf.cond(training, lambda: norm(x, *parts[:2])[0], lambda: norm(x, *parts, is_training=False)[0])
            with v1.variable_scope("wide"):
                x = tf.nn.atrous_conv2d(tf.nn.relu(x), weight("weights", 3, 3, 4, 3), 2, "SAME")
            with v1.variable_scope("up"):
                x = tf.nn.conv2d_transpose(x, weight("weights", 3, 3, 2, 3), [tf.shape(x)[0], 7, 8, 2], 2)
            with v1.variable_scope("fc"):
                x = tf.nn.bias_add(tf.reshape(x, [-1, 112]) @ weight("weights", 112, 5), weight("biases", 5))
            with v1.variable_scope("late"):
                parts = [weight(name, 5, offset=1) for name in ("moving_mean", "moving_variance", "beta", "gamma")]
                return v1.nn.dropout(tf.nn.batch_normalization(x, *parts, 1e-3), keep_prob=keep)

    x = normal(2, 7, 8, 2)
    path, expected = version_1(build, x, shape=(None, 7, 8, 2), frozen=frozen)
    translated = Translated(path, end=["result"])
    assert_close(translated(first(x)), expected)
    assert {name: type(module).__name__ for name, module in translated.model.named_children()} == {
        "conv1": "Conv2d",
        "norm": "BatchNorm2d",
        "wide": "Conv2d",
        "up": "ConvTranspose2d",
        "fc": "Linear",
        "late": "BatchNorm1d",
    }
    assert "permute" not in translated.text and "rand" not in translated.text
    assert any("gradients of" in note for note in translated.result.report.notes)


def test_a_graph_for_one_sample_takes_any_batch_and_a_shapeless_one_any_size():
    def build(x):
        return tf.reshape(tf.nn.conv2d(x, weight("a", 2, 2, 2, 3), 1, "VALID"), [1, -1]) @ weight("b", 27, 2)

    x = normal(1, 4, 4, 2)
    path, expected = version_1(build, x, shape=x.shape)
    assert_close(Translated(path)(first(np.concatenate([x, x]))), np.concatenate([expected, expected]))
    x = normal(2, 5, 9, 2)
    path, expected = version_1(lambda x: tf.nn.conv2d(x, weight("a", 3, 3, 2, 3), 2, "SAME"), x)
    assert_close(Translated(path)(first(x)), first(expected))


@pytest.mark.parametrize(
    ("cell", "kind"), [("LSTMCell", "LSTM"), ("GRUCell", "Recurrent"), ("BasicRNNCell", "RNN"), ("peepholes", "Cell")]
)
def test_loops_of_tensorflow_1(cell, kind, old_control_flow):
    from tf_keras.src.layers.rnn import legacy_cells

    def build(x):
        made = legacy_cells.LSTMCell(4, use_peepholes=True) if cell == "peepholes" else getattr(legacy_cells, cell)(4)
        outputs, state = v1.nn.dynamic_rnn(made, x, dtype=tf.float32)
        return tf.concat([outputs[:, 0], *tf.nest.flatten(state)], 1)

    x = normal(2, 5, 3)
    path, expected = version_1(build, x, shape=(None, None, 3), frozen=False)
    translated = Translated(path, end=["result"])
    assert_close(translated(x), expected)
    assert kind in translated.kinds


def test_an_export_of_keras_3_has_its_layers_recovered():
    n = keras.layers
    layers = [n.Embedding(9, 4), n.Conv1D(4, 3, padding="same"), n.BatchNormalization(), n.LayerNormalization()]
    layers += [n.Bidirectional(n.LSTM(3, return_sequences=True)), n.Dense(4, "relu"), n.GRU(2)]
    model, ids = chain(keras, (None,), *layers, dtype="int32"), np.arange(10, dtype=np.int32).reshape(2, 5) % 9
    model.export("saved", verbose=False)
    kinds = check(model, ids, source="saved").kinds
    assert kinds == ["Embedding", "Conv1d", "BatchNorm1d", "LayerNorm", "LSTM", "LSTM", "Linear", "GRU"]


def test_a_saved_model_of_keras_2_is_read_by_its_config_in_its_signatures_order():
    n, z, a = tf_keras.layers, tf_keras.Input((4, 3), name="z"), tf_keras.Input((2,), name="a")
    x = n.Dropout(0.3, name="drop")(n.Concatenate()([n.GRU(2, name="reader")(z), a]))
    model = shaken(tf_keras.Model([z, a], [n.Dense(1, name="y")(x), n.Dense(3, name="b")(x)]))
    model.save("saved")
    translated, inputs = Translated("saved"), [normal(2, 4, 3), normal(2, 2)]
    assert_close(translated(*inputs[::-1]), model(inputs)[::-1])
    assert translated.model.drop.p == 0.3


def test_a_signature_that_differs_from_the_config_wins():
    model = chain(tf_keras, (3,), tf_keras.layers.Dense(2, name="y"), name="x")
    model.save(
        "saved",
        signatures=tf.function(lambda x: {"y": model(x / 2)}).get_concrete_function(tf.TensorSpec((None, 3), name="x")),
    )
    assert_close(Translated("saved")(normal(2, 3)), model(normal(2, 3) / 2))


def test_all_operations_without_a_translator_are_listed_and_nothing_is_written():
    def run(x):
        return tf.math.zeta(x, x) + tf.linalg.det(x)[:, None, None], tf.cond(
            tf.reduce_sum(x) > 0, lambda: x, lambda: -x
        )

    with pytest.raises(porter.PorterError) as caught:
        porter.translate(saved(run, (None, 3, 3)), "out/net.pt")
    assert all(
        words in str(caught.value) for words in ("Zeta: it has no", "MatrixDeterminant", "which branch", "--end")
    )
    assert not Path("out").exists()


def test_a_loop_that_was_built_for_one_sample_takes_any_batch(old_control_flow):
    from tf_keras.src.layers.rnn import legacy_cells

    def build(x):
        return v1.nn.dynamic_rnn(legacy_cells.LSTMCell(4, num_proj=2), tf.identity(2 * x, "cut"), dtype=tf.float32)[0]

    x = normal(1, 5, 3)
    path, expected = version_1(build, x, shape=x.shape)
    assert_close(Translated(path, start=["cut"])(2 * np.concatenate([x, x])), np.concatenate([expected, expected]))


def test_a_graph_that_keeps_a_state_is_judged_sample_by_sample():
    model = chain(tf_keras, (3, 2), tf_keras.layers.LSTM(3, stateful=True), batch_size=1)
    module = tf.Module()
    module.model, module.run = model, tf.function(model, input_signature=[tf.TensorSpec((1, 3, 2))])
    tf.saved_model.save(module, "saved", signatures=module.run)
    translated = Translated("saved", inputs=normal(4, 3, 2))
    for seed in range(2):
        assert_close(translated(normal(1, 3, 2, seed=seed)), model(normal(1, 3, 2, seed=seed)))


def test_a_loop_whose_end_depends_on_values_is_refused_or_listed(old_control_flow):
    from tf_keras.src.layers.rnn import legacy_cells

    def padded(x):
        lengths = tf.math.count_nonzero(x[..., 0], 1, dtype=tf.int32)
        return v1.nn.dynamic_rnn(legacy_cells.GRUCell(2), x, lengths, dtype=tf.float32)[1]

    def until_large(x):
        rows = tf.TensorArray(tf.float32, 5).unstack(tf.transpose(x, [1, 0, 2]))
        return tf.while_loop(
            lambda i, total: (i < 5) & (tf.reduce_max(total) < 1e6),
            lambda i, total: (i + 1, total + rows.read(i)),
            (0, x[:, 0]),
        )[1]

    x = normal(2, 5, 3) * (np.arange(5) < 3)[:, None].astype(np.float32)
    path, expected = version_1(padded, x, shape=(None, 5, 3))
    translated = Translated(path)
    assert_close(translated(x), expected)
    assert "loop" in translated.result.report.assumptions[0]
    with pytest.raises(porter.PorterError, match="how often it runs"):
        porter.translate(version_1(until_large, x, shape=(None, 5, 3))[0], "other.pt")
