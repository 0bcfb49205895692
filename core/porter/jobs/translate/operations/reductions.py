"""Operations along axes: reductions, softmaxes, running sums and rankings."""

from dataclasses import replace

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression, call, same_on_each_axis
from porter.jobs.translate.layers.activations import along_last_axis
from porter.jobs.translate.operations import lengths
from porter.jobs.translate.values import Value, without
from porter.network.steps import Step
from porter.network.translator import Translator

_METHODS = {
    "tf.Sum": "sum", "tf.Mean": "mean", "tf.Max": "amax", "tf.Min": "amin", "tf.Any": "any", "tf.All": "all",
    "tf.Prod": "prod", "tf.ArgMax": "argmax", "tf.ArgMin": "argmin", "tf.EuclideanNorm": "norm",
}  # fmt: skip


def _reduce(code: Code, step: Step, x: Value, axes: Value) -> Value:
    if step.kind == "tf.Prod" and x.rank == 1 and lengths.are_lengths([x]):
        total = lengths.product(list(lengths.items(x)))
        return lengths.moved(code, total).lifted(len(step.outputs[0].shape))
    reduced = {x.axis(axis) for axis in code.fixed(axes, "axis").flat}
    if not reduced:
        return code.like(x, f"{code.tensor(x)}.abs()") if step.kind == "tf.EuclideanNorm" else x
    x, method = code.whole(x), _METHODS[step.kind]
    dims = sorted(map(x.dim, reduced))
    keeps = bool(step.settings.get("keep_dims"))
    text = f"{x}.long()" if method.startswith("arg") and x.dtype == "bool" else str(x)
    is_whole_mean = method == "mean" and "int" in x.dtype
    text += ".double()" if is_whole_mean else ""
    # prod takes one axis at a time.
    for group in [[dim] for dim in reversed(dims)] if method == "prod" else [dims]:
        text = call(f"{text}.{method}", dim=same_on_each_axis(group), keepdim=keeps or None)
    text += ".long()" if is_whole_mean else ""
    if keeps:
        return code.like(x, text)
    channels = without((x.channels,), reduced) if x.channels is not None else ()
    return replace(code.result(text, without(x.order, reduced)), channels=channels[0] if channels else None)


def _softmax(code: Code, step: Step, x: Value) -> Value:
    return along_last_axis(code, "F.softmax" if step.kind == "tf.Softmax" else "F.log_softmax", x)


def _cumulative(code: Code, step: Step, x: Value, axis: Value) -> Value:
    x = code.whole(x)
    dim, is_sum = x.dim(code.fixed(axis, "axis").item()), step.kind == "tf.Cumsum"
    turn = f".flip({dim})" if step.settings["reverse"] else ""
    text = f"{x}{turn}"
    if step.settings["exclusive"]:
        first = f"torch.{'zeros' if is_sum else 'ones'}_like({x}.narrow({dim}, 0, 1))"
        text = f"torch.cat([{first}, {text}.narrow({dim}, 0, {x}.shape[{dim}] - 1)], dim={dim})"
    return code.like(x, f"{text}.{'cumsum' if is_sum else 'cumprod'}({dim}){turn}")


def _top_k(code: Code, _: Step, x: Value, count: Value) -> list[str]:
    """Use a stable sort instead of topk, since TensorFlow keeps equal values in their order."""
    values, indices = code.unpack("{}, {}", call("torch.sort", Expression(x), descending=True, stable=True))
    return [f"{result}[..., :{code.integers(count)[0]}]" for result in (values, indices)]


TRANSLATORS = [
    *(Translator(kind, _reduce, any_layout=True) for kind in _METHODS),
    *(Translator(kind, _softmax, any_layout=True) for kind in ("tf.Softmax", "tf.LogSoftmax")),
    *(Translator(kind, _cumulative, any_layout=True) for kind in ("tf.Cumsum", "tf.Cumprod")),
    Translator("tf.TopKV2", _top_k),
]
