"""A runtime in numpy, tiny untrained models, and their conversions. Each builder checks its fixture without porter."""

import contextlib
import functools
import inspect
import math
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from safetensors.numpy import save_file
from torch import nn

import porter
from helpers import error

EQUAL = 3e-6
LOSS = {"float16": (1e-4, 5e-3), "bfloat16": (1e-3, 1.5e-1), "quantized": (1e-3, 1e-1)}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}


# Asking porter


@dataclass
class Case:
    """Two sides and their input; `loss` is the relative error of the target's output, measured without porter."""

    source: object
    target: object
    inputs: np.ndarray
    loss: float

    def compare(self, **options):
        return porter.compare(self.source, self.target, self.inputs, **options)


def passes(case, **options):
    report = case.compare(**options)
    assert report.passed is True, str(report)
    return report


def fails(case, at, kinds=None, **options):
    """The verdict is a failure at one of the names `at`, of one of the `kinds`."""
    report = case.compare(**options)
    assert report.passed is False, str(report)
    assert report.first_divergence in at, str(report)
    assert kinds is None or report.cause.kind in kinds, str(report)
    return report


class Holding:
    """Any name that holds one of these parts: converters decorate the names of nodes and tensors as they like."""

    def __init__(self, *parts):
        self.parts = parts

    def __contains__(self, name):
        return any(part in (name or "") for part in self.parts)

    def __repr__(self):
        return f"Holding{self.parts}"


def only_rounded(case, precision, within=1.5):
    """Passes given the precision, with its loss `within` a factor of ours; otherwise fails, with precision as cause."""
    report = passes(case, precision=precision)
    assert case.loss / within < report.loss.error < case.loss * within
    strict = case.compare()
    assert (strict.passed, strict.cause.kind) == (False, "precision"), str(strict)


def check_loss(precision, expected, right, wrong=None):
    """The right twin loses what is usual for the precision, and the wrong one more. Gives the last one's loss."""
    least, most = LOSS[precision]
    loss = error(right, expected)
    assert least < loss < most, f"the right twin loses {loss:.1e}"
    if wrong is None:
        return loss
    wrong_loss = error(wrong, expected)
    assert math.isnan(wrong_loss) or wrong_loss > 1.5 * loss, f"the fault gives {wrong_loss:.1e}, rounding {loss:.1e}"
    return wrong_loss


# Sources and inputs


def tokens(count=2, length=12, seed=0):
    return np.random.default_rng(seed).integers(3, 50, (count, length))


def images(count=4, size=32, seed=0):
    """Coloured patches with some grain, channels first, between -1 and 1."""
    random = np.random.default_rng(seed)
    patches = random.uniform(-0.8, 0.8, (count, 3, 4, 4)).repeat(size // 4, 2).repeat(size // 4, 3)
    return (patches + random.uniform(-0.2, 0.2, patches.shape)).astype("f4")


def seeded(model):
    """With weights and statistics large enough for every part to matter."""
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(tensor, 0, 0.2)
        elif tensor.ndim == 1:
            nn.init.uniform_(tensor, 0.5, 1.5)
        else:
            nn.init.normal_(tensor, 0, tensor.shape[-1] ** -0.5 if tensor.ndim < 4 else tensor[0].numel() ** -0.5)
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, 0, 0.7)
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.3, 1.0)
    return model.eval()


def tiny_llama(depth=3):
    sizes = SIZES | {"num_hidden_layers": depth}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, num_key_value_heads=2, use_cache=False)
    return seeded(transformers.LlamaForCausalLM(config))


def tiny_gpt2():
    sizes = {"n_embd": 32, "n_inner": 64, "n_layer": 3, "n_head": 4, "n_positions": 128, "vocab_size": 50}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, use_cache=False)
    return seeded(transformers.GPT2LMHeadModel(config))


def tiny_vit():
    config = transformers.ViTConfig(**SIZES, image_size=32, patch_size=8, num_labels=10)
    return seeded(transformers.ViTForImageClassification(config))


def tiny_resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24], "depths": [1, 1, 1], "num_labels": 10}
    return seeded(transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, layer_type="basic")))


def weights_of(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def logits(model, inputs):
    """What a transformers model gives, run in its own float type."""
    batch = torch.as_tensor(inputs)
    with torch.no_grad():
        return model(batch.to(model.dtype) if batch.is_floating_point() else batch).logits.float().numpy()


# The other runtime


class Runtime:
    """Works channels last, sums in blocks of eight from the far end, and rounds weights and results to `dtype`."""

    def __init__(self, weights, dtype="float32"):
        self.dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
        self.weights = {name: self.round(tensor) for name, tensor in weights.items()}
        self.arrays = {}

    def round(self, x):
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(self.dtype).astype("f4")

    def keep(self, name, x):
        self.arrays[name] = self.round(x)
        return self.arrays[name]

    def dot(self, a, b):
        starts = reversed(range(0, a.shape[-1], 8))
        return sum(a[..., start : start + 8] @ b[..., start : start + 8, :] for start in starts)

    def bias(self, name):
        return self.weights.get(f"{name}.bias", np.float32(0))

    def linear(self, x, name, inputs_first=False):
        matrix = self.weights[f"{name}.weight"]
        return self.round(self.dot(x, matrix if inputs_first else matrix.T) + self.bias(name))

    def windows(self, x, size, stride, padding, fill=0):
        """Axes: sample, row, column, channel, and the window's row and column."""
        padded = np.pad(x, ((0, 0), padding, padding, (0, 0)), constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def conv(self, x, name, stride=1, padding=(0, 0)):
        kernel = self.weights[f"{name}.weight"]
        windows = self.windows(x, kernel.shape[-1], stride, padding)
        if kernel.shape[1] == 1:
            return self.round((windows * kernel[:, 0]).sum((-2, -1)) + self.bias(name))
        columns = windows.reshape(*windows.shape[:3], -1)
        return self.round(self.dot(columns, kernel.reshape(len(kernel), -1).T) + self.bias(name))

    def batch_norm(self, x, name, epsilon):
        gain = self.weights[f"{name}.weight"] / np.sqrt(self.weights[f"{name}.running_var"] + epsilon)
        return self.round(x * gain + (self.bias(name) - self.weights[f"{name}.running_mean"] * gain))

    def rms_norm(self, x, name, epsilon, narrow_squares=False):
        squares = self.round(x * x) if narrow_squares else x * x
        unit = x / np.sqrt(squares.mean(-1, keepdims=True) + epsilon)
        return self.round(unit * self.weights[f"{name}.weight"] + self.bias(name))

    def layer_norm(self, x, name, epsilon, narrow_squares=False):
        return self.rms_norm(x - x.mean(-1, keepdims=True), name, epsilon, narrow_squares)

    def gelu(self, x, tanh=False):
        if tanh:
            return self.round(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        return self.round(x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))))

    def heads(self, x):
        """Axes: sample, token, head, and the head's eight features."""
        return x.reshape(*x.shape[:2], -1, 8)

    def rope(self, x, base, pairs):
        angles = np.arange(x.shape[1])[:, None, None] * base ** -(np.arange(4) / 4)
        first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if pairs else (np.s_[..., :4], np.s_[..., 4:])
        turned = np.empty_like(x)
        turned[first] = x[first] * np.cos(angles) - x[second] * np.sin(angles)
        turned[second] = x[second] * np.cos(angles) + x[first] * np.sin(angles)
        return self.round(turned)

    def attention(self, q, k, scale=8**-0.5, causal=True, window=math.inf):
        """The probabilities, with axes: sample, head, query, key."""
        scores = self.dot(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1)) * scale
        age = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
        if causal:
            scores = np.where((age >= 0) & (age < window), scores, -np.inf)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return self.round(powers / powers.sum(-1, keepdims=True))

    def mix(self, probabilities, v):
        mixed = self.dot(probabilities, v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
        return self.round(mixed.reshape(*v.shape[:2], -1))


def llama(run, ids, base=1e4, pairs=False, tiled_groups=False, window=math.inf, narrow_squares=False):
    x = run.keep("embedded", run.weights["model.embed_tokens.weight"][ids])
    groups = [0, 1, 0, 1] if tiled_groups else [0, 0, 1, 1]
    for n in range(3):
        layer = f"model.layers.{n}"
        h = run.keep(f"norm_a-{n}", run.rms_norm(x, f"{layer}.input_layernorm", 1e-6, narrow_squares))
        q, k, v = (
            run.keep(f"{role}-{n}", run.heads(run.linear(h, f"{layer}.self_attn.{role}_proj"))) for role in "qkv"
        )
        q = run.keep(f"q_turned-{n}", run.rope(q, base, pairs))
        k = run.keep(f"k_turned-{n}", run.rope(k, base, pairs))
        h = run.keep(f"mixed-{n}", run.mix(run.attention(q, k[:, :, groups], window=window), v[:, :, groups]))
        x = run.keep(f"halfway-{n}", x + run.linear(h, f"{layer}.self_attn.o_proj"))
        h = run.keep(f"norm_b-{n}", run.rms_norm(x, f"{layer}.post_attention_layernorm", 1e-6, narrow_squares))
        gate, up = run.linear(h, f"{layer}.mlp.gate_proj"), run.linear(h, f"{layer}.mlp.up_proj")
        h = run.keep(f"gated-{n}", gate / (1 + np.exp(-gate)) * up)
        x = run.keep(f"block-{n}", x + run.linear(h, f"{layer}.mlp.down_proj"))
    run.keep(
        "output", run.linear(run.keep("last_norm", run.rms_norm(x, "model.norm", 1e-6, narrow_squares)), "lm_head")
    )


def gpt2(run, ids, tanh=True, unscaled_layer=None, narrow_squares=False):
    positions = run.weights["transformer.wpe.weight"][: ids.shape[1]]
    x = run.keep("encoded", run.weights["transformer.wte.weight"][ids] + positions)
    for n in range(3):
        layer = f"transformer.h.{n}"
        h = run.keep(f"ln_first{n}", run.layer_norm(x, f"{layer}.ln_1", 1e-5, narrow_squares))
        fused = run.keep(f"qkv{n}", run.linear(h, f"{layer}.attn.c_attn", inputs_first=True))
        q, k, v = map(run.heads, np.split(fused, 3, -1))
        h = run.keep(f"att{n}", run.mix(run.attention(q, k, 1 if n == unscaled_layer else 8**-0.5), v))
        h = run.keep(f"att_projected{n}", run.linear(h, f"{layer}.attn.c_proj", inputs_first=True))
        x = run.keep(f"residual{n}", x + h)
        h = run.keep(f"ln_second{n}", run.layer_norm(x, f"{layer}.ln_2", 1e-5, narrow_squares))
        h = run.keep(f"wide{n}", run.linear(h, f"{layer}.mlp.c_fc", inputs_first=True))
        h = run.keep(f"bent{n}", run.gelu(h, tanh))
        x = run.keep(f"block{n}", x + run.linear(h, f"{layer}.mlp.c_proj", inputs_first=True))
    run.keep(
        "output",
        run.linear(run.keep("ln_last", run.layer_norm(x, "transformer.ln_f", 1e-5, narrow_squares)), "lm_head"),
    )


def resnet(run, pixels, epsilon=1e-5, strided_padding=(1, 1)):
    def unit(x, name, stride, padding):
        return run.batch_norm(run.conv(x, f"{name}.convolution", stride, padding), f"{name}.normalization", epsilon)

    x = run.keep("stem", np.maximum(unit(pixels.transpose(0, 2, 3, 1), "resnet.embedder.embedder", 2, (3, 3)), 0))
    x = run.keep("block_in", run.windows(x, 3, 2, (1, 1), -np.inf).max((-2, -1)))
    for n, stride in enumerate((1, 2, 2)):
        layer = f"resnet.encoder.stages.{n}.layers.0"
        padding = strided_padding if stride == 2 else (1, 1)
        h = run.keep(f"branch{n}a", np.maximum(unit(x, f"{layer}.layer.0", stride, padding), 0))
        h = run.keep(f"branch{n}b", unit(h, f"{layer}.layer.1", 1, (1, 1)))
        if stride == 2:
            x = run.keep(f"bypass{n}", unit(x, f"{layer}.shortcut", 2, (0, 0)))
        x = run.keep(f"block{n}", np.maximum(x + h, 0))
    run.keep("output", run.linear(run.keep("averaged", x.mean((1, 2))), "classifier.1"))


# Dumps


def computed(network, weights, inputs, dtype="float32", **fault):
    run = Runtime(weights, dtype)
    network(run, inputs, **fault)
    return run.arrays


def checked_arrays(source, network, inputs, *, dtype="float32", blocks_only=False, wrong_at=None, weights=(), **fault):
    """The runtime's arrays and their loss. With a `fault` or other `weights`, the first to change is `wrong_at`."""
    expected, right_weights = logits(source, inputs), weights_of(source)
    assert error(computed(network, right_weights, inputs)["output"], expected) < EQUAL
    right = computed(network, right_weights, inputs, dtype)
    arrays = computed(network, right_weights | dict(weights), inputs, dtype, **fault)
    if blocks_only:
        arrays = {name: array for name, array in arrays.items() if name.startswith(("block", "output"))}
    changed = (name for name, array in arrays.items() if not np.array_equal(array, right[name]))
    assert next(changed, None) == wrong_at
    loss = error(arrays["output"], expected)
    if dtype != "float32":
        check_loss(dtype, expected, right["output"], arrays["output"] if wrong_at else None)
    elif wrong_at:
        assert min(loss, error(arrays[wrong_at], right[wrong_at])) > 20 * EQUAL
    return arrays, loss


def reversed_sample(arrays):
    """A batch of one without its batch axis, and with the other axes reversed."""
    assert all(len(array) == 1 for array in arrays.values())
    return {name: array[0].T for name, array in arrays.items()}


def save(arrays, path):
    """Writes an .npz, a .safetensors, or a folder of .npy files."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    elif path.endswith(".safetensors"):
        save_file(arrays, path)
    else:
        Path(path).mkdir()
        for name, array in arrays.items():
            np.save(Path(path, f"{name}.npy"), array)
    return path


def dump(source, network, inputs, path, arrange=dict, **options):
    """A case whose target is a dump; `arrange` lays its arrays out, and the options are those of `checked_arrays`."""
    arrays, loss = checked_arrays(source, network, inputs, **options)
    return Case(source, save(arrange(arrays), path), inputs, loss)


# Programs

PROGRAM = """
import math
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

{runtime}

{network}

run = Runtime(np.load(Path(__file__).with_suffix(".npz")), {dtype!r})
{name}(run, np.load(Path(sys.argv[1], "input0.npy")), **{fault!r})
for name, array in run.arrays.items():
    np.save(Path(sys.argv[2], name + ".npy"), array)
"""


def script(text, stem="engine"):
    """The `run:` target of a Python program with this text."""
    path = Path(f"{stem}.py").resolve()
    path.write_text(text)
    return f"run:{shlex.join([sys.executable, str(path)])} {{input}} {{output}}"


def launch(target, inputs):
    """Runs a `run:` target as porter is to. Gives the finished process and the arrays that it wrote."""
    with tempfile.TemporaryDirectory() as given, tempfile.TemporaryDirectory() as written:
        np.save(Path(given, "input0.npy"), inputs)
        words = [{"{input}": given, "{output}": written}.get(word, word) for word in shlex.split(target[4:])]
        done = subprocess.run(words, capture_output=True, text=True, timeout=120)
        return done, {path.stem: np.load(path) for path in Path(written).iterdir()}


def program(source, network, inputs, *, stem="engine", dtype="float32", wrong_at=None, **fault):
    """A case whose target is a program that needs only numpy and ml_dtypes, and writes what `checked_arrays` gives."""
    arrays, loss = checked_arrays(source, network, inputs, dtype=dtype, wrong_at=wrong_at, **fault)
    np.savez(f"{stem}.npz", **weights_of(source))
    code = {"runtime": inspect.getsource(Runtime), "network": inspect.getsource(network)}
    target = script(PROGRAM.format(**code, name=network.__name__, dtype=dtype, fault=fault), stem)
    done, written = launch(target, inputs)
    assert written.keys() == arrays.keys(), done.stderr
    assert error(written["output"], arrays["output"]) < EQUAL
    return Case(source, target, inputs, loss)


def broken_program(source, inputs, complaint, status):
    """A case whose program prints to stderr, writes nothing, and exits with this status."""
    target = script(f"import sys\nprint({complaint!r}, file=sys.stderr)\nsys.exit({status})\n")
    done, written = launch(target, inputs)
    assert (done.returncode, done.stderr.strip(), written) == (status, complaint, {})
    assert complaint not in target
    return Case(source, target, inputs, math.nan)


# ONNX


class Logits(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x).logits


def run_onnx(path, inputs, optimised=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": inputs})[0]


def exported(model, inputs, path):
    """The model in float32, for any batch size, and for any length if it takes tokens."""
    free = {0: "batch", 1: "length"} if inputs.ndim == 2 else {0: "batch"}
    names = {"input_names": ["x"], "output_names": ["logits"], "dynamic_axes": {"x": free}}
    torch.onnx.export(Logits(model).eval(), (torch.as_tensor(inputs),), path, dynamo=False, **names)
    assert error(run_onnx(path, inputs), logits(model, inputs)) < EQUAL
    return path


def halved(model, inputs, path):
    """In float16 by ONNX Runtime's converter, with float32 at both ends."""
    graph = onnx.load(exported(model, inputs, f"float_{path}"))
    onnx.save(convert_float_to_float16(graph, keep_io_types=True), path)
    return path


def dynamically_quantized(model, inputs, path):
    """With unsigned weights, since signed ones overflow in ONNX Runtime on processors without VNNI."""
    quantization.quantize_dynamic(
        exported(model, inputs, f"float_{path}"), path, weight_type=quantization.QuantType.QUInt8
    )
    return path


def onnx_case(source, inputs, precision, right, wrong=None):
    """The case of the last file given. The check holds with ONNX Runtime's optimisations and without them."""
    expected, paths = logits(source, inputs), [right, wrong] if wrong else [right]
    check_loss(precision, expected, *(run_onnx(path, inputs, optimised=False) for path in paths))
    loss = check_loss(precision, expected, *(run_onnx(path, inputs) for path in paths))
    return Case(source, paths[-1], inputs, loss)


# TensorFlow Lite


def photos(count=4, seed=0):
    return np.ascontiguousarray(images(count, 16, seed).transpose(0, 2, 3, 1))


def seeded_keras(*layers):
    """A Sequential model for `photos`, with weights large enough for every part to matter."""
    import keras

    model, random = keras.Sequential([keras.Input((16, 16, 3)), *layers], name="net"), np.random.default_rng(0)
    for layer in model.layers:
        for weight in layer.weights:
            fan_in = math.prod(weight.shape[: -2 if isinstance(layer, keras.layers.DepthwiseConv2D) else -1])
            weight.assign(random.normal(0, 0.2 if weight.ndim == 1 else math.sqrt(2 / fan_in), weight.shape))
    return model


def converted(model, mode, path):
    """A .tflite file in the mode "float16", "dynamic" or "int8". In "int8", its input and output are integers too."""
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if mode == "int8":
        converter.representative_dataset = lambda: ([photo[None]] for photo in photos(256, seed=1))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    Path(path).write_bytes(converter.convert())
    return path


def run_tflite(path, inputs, delegated=True):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolvers = OpResolverType
    resolver = resolvers.AUTO if delegated else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(path, num_threads=1, experimental_op_resolver_type=resolver)
    (entry,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(entry["index"], inputs.shape)
    interpreter.allocate_tensors()
    scale, zero = entry["quantization"]
    if scale:
        inputs = np.clip(np.round(inputs / scale) + zero, -128, 127).astype("i1")
    interpreter.set_tensor(entry["index"], inputs)
    interpreter.invoke()
    scale, zero = result["quantization"]
    return (interpreter.get_tensor(result["index"]).astype("f4") - zero) * (scale or 1)


def tflite_case(source, mode, faulty=None):
    """The case of the converted source, or `faulty` model. The check holds with the default delegate and without it."""
    inputs, paths = photos(), [converted(source, mode, "first.tflite")]
    if faulty is not None:
        paths.append(converted(faulty, mode, "second.tflite"))
    precision, expected = "float16" if mode == "float16" else "quantized", np.asarray(source(inputs))
    check_loss(precision, expected, *(run_tflite(path, inputs, delegated=False) for path in paths))
    loss = check_loss(precision, expected, *(run_tflite(path, inputs) for path in paths))
    return Case(source, paths[-1], inputs, loss)


def with_strays(arrays):
    """Reversed, among arrays that the source has no counterpart for; one has the shape of a block's output."""
    random = np.random.default_rng(0)
    strays = {
        "arena": random.normal(size=(32, 12)).astype("f4"),
        "cache_slots": np.arange(100, 112, dtype="i4"),
        "padded_mask": np.triu(np.full((16, 16), -np.inf, "f4"), 1),
    }
    return strays | reversed_sample(arrays)


def hooked(model, inputs, kinds=None):
    """The outputs of a torch model's modules, under names that say nothing, and its result."""
    arrays, stack = {}, contextlib.ExitStack()

    def keep(name, module, arguments, result):
        first = result[0] if isinstance(result, tuple) else result
        if torch.is_tensor(first):
            arrays[name] = first.float().numpy().copy()

    for name, module in model.named_modules():
        if name and (isinstance(module, kinds) if kinds else not list(module.children())):
            stack.enter_context(module.register_forward_hook(functools.partial(keep, f"at {name}")))
    like, batch = next(model.parameters()), torch.as_tensor(inputs)
    with stack, torch.no_grad():
        result = model(batch.to(like.dtype) if batch.is_floating_point() else batch)
    return arrays | {"output": getattr(result, "logits", result).float().numpy()}


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x)[0]
