"""SmolLM2-135M-Instruct in llama.cpp: right files are proven, and faults under four-bit rounding are named."""

import shutil
import subprocess

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import porter
from gguf_kit import edit, exchanged, quantize, unpermuted

pytestmark = [pytest.mark.nightly, pytest.mark.usefixtures("llama_cpp")]

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = f"hf://{REPOSITORY}"
FAULTS = {
    "epsilon": ({"keys": {"llama.attention.layer_norm_rms_epsilon": 1e-6}}, "norm-epsilon", "is 1e-06"),
    "base too large": ({"keys": {"llama.rope.freq_base": 130000.0}}, "positions", "rope.freq_base is 130000"),
    "base too small": ({"keys": {"llama.rope.freq_base": 10000.0}}, "positions", "rope.freq_base is 10000"),
    "unpermuted": (
        {"tensors": {"blk.17.attn_q.weight": unpermuted(9), "blk.17.attn_k.weight": unpermuted(3)}},
        "weights-permuted",
        "blk.17.attn_q.weight",
    ),
    "rows": ({"tensors": {"token_embd.weight": exchanged(40000, 40001)}}, "weights-differ", "rows 40000, 40001"),
    "pre-tokenizer": ({"keys": {"tokenizer.ggml.pre": "llama-bpe"}}, "tokenizer", "tokenizer.ggml.pre"),
    "unmarked": (
        {"keys": {"tokenizer.ggml.token_type": lambda kinds: [int(gguf.TokenType.NORMAL)] * len(kinds)}},
        "tokenizer",
        "<|",
    ),
    "template": (
        {"keys": {"tokenizer.chat_template": lambda template: template.replace("assistant\n", "assistant")}},
        "tokenizer",
        "template",
    ),
}


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    porter.port("auto", SOURCE, to="gguf", out=folder / "f16.gguf", dtype="f16", verify=False)
    return quantize(folder / "f16.gguf", "Q4_K_M", folder / "q4.gguf")


@pytest.mark.parametrize("dtype", ["f16", "q8_0"])
def test_the_written_file_is_proven(dtype):
    assert porter.port("auto", SOURCE, to="gguf", out="model.gguf", dtype=dtype).report.passed


def test_the_quantized_file_is_proven_and_answers_a_prompt(four_bits):
    assert porter.verify("auto", four_bits, against=SOURCE).passed
    question = ["-p", "What is the capital of France?", "-n", "24", "--temp", "0", "--single-turn", "--simple-io"]
    answer = subprocess.run(["llama-cli", "-m", four_bits, *question], capture_output=True, text=True, check=True)
    assert "Paris" in answer.stdout


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(four_bits, fault):
    changes, kind, words = FAULTS[fault]
    report = porter.verify("auto", edit(four_bits, **changes), against=SOURCE)
    assert (report.passed, report.cause.kind) == (False, kind), report.cause.message
    assert words in report.cause.message


def test_an_attention_scale_that_is_six_percent_low_is_named(four_bits):
    """A Llama's file has no key for the scale, so the fault is in its queries."""
    queries = {f"blk.{number}.attn_q.weight": lambda rows: rows * 0.94 for number in range(30)}
    scaled = edit(four_bits.with_name("f16.gguf"), "scaled.gguf", tensors=queries)
    report = porter.verify("auto", quantize(scaled, "Q4_K_M"), against=SOURCE)
    assert not report.passed and "attn_q.weight is 0.94 times the source's" in report.cause.message


def test_a_checkpoint_that_differs_by_one_percent_is_named(four_bits):
    shutil.copytree(snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"]), "tuned")
    torch.manual_seed(0)
    tensors = load_file("tuned/model.safetensors")
    for values in (values for values in tensors.values() if values.ndim > 1):
        values += 0.01 * values.std() * torch.randn_like(values)
    save_file(tensors, "tuned/model.safetensors", {"format": "pt"})
    report = porter.verify("auto", four_bits, against="tuned")
    assert (report.passed, report.cause.kind) == (False, "weights-differ")
