"""Judge right and faulty lossy copies of trained models: python benchmarks/precision.py [minilm] [smollm]

It downloads all-MiniLM-L6-v2 and SmolLM2-135M-Instruct from the hub.
"""

import copy
import logging
import os
import sys
import tempfile
import time
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

import porter
from porter.verdict.text import percent

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The ferry left the harbour an hour late, and nobody on board seemed to mind.",
    "Add the flour slowly while you stir, or the sauce will turn out lumpy.",
]
CALIBRATION = [
    "A storm is expected to reach the coast by Friday evening.",
    "She parked the bicycle beside the library and went in to return her books.",
    "Interest rates fell for the third month in a row, the bank said.",
    "Why do cats sleep so much during the day?",
    "The committee will meet again in March to discuss the new budget.",
    "He scored twice in the second half, but his team still lost the match.",
    "Water boils at a lower temperature high in the mountains.",
    "Please restart the computer after the update has been installed.",
]


def cosine(expected, actual):
    expected, actual = (np.ravel(side).astype(np.float64) for side in (expected, actual))
    return expected @ actual / np.linalg.norm(expected) / np.linalg.norm(actual)


def verdict(report):
    return "proven" if report.passed else f"`{report.cause.kind}`"


def row(title, precision, source, targets, inputs, cosines, fault):
    """`targets` and `cosines` are those of the right copy and of the faulty one."""
    start = time.perf_counter()
    right = porter.compare(source, targets[0], inputs, precision=precision)
    seconds = time.perf_counter() - start
    wrong = porter.compare(source, targets[1], inputs, precision=precision)
    loss = percent(right.loss.error) if right.loss else ""
    cells = [title, verdict(right), loss, f"{cosines[0]:.5f}", fault, f"{cosines[1]:.5f}", verdict(wrong)]
    print(f"| {' | '.join(cells)} | {seconds:.0f} s |", flush=True)
    if os.environ.get("VERBOSE"):
        print(right, wrong, sep="\n")


class Encoder(torch.nn.Module):
    def __init__(self, **changes):
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(MINILM, **changes)

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask).last_hidden_state


def exported(model, inputs, path):
    free = {name: {0: "batch", 1: "length"} for name in inputs}
    names = {"input_names": list(inputs), "output_names": ["hidden"], "dynamic_axes": free}
    torch.onnx.export(model, tuple(map(torch.as_tensor, inputs.values())), path, dynamo=False, **names)
    return path


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def four_bits(path, out):
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=False)
    quantizer.process()
    quantizer.model.save_model_to_file(out)


def minilm():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def encoded(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="np", return_token_type_ids=False))

    def embeddings(hidden):
        return (hidden * inputs["attention_mask"][..., None]).sum(1)

    source, inputs = Encoder().eval(), encoded(TEXTS)
    files = [
        exported(source, inputs, "right.onnx"),
        exported(Encoder(hidden_act="gelu_new").eval(), inputs, "wrong.onnx"),
    ]
    with torch.no_grad():
        expected = source(*map(torch.as_tensor, inputs.values())).numpy()
    # Unsigned weights keep ONNX Runtime's sums from overflowing on processors without VNNI.
    by_channel = {"per_channel": True, "weight_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["MatMul"]}
    converters = {
        "float16": lambda path, out: onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), out),
        "dynamic int8": lambda path, out: quantization.quantize_dynamic(path, out, **by_channel),
        "static int8": lambda path, out: quantization.quantize_static(
            path,
            out,
            Calibration(encoded([text]) for text in CALIBRATION),
            activation_type=quantization.QuantType.QUInt8,
            # porter reports that the inputs of these layers lose most.
            nodes_to_exclude=[f"/bert/encoder/layer.{number}/output/dense/MatMul" for number in range(6)],
            extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
            **by_channel,
        ),
        "4-bit weights": four_bits,
    }
    for title, convert in converters.items():
        targets = [f"lossy-{path}" for path in files]
        for path, out in zip(files, targets, strict=True):
            convert(path, out)
        results = [onnxruntime.InferenceSession(out).run(None, inputs)[0] for out in targets]
        cosines = [min(map(cosine, embeddings(expected), embeddings(hidden))) for hidden in results]
        precision = "float16" if title == "float16" else "quantized"
        row(f"MiniLM, ONNX, {title}", precision, source, targets, inputs, cosines, "tanh GELU")


def with_other_epsilon(model):
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 1e-6
    return model


def with_low_attention_scale(model):
    for layer in model.model.layers:
        layer.self_attn.scaling *= 0.94
    return model


def logits(model, ids):
    with torch.no_grad():
        return model(torch.as_tensor(ids)).logits.float().numpy()


def dump_of_blocks(model, ids, path):
    arrays = {}
    for number, layer in enumerate(model.model.layers):
        layer.register_forward_hook(
            lambda _, __, out, name=f"block{number}": arrays.update({name: out.float().numpy()})
        )
    arrays["output"] = logits(model, ids)
    np.savez(path, **arrays)
    return path


def smollm():
    def loaded(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype, use_cache=False).eval()

    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(" ".join(TEXTS), return_tensors="np")["input_ids"]
    source, narrow = loaded(torch.float32), loaded(torch.bfloat16)
    expected = logits(source, ids)
    targets = [narrow, with_other_epsilon(copy.deepcopy(narrow))]
    cosines = [cosine(expected, logits(model, ids)) for model in targets]
    row("SmolLM2-135M, torch, bfloat16", "bfloat16", source, targets, ids, cosines, "epsilon 1e-6 for 1e-5")
    targets[1] = with_low_attention_scale(copy.deepcopy(narrow))
    cosines[1] = cosine(expected, logits(targets[1], ids))
    dumps = [dump_of_blocks(model, ids, f"{name}.npz") for model, name in zip(targets, ("right", "wrong"), strict=True)]
    row(
        "SmolLM2-135M, a dump of its blocks, bfloat16",
        "bfloat16",
        source,
        dumps,
        ids,
        cosines,
        "attention scale 6% low",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Target | Verdict | Loss | Cosine | Planted fault | Its cosine | Its verdict | Time |\n" + "|---" * 8 + "|")
    for name in sys.argv[1:] or ("minilm", "smollm"):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            {"minilm": minilm, "smollm": smollm}[name]()
