"""Models written by Keras 2: HDF5, JSON with weights, SavedModel and live subclasses."""

import tensorflow as tf
import tf_keras as keras
from tf_keras import Input, Model, Sequential, layers

from translations.case_tools import (
    VOCABULARY,
    Case,
    collect,
    floats,
    live,
    pixels,
    predict,
    randomise,
    saved,
    tokens,
)

ALL = []
case = collect(ALL)


def as_json(model, folder, *inputs):
    randomise(model.weights)
    source, weights = folder / "model.json", folder / "weights.h5"
    source.write_text(model.to_json())
    model.save_weights(str(weights))
    return Case(source, {"weights": weights}, list(inputs), predict(model, inputs))


@case
def k2_h5_unet_of_any_size(folder):
    image = Input((None, None, 3))
    skip = layers.Conv2D(4, 4, padding="same", activation="elu")(image)
    x = layers.SeparableConv2D(6, 3, 2, padding="same", depth_multiplier=2)(skip)
    x = layers.AveragePooling2D(3, 2, padding="same")(layers.BatchNormalization()(x))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.SpatialDropout2D(0.2)(x))
    x = layers.Conv2DTranspose(4, 3, 2, padding="same")(x)
    x = layers.Conv2D(3, 1, activation="softmax")(layers.Concatenate()([x, skip]))
    return saved(Model(image, x), folder / "model.h5", floats(12, 20, 3))


@case
def k2_h5_masked_bidirectional_stack(folder):
    model = Sequential()
    model.add(layers.Embedding(VOCABULARY, 6, mask_zero=True, input_length=8))
    model.add(layers.SpatialDropout1D(0.2))
    model.add(layers.Bidirectional(layers.LSTM(5, return_sequences=True, recurrent_dropout=0.1)))
    model.add(layers.Bidirectional(layers.GRU(4, reset_after=False), merge_mode="ave"))
    model.add(layers.Dense(3))
    return saved(model, folder / "model.h5", tokens(8, pad="start"))


@case
def k2_h5_seq2seq_with_attention(folder):
    source, target = Input((None,), dtype="int32"), Input((None,), dtype="int32")
    embed = layers.Embedding(VOCABULARY, 6, mask_zero=True)
    memory, *state = layers.LSTM(5, return_sequences=True, return_state=True)(embed(source))
    x = layers.LSTM(5, return_sequences=True)(embed(target), initial_state=state)
    x = layers.Concatenate()([x, layers.AdditiveAttention()([x, memory])])
    model = Model([source, target], layers.TimeDistributed(layers.Dense(7))(x))
    return saved(model, folder / "model.h5", tokens(8), tokens(6, seed=1))


@case
def k2_h5_text_line_reader(folder):
    image = Input((16, 8, 1))
    x = layers.MaxPooling2D()(layers.Conv2D(3, 3, padding="same", activation="relu")(image))
    x = layers.Dense(6)(layers.Reshape((8, 12))(x))
    x = layers.GRU(5, return_sequences=True, go_backwards=True)(x)
    x = layers.Dense(7, activation="softmax")(x)
    return saved(Model(image, x), folder / "model.h5", floats(16, 8, 1))


@case
def k2_h5_video_with_distributed_model(folder):
    frame = Sequential([Input((7, 6, 2)), layers.Conv2D(3, 3), layers.BatchNormalization()])
    frame.trainable = False
    clip = Input((4, 7, 6, 2))
    x = layers.TimeDistributed(layers.Flatten())(layers.TimeDistributed(frame)(clip))
    x = layers.LSTM(5, recurrent_activation="hard_sigmoid")(x)
    return saved(Model(clip, x), folder / "model.h5", floats(4, 7, 6, 2))


@case
def k2_h5_next_frame(folder):
    clip = Input((None, 6, 7, 1))
    x = layers.ConvLSTM2D(3, 3, padding="same", return_sequences=True)(clip)
    x = layers.Conv3D(1, 3, padding="same", activation="sigmoid")(layers.BatchNormalization()(x))
    return saved(Model(clip, x), folder / "model.h5", floats(4, 6, 7, 1))


def distance(pair):
    import tensorflow as tf

    return tf.sqrt(tf.maximum(tf.reduce_sum(tf.square(pair[0] - pair[1]), 1, keepdims=True), 1e-7))


@case
def k2_h5_siamese_with_lambda(folder):
    tower = Sequential([Input((7, 6, 1)), layers.Conv2D(3, 3), layers.PReLU(), layers.Flatten()])
    tower.add(layers.BatchNormalization())
    tower.add(layers.Dense(4))
    pair = [Input((7, 6, 1)), Input((7, 6, 1))]
    gap = layers.Lambda(distance, name="distance")([tower(image) for image in pair])
    inputs = floats(7, 6, 1), floats(7, 6, 1, seed=1)
    return saved(Model(pair, gap), folder / "model.h5", *inputs, layers={"distance": distance})


class AttentionPool(layers.Layer):
    def build(self, shape):
        self.score = self.add_weight(name="score", shape=(shape[-1], 1))

    def call(self, x, mask=None):
        weights = tf.exp(tf.tanh(x @ self.score)) * tf.cast(mask, x.dtype)[..., None]
        return tf.reduce_sum(x * weights, 1) / (tf.reduce_sum(weights, 1) + 1e-7)

    def compute_mask(self, inputs, mask=None):
        return None


@case
def k2_h5_custom_layer_with_mask(folder):
    ids = Input((8,), dtype="int32")
    x = layers.GRU(5, return_sequences=True)(layers.Embedding(VOCABULARY, 6, mask_zero=True)(ids))
    model = Model(ids, layers.Dense(2)(AttentionPool(name="AttentionPool")(x)))
    return saved(model, folder / "model.h5", tokens(8), layers={"AttentionPool": AttentionPool})


@case
def k2_h5_detector_with_operation_layers(folder):
    image = Input((8, 10, 3))
    x = layers.Conv2D(4, 3, 2, padding="same")(image[..., ::-1] / 127.5 - 1.0)
    x = x * tf.math.tanh(tf.math.softplus(x))
    x = tf.concat([tf.split(x, 2, axis=-1)[1], tf.nn.max_pool2d(x, 3, 1, "SAME")], -1)
    x = tf.reshape(tf.image.resize(x, (6, 7), "nearest"), (tf.shape(x)[0], -1, 3))
    model = Model(image, [tf.sigmoid(x[..., :2]), tf.exp(x[..., 2])])
    return saved(model, folder / "model.h5", pixels(8, 10, 3))


@case
def k2_h5_stateful_forecaster(folder):
    series = Input(batch_shape=(2, 5, 3))
    x = layers.LSTM(4, stateful=True, return_sequences=True, activation="relu")(series)
    model = Model(series, layers.Dense(2)(layers.SimpleRNN(4, stateful=True)(x)))
    return saved(model, folder / "model.h5", floats(5, 3))


@case
def k2_h5_recommender_with_float_ids(folder):
    user, item = Input((1,)), Input((1,))
    vectors = [layers.Flatten()(layers.Embedding(VOCABULARY, 5)(ids)) for ids in (user, item)]
    model = Model([user, item], layers.Dot(1, normalize=True)(vectors))
    model.compile("adam", loss=lambda true, predicted: tf.abs(true - predicted))
    inputs = [tokens(4, seed)[:, :1].astype("float32") for seed in (0, 1)]
    return saved(model, folder / "model.h5", *inputs)


@case
def k2_json_generator(folder):
    noise = Input((5,))
    x = layers.Reshape((3, 2, 4))(layers.BatchNormalization(momentum=0.8)(layers.Dense(24)(noise)))
    x = layers.LeakyReLU()(layers.Conv2DTranspose(4, 5, 2, padding="same")(x))
    x = layers.Cropping2D(((1, 0), (0, 2)))(layers.Conv2DTranspose(3, 2, 3)(x))
    x = layers.Conv2D(1, 2, padding="same", dilation_rate=3, activation="tanh")(x)
    return as_json(Model(noise, x), folder, floats(5))


@case
def k2_json_masked_autoencoder(folder):
    series = Input((6, 3))
    x = layers.RNN([layers.LSTMCell(5), layers.GRUCell(4)])(layers.Masking(-1.0)(series))
    x = layers.LSTM(5, return_sequences=True)(layers.RepeatVector(6)(x))
    data = floats(6, 3)
    data[0, 2] = data[1, 4:] = -1
    return as_json(Model(series, layers.TimeDistributed(layers.Dense(3))(x)), folder, data)


@case
def k2_json_eeg_network(folder):
    signal = Input((4, 24, 1))
    x = layers.BatchNormalization(axis=1)(layers.Conv2D(2, (1, 8), padding="same")(signal))
    limit = keras.constraints.MaxNorm(1.0)
    x = layers.DepthwiseConv2D((4, 1), depth_multiplier=2, depthwise_constraint=limit)(x)
    x = layers.Permute((2, 1, 3))(layers.AveragePooling2D((1, 4))(layers.ELU(0.7)(x)))
    x = layers.LocallyConnected1D(3, 2)(layers.Reshape((6, 4))(x))
    return as_json(Model(signal, layers.Dense(3)(layers.Flatten()(x))), folder, floats(4, 24, 1))


@case
def k2_savedmodel_transfer_learning(folder):
    base = Sequential([Input((8, 8, 3)), layers.ZeroPadding2D(((0, 1), (0, 1)))])
    base.add(layers.DepthwiseConv2D(3, 2))
    base.add(layers.BatchNormalization(scale=False))
    base.add(layers.ReLU(6.0))
    image = Input((12, 15, 3))
    x = Sequential([layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.1)])(image)
    x = layers.Rescaling(1 / 255)(layers.Resizing(8, 8, crop_to_aspect_ratio=True)(x))
    x = layers.Normalization(mean=[0.4, 0.5, 0.3], variance=[0.05, 0.04, 0.06])(x)
    x = layers.Dense(3)(layers.GlobalMaxPooling2D()(base(x, training=False)))
    return saved(Model(image, x), folder / "model", pixels(12, 15, 3))


class EncoderBlock(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 3)
        self.norm = layers.LayerNormalization(epsilon=1e-6)
        self.feed = Sequential([layers.Dense(10, activation="gelu"), layers.Dense(8)])

    def call(self, x):
        x = self.norm(x + self.attention(x, x, use_causal_mask=True))
        return x + self.feed(x)


@case
def k2_savedmodel_custom_transformer_block(folder):
    ids = Input((7,), dtype="int32")
    x = EncoderBlock()(layers.Embedding(VOCABULARY, 8, mask_zero=True)(ids))
    x = layers.Dense(3)(layers.GlobalAveragePooling1D()(x))
    return saved(Model(ids, x), folder / "model", tokens(7))


class Tagger(Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(VOCABULARY, 6, mask_zero=True)
        self.recur = layers.Bidirectional(layers.LSTM(4, return_sequences=True))
        self.head = layers.Dense(3)

    def call(self, ids):
        return self.head(self.recur(self.embed(ids)))


@case
def k2_savedmodel_subclassed_tagger(folder):
    model = Tagger()
    model(tokens(7))
    return saved(model, folder / "model", tokens(7))


class Forecaster(Model):
    def __init__(self):
        super().__init__()
        self.cell = layers.LSTMCell(5)
        self.warm_up = layers.RNN(self.cell, return_state=True)
        self.head = layers.Dense(3)

    def call(self, series):
        x, *state = self.warm_up(series)
        steps = [self.head(x)]
        for _ in range(2):
            x, state = self.cell(steps[-1], states=state)
            steps.append(self.head(x))
        return tf.stack(steps, 1)


@case
def k2_live_autoregressive_forecaster(folder):
    return live(Forecaster(), floats(6, 3))


@case
def k2_h5_lstm_beside_convolutions(folder):
    series = Input((10, 3))
    memory = layers.LSTM(4)(layers.Permute((2, 1))(series))
    x = layers.BatchNormalization(center=False)(layers.Conv1D(4, 8, padding="same")(series))
    gate = layers.Dense(4, activation="hard_sigmoid")(layers.GlobalMaxPooling1D(keepdims=True)(x))
    x = layers.AveragePooling1D(3, padding="same")(layers.Multiply()([x, gate]))
    x = layers.Dense(3)(layers.Concatenate()([memory, layers.Flatten()(x)]))
    return saved(Model(series, x), folder / "model.h5", floats(10, 3))
