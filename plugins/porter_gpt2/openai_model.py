"""What OpenAI's GPT-2 computes from its checkpoint. Its own code needs TensorFlow 1. It gives {"logits": ...}."""

from typing import Any

import tensorflow as tf

_HIDDEN_SCORE = -1e10


def _activation(model: Any, values: Any) -> Any:
    if model.settings["activation"] == "relu":
        return tf.nn.relu(values)
    return tf.nn.gelu(values, approximate=model.settings["activation"] == "gelu_tanh")


def _dense(model: Any, scope: str, values: Any) -> Any:
    return model.named(scope, values @ model.weight(f"{scope}/w")[0] + model.weight(f"{scope}/b"))


def _norm(model: Any, scope: str, values: Any) -> Any:
    mean, variance = tf.nn.moments(values, -1, keepdims=True)
    scaled = (values - mean) * tf.math.rsqrt(variance + model.settings["epsilon"])
    return model.named(scope, scaled * model.weight(f"{scope}/g") + model.weight(f"{scope}/b"))


def _attention(model: Any, scope: str, values: Any) -> Any:
    count, length, _ = values.shape
    fused = tf.reshape(_dense(model, f"{scope}/c_attn", values), (count, length, 3, model.settings["heads"], -1))
    query, key, value = tf.unstack(fused, axis=2)
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    positions = tf.range(length)
    shares = tf.nn.softmax(tf.where(positions[:, None] >= positions, scores, _HIDDEN_SCORE))
    return _dense(model, f"{scope}/c_proj", tf.reshape(tf.einsum("bhqk,bkhd->bqhd", shares, value), values.shape))


def network(model: Any, input_ids: Any) -> Any:
    ids = tf.convert_to_tensor(input_ids)
    values = tf.gather(model.weight("model/wte"), ids) + tf.gather(model.weight("model/wpe"), tf.range(ids.shape[1]))
    values = model.named("model/embedded", values)
    for block in (f"model/h{number}" for number in range(model.settings["depth"])):
        values += _attention(model, f"{block}/attn", _norm(model, f"{block}/ln_1", values))
        hidden = _dense(model, f"{block}/mlp/c_fc", _norm(model, f"{block}/ln_2", values))
        values += _dense(model, f"{block}/mlp/c_proj", _activation(model, hidden))
    return {"logits": tf.matmul(_norm(model, "model/ln_f", values), model.weight("model/wte"), transpose_b=True)}
