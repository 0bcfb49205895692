"""In these cases the source is a Keras model and the target is a lossy TensorFlow Lite file."""

import contextlib
import io
from functools import partial
from pathlib import Path

import sources
from lossy import lossy_case


def to_tflite(model, inputs, stem, scheme, calibration_scale=1.0):
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if scheme == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if scheme == "int8":
        converter.representative_dataset = lambda: (
            [calibration_scale * sources.pixels(1, seed)] for seed in range(10, 34)
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    with contextlib.redirect_stdout(io.StringIO()):
        Path(f"{stem}.tflite").write_bytes(converter.convert())
    return f"{stem}.tflite"


to_float16 = partial(to_tflite, scheme="float16")
to_dynamic_range = partial(to_tflite, scheme="dynamic range")
to_int8 = partial(to_tflite, scheme="int8")


def right_tflite_float16():
    return lossy_case(sources.keras_cnn(), sources.pixels(), "float16", to_float16)


def right_tflite_dynamic_range_outlier_channel():
    model = sources.keras_cnn()
    norm = model.get_layer("stem_norm")
    gamma = norm.gamma.numpy()
    gamma[5] *= 15
    norm.gamma.assign(gamma)
    return lossy_case(model, sources.pixels(), "quantized", to_dynamic_range)


def right_tflite_int8():
    return lossy_case(sources.keras_cnn(), sources.pixels(), "quantized", to_int8)


def wrong_tflite_int8_calibrated_on_unit_range():
    """The calibration images run from 0 to 1, while the model takes pixels from 0 to 255."""
    return lossy_case(
        sources.keras_cnn(),
        sources.pixels(),
        "quantized",
        to_int8,
        faulty_convert=partial(to_int8, calibration_scale=1 / 255),
        places=("pixels", "rescale"),
        kinds=("precision", "input-convention"),
    )


def wrong_tflite_int8_symmetric_padding():
    return lossy_case(
        sources.keras_cnn(),
        sources.pixels(),
        "quantized",
        to_int8,
        faulty_model=sources.keras_cnn(symmetric_padding=True),
        places=("down_pad", "down_conv", "down_relu"),
        kinds=("padding",),
    )


def wrong_tflite_float16_norm_epsilon():
    """The converter folds the norm into its convolution, so the wrong epsilon also shows as wrong weights."""
    return lossy_case(
        sources.keras_cnn(),
        sources.pixels(),
        "float16",
        to_float16,
        faulty_model=sources.keras_cnn(epsilon=1e-5),
        places=("mix_norm", "mix_conv"),
        kinds=("norm-epsilon", "weights-differ"),
    )


def wrong_tflite_dynamic_range_hard_swish():
    return lossy_case(
        sources.keras_cnn(),
        sources.pixels(),
        "quantized",
        to_dynamic_range,
        faulty_model=sources.keras_cnn(activation="hard_silu"),
        places=("mix_act",),
        kinds=("activation",),
    )
