"""fresh in Keras. Replace it with your library's own class, giving logits."""

import keras
from keras import layers


def build(settings):
    images = keras.Input((None, None, 3))
    x = layers.Conv2D(8, 3, padding="same", use_bias=False, name="conv")(images)
    x = layers.BatchNormalization(epsilon=settings["epsilon"], name="norm")(x)
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(x))
    return keras.Model(images, layers.Dense(settings["classes"], name="head")(x))
