"""Measure what each threshold of `Standard` bounds, on small untrained models: python benchmarks/thresholds.py

Over the seeds, a figure is the largest for right ports and the smallest for faults, unless its cell says otherwise.
"""

import copy
import itertools
import sys
import tempfile
from dataclasses import fields, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/kit"))

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
import torch
import transformers
from onnx import TensorProto, helper
from torch import nn

import porter
import runtimes
from faults import cnn, common, rnn, transformer
from porter.catalogue.registry import Registry
from porter.declare.inputs.batch import Batch
from porter.proof.judge import stepped_aside
from porter.running.nudging import nudged_inputs
from porter.running.rounding import RoundedWeight
from porter.verdict.measure import relative_error
from porter.verdict.noise import with_jitter
from porter.verdict.pair import Pair
from porter.verdict.slices import worst_slice
from porter.verdict.standard import Standard, WithinNoise

SEEDS = range(10)
STANDARD = WithinNoise()
#: Under this standard no error is too small to count, so every slice of a right port has a ratio.
STRICT = replace(STANDARD, negligible=0, sigmoid_error=0, function_error=0)
REGISTRY = Registry()


def deep(seed, depth=16, width=32):
    """Build a stack of dense layers and norms, in which rounding grows from layer to layer."""
    source, target = keras.Sequential([keras.Input((width,))]), nn.Sequential()
    for _ in range(depth):
        source.add(keras.layers.Dense(width, activation="gelu"))
        source.add(keras.layers.LayerNormalization(epsilon=1e-5))
        target.extend([nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width)])
    common.randomised(source, seed)
    for layer in source.layers[1::2]:
        layer.gamma.assign(layer.gamma * 2)
    state = {name: values.T for name, values in zip(target.state_dict(), source.get_weights(), strict=True)}
    return source, common.loaded(target, state), common.batch(seed, 4, width)


RIGHT = {
    "cnn": cnn.pair(),
    "folded cnn": cnn.pair(cnn.fold_norm, bn1=nn.Identity),
    "transformer": transformer.pair(make=transformer.Fused),
    "lstm": rnn.pair("LSTM"),
    "deep": deep,
}
SUBTLE = {
    "epsilon": cnn.pair(bn1=lambda: nn.BatchNorm2d(8)),
    "tanh GELU": cnn.pair(gelu=lambda: nn.GELU("tanh")),
    "float16 kernel": cnn.pair(common.change("conv2.weight", np.float16)),
    "5e-5 scale": cnn.pair(finish=cnn.function(lambda x: x * (1 + 5e-5))),
}
FLIPPED = cnn.pair(common.change("conv2.weight", lambda kernel: kernel[:, :, ::-1, ::-1]))
CANCELLING = cnn.pair(act2=cnn.function(lambda x: (1001 * x - 1000 * x).relu()))


def in_torch(inputs):
    return torch.tensor(inputs.transpose(0, 3, 1, 2) if inputs.ndim == 4 else inputs)


def run(model, inputs):
    if not isinstance(model, nn.Module):
        return model(inputs).numpy()
    with torch.no_grad():
        outputs = model(in_torch(inputs))
        return getattr(outputs, "logits", outputs).float().numpy()


def nudged_run(model, inputs, seed):
    with REGISTRY.runner_for(model, "source").nudged(seed):
        return run(model, nudged_inputs(inputs, seed))


class Port:
    """A Keras model and its torch port, with their outputs and the four nudged runs that a proof may make."""

    def __init__(self, source, target, inputs):
        self.source, self.target, self.inputs = source, target, inputs
        self.expected, self.actual = run(source, inputs), run(target, inputs)
        self.error = relative_error(self.expected, self.actual)
        self.moves = [np.abs(nudged_run(target, inputs, seed) - self.actual) for seed in (1, 2)]
        self.moves += [np.abs(nudged_run(source, inputs, seed) - self.expected) for seed in (3, 4)]
        self.noise = np.max(self.moves, 0)

    def ratio(self, standard, runs=4, samples=slice(None)):
        noise = np.max(self.moves[:runs], 0)
        return worst_slice(self.expected[samples], self.actual[samples], noise[samples], 0, standard).ratio

    def ratio_of_single_samples(self, standard, runs=4):
        """In a batch of one, a channel is a single value, whose noise depends most on chance."""
        return max(self.ratio(standard, runs, slice(index, index + 1)) for index in range(len(self.inputs)))

    def relative_noise(self):
        return np.linalg.norm(np.max(self.moves[:2], 0)) / np.linalg.norm(np.max(self.moves[2:], 0))

    def slice_error(self):
        axes = range(self.expected.ndim)
        by_axis = [(np.moveaxis(self.expected, axis, 0), np.moveaxis(self.actual, axis, 0)) for axis in axes]
        return max(relative_error(*slices) for arrays in by_axis for slices in zip(*arrays, strict=True))

    def value_error(self):
        sizes = np.abs(self.expected)
        return (np.abs(self.expected - self.actual) / np.maximum(sizes, np.median(sizes))).max()


def ports(build):
    return [Port(*build(seed)) for seed in SEEDS]


def number(value):
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 0.1 or not value else f"{value:.1e}"


def span(values):
    return f"{number(min(values))} to {number(max(values))}"


def by_name(extreme, groups, measure):
    return ", ".join(f"{name} {number(extreme(map(measure, group)))}" for name, group in groups.items())


def errors(right, subtle):
    every = [port for group in right.values() for port in group]
    reports = [porter.compare(*build(0), tolerance=1e-4, only_given_inputs=True) for build in RIGHT.values()]
    inner = max(probe.error for report in reports for probe in report.probes)
    outputs, faults = number(max(port.error for port in every)), by_name(min, subtle, lambda port: port.error)
    yield "tolerance", f"outputs {outputs}, layers {number(inner)}", faults
    yield "negligible", by_name(max, right, Port.slice_error), by_name(min, subtle, Port.slice_error)
    yield "most_excused", f"outputs {outputs}", "at most: " + by_name(max, subtle, lambda port: port.error)
    flipped = min(map(Port.value_error, ports(FLIPPED)))
    yield "gross", f"one value {number(max(map(Port.value_error, every)))}", f"flipped kernel {number(flipped)}"

    def batch_effect(model, inputs):
        return relative_error(run(model, inputs)[:1], run(model, inputs[:1]))

    alone = number(max(batch_effect(model, port.inputs) for port in every for model in (port.source, port.target)))
    samples = min(relative_error(port.actual[0], port.actual[1]) for port in every)
    yield "same_values", f"another batch size {alone}", f"another sample {number(samples)}"
    nudge = max(np.linalg.norm(port.noise) / np.linalg.norm(port.expected) for port in every)
    in_training = cnn.pair(after=lambda model: model.bn1.train())
    effects = [batch_effect(*in_training(seed)[1:]) for seed in SEEDS]
    missed = sum(effect <= STANDARD.unstable for effect in effects)
    training = f"norm in training {span(effects)}, missed {missed} of {len(effects)}"
    yield "unstable", f"a nudge {number(nudge)}, another batch size {alone}", training

    def rounding_in(dtype, port):
        inputs = in_torch(port.inputs)
        outputs = copy.deepcopy(port.target).to(dtype)(inputs.to(dtype) if inputs.is_floating_point() else inputs)
        return relative_error(port.actual, outputs.detach().float().numpy())

    half = max(rounding_in(torch.float16, port) for port in every)
    brain = by_name(max, right, lambda port: rounding_in(torch.bfloat16, port))
    yield "rounding_16_bits", f"float16 {number(half)}; bfloat16: {brain}", ""
    total, term = common.batch(0, 2, 1000)
    moved = relative_error(total + STANDARD.drowned * term, total + STANDARD.drowned * term * 1.1)
    yield "drowned", "", f"a term that is 10% off moves its sum by {number(moved)}"


def ratios(right, subtle):
    every = [port for group in right.values() for port in group]
    faulty = [port for group in subtle.values() for port in group]

    def singly(standard):
        return number(max(port.ratio_of_single_samples(standard) for port in every))

    batches, faults = max(port.ratio(STRICT) for port in every), by_name(min, subtle, lambda port: port.ratio(STANDARD))
    singles = f"single samples {singly(STANDARD)}, or {singly(STRICT)} if no error is negligible"
    yield "noise_multiple", f"batches {number(batches)}; {singles}", faults
    floors = {quantile: replace(STRICT, noise_floor_quantile=quantile) for quantile in (0, 0.05, 0.15, 0.5)}
    yield (
        "noise_floor_quantile",
        "single samples " + ", ".join(f"{singly(floor)} at {quantile}" for quantile, floor in floors.items()),
        ", ".join(f"{number(min(port.ratio(floor) for port in faulty))} at {at}" for at, floor in floors.items()),
    )

    def score_beside_boxes(port, standard):
        """Make the last channel 100 times smaller than the others, and put it off by 1e-4."""
        scale = np.float32([100] * 9 + [1])
        actual = port.actual * scale + np.float32([0] * 9 + [1e-4])
        return worst_slice(port.expected * scale, actual, port.noise * scale, 0, standard).ratio

    quiet = [(port.noise[port.noise > 0], STANDARD.noise_floor_quantile) for port in every]
    below = max(np.quantile(noise, quantile) / noise.min() for noise, quantile in quiet)
    unlimited = replace(STANDARD, most_noise_raised=1e9)
    limited, free = (min(score_beside_boxes(port, rule) for port in right["cnn"]) for rule in (STANDARD, unlimited))
    small = f"a small channel {number(limited)}, with no limit {number(free)}"
    yield "most_noise_raised", f"one value's noise is {number(below)} times below the floor", small
    unstable = f"1001x - 1000x for x {span([port.relative_noise() for port in ports(CANCELLING)])}"
    yield "most_relative_noise", number(max(map(Port.relative_noise, every))), unstable
    first = max(port.ratio_of_single_samples(STRICT, runs=1) for port in every)
    fall = max(port.ratio(STRICT, runs=1) / port.ratio(STRICT) for port in every + faulty)
    flipped = min(port.ratio(STANDARD, runs=1) for port in ports(FLIPPED))
    after_one = f"after one run {number(first)}; three more runs divide a batch's ratio by {number(fall)}"
    yield "hopeless_ratio", after_one, f"flipped kernel {number(flipped)}"


def in_onnxruntime(operator, values):
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])] for name in "xy")
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"])], operator, inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values})[0]


def functions():
    def gaps(operator, in_tensorflow, function, limit):
        values = np.linspace(-limit, limit, 200_001, dtype=np.float32)
        exact = function(torch.tensor(values).double()).numpy()
        found = {"onnxruntime": in_onnxruntime(operator, values), "TensorFlow": in_tensorflow(values).numpy()}
        found["torch"] = function(torch.tensor(values)).numpy()
        return ", ".join(f"{name} {number(np.abs(result - exact).max())}" for name, result in found.items())

    values = torch.linspace(-8, 8, 2001, dtype=torch.float64)
    hard = (nn.functional.hardsigmoid(values) - values.sigmoid()).abs().max().item()
    yield "sigmoid_error", gaps("Sigmoid", tf.sigmoid, torch.sigmoid, 20), f"hard sigmoid {number(hard)}"
    tanh = (nn.GELU("tanh")(values) - nn.GELU()(values)).abs().max().item()
    yield "function_error", "GELU: " + gaps("Gelu", tf.nn.gelu, nn.GELU(), 8), f"tanh GELU {number(tanh)}"


def sums():
    def rounding(side, *, are_equal):
        """Give the larger error of TensorFlow's mean and average pool over a square map with 64 channels."""
        shape = (1, side, side, 64)
        terms = np.random.default_rng(side).random((1, 1, 1, 64) if are_equal else shape, np.float32)
        terms = np.broadcast_to(terms, shape)
        means = tf.reduce_mean(terms, (1, 2)), tf.nn.avg_pool2d(terms, side, side, "VALID")[:, 0, 0]
        return max(relative_error(terms.mean((1, 2), np.float64), mean.numpy()) for mean in means)

    equal = {side**2: rounding(side, are_equal=True) for side in (14, 28, 56, 112, 224)}
    listed = ", ".join(f"{number(error)} for {count:,}" for count, error in equal.items())
    rounded = f"random terms {number(rounding(224, are_equal=False))} for {224**2:,}; equal terms {listed}"
    yield "most_sum_rounding", rounded, ""
    yield "drift_per_term", span([error / count for count, error in equal.items()]), ""


def transformer_gradients(seed):
    """Give the errors of a right port and of a cut path, and the shares of the key bias and the next smallest."""
    source, target, inputs = RIGHT["transformer"](seed)
    slopes = common.batch(seed + 1, *inputs.shape)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(source(inputs) * slopes)
    gradients = [gradient.numpy() for gradient in tape.gradient(total, source.weights)]
    sizes = sorted(map(np.linalg.norm, gradients))
    # With its gradients in place of its weights, the source gives them in the target's layout.
    source.set_weights(gradients)
    expected = {
        name.replace("self_attn.in_proj_", "qkv.").replace("self_attn.out_", ""): values
        for name, values in transformer.state_of(source).items()
    }
    right = REGISTRY.runner_for(target, "target").gradients([inputs], [slopes])[1]
    target.linear1.register_forward_pre_hook(lambda _, arguments: arguments[0].detach())
    cut = REGISTRY.runner_for(target, "target").gradients([inputs], [slopes])[1]
    worst = [max(relative_error(values, found[name]) for name, values in expected.items()) for found in (right, cut)]
    return *worst, sizes[0] / sizes[-1], sizes[1] / sizes[-1]


def gradients():
    right, cut, key_bias, smallest = zip(*map(transformer_gradients, SEEDS), strict=True)
    yield "gradient_tolerance", number(max(right)), f"one cut branch {number(min(cut))}"
    yield "gradient_floor", f"key bias {number(max(key_bias))}, smallest true gradient {number(min(smallest))}", ""
    values = tf.linspace(0.0, 9.0, 100_001)
    with tf.GradientTape() as tape:
        tape.watch(values)
        outputs = tf.tanh(values)
    error = np.abs(tape.gradient(outputs, values).numpy() * np.cosh(values.numpy().astype(np.float64)) ** 2 - 1)
    by_gap = [f"{number(error[1 - outputs.numpy() > gap].max())} at {gap:.0e} from 1" for gap in (1e-3, 1e-5, 1e-6)]
    yield "saturated", "tanh's gradient " + ", ".join(by_gap), ""


def llama(seed, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes, **settings)
    return transformers.MistralForCausalLM(config).eval()


def worst_position(expected, actual):
    return float((np.linalg.norm(expected - actual, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def far_positions(length=2304):
    """A right port rounds its rotary frequencies otherwise, and a wrong one has a window of one key less."""
    drifts, faults = [], []
    for seed in SEEDS[:3]:
        ids = np.random.default_rng(seed).integers(0, 50, (1, length))
        source, other = llama(seed, sliding_window=2048), llama(seed, sliding_window=2048)
        other.model.rotary_emb.inv_freq = torch.from_numpy(nudged_inputs(source.model.rotary_emb.inv_freq.numpy(), 1))
        expected = run(source, ids)
        drifts.append(worst_position(expected, run(other, ids)) / length)
        faults.append(worst_position(expected, run(llama(seed, sliding_window=2047), ids)) / length)
    yield "drift_per_position", number(max(drifts)), f"a window one key short {number(min(faults))}"


def narrow_losses():
    """Eager and fused attention, both in bfloat16, each against its own run in float32."""
    losses = []
    for seed in SEEDS:
        ids = np.random.default_rng(seed).integers(0, 50, (2, 16))
        models = [llama(seed, attn_implementation=kind).bfloat16() for kind in ("eager", "sdpa")]
        narrow = [run(model, ids) for model in models]
        losses.append(
            [relative_error(run(model.float(), ids), seen) for model, seen in zip(models, narrow, strict=True)]
        )
    yield "most_relative_loss", number(max(max(pair) / min(pair) for pair in losses)), ""
    yield "broken_in_16_bits", number(np.max(losses)), ""


def jitter_of(source, target, inputs):
    """The source's jitter, and the target's error over it."""
    expected = run(source, inputs)
    runs = [run(source, stepped_aside(Batch("", inputs), steps).inputs) for steps in range(1, 5)]
    pair = with_jitter(Pair("", "", "", expected, run(target, inputs), output=True), runs, STANDARD)
    return pair.jitter, pair.error / pair.jitter


def nearly_constant(seed, epsilon=1e-6):
    source = keras.Sequential(
        [keras.Input((16,)), keras.layers.Dense(32), keras.layers.LayerNormalization(epsilon=1e-6)]
    )
    kernel = np.random.default_rng(seed).normal(0, 0.007, (16, 32))
    source.layers[0].set_weights([kernel, np.full(32, 100)])
    target = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32, epsilon, elementwise_affine=False))
    return (
        source,
        common.loaded(target, {"0.weight": kernel.T, "0.bias": np.full(32, 100.0)}),
        common.batch(seed, 4, 16),
    )


def conditioning():
    usual = [jitter_of(*deep(seed))[0] for seed in SEEDS]
    jitters, ratios = zip(*(jitter_of(*nearly_constant(seed)) for seed in SEEDS), strict=True)
    wrong = [jitter_of(*nearly_constant(seed, 1e-4))[1] for seed in SEEDS]
    yield "ill_conditioned", f"a deep model {number(max(usual))}, a norm of 100 ± 0.03 {span(jitters)}", ""
    yield "jitter_multiple", number(max(ratios)), f"epsilon {number(min(wrong))}"


def quantized(values, top):
    """Round to so many levels on each side of 0, in blocks of 32."""
    blocks = values.reshape(-1, 32)
    scale = np.abs(blocks).max(1, keepdims=True) / np.float32(top)
    return RoundedWeight.of_levels("", "", np.rint(blocks / scale).astype("i1"), scale, np.zeros(()))


def rounded_weights():
    tables = [np.random.default_rng(seed).normal(size=(256, 32)).astype("f4") for seed in SEEDS]
    twice = [quantized(table.astype("f2").astype("f4"), 127).steps_from(table).max() for table in tables]
    yield "most_steps", number(max(twice)), ""
    exchanged = [quantized(table[[1, 0, *range(2, 256)]], 7).steps_from(table).max() for table in tables]
    yield "gross_steps", "", f"two exchanged rows in 4 bits {number(min(exchanged))}"
    yield "most_weight_error", number(max(relative_error(table, quantized(table, 7).values) for table in tables)), ""
    for name in ("most_row_errors", "most_scale_share"):
        yield name, "see gguf_rounding.py", ""


def with_matrices(model, change):
    changed = copy.deepcopy(model)
    for tensor in (tensor for tensor in changed.parameters() if tensor.ndim == 2):
        tensor.data = torch.as_tensor(change(tensor.data.numpy()), dtype=torch.float32).reshape(tensor.shape)
    return changed


def lossy_models():
    model, losses, ratios, clipped, narrowed = runtimes.tiny_llama(), [], [], [], []
    for seed in SEEDS:
        ids, generator = runtimes.tokens(seed=seed), np.random.default_rng(seed)

        def dithered(values, generator=generator):
            return (
                values.reshape(-1, 32)
                + generator.choice([-0.3, 0.3], (values.size // 32, 32)) * quantized(values, 7).steps
            )

        changes = (np.asarray, lambda values: quantized(values, 7).values, dithered)
        exact, rounded, simulated = (runtimes.logits(with_matrices(model, change), ids) for change in changes)
        losses.append(relative_error(exact, rounded))
        ratios.append(losses[-1] / relative_error(exact, simulated))
        calibration = runtimes.logits(model, runtimes.tokens(8, seed=seed + 100))
        for errors_, share in ((clipped, 1), (narrowed, 1 / 3)):
            errors_.append(relative_error(exact, np.clip(exact, share * calibration.min(), share * calibration.max())))
    yield "leeway_multiple", number(max(ratios)), ""
    yield "most_saturation", number(max(clipped)), f"a third of the range {number(min(narrowed))}"
    yield "broken", f"4-bit weights {number(max(losses))}", ""


def replayed_steps():
    source, right, wrong = (runtimes.tiny_llama() for _ in range(3))
    for layer in wrong.model.layers:
        layer.self_attn.scaling *= 0.94
    block, ratios, limits = type(source.model.layers[0]), {True: [], False: []}, []
    with tempfile.TemporaryDirectory() as scratch:
        for seed, target, kinds in itertools.product(SEEDS, (right.bfloat16(), wrong.bfloat16()), (None, block)):
            ids = runtimes.tokens(seed=seed)
            dump = runtimes.save(runtimes.hooked(target, ids, kinds), f"{scratch}/dump.npz")
            probes = porter.compare(source, dump, ids, precision="bfloat16").probes
            ratios[target is right].append(max(probe.noise_ratio or 0 for probe in probes))
            limits += [probe.limit for probe in probes if target is right]
    yield "step_multiple", number(max(ratios[True])), f"attention scale 6% low {span(ratios[False])}"
    yield "most_hidden", number(max(limits)), ""


def main():
    torch.set_num_threads(1)
    right = {name: ports(build) for name, build in RIGHT.items()}
    subtle = {name: ports(build) for name, build in SUBTLE.items()}
    found = [*errors(right, subtle), *ratios(right, subtle), *functions(), *sums(), *gradients()]
    found += [
        *far_positions(),
        *narrow_losses(),
        *conditioning(),
        *rounded_weights(),
        *lossy_models(),
        *replayed_steps(),
    ]
    rows = {name: cells for name, *cells in found}
    print("| Field | Value | Right ports, or rounding | Faults |\n|---|---|---|---|")
    for field in fields(Standard):
        value = ", ".join(f"{one:.4g}" for one in np.atleast_1d(field.default))
        print(f"| {field.name} | {value} | {' | '.join(rows[field.name])} |")


if __name__ == "__main__":
    main()
