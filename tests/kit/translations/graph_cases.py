"""Models with no Keras config: tf.Module SavedModels, frozen graphs and TF1 checkpoints."""

from contextlib import contextmanager

import numpy as np
import tensorflow as tf
import tf_slim as slim
from tf_keras.src.layers.rnn import legacy_cells as cells

from translations.case_tools import VOCABULARY, Case, arrays, collect, draw, floats, pixels, randomise, tokens

v1 = tf.compat.v1
ALL = []
case = collect(ALL)


def served(folder, function, shapes, **inputs):
    """Save function(module, **inputs) as a tf.Module that has variables of these shapes."""
    module = tf.Module()
    for name, shape in shapes.items():
        setattr(module, name, tf.Variable(tf.zeros(shape), name=name))
    randomise(module.variables)
    specs = {name: tf.TensorSpec((None, *array.shape[1:]), array.dtype, name) for name, array in inputs.items()}
    serve = tf.function(lambda **given: function(module, **given)).get_concrete_function(**specs)
    tf.saved_model.save(module, str(folder / "model"), signatures=serve)
    outputs = serve(**{name: tf.constant(array) for name, array in inputs.items()})
    return Case(folder / "model", {}, [inputs[name] for name in sorted(inputs)], arrays(outputs))


@case
def module_mfcc(folder):
    def serve(module, wave):
        power = tf.abs(tf.signal.stft(wave, 50, 20, fft_length=64, pad_end=True)) ** 2
        mel = tf.tensordot(power, tf.signal.linear_to_mel_weight_matrix(8, 33, 8000, 80, 3800), 1)
        mfcc = tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-3))[..., :5]
        x = tf.nn.conv1d(mfcc, module.kernel, 2, "SAME")
        return {"scores": tf.reduce_mean(x, 1), "features": mfcc}

    return served(folder, serve, {"kernel": (3, 5, 4)}, wave=floats(330))


@case
def module_spectral_denoiser(folder):
    def serve(module, wave):
        spectrum = tf.signal.stft(wave, 32, 8)
        gain = tf.sigmoid(tf.abs(spectrum) @ module.kernel + module.bias)
        window = tf.signal.inverse_stft_window_fn(8)
        spectrum *= tf.complex(gain, tf.zeros_like(gain))
        return {"clean": tf.signal.inverse_stft(spectrum, 32, 8, window_fn=window)}

    return served(folder, serve, {"kernel": (17, 17), "bias": (17,)}, wave=floats(128))


@case
def module_style_transfer(folder):
    def serve(module, image):
        x = tf.image.resize(tf.image.convert_image_dtype(image, tf.float32), (6, 8))
        x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
        x = tf.nn.conv2d(x, module.kernel, 1, "VALID")
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        x = module.gamma * (x - mean) * tf.math.rsqrt(variance + 1e-3)
        return {"styled": tf.clip_by_value(tf.nn.depth_to_space(x, 2), -1, 1)}

    shapes = {"kernel": (3, 3, 3, 12), "gamma": (12,)}
    return served(folder, serve, shapes, image=pixels(9, 11, 3, dtype="uint8"))


@case
def module_patch_retrieval(folder):
    def serve(module, image):
        x = tf.image.per_image_standardization(tf.image.rgb_to_grayscale(image))
        x = tf.image.extract_patches(x, [1, 3, 3, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME")
        x = tf.einsum("bhwc,cd->bd", tf.roll(x, 1, 2)[:, ::2], module.kernel)
        best, index = tf.math.top_k(tf.math.l2_normalize(x, -1), 3)
        return {"best": best, "index": index}

    return served(folder, serve, {"kernel": (9, 6)}, image=floats(8, 7, 3))


@case
def module_loop_with_lengths(folder):
    def serve(module, series, lengths):
        def step(state, x):
            return tf.tanh(tf.concat([x, state], 1) @ module.kernel + module.bias)

        start = tf.zeros((tf.shape(series)[0], 4))
        states = tf.scan(step, tf.transpose(series, (1, 0, 2)), start)
        return {"last": tf.gather(tf.transpose(states, (1, 0, 2)), lengths - 1, batch_dims=1)}

    shapes = {"kernel": (7, 4), "bias": (4,)}
    return served(folder, serve, shapes, series=floats(6, 3), lengths=np.int32([6, 4]))


@contextmanager
def tf1_graph():
    """Build in a new graph, with the Switch, Merge and Enter control flow of TensorFlow 1."""
    was_v2 = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default():
            yield
    finally:
        if was_v2:
            v1.enable_control_flow_v2()


def placeholder(name, array):
    return v1.placeholder(array.dtype, (None, *array.shape[1:]), name)


def written(folder, feeds, output, *, freeze, settings=None, cut=False):
    """Save the current graph. Settings feed the training switches their inference values."""
    output = tf.identity(output, "output")
    rng = np.random.default_rng(1)
    with v1.Session() as session:
        for variable in v1.global_variables():
            variable.load(draw(rng, variable.op.name, tuple(variable.shape)), session)
        outputs = session.run([output], {**feeds, **(settings or {})})
        if freeze:
            source = folder / "frozen.pb"
            graph = v1.graph_util.convert_variables_to_constants(session, session.graph_def, [output.op.name])
            source.write_bytes(graph.SerializeToString())
        else:
            source = folder / "model.ckpt.meta"
            v1.train.Saver().save(session, str(folder / "model.ckpt"))
    options = {} if freeze and not cut else {"end": [output.name]}
    if cut:
        options["start"] = [tensor.name for tensor in feeds]
    return Case(source, options, list(feeds.values()), outputs)


def dense(x, units, name):
    kernel = v1.get_variable(f"{name}/kernel", (x.shape[-1], units))
    return v1.nn.xw_plus_b(x, kernel, v1.get_variable(f"{name}/bias", (units,)))


def batch_norm(x, is_training):
    """Build the conditional fused norm of slim.batch_norm, which fails on current TensorFlow."""
    with v1.variable_scope(None, "BatchNorm"):
        gamma, beta, mean, variance = (
            v1.get_variable(name, x.shape[-1:], use_resource=False)
            for name in ("gamma", "beta", "moving_mean", "moving_variance")
        )
        return tf.cond(
            is_training,
            lambda: v1.nn.fused_batch_norm(x, gamma, beta)[0],
            lambda: v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, is_training=False)[0],
        )


@case
@tf1_graph()
def frozen_slim_with_training_switch(folder):
    data = floats(11, 9, 3)
    image, training = placeholder("image", data), v1.placeholder(tf.bool, (), "is_training")
    norm = {"normalizer_fn": batch_norm, "normalizer_params": {"is_training": training}}
    x = slim.conv2d(image, 4, 3, stride=2, **norm)
    x = slim.separable_conv2d(x, 6, 3, activation_fn=tf.nn.relu6, **norm)
    features = slim.flatten(slim.avg_pool2d(x, 3, padding="SAME"))
    x = tf.cond(training, lambda: tf.nn.dropout(features, 0.2), lambda: features)
    x = tf.math.l2_normalize(slim.fully_connected(x, 4, activation_fn=None), 1)
    return written(folder, {image: data}, x, freeze=True, settings={training: False})


@case
@tf1_graph()
def frozen_atrous_segmenter(folder):
    data = pixels(9, 11, 3, dtype="uint8")[:1]
    image = v1.placeholder(tf.uint8, (1, None, None, 3), "image")
    x = slim.conv2d(tf.cast(image, tf.float32) / 127.5 - 1, 4, 3, stride=2)
    x = slim.conv2d(x, 4, 3, rate=2)
    pooled = v1.image.resize_bilinear(tf.reduce_mean(x, (1, 2), True), tf.shape(x)[1:3])
    x = slim.conv2d(tf.concat([pooled, x], 3), 3, 1, activation_fn=None)
    x = v1.image.resize_bilinear(x, tf.shape(image)[1:3], align_corners=True)
    return written(folder, {image: data}, x, freeze=True)


@case
@tf1_graph()
def frozen_classifier_cut_after_decoder(folder):
    jpeg = v1.placeholder(tf.string, (), "jpeg")
    image = tf.cast(tf.image.decode_jpeg(jpeg, 3), tf.float32)[None]
    image = tf.identity(tf.ensure_shape(image, (1, 13, 10, 3)), "decoded")
    x = slim.conv2d((v1.image.resize_bilinear(image, (8, 8)) - 128) / 64, 8, 3)
    x = slim.max_pool2d(tf.nn.local_response_normalization(x, 2, 2.0, 0.1, 0.75), 3, padding="SAME")
    x = tf.nn.softmax(dense(tf.reshape(x, (1, -1)), 4, "logits"))
    return written(folder, {image: pixels(13, 10, 3)[:1]}, x, freeze=True, cut=True)


@case
@tf1_graph()
def frozen_bidirectional_lstm_with_lengths(folder):
    data, sizes = floats(7, 3), np.int32([7, 4])
    features, lengths = placeholder("features", data), placeholder("lengths", sizes)
    pair = [cells.LSTMCell(5, use_peepholes=True, num_proj=4) for _ in range(2)]
    both, _ = v1.nn.bidirectional_dynamic_rnn(*pair, features, lengths, dtype=tf.float32)
    return written(folder, {features: data, lengths: sizes}, tf.concat(both, 2), freeze=True)


@case
@tf1_graph()
def checkpoint_text_cnn_with_optimiser(folder):
    ids, keep = placeholder("ids", tokens(8)), v1.placeholder(tf.float32, name="keep_prob")
    x = tf.nn.embedding_lookup(v1.get_variable("embeddings", (VOCABULARY, 5)), ids)[..., None]
    pools = [slim.max_pool2d(slim.conv2d(x, 3, (width, 5), padding="VALID"), (9 - width, 1), 1) for width in (2, 3)]
    x = tf.nn.dropout(tf.reshape(tf.concat(pools, 3), (-1, 6)), rate=1 - keep)
    logits = dense(x, 2, "logits")
    labels = v1.placeholder(tf.float32, (None, 2), "labels")
    loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
    v1.train.AdamOptimizer().minimize(loss)
    return written(folder, {ids: tokens(8)}, logits, freeze=False, settings={keep: 1.0})


@case
@tf1_graph()
def checkpoint_stacked_dynamic_rnn(folder):
    ids = v1.placeholder(tf.int32, (None, None), "ids")
    stack = cells.MultiRNNCell([cells.BasicLSTMCell(5), cells.GRUCell(4)])
    x, _ = v1.nn.dynamic_rnn(stack, tf.one_hot(ids, VOCABULARY), dtype=tf.float32)
    return written(folder, {ids: tokens(7)}, dense(x[:, -1], 3, "logits"), freeze=False)


@case
@tf1_graph()
def checkpoint_autoencoder_with_default_switch(folder):
    data = floats(48)
    flat = placeholder("flat", data)
    training = v1.placeholder_with_default(False, (), "is_training")
    x = slim.conv2d(tf.reshape(flat, (-1, 6, 8, 1)), 4, 5, stride=2, activation_fn=None)
    x = batch_norm(x, training)
    x = slim.conv2d_transpose(tf.maximum(x, 0.2 * x), 2, 5, stride=2, activation_fn=tf.tanh)
    return written(folder, {flat: data}, slim.flatten(x), freeze=False)


@case
@tf1_graph()
def checkpoint_bert_attention(folder):
    ids = placeholder("input_ids", tokens(6))
    table = v1.get_variable("word_embeddings", (VOCABULARY, 8))
    x = tf.gather(table, tf.reshape(ids, (-1,)))
    query, key, value = (
        tf.transpose(tf.reshape(dense(x, 8, name), (-1, 6, 2, 4)), (0, 2, 1, 3)) for name in ("query", "key", "value")
    )
    penalty = -10000.0 * tf.cast(tf.equal(ids, 0), tf.float32)[:, None, None]
    context = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 2 + penalty) @ value
    x += tf.reshape(tf.transpose(context, (0, 2, 1, 3)), (-1, 8))
    beta, gamma = (v1.get_variable(f"LayerNorm/{name}", (8,)) for name in ("beta", "gamma"))
    x = tf.nn.batch_normalization(x, *tf.nn.moments(x, [1], keepdims=True), beta, gamma, 1e-12)
    x = tf.tanh(dense(tf.reshape(x, (-1, 6, 8))[:, 0], 4, "pooler"))
    return written(folder, {ids: tokens(6)}, x, freeze=False)


@case
@tf1_graph()
def frozen_speech_commands(folder):
    data = floats(800, 1)[0] / 4
    wave = v1.placeholder(tf.float32, data.shape, "wave")
    power = tf.raw_ops.AudioSpectrogram(input=wave, window_size=240, stride=80, magnitude_squared=True)
    x = tf.raw_ops.Mfcc(spectrogram=power, sample_rate=8000, dct_coefficient_count=6)
    x = dense(slim.flatten(slim.conv2d(x[..., None] / 10, 3, (4, 2))), 4, "logits")
    return written(folder, {wave: data}, tf.nn.softmax(x), freeze=True)
