"""BERT, GPT-2 and Llama, judged by what their makers' code computed and by transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import porter
from helpers import error, run, same_bits
from language_kit import (
    ARCHITECTURES,
    MADE,
    copied,
    edit_json,
    edit_weights,
    expected,
    loaded,
    ported,
    saved_by_transformers,
)
from porter.jobs.port import folders

LLAMA = "llama-two-shards"
nightly = pytest.mark.nightly


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@torch.no_grad()
def test_berts_pretraining_heads():
    model, (inputs, outputs) = (
        loaded(ported("bert-pretraining"), "AutoModelForPreTraining"),
        expected("bert-pretraining"),
    )
    heads, base = model(**inputs), model.bert(**inputs)
    actual = {
        "sequence_output": base.last_hidden_state,
        "pooled_output": base.pooler_output,
        "masked_lm_log_probs": heads.prediction_logits.log_softmax(-1),
        "next_sentence_log_probs": heads.seq_relationship_logits.log_softmax(-1),
    }
    assert max(error(values, actual[name]) for name, values in outputs.items()) < 2e-5


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "auto"),
    [("bert-classifier", "SequenceClassification"), ("gpt2", "CausalLM"), (LLAMA, "CausalLM")],
)
def test_transformers_alone_gives_the_makers_logits(name, auto):
    model, (inputs, outputs) = loaded(ported(name), f"AutoModelFor{auto}"), expected(name)
    assert error(outputs["logits"], model(**inputs).logits) < 2e-5
    if auto == "CausalLM":
        generated = model.generate(inputs["input_ids"][:1, :8], max_new_tokens=1, do_sample=False)
        assert generated[0, -1] == outputs["logits"][0, 7].argmax()


@pytest.mark.parametrize("name", ["bert-pretraining", "gpt2", LLAMA, pytest.param("bert-classifier", marks=nightly)])
def test_a_streamed_proof_passes(name, monkeypatch):
    monkeypatch.setenv("PORTER_STREAM_MIB", "0")
    report = porter.port(ARCHITECTURES[name], MADE / name, out="out").report
    assert report.passed and not report.unproven
    assert any("one module at a time" in note for note in report.notes)


@nightly
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("to", ["transformers", "its own"])
def test_each_flavour_agrees_with_the_makers_recording(name, to):
    own = {"bert": "google", "gpt2": "openai", "llama": "meta"}[ARCHITECTURES[name]]
    to = own if to == "its own" else to
    assert porter.port(
        ARCHITECTURES[name], MADE / name, to=to, out="out", reference=MADE / name / "expected.npz"
    ).passed


def exact_gelu(folder):
    edit_json(folder / "config.json", hidden_act="gelu")


def unscaled(folder):
    edit_json(folder / "config.json", rope_scaling=None)


def unpermuted(folder):
    def interleave(weights):
        for name, values in weights.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weights[name] = values.view(-1, 2, 8, 64).transpose(1, 2).reshape(values.shape)

    edit_weights(folder, interleave)


MISTAKES = {
    exact_gelu: ("bert-classifier", "activation", "gelu_tanh"),
    unscaled: (LLAMA, "positions", "rope_scaling=llama3"),
    unpermuted: (LLAMA, "weights-permuted", "q_proj"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("limit", ["0", pytest.param("256", marks=nightly)])
def test_the_usual_mistakes_are_caught_and_named(mistake, limit, monkeypatch):
    """The record stays beside the folder, and must not stand in for an edited config."""
    monkeypatch.setenv("PORTER_STREAM_MIB", limit)
    name, kind, words = MISTAKES[mistake]
    mistake(ported(name))
    report = porter.verify(ARCHITECTURES[name], "out", against=MADE / name)
    assert not report.passed
    if mistake is unpermuted and limit != "0":
        kind, words = report.cause.kind, "pair"  # traces see the rotation itself
        assert kind in ("positions", "weights-permuted")
    assert report.cause.kind == kind and words in report.cause.message


@nightly
def test_a_row_that_no_input_looks_up():
    edit_weights(ported(LLAMA), lambda weights: weights["model.embed_tokens.weight"][95].zero_())
    np.save("ids.npy", np.arange(40).reshape(2, 20))
    report = porter.verify("llama", "out", against=MADE / LLAMA, inputs="ids.npy")
    assert not report.passed and "rows 95 of model.embed_tokens.weight" in report.cause.message


SAVED = [
    ("bert", "BertModel", {}),
    ("bert", "BertForMaskedLM", {}),
    ("bert", "BertForPreTraining", {"layer_norm_eps": 1e-5}),
    ("bert", "BertForNextSentencePrediction", {"type_vocab_size": 1}),
    ("bert", "BertForTokenClassification", {"id2label": {0: "O", 1: "B", 2: "I"}}),
    ("bert", "BertForSequenceClassification", {"num_labels": 1, "hidden_act": "relu"}),
    ("bert", "BertForQuestionAnswering", {}),
    ("gpt2", "GPT2LMHeadModel", {"eos_token_id": 5, "bos_token_id": 5}),
    ("llama", "LlamaForCausalLM", {"tie_word_embeddings": True, "num_key_value_heads": 2}),
    ("llama", "LlamaForCausalLM", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
]


@pytest.mark.parametrize("verify", [False, pytest.param(True, marks=nightly)])
@pytest.mark.parametrize(("arch", "class_name", "fields"), SAVED)
def test_there_and_back_is_the_same_model(arch, class_name, fields, verify):
    source = saved_by_transformers(class_name, dtype=torch.bfloat16, **fields)
    assert porter.port(arch, source, out="original", verify=verify)
    assert porter.port(arch, "original", out="back", verify=verify)
    same_bits(porter.open(source), porter.open("back"))
    before, after = (loaded(folder, class_name) for folder in (source, "back"))
    ids = torch.arange(60).view(2, 30)
    assert torch.equal(before(ids)[0], after(ids)[0])
    assert config_of("back")["architectures"] == [class_name] and config_of("back")["dtype"] == "bfloat16"
    assert (before.config.id2label, before.config.eos_token_id) == (after.config.id2label, after.config.eos_token_id)


def test_old_names_buffers_and_a_pooler_that_the_class_lacks():
    source = saved_by_transformers("BertForTokenClassification")
    right = dict(porter.open(source))

    def age(weights):
        for name in [name for name in weights if "LayerNorm" in name]:
            weights[name.replace("weight", "gamma").replace("bias", "beta")] = weights.pop(name)
        weights["bert.embeddings.position_ids"] = torch.arange(300)[None]
        weights |= {"bert.pooler.dense.weight": torch.ones(32, 32), "bert.pooler.dense.bias": torch.ones(32)}

    edit_weights(source, age)
    porter.port("bert", source, to="transformers", out="out", verify=False)
    same_bits(right, porter.open("out"))


def shards_of_llama(count, embedding_axis):
    folder = copied(LLAMA)
    halves = [torch.load(file) for file in sorted(folder.glob("*.pth"))]
    shards = [{"rope.freqs": torch.ones(8)} for _ in range(count)]
    for name, values in halves[0].items():
        axis = 1 if name.endswith(("wo.weight", "w2.weight")) else 0
        whole = torch.cat([half[name] for half in halves], axis) if values.ndim == 2 else values
        pieces = whole.chunk(count, embedding_axis if name.startswith("tok") else axis) if values.ndim == 2 else None
        for rank, shard in enumerate(shards):
            shard[name] = pieces[rank].clone() if pieces else whole
    (folder / "consolidated.01.pth").unlink()
    for rank, shard in enumerate(shards):
        torch.save(shard, folder / f"consolidated.{rank:02d}.pth")
    edit_json(folder / "params.json", vocab_size=-1)
    return folder


@pytest.mark.parametrize(("count", "axis", "named"), [(1, 0, ""), (2, 1, "consolidated.01.pth"), (8, 0, "")])
def test_any_shards_give_the_same_weights(count, axis, named):
    porter.port("llama", shards_of_llama(count, axis) / named, out="other", verify=False)
    same_bits(porter.open(ported(LLAMA)), porter.open("other"))


@pytest.mark.parametrize(("lost", "words"), [("03", "3 of the model's 4 shards"), ("01", "consolidated.01.pth")])
def test_a_lost_shard_is_named(lost, words):
    (shards_of_llama(4, 0) / f"consolidated.{lost}.pth").unlink()
    assert words in run("port", "llama", LLAMA, "--no-verify", status=2).err


def test_shards_of_two_models_are_refused():
    path = copied(LLAMA) / "consolidated.01.pth"
    shard = torch.load(path)
    torch.save(shard | {"norm.weight": shard["norm.weight"] * 2}, path)
    assert "norm.weight differs" in run("port", "llama", LLAMA, "--no-verify", status=2).err


def test_large_outputs_are_sharded(monkeypatch):
    monkeypatch.setattr(folders, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(folders, "RANK_BYTES", 200_000)
    ported(LLAMA)
    assert len(list(Path("out").glob("model-*.safetensors"))) > 2
    loaded("out", "AutoModelForCausalLM")
    porter.port("llama", "out", out="meta", verify=False)
    for name in ("consolidated.00.pth", "consolidated.01.pth"):
        same_bits(porter.open(MADE / LLAMA / name), porter.open(Path("meta", name)))


def test_a_port_leaves_no_earlier_shards(monkeypatch):
    ported(LLAMA)
    Path("out.porter.json").unlink()
    monkeypatch.setattr(folders, "SHARD_BYTES", 100_000)
    assert not (ported(LLAMA, force=True) / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "file", "fields", "words"),
    [
        (LLAMA, "params.json", {"sliding_window": 4}, "sliding_window=4"),
        (LLAMA, "params.json", {"n_kv_heads": 4}, "n_kv_heads=4"),
        (LLAMA, "params.json", {"n_heads": 5}, "n_heads=5"),
        (LLAMA, "params.json", {"multiple_of": 256}, "multiple_of=256"),
        (LLAMA, "params.json", {"vocab_size": 100}, "vocab_size=100"),
        ("gpt2", "hparams.json", {"n_layer": 4}, "n_layer=4"),
        ("gpt2", "hparams.json", {"n_head": "4"}, "whole number"),
        ("bert-classifier", "bert_config.json", {"hidden_act": "swish"}, "hidden_act=swish"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(name, file, fields, words):
    edit_json(copied(name) / file, **fields)
    with pytest.raises(porter.PorterError, match=words):
        porter.port(ARCHITECTURES[name], name, out="out", verify=False)


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"model_type": "mistral"}, "mistral"), ({"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn")],
)
def test_a_relative_of_llama_is_refused(fields, words):
    edit_json(ported(LLAMA) / "config.json", **fields)
    with pytest.raises(porter.PorterError, match=words):
        porter.port("llama", "out", out="meta", verify=False)


def test_what_no_config_states_is_assumed_or_asked_for():
    def assumed(folder, arch, **options):
        report = porter.port(arch, folder, out=f"{arch}-out", verify=False, options=options).report
        return [line.partition("=")[0] for line in report.assumptions]

    edit_json(copied(LLAMA) / "params.json", rope_theta=None)
    assert assumed(LLAMA, "llama") == ["rope_factor", "context"]
    (copied("bert-classifier") / "bert_config.json").unlink()
    with pytest.raises(porter.PorterError, match="--option heads=1"):
        assumed("bert-classifier", "bert")
    assert assumed("bert-classifier", "bert", heads=4) == ["activation"]


def test_tokenizers_go_along():
    source = copied("gpt2")
    (source / "encoder.json").write_text('{"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}')
    (source / "vocab.bpe").write_text("#version: 0.2\na b\n")
    assert porter.port("gpt2", source, verify=False).output == Path("gpt2-transformers")
    (copied("bert-classifier") / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nparis\nParis\n")
    porter.port("bert", "bert-classifier", out="cased", verify=False)
    from transformers import AutoTokenizer

    assert AutoTokenizer.from_pretrained("gpt2-transformers")("aba")["input_ids"] == [2, 0]
    assert AutoTokenizer.from_pretrained("cased")("Paris")["input_ids"] == [2, 6, 3]


@nightly
@pytest.mark.parametrize(
    ("arch", "name", "auto"),
    [
        ("bert", "google-bert/bert-base-uncased", "AutoModelForPreTraining"),
        ("gpt2", "openai-community/gpt2", "AutoModelForCausalLM"),
        ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    ],
)
def test_trained_models_go_there_and_back(arch, name, auto):
    import transformers

    assert porter.port(arch, f"hf://{name}", out="original").passed
    assert porter.port(arch, "original", out="back").passed
    before = getattr(transformers, auto).from_pretrained(name, dtype="float32")
    same_bits(before.state_dict(), loaded("back", auto).state_dict())
