"""Have Keras 2 or 3 save one model in every way that it can: keras_forms.py 2|3 BUILDER SOURCE.h5 OUTDIR"""

import sys
from pathlib import Path

import tensorflow as tf

version, builder, source, out = *sys.argv[1:4], Path(sys.argv[4])
keras = __import__("tf_keras" if version == "2" else "keras")

# Move the process-wide counters, each by another amount.
for _ in range(94):
    keras.layers.Conv2D(1, 1)
for _ in range(7):
    keras.layers.BatchNormalization()
model = getattr(keras.applications, builder)(weights=None)
model.load_weights(source)
base = keras.Model(model.input, model.layers[-3].output, name="base")
tuned = keras.Sequential(
    [
        keras.Input(model.input_shape[1:]),
        base,
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(3, name="mine"),
    ]
)
model.save(str(out / "full.h5"))
model.save_weights(str(out / "full.weights.h5"))
base.save_weights(str(out / "notop.weights.h5"))
tuned.save(str(out / "tuned.keras"))
tuned.save(str(out / "tuned.h5"))
if version == "2":
    model.save_weights(str(out / "full_weights.h5"))
    model.save_weights(str(out / "full_tf"))
    tf.train.Checkpoint(model=model).write(str(out / "full_object"))
else:
    model.save_weights(str(out / "full_sharded.weights.json"), max_shard_size=0.05)
