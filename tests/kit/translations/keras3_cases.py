"""Models written by Keras 3: .keras, HDF5, exported SavedModel and live subclasses."""

import keras
from keras import Input, Model, Sequential, layers, ops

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


def exported(model, folder, *inputs):
    randomise(model.weights)
    outputs = predict(model, inputs)
    model.export(str(folder / "model"), verbose=False)
    return Case(folder / "model", {}, list(inputs), outputs)


@case
def k3_keras_masked_cross_attention(folder):
    source, target = Input((8,), dtype="int32"), Input((6,), dtype="int32")
    embed = layers.Embedding(VOCABULARY, 8, mask_zero=True)
    x = embed(target)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)])
    cross = layers.MultiHeadAttention(2, 4, value_dim=5)
    x, scores = cross(layers.LayerNormalization()(x), embed(source), return_attention_scores=True)
    model = Model([source, target], [layers.GlobalAveragePooling1D()(x), scores])
    return saved(model, folder / "model.keras", tokens(8), tokens(6, seed=1))


@case
def k3_keras_grouped_query_block(folder):
    series = Input((None, 8))
    x = layers.RMSNormalization()(series)
    x = series + layers.GroupQueryAttention(4, 4, 2)(x, x, use_causal_mask=True)
    gate, value = ops.split(layers.EinsumDense("abc,cd->abd", (None, 12), bias_axes="d")(x), 2, -1)
    x = layers.UnitNormalization()((ops.silu(gate) * value)[:, -1])
    return saved(Model(series, x), folder / "model.keras", floats(5, 8))


@case
def k3_keras_channel_and_spatial_attention(folder):
    image = Input((9, 10, 4))
    x = layers.Conv2D(8, 3, 2, padding="same", groups=2, activation="hard_swish")(image)
    x = layers.Dense(8, activation="gelu")(layers.LayerNormalization()(x))
    gate = layers.Dense(8, activation="hard_sigmoid")(layers.GlobalAveragePooling2D()(x))
    x = layers.GroupNormalization(2)(layers.Multiply()([x, gate]))
    maps = ops.concatenate([ops.mean(x, -1, keepdims=True), ops.max(x, -1, keepdims=True)], -1)
    x = x * layers.Conv2D(1, 3, padding="same", activation="sigmoid")(maps)
    x = layers.Concatenate()([layers.Flatten()(x), gate])
    return saved(Model(image, layers.Dense(3)(x)), folder / "model.keras", floats(9, 10, 4))


@case
def k3_keras_image_preprocessing(folder):
    image = Input((14, 17, 3), dtype="uint8")
    x = layers.CenterCrop(11, 12)(layers.Rescaling(1 / 127.5, -1)(image))
    x = layers.Resizing(7, 8, interpolation="bicubic")(layers.RandomTranslation(0.1, 0.1)(x))
    norm = layers.Normalization()
    norm.adapt(floats(7, 8, 3) * 0.5 + 0.2)
    x = layers.Conv2D(3, 3)(layers.GaussianNoise(0.1)(norm(x)))
    model = Model(image, layers.ReLU(max_value=1.5, negative_slope=0.1, threshold=0.2)(x))
    randomise(model.weights)
    norm.finalize_state()
    return saved(model, folder / "model.keras", pixels(14, 17, 3, dtype="uint8"))


@case
def k3_keras_wavenet(folder):
    wave = Input((None, 2))
    x = layers.Conv1D(4, 1)(wave)
    for rate in (1, 3):
        value, gate = (
            layers.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation=activation)(x)
            for activation in ("tanh", "sigmoid")
        )
        x = x + value * gate
    x = layers.MaxPooling1D(3, 2, padding="same")(layers.SeparableConv1D(4, 4, padding="same")(x))
    x = layers.Conv1DTranspose(2, 7, strides=2, padding="same")(layers.UpSampling1D()(x))
    return saved(Model(wave, x), folder / "model.keras", floats(15, 2))


@case
def k3_keras_mel_keyword_spotter(folder):
    wave = Input((400,))
    x = layers.MelSpectrogram(fft_length=64, sequence_stride=32, num_mel_bins=8)(wave)
    x = layers.Conv2D(3, 3)(ops.expand_dims(x / 20, -1))
    x = layers.Dense(3)(layers.GlobalMaxPooling2D()(x))
    return saved(Model(wave, x), folder / "model.keras", floats(400))


@case
def k3_keras_bidirectional_states(folder):
    ids = Input((7,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 6, mask_zero=True)(ids)
    backward = layers.GRU(3, go_backwards=True, return_sequences=True, return_state=True)
    forward = layers.GRU(4, return_sequences=True, return_state=True)
    x, *states = layers.Bidirectional(forward, backward_layer=backward)(x)
    state = layers.Concatenate()(states)
    x = layers.SimpleRNN(7, return_sequences=True)(x, initial_state=state)
    model = Model(ids, [layers.Attention(use_scale=True)([x, x]), state])
    return saved(model, folder / "model.keras", tokens(7))


@case
def k3_keras_tabular_with_named_inputs(folder):
    age, city = Input((1,), name="age"), Input((1,), dtype="int32", name="city")
    bucket = layers.Discretization([-1.0, 0.0, 1.0], output_mode="one_hot")(age)
    place = layers.CategoryEncoding(VOCABULARY, output_mode="multi_hot")(city)
    x = layers.Dense(6, activation="selu")(layers.Concatenate()([age, bucket, place]))
    heads = {"price": layers.Dense(1, name="price")(x), "sold": layers.Dense(2, name="sold")(x)}
    model = Model({"age": age, "city": city}, heads)
    return saved(model, folder / "model.keras", floats(1), tokens(4)[:, :1])


class Positions(layers.Layer):
    def build(self, shape):
        self.table = layers.Embedding(shape[1], shape[2])
        self.table.build()

    def call(self, x):
        return x + self.table(ops.arange(ops.shape(x)[1]))


@case
def k3_keras_vision_transformer(folder):
    image = Input((8, 12, 3))
    x = layers.Reshape((-1, 8))(layers.Conv2D(8, 4, 4)(image))
    x = Positions(name="Positions")(x)
    x = layers.Dense(3)((x + layers.MultiHeadAttention(2, 4)(x, x))[:, 0])
    given = {"Positions": Positions}
    return saved(Model(image, x), folder / "model.keras", floats(8, 12, 3), layers=given)


@case
def k3_h5_volumes(folder):
    volume = Input((5, 6, 7, 1))
    x = layers.Conv3D(4, 3, (1, 2, 2), padding="same")(volume)
    x = layers.PReLU(shared_axes=[1, 2, 3])(layers.GroupNormalization(-1)(x))
    x = layers.Conv3DTranspose(2, 3, 2, padding="same")(layers.MaxPooling3D(padding="same")(x))
    x = layers.Softmax()(layers.Cropping3D(((1, 0), (0, 1), (1, 1)))(x))
    return saved(Model(volume, x), folder / "model.h5", floats(5, 6, 7, 1))


@case
def k3_h5_nested_sequential_forecaster(folder):
    front = Sequential([layers.Conv1D(4, 3, activation="mish"), layers.BatchNormalization()])
    recur = layers.Bidirectional(layers.LSTM(3, use_bias=False), merge_mode="mul")
    model = Sequential([Input((9, 3)), front, recur, layers.Dense(6), layers.Reshape((3, 2))])
    return saved(model, folder / "model.h5", floats(9, 3))


@case
def k3_export_masked_recurrence(folder):
    ids = Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 6, mask_zero=True)(ids)
    x = layers.GRU(4)(layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x))
    return exported(Model(ids, layers.Dense(3)(x)), folder, tokens(8))


@case
def k3_export_segmenter_of_any_size(folder):
    image = Input((None, None, 3))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, 2, padding="same")(image))
    x = layers.SeparableConv2D(4, 3, padding="same", dilation_rate=2, activation="swish")(x)
    x = layers.UpSampling2D()(layers.GroupNormalization(2)(x))
    x = layers.Conv2DTranspose(2, 4, 2, padding="same")(x)
    return exported(Model(image, x), folder, floats(9, 12, 3))


@case
def k3_export_series_transformer(folder):
    series = Input((7, 4))
    x = layers.LayerNormalization()(series + layers.MultiHeadAttention(2, 3)(series, series))
    x = layers.Conv1D(5, 3, padding="causal", activation="gelu")(x)
    x = layers.GlobalAveragePooling1D(data_format="channels_first")(x)
    return exported(Model(series, layers.Dense(2)(x)), folder, floats(7, 4))


class LanguageModel(Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(VOCABULARY, 8)
        self.positions = Positions()
        self.attention = layers.MultiHeadAttention(2, 4, dropout=0.1)
        self.norm = layers.LayerNormalization()

    def call(self, ids, training=False):
        x = self.positions(self.embed(ids))
        mask = ops.not_equal(ids, 0)[:, None, :]
        x += self.attention(x, x, attention_mask=mask, use_causal_mask=True, training=training)
        return ops.matmul(self.norm(x), ops.transpose(self.embed.embeddings))


@case
def k3_live_tied_language_model(folder):
    return live(LanguageModel(), tokens(7))


class ImageAndFeatures(Model):
    def __init__(self):
        super().__init__()
        self.convs = [layers.Conv2D(3, 3, padding="same") for _ in range(2)]
        self.norms = [layers.BatchNormalization() for _ in range(2)]
        self.flatten = layers.Flatten()
        self.head = layers.Dense(4)

    def call(self, inputs, training=False):
        x, features = inputs
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = keras.activations.relu(x + norm(conv(x), training=training))
        x = self.flatten(ops.average_pool(x, 2, 2, "same"))
        return tuple(ops.split(self.head(ops.concatenate([features, x], 1)), 2, 1))


@case
def k3_live_image_and_features(folder):
    return live(ImageAndFeatures(), floats(5, 7, 3), floats(4))


@case
def k3_keras_shared_encoder_at_two_lengths(folder):
    encoder_input = Input((None, 3))
    x = layers.DepthwiseConv1D(3, 2, "same", depth_multiplier=2)(encoder_input)
    encoder = Model(encoder_input, layers.GRU(4, return_sequences=True, return_state=True)(x))
    short, long = Input((6, 3)), Input((9, 3))
    (steps, first), (_, second) = encoder(short), encoder(long)
    focus = layers.Softmax(axis=1)(layers.Dot((2, 1))([steps, second]))
    model = Model([short, long], [layers.Subtract()([first, second]), focus])
    return saved(model, folder / "model.keras", floats(6, 3), floats(9, 3))
