"""A port is of the whole model that a folder or a file holds, or it stops and says what to type."""

import ast
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import porter
from helpers import error, run
from language_kit import copied, edit_json
from porter.catalogue.files import to_numpy
from porter.declare.listing import Listing
from porter.jobs.port import adapter
from porter.support.modules import execute
from porter_llama import frequencies

pytestmark = pytest.mark.usefixtures("in_process")
IDS = torch.tensor(np.random.default_rng(1).integers(3, 50, (2, 24)))
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}


def shaken(model):
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        torch.nn.init.normal_(tensor, float(tensor.ndim == 1 and name.endswith("weight")), 0.2)
    return model.eval()


def llama(**changes):
    return shaken(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | changes)))


def gpt2():
    sizes = {"vocab_size": 50, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 4}
    return shaken(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)))


def bert(kind="BertModel", **changes):
    return shaken(getattr(transformers, kind)(transformers.BertConfig(**SIZES | changes)))


def with_adapter(model, **options):
    """Saved by PEFT beside its base model."""
    import peft

    model.save_pretrained("tuned")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options))
    for tensor in tuned.parameters():
        if tensor.requires_grad:
            torch.nn.init.normal_(tensor, std=0.2)
    tuned.save_pretrained("tuned")
    return tuned.eval()


@torch.no_grad()
def gap(model):
    (loader,) = Path().glob("out*.py")
    return error(model(IDS).logits, execute(loader).load()(IDS).logits)


def pasted(*arguments):
    """Run a command that is refused, and then the one that its error ends with."""
    refusal = run(*arguments, status=2).err
    program, *words = shlex.split(re.findall(r"porter (?:port|inspect|translate) [^`]*$", refusal.strip())[-1])
    assert program == "porter"
    return refusal, run(*words)


ADAPTERS = {
    "llama": (llama, {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
    "gpt2": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "alpha_pattern": {"c_attn": 3}}),
    "bert": (lambda: bert("BertForSequenceClassification"), {"task_type": "SEQ_CLS", "bias": "all"}),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_adapter_computes_what_peft_does(name):
    build, options = ADAPTERS[name]
    tuned = with_adapter(build(), **options)
    result = porter.port(name, "tuned", to="transformers", out="out")
    assert result.passed and "adapter beside the base weights" in result.report.oracle
    assert gap(tuned) < 1e-5


@pytest.mark.parametrize("streamed", [False, True])
def test_a_merge_into_16_bits_is_proven_and_a_wrong_one_is_not(streamed, monkeypatch):
    monkeypatch.setenv("PORTER_STREAM_MIB", "0" if streamed else "")
    with_adapter(llama().bfloat16(), target_modules=["q_proj", "v_proj"])
    assert porter.port("llama", "tuned", out="out").passed
    merged = adapter._merged
    monkeypatch.setattr(
        adapter, "_merged", lambda base, name, update, turned: merged(base, name, update._replace(scale=1), turned)
    )
    assert porter.port("llama", "tuned", out="wrong").passed is False


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "lora_magnitude"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["embed_tokens"]}, "embedding"),
    ],
)
def test_other_adapters_are_refused(options, words):
    with_adapter(llama(), **{"target_modules": ["v_proj"]} | options)
    with pytest.raises(porter.PorterError, match=words):
        porter.port("llama", "tuned", out="out", verify=False)


def test_each_file_that_adds_to_the_model_stops_the_port_until_it_is_left():
    model = bert()
    model.save_pretrained("my model")
    torch.save(model.state_dict(), "my model/best.pt")
    torch.save({"lr": 0.1}, "my model/args.bin")
    Path("my model/README.md").write_text("Harmless.")
    assert porter.port("bert", "my model", out="plain", verify=False).output
    Path("my model/modules.json").write_text("[]")
    Path("my model/vocab.txt.crdownload").touch()
    torch.save(torch.nn.Linear(32, 1).state_dict(), "my model/sparse_linear.pt")
    refusal, done = pasted("port", "bert", "my model", "-o", "out", "--no-verify")
    assert "leave=modules.json,sparse_linear.pt,vocab.txt.crdownload" in refusal and "Left behind" in done.out


def test_one_shard_and_a_pointer_for_a_vocabulary_are_refused():
    bert().save_pretrained("made", max_shard_size="40KB")
    with pytest.raises(porter.PorterError, match="is one shard"):
        porter.port("bert", min(Path("made").glob("model-*")), verify=False)
    Path("made/vocab.txt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(porter.PorterError, match="git-LFS pointer"):
        porter.port("bert", "made", verify=False)


def test_with_no_config_porter_asks_and_reads_the_stored_frequencies():
    model = llama(rope_theta=1e6)
    stored = {"model.layers.0.self_attn.rotary_emb.inv_freq": model.model.rotary_emb.inv_freq}
    torch.save(model.state_dict(), "bare.pt")
    torch.save(model.state_dict() | stored, "it's old.pt")
    for command in (
        ["port", "llama", "bare.pt"],
        ["verify", "llama", "bare.pt", "--against", "bare.pt"],
        ["record", "llama", "bare.pt", "-o", "r.npz"],
    ):
        assert "--option heads=1 --option epsilon=1e-06 --option rope_theta=10000" in run(*command, status=2).err
    refusal, _ = pasted("port", "llama", "it's old.pt", "--to", "transformers", "-o", "out", "--no-verify")
    assert "heads" not in refusal and "rope_theta" not in refusal and gap(model) < 1e-5


@settings(max_examples=30)
@given(
    st.sampled_from([1e4, 5e4, 1e5, 5e5, 1e6, 5e6]),
    st.sampled_from([16, 64, 128]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_the_base_is_read_from_frequencies_of_any_dtype(base, width, dtype):
    values = to_numpy((1 / base ** (torch.arange(0, width, 2) / width)).to(dtype))
    listing = Listing({"rope.freqs": values.shape}, read=lambda _: values)
    assert frequencies.traits(listing, {"queries": 3 * width}) == {"heads": 3, "rope_theta": base}


def test_a_second_checkpoint_of_a_run_has_the_runs_config():
    model = llama()
    model.save_pretrained("run")
    torch.save(model.state_dict(), "run/best.pt")
    assert porter.port("llama", "run/best.pt", to="transformers", out="out").passed and gap(model) < 1e-5
    torch.save(llama(hidden_size=64).state_dict(), "run/other.pt")
    with pytest.raises(porter.PorterError, match="heads"):
        porter.port("llama", "run/other.pt", out="other")


def test_the_optimisers_slots_tell_a_tagger_from_a_classifier():
    source = copied("bert-classifier")
    weights = dict(porter.open(source))
    for file in source.glob("model.ckpt-*"):
        file.unlink()

    def ported_without(slots):
        porter.save({name: weights[name] for name in weights if not re.search(slots, name)}, source / "model.ckpt")
        return porter.port("bert", source, out="out", verify=False, force=True).to_json()["settings"]["classifies"]

    assert ported_without("nothing") == "sequences"
    assert ported_without("pooler.*adam") == "tokens"
    with pytest.raises(porter.PorterError, match="--option classifies=sequences"):
        ported_without("adam")


def test_token_ids_and_dropout_arrive_and_a_missing_tokenizer_is_named():
    source = copied("gpt2")
    (source / "encoder.json").write_text('{"<|endoftext|>": 0, "a": 1}')
    notes = porter.port("gpt2", source, out="half", verify=False).report.notes
    assert transformers.AutoConfig.from_pretrained("half").eos_token_id == 0 and any(
        "no tokenizer" in note for note in notes
    )
    (source / "vocab.bpe").write_text("#version: 0.2\n")
    assert not any("tokenizer" in note for note in porter.port("gpt2", source, out="whole", verify=False).report.notes)

    bert(hidden_dropout_prob=0.3).save_pretrained("made")
    transformers.BertTokenizer(vocab={"[UNK]": 0, "[PAD]": 1}).save_pretrained("made")
    notes = " ".join(porter.port("bert", "made", out="google", verify=False).report.notes)
    assert "no tokenizer" in notes and "tokenizer.json" in notes
    Path("google.porter.json").unlink()
    Path("google/vocab.txt").write_text("[UNK]\n[PAD]\n", encoding="utf-8-sig", newline="\r\n")
    porter.port("bert", "google", out="back", verify=False)
    config = transformers.AutoConfig.from_pretrained("back")
    assert (config.hidden_dropout_prob, config.pad_token_id) == (0.3, 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"ffn_dim_multiplier": 1e308}, "at most"),
        ({"n_heads": 10**400}, "at most"),
        ({"n_heads": 3}, "fits its"),
        ({"rope_theta": "5e5"}, "in quotes"),
    ],
)
def test_absurd_fields_are_refused_by_name(fields, words):
    edit_json(copied("llama-two-shards") / "params.json", **fields)
    with pytest.raises(porter.PorterError, match=f"{next(iter(fields))}.*params.json.*{words}"):
        porter.port("llama", "llama-two-shards", verify=False)


def test_options_are_whole_numbers_and_say_what_they_overrule():
    options = {"context": "8e3", "epsilon": 0.001}
    result = porter.port("llama", copied("llama-two-shards"), out="out", options=options, verify=False)
    assert repr(json.loads(Path("out/config.json").read_text())["max_position_embeddings"]) == "8000"
    assert any("epsilon=0.001 overrules" in note for note in result.report.notes)


@pytest.mark.parametrize("command", [["port", "llama"], ["port", "auto"], ["convert"]])
def test_a_suggested_command_survives_a_path_with_spaces_and_quotes(command):
    porter.save({"w": np.ones(3, "f4")}, "it's my $model.npz")
    rest = ["out.npz", "--strip-prefix", "x"] if command == ["convert"] else []
    if command == ["port", "auto"]:
        Path("it's my $model.npz").unlink()
        import keras

        keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save("it's my $model.keras")
    pasted(*command, next(Path().glob("it's*")), *rest)


def test_every_suggested_command_quotes_its_paths():
    """A name of an architecture or of a zoo entry has no character that a shell reads."""
    unquoted = []
    for file in Path(porter.__file__).parent.rglob("*.py"):
        for text in (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.JoinedStr)):
            for command in re.findall(
                r"(?:: |  )porter (?:port|inspect|translate|verify|convert|compare|zoo) .*", ast.unparse(text)
            ):
                unquoted += [
                    (file.name, word) for word in re.findall(r"\{(.*?)\}", command) if not word.endswith("name")
                ]
    assert unquoted == []


def test_load_into_merges_an_adapter_too():
    tuned, model = with_adapter(llama(), target_modules=["v_proj"]), llama()
    porter.load_into(model, "tuned")
    with torch.no_grad():
        assert error(tuned(IDS).logits, model(IDS).logits) < 1e-5


def test_a_config_with_an_absurd_size_is_refused_before_it_is_allocated():
    llama().save_pretrained("made")
    edit_json("made/config.json", vocab_size=10**10)
    with pytest.raises(porter.PorterError, match="values are stored"):
        porter.compare("made", llama(), IDS)


def test_a_lambda_before_a_backbone_is_asked_for_unless_only_the_weights_are_wanted():
    import keras

    base = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None, pooling="avg")
    for layer in base.layers:
        layer.momentum = 0.0
    base(np.random.default_rng(0).uniform(0, 1, (16, 32, 32, 3)), training=True)
    keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Lambda(lambda x: x / 255, name="scale"), base]).save(
        "m.keras"
    )
    with pytest.raises(porter.PorterError, match=r"--layer scale=mine\.py:scale"):
        porter.port("mobilenet", "m.keras", out="out.pt")
    with pytest.raises(porter.PorterError, match="--option weights_only=true"):
        porter.port("mobilenet", "m.keras", out="out.safetensors")
    assert porter.port(
        "mobilenet", "m.keras", out="out.safetensors", options={"weights_only": True}, only_given_inputs=True
    ).passed
