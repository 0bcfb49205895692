"""What Google's BERT computes from its checkpoint. Its own code needs TensorFlow 1. It gives a dict of outputs."""

from typing import Any

import tensorflow as tf

_HIDDEN_SCORE = -10000.0


def _activation(model: Any, values: Any) -> Any:
    if model.settings["activation"] == "relu":
        return tf.nn.relu(values)
    return tf.nn.gelu(values, approximate=model.settings["activation"] == "gelu_tanh")


def _dense(model: Any, scope: str, values: Any) -> Any:
    return model.named(scope, values @ model.weight(f"{scope}/kernel") + model.weight(f"{scope}/bias"))


def _norm(model: Any, scope: str, values: Any) -> Any:
    mean, variance = tf.nn.moments(values, -1, keepdims=True)
    scaled = (values - mean) * tf.math.rsqrt(variance + model.settings["epsilon"])
    return model.named(scope, scaled * model.weight(f"{scope}/gamma") + model.weight(f"{scope}/beta"))


def _attention(model: Any, scope: str, values: Any, penalty: Any) -> Any:
    by_head = (*values.shape[:2], model.settings["heads"], -1)
    query, key, value = (
        tf.reshape(_dense(model, f"{scope}/{name}", values), by_head) for name in ("query", "key", "value")
    )
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores + penalty), value), values.shape)


def _block(model: Any, scope: str, values: Any, penalty: Any) -> Any:
    attended = _attention(model, f"{scope}/attention/self", values, penalty)
    values += _dense(model, f"{scope}/attention/output/dense", attended)
    values = _norm(model, f"{scope}/attention/output/LayerNorm", values)
    hidden = _activation(model, _dense(model, f"{scope}/intermediate/dense", values))
    return _norm(model, f"{scope}/output/LayerNorm", values + _dense(model, f"{scope}/output/dense", hidden))


def _head(model: Any, scope: str, values: Any, weights: str = "") -> Any:
    product = tf.matmul(values, model.weight(weights or f"{scope}output_weights"), transpose_b=True)
    return product + model.weight(f"{scope}output_bias")


def _outputs(model: Any, sequence: Any) -> dict[str, Any]:
    settings, outputs = model.settings, {"sequence_output": sequence}
    if settings["pooler"]:
        outputs["pooled_output"] = tf.tanh(_dense(model, "bert/pooler/dense", sequence[:, 0]))
    if settings["masked_lm"]:
        hidden = _activation(model, _dense(model, "cls/predictions/transform/dense", sequence))
        hidden = _norm(model, "cls/predictions/transform/LayerNorm", hidden)
        outputs["masked_lm_logits"] = _head(model, "cls/predictions/", hidden, "bert/embeddings/word_embeddings")
    if settings["next_sentence"]:
        outputs["next_sentence_logits"] = _head(model, "cls/seq_relationship/", outputs["pooled_output"])
    if settings["classifier"]:
        labelled = sequence if settings["classifies"] == "tokens" else outputs["pooled_output"]
        outputs["logits"] = _head(model, "", labelled)
    if settings["span"]:
        outputs["start_logits"], outputs["end_logits"] = tf.unstack(_head(model, "cls/squad/", sequence), axis=-1)
    return outputs


def network(model: Any, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Any:
    ids = tf.convert_to_tensor(input_ids)
    mask = tf.ones_like(ids) if attention_mask is None else attention_mask
    segments = tf.zeros_like(ids) if token_type_ids is None else token_type_ids
    rows = {"word": ids, "token_type": segments, "position": tf.range(ids.shape[1])}
    values = sum(tf.gather(model.weight(f"bert/embeddings/{name}_embeddings"), at) for name, at in rows.items())
    values = _norm(model, "bert/embeddings/LayerNorm", values)
    penalty = (1 - tf.cast(mask, tf.float32))[:, None, None] * _HIDDEN_SCORE
    for number in range(model.settings["depth"]):
        values = _block(model, f"bert/encoder/layer_{number}", values, penalty)
    return _outputs(model, values)
