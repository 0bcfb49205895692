"""`porter verify` on GGUF files with planted faults, in llama.cpp's own types."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

import porter
from gguf_kit import TEXT, edit, exchanged, gap, quantize, save_decoder, unpermuted
from helpers import run

pytestmark = pytest.mark.usefixtures("in_process", "llama_cpp")
nightly = partial(pytest.param, marks=pytest.mark.nightly)

#: The larger blocks of llama.cpp need rows of 256 values.
WIDE = {"hidden_size": 256, "intermediate_size": 256}
TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K",
         "IQ4_NL", "IQ4_XS", "IQ3_S", "TQ1_0", "TQ2_0", "Q1_0"]  # fmt: skip
WITH_IMPORTANCES = ["Q4_0", "Q4_K_M", "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]


def written(model_type="llama", **changes):
    save_decoder(model_type, **changes)
    porter.port("auto", "source", to="gguf", out="whole.gguf", verify=False)
    return "whole.gguf"


@pytest.fixture(scope="module")
def _four_bit_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four_bits")
    save_decoder("llama", folder / "source", **WIDE)
    porter.port("llama", folder / "source", to="gguf", out=folder / "whole.gguf", verify=False)
    quantize(folder / "whole.gguf", "Q4_K_M", folder / "q4.gguf")
    return folder


@pytest.fixture
def four_bits(_four_bit_folder):
    shutil.copytree(_four_bit_folder, ".", dirs_exist_ok=True)
    return "q4.gguf"


def verified(path, **arguments):
    return porter.verify("auto", path, against="source", **arguments)


def assert_cause(report, kind, words):
    assert not report.passed and not report.is_inconclusive
    assert report.cause.kind == kind and words in report.cause.message, report.cause


def test_rounding_to_four_bits_is_a_loss_and_no_fault(four_bits):
    said = run("verify", "auto", four_bits, "--against", "source").out
    assert said.startswith("Proven up to quantization") and "exactly the source's, rounded" in said


@pytest.mark.nightly
@pytest.mark.parametrize("kind", TYPES)
def test_each_type_of_llama_cpp_is_proven(four_bits, kind):
    assert verified(quantize("whole.gguf", kind)).passed


@pytest.mark.nightly
@pytest.mark.parametrize("kind", WITH_IMPORTANCES)
def test_a_file_quantized_with_an_importance_matrix_is_proven(four_bits, kind):
    Path("text").write_text(TEXT * 8)
    measuring = ["llama-imatrix", "-m", "whole.gguf", "-f", "text", "-c", "128", "-o", "importances.gguf"]
    subprocess.run(measuring, check=True, capture_output=True)
    assert verified(quantize("whole.gguf", kind, "model.gguf", "--imatrix", "importances.gguf")).passed


def test_a_split_file_is_proven_from_any_part(four_bits):
    splitting = ["llama-gguf-split", "--split-max-tensors", "12", four_bits, "split"]
    subprocess.run(splitting, check=True, capture_output=True)
    assert verified("split-00002-of-00002.gguf").passed


def retyped(kinds):
    return [int(gguf.TokenType.NORMAL)] * len(kinds)


FAULTS = {
    "epsilon": ({"keys": {"llama.attention.layer_norm_rms_epsilon": 1e-6}}, "norm-epsilon", "is 1e-06"),
    "base": ({"keys": {"llama.rope.freq_base": 13000.0}}, "positions", "rope.freq_base is 13000"),
    "missing key": ({"keys": {"llama.attention.head_count_kv": None}}, "does-not-run", "lacks llama.attention.head"),
    "unpermuted": ({"tensors": {"blk.1.attn_k.weight": unpermuted(2)}}, "weights-permuted", "other form of RoPE"),
    "unread rows": ({"tensors": {"token_embd.weight": exchanged(200, 201)}}, "weights-differ", "200, 201"),
    "missing head": ({"tensors": {"output.weight": None}}, "weights-differ", "lacks output.weight"),
    "pre-tokenizer": ({"keys": {"tokenizer.ggml.pre": "smollm"}}, "tokenizer", "tokenizer.ggml.pre"),
    "unmarked": ({"keys": {"tokenizer.ggml.token_type": retyped}}, "tokenizer", "<|"),
    "end token": ({"keys": {"tokenizer.ggml.eos_token_id": 40}}, "tokenizer", "40"),
    "template": ({"keys": {"tokenizer.chat_template": lambda old: old.replace("|>\n", "|>")}}, "tokenizer", "template"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_under_four_bit_rounding_is_named(four_bits, fault):
    changes, kind, words = FAULTS[fault]
    assert_cause(verified(edit(four_bits, **changes)), kind, words)


def test_an_attention_scale_that_is_six_percent_low_is_named(four_bits):
    scaled = edit("whole.gguf", "scaled.gguf", tensors={"blk.1.attn_q.weight": lambda rows: rows * 0.94})
    assert_cause(verified(quantize(scaled, "Q4_K_M")), "weights-differ", "blk.1.attn_q.weight is 0.94 times")


def test_keys_that_change_nothing_are_no_fault(four_bits):
    """llama.cpp reads no scale for a Llama, and its own template is ChatML, as the source's is."""
    keys = {"llama.vocab_size": None, "llama.attention.scale": 0.5, "tokenizer.chat_template": None}
    assert gap(edit("whole.gguf", keys=keys)) < 1e-4
    assert verified(edit(four_bits, keys=keys)).passed


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0", nightly("Q4_0"), nightly("F16")])
def test_a_file_of_a_slightly_different_checkpoint_does_not_pass(four_bits, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained("source")
    for values in (values.data for values in model.parameters() if values.ndim > 1):
        values += 0.01 * values.std() * torch.randn_like(values)
    model.save_pretrained("source")
    assert not verified(quantize("whole.gguf", kind)).passed


def test_a_wrong_window_that_no_input_reaches_is_named():
    path = written("gemma3_text", sliding_window=8192, max_position_embeddings=131072)
    report = verified(edit(path, keys={"gemma3.attention.sliding_window": 16384}))
    assert_cause(report, "attention", "sliding_window is 16384")


@pytest.mark.nightly
def test_the_rounding_of_far_rotary_angles_is_no_fault_but_a_base_that_is_slightly_off_is():
    """Large queries and keys make the attention sharp, so that it shows the last bits of the angles."""
    save_decoder("llama", head_dim=128, max_position_embeddings=2048)
    model = transformers.AutoModelForCausalLM.from_pretrained("source")
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 8
    model.save_pretrained("source")
    np.save("ids.npy", np.random.default_rng(0).integers(352, size=(1, 2000)))
    assert porter.port("auto", "source", to="gguf", out="whole.gguf", inputs="ids.npy").passed
    report = verified(edit("whole.gguf", keys={"llama.rope.freq_base": 10010.0}), inputs="ids.npy")
    assert_cause(report, "positions", "freq_base is 10010")


def test_a_wrong_key_that_the_table_of_gelu_hides_is_named():
    path = edit(written("gemma2"), keys={"gemma2.final_logit_softcapping": 25.0})
    assert gap(path) < 3e-3
    assert_cause(verified(path), "operation", "final_logit_softcapping is 25")


def test_a_norm_of_gemma_without_its_one_is_named():
    path = edit(written("gemma2"), tensors={"blk.1.post_ffw_norm.weight": lambda gains: gains - 1})
    assert_cause(verified(path), "norm-form", "blk.1.post_ffw_norm.weight")


def test_experts_in_another_order_are_named():
    path = edit(written("mixtral"), tensors={"blk.0.ffn_up_exps.weight": exchanged(1, 3)})
    assert_cause(verified(path), "weights-swapped", "experts in another order")


def test_llama_cpp_is_the_cause_where_it_always_renormalises_the_experts():
    path = written("qwen3_moe", norm_topk_prob=False)
    assert gap(path) > 1e-2
    assert_cause(verified(path), "operation", "whatever the file says")


def test_a_source_without_a_tokenizer_proves_nothing_until_that_is_left_out(four_bits):
    for path in Path("source").glob("tokenizer*"):
        path.unlink()
    assert verified(four_bits).is_inconclusive
    assert verified(four_bits, options={"leave": "tokenizer"}).passed


def granite():
    """porter has no plugin for Granite, which has Llama's tensors and four multipliers."""
    save_decoder("granite", residual_multiplier=0.5, attention_multiplier=0.3, logits_scaling=2.0)
    shutil.copytree("source", "as_llama")
    transformers.LlamaForCausalLM.from_pretrained("source").save_pretrained("as_llama")
    config = transformers.AutoConfig.from_pretrained("source")
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    names += ("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "bos_token_id", "eos_token_id")
    transformers.LlamaConfig(**{name: getattr(config, name) for name in names}).save_pretrained("as_llama")
    porter.port("llama", "as_llama", to="gguf", out="llama.gguf", verify=False)
    own = {key: field.contents() for key, field in gguf.GGUFReader("llama.gguf").fields.items() if key[:6] == "llama."}
    keys = dict.fromkeys(own) | {key.replace("llama", "granite"): value for key, value in own.items()}
    keys |= {"granite.residual_scale": 0.5, "granite.attention.scale": 0.3, "granite.logit_scale": 2.0}
    path = edit("llama.gguf", "granite.gguf", keys=keys, architecture="granite")
    assert gap(path) < 1e-4
    return path


def test_without_a_plugin_the_logits_of_a_float_file_and_the_tokens_are_judged():
    path = granite()
    report = verified(path)
    assert report.passed and any("key map" in note or "plugin" in note for note in report.notes)
    assert not verified(edit(path, keys={"granite.residual_scale": 0.51})).passed
    assert_cause(verified(edit(path, keys={"tokenizer.ggml.add_bos_token": True})), "tokenizer", "")
    assert verified(quantize(path, "Q4_0")).is_inconclusive


def test_a_damaged_file_gets_a_short_error(four_bits):
    Path("cut.gguf").write_bytes(Path(four_bits).read_bytes()[:-5000])
    with pytest.raises(porter.PorterError, match="cut.gguf"):
        verified("cut.gguf")


@pytest.mark.parametrize("length", [5, *(nightly(length) for length in (1, 2, 3, 6, 7))])
def test_any_number_of_ids_is_judged_with_an_odd_vocabulary(length):
    np.save("ids.npy", np.arange(length)[None] + 9)
    assert verified(written(vocab_size=355), inputs="ids.npy").passed
