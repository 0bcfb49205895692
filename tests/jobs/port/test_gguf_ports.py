"""Ports of each family to a GGUF file and back, judged by llama.cpp and transformers themselves."""

import json
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers

import porter
from gguf_kit import (
    FAMILIES,
    TEMPLATE,
    TEXT,
    byte_level,
    gap,
    in_llama_cpp,
    logits_in_transformers,
    quantize,
    save_decoder,
    sentence_pieces,
)
from helpers import error, files_here, run

pytestmark = pytest.mark.usefixtures("in_process", "llama_cpp")
nightly = partial(pytest.param, marks=pytest.mark.nightly)

LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + step / 20 for step in range(8)],
    "long_factor": [1.0 + step for step in range(8)],
    "original_max_position_embeddings": 64,
}
SCALED = [
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("qwen2", {"rope_parameters": YARN}),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
    ("gemma3_text", {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 500.0}}}),
    nightly("llama", {"rope_parameters": LINEAR}),
    nightly("llama", {"rope_parameters": LONGROPE}),
    nightly("llama", {"rope_parameters": YARN | {"attention_factor": 1.3}}),
    nightly("mistral", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "head_dim": 32}),
    nightly("mixtral", {"rope_parameters": LINEAR}),
    nightly("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    nightly("qwen3_moe", {"rope_parameters": YARN}),
    nightly("phi3", {"partial_rotary_factor": 0.5}),
    nightly("gemma2", {"final_logit_softcapping": None, "attn_logit_softcapping": 2.0}),
    nightly("gemma3_text", {"tie_word_embeddings": False, "query_pre_attn_scalar": 20}),
]
UNSCALED = [("mixtral", {}), ("gemma2", {}), *(nightly(name, {}) for name in FAMILIES)]


def tolerance(model_type):
    """llama.cpp looks its GELU up in a float16 table."""
    return 3e-3 if model_type.startswith("gemma") else 1e-4


@pytest.mark.parametrize(("model_type", "changes"), [*SCALED, *UNSCALED])
def test_a_decoder_goes_to_llama_cpp_and_back(model_type, changes):
    save_decoder(model_type, **changes)
    assert porter.port("auto", "source", to="gguf", out="model.gguf").report.passed
    assert gap("model.gguf") < tolerance(model_type)
    assert porter.port("auto", "model.gguf", to="transformers", out="back").report.passed
    assert gap("model.gguf", "back") < tolerance(model_type)
    there, back = (transformers.AutoTokenizer.from_pretrained(folder) for folder in ("source", "back"))
    assert back(TEXT + "<|im_end|>").input_ids == there(TEXT + "<|im_end|>").input_ids
    assert back.chat_template == TEMPLATE


@pytest.mark.parametrize("model_type", ["qwen3_moe", *(nightly(name) for name in FAMILIES if name != "qwen3_moe")])
def test_a_streamed_proof_passes_too(model_type, monkeypatch):
    monkeypatch.setenv("PORTER_STREAM_MIB", "0")
    save_decoder(model_type, dtype=torch.bfloat16)
    assert porter.port("auto", "source", to="gguf", out="model.gguf").report.passed
    assert gguf.GGUFReader("model.gguf").fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_BF16


@pytest.mark.parametrize("dtype", ["f16", "q8_0", nightly("bf16")])
def test_the_matrices_are_rounded_as_llama_cpp_rounds_them(dtype):
    save_decoder("qwen2")
    report = porter.port("qwen2", "source", to="gguf", out="ours.gguf", dtype=dtype).report
    assert report.passed and 1e-5 < report.loss.error < 0.1
    porter.port("qwen2", "source", to="gguf", out="whole.gguf", verify=False)
    ours, theirs = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
        for path in ("ours.gguf", quantize("whole.gguf", dtype))
    )
    assert ours == theirs


def test_a_quantized_file_goes_back_dequantized():
    save_decoder("qwen3", hidden_size=256, intermediate_size=256)
    porter.port("qwen3", "source", to="gguf", out="whole.gguf", verify=False)
    assert porter.port("auto", quantize("whole.gguf", "Q4_K_M"), to="transformers", out="back").report.passed
    assert gap(quantize("model.gguf", "F32", "expanded.gguf", "--allow-requantize"), "back") < 1e-4


def test_sentencepiece_goes_there_and_back():
    save_decoder("llama", tokenizer=sentence_pieces)
    assert porter.port("llama", "source", to="gguf", out="model.gguf").report.passed
    ids = sentencepiece.SentencePieceProcessor("source/tokenizer.model").encode(TEXT, add_bos=True)
    assert in_llama_cpp("model.gguf")[0] == ids
    assert porter.port("llama", "model.gguf", to="transformers", out="back").report.passed
    assert transformers.AutoTokenizer.from_pretrained("back")(TEXT).input_ids == ids
    assert error(logits_in_transformers("source", ids), logits_in_transformers("back", ids)) == 0


@pytest.mark.parametrize("splits_digits", [False, True])
def test_the_pre_tokenizer_is_found_by_trying(splits_digits):
    save_decoder("llama", tokenizer=partial(byte_level, splits_digits=splits_digits))
    porter.port("llama", "source", to="gguf", out="model.gguf", verify=False)
    assert in_llama_cpp("model.gguf")[0] == transformers.AutoTokenizer.from_pretrained("source")(TEXT).input_ids


def test_a_pre_tokenizer_that_llama_cpp_lacks_is_refused():
    save_decoder("llama")
    described = json.loads(Path("source/tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"Regex": "[aeiou]"}, "behavior": "Isolated", "invert": False}
    described["pre_tokenizer"]["pretokenizers"].insert(0, split)
    Path("source/tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(porter.PorterError, match="pre-tokenizer"):
        porter.port("llama", "source", to="gguf", out="model.gguf")
    assert files_here() == ["source"]


def test_a_window_that_llama_cpp_ignores_fails_until_the_context_ends_before_it():
    save_decoder("mistral", sliding_window=4096, max_position_embeddings=8192)
    report = porter.port("mistral", "source", to="gguf", out="model.gguf").report
    assert not report.passed and "window=4096" in report.cause.message
    assert "--option context=4096" in report.cause.message
    assert not Path("model.gguf").exists()
    assert porter.port("mistral", "source", to="gguf", out="model.gguf", options={"context": 4096}).report.passed


def test_a_value_that_float16_cannot_hold_is_refused():
    save_decoder("llama")
    model = transformers.AutoModelForCausalLM.from_pretrained("source")
    model.lm_head.weight.data[3, 5] = 1e5
    model.save_pretrained("source")
    with pytest.raises(porter.PorterError, match="output.weight has values above.*bf16"):
        porter.port("llama", "source", to="gguf", out="model.gguf", dtype="f16", verify=False)
    assert files_here() == ["source"]


def test_without_llama_cpp_a_proof_says_how_to_get_it_and_the_file_can_still_be_written(monkeypatch):
    save_decoder("llama")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert "conda-forge" in run("port", "auto", "source", "--to", "gguf", "-o", "model.gguf", status=2).err
        assert files_here() == ["source"]
        run("port", "auto", "source", "--to", "gguf", "-o", "model.gguf", "--no-verify", without=["torch"])
    assert gap("model.gguf") < 1e-4


def test_a_disk_that_cannot_hold_the_copy_stops_the_port_before_it_writes(monkeypatch):
    save_decoder("llama")
    monkeypatch.setattr("porter.frameworks.llama_cpp.copies._SPARE_BYTES", np.iinfo(np.int64).max // 2)
    with pytest.raises(porter.PorterError, match="TMPDIR"):
        porter.port("llama", "source", to="gguf", out="model.gguf")
    assert files_here() == ["source"]
