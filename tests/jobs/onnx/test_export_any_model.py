"""`onnx export`. Each file is judged by running it in onnxruntime, beside the library's own model."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import porter
from helpers import error, files_here, is_older, run
from porter.frameworks.torch import export as exporter
from text_kit import LINES, padded, saved, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGE = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SEQUENCES = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))


def outputs_of(feeds, path="out.onnx"):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {given.name: np.asarray(feeds[given.name]) for given in session.get_inputs()})
    return dict(zip([output.name for output in session.get_outputs()], values, strict=True))


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.conv, self.linear = step, nn.Conv2d(3, 4, 3, padding=1), nn.Linear(4, 3)
        self.lstm = nn.LSTM(4, 4, batch_first=True) if step is recurrent else None
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def plain(net, x):
    return F.interpolate(net.conv(x)[:, :, ::2], scale_factor=2)


def recurrent(net, x):
    return net.linear(net.lstm(x)[0])


def counts_pixels(net, x):
    return net.conv(x).sum((2, 3)) / int(x.shape[2] * x.shape[3])


def differs_when_tall(net, x):
    return net.conv(x) * (2 if x.shape[2] > 300 else 1)


def differs_when_huge(net, x):
    return net.conv(x) * (2 if x.shape[2] > 50_000 else 1)


def leaves_torch_when_huge(net, x):
    return net.conv(torch.from_numpy(2 * x.numpy()) if x.shape[2] > 50_000 else x)


def differs_for_one_sample(net, x):
    return net.conv(x) * (2 if x.shape[0] == 1 else 1)


def pads_odd_widths(net, x):
    return net.conv(F.pad(x, (0, x.shape[3] % 2)) if x.shape[3] % 2 else x)


def works_in_chunks(net, x):
    return torch.cat([net.linear(chunk).softmax(1) for chunk in x.split(128, 1)], 1)


def refuses_long_inputs(net, x):
    assert x.shape[1] <= 50_000
    return net.linear(x)


def branches_to_no_effect(net, x):
    return net.linear(x.contiguous() if x.shape[1] > 8 else x)


@pytest.mark.parametrize(
    ("step", "given", "declared", "other"),
    [
        (plain, IMAGE, ["batch", 3, "height", "width"], (3, 3, 21, 40)),
        (recurrent, SEQUENCES, ["batch", "length", 4], (1, 31, 4)),
        (counts_pixels, IMAGE, ["batch", 3, 16, 16], (5, 3, 16, 16)),
        (differs_when_tall, IMAGE, ["batch", 3, 16, "width"], (2, 3, 16, 400)),
        (differs_when_huge, IMAGE, ["batch", 3, 16, "width"], (2, 3, 16, 9)),
        (leaves_torch_when_huge, IMAGE, ["batch", 3, 16, "width"], (2, 3, 16, 9)),
        (differs_for_one_sample, IMAGE, [1, 3, "height", "width"], (1, 3, 7, 9)),
        (pads_odd_widths, IMAGE, ["batch", 3, "height", 16], (2, 3, 7, 16)),
        (works_in_chunks, SEQUENCES, ["batch", 6, 4], (7, 6, 4)),
        (refuses_long_inputs, SEQUENCES, ["batch", "length", 4], (3, 200, 4)),
        (branches_to_no_effect, SEQUENCES, ["batch", "length", 4], (3, 200, 4)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_axis_is_free_only_if_the_file_is_right_on_it(step, given, declared, other):
    net, x = Net(step), torch.randn(other)
    result = porter.onnx.export(net, given, "out.onnx")
    assert result.passed and onnxruntime.InferenceSession("out.onnx").get_inputs()[0].shape == declared
    assert error(net(x).detach(), outputs_of({"x": x})["output"]) < 1e-5
    line = f"{Path(__file__).name}:{step.__code__.co_firstlineno + 1}: return"
    assert len(result.fixed) == sum(isinstance(size, int) for size in declared) - 1
    # Older versions take it for granted that no size is 1, and note no condition.
    if step is not differs_for_one_sample or not is_older("torch", "2.8"):
        assert all(line in reason for reason in result.fixed.values()), result.fixed


def test_an_axis_that_stops_the_exporter_is_fixed():
    def looks_up_its_length(net, x):
        return net.linear(x) * {6: 2}.get(x.shape[1], 3)

    result = porter.onnx.export(Net(looks_up_its_length), SEQUENCES, "out.onnx")
    assert result.passed and result.inputs == {"x": ["batch", 6, 4]} and ".get(x.shape[1]" in result.fixed["length"]
    with pytest.raises(porter.PorterError, match="torch cannot export.*linalg_eig"):
        porter.onnx.export(Net(lambda net, x: torch.linalg.eigvals(x[:, :4]).real), SEQUENCES, "other.onnx")


def test_a_time_major_model_with_its_state():
    torch.manual_seed(0)
    model, x, state = nn.GRU(4, 5, 2).eval(), torch.randn(11, 3, 4), torch.randn(2, 3, 5)
    result = porter.onnx.export(model, (torch.randn(7, 2, 4), torch.randn(2, 2, 5)), "out.onnx")
    assert result.inputs == {"input": ["length", "batch", 4], "hx": [2, "batch", 5]}
    assert error(model(x, state)[0].detach(), outputs_of({"input": x, "hx": state})["output_0"]) < 1e-5


def test_a_first_axis_that_another_input_indexes():
    class Graph(nn.Linear):
        def forward(self, nodes, edges):
            return super().forward(nodes[edges[0]] - nodes[edges[1]])

    result = porter.onnx.export(Graph(4, 3), (SEQUENCES[0], torch.tensor([[0, 5, 3], [4, 1, 2]])), "out.onnx")
    assert result.passed and isinstance(result.inputs["nodes"][0], str) and isinstance(result.inputs["edges"][1], str)


def test_the_command_names_the_line_and_leaves_no_local_path_in_the_file():
    Path("mine.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, steps):\n"
        "        return {'mean': sum(super(Net, self).forward(step) for step in steps.unbind(1)), 'count': 6}\n"
        "def net():\n    return Net(4, 3)\n"
    )
    np.save("x.npy", SEQUENCES)
    said = run("onnx", "export", "mine.py:net", "--input", "x.npy", "-o", "out.onnx", "--opset", 13).out
    assert "fixed     the length, since the export assumes its size in mine.py:4: return" in said
    assert "steps: (batch, 6, 4)" in said and "mean: (batch, 3)" in said and "training mode" in said
    assert onnx.load("out.onnx").opset_import[0].version == 13 and b"mine.py" not in Path("out.onnx").read_bytes()
    assert "--force" in run("onnx", "export", "mine.py:net", "--input", "x.npy", "-o", "out.onnx", status=2).err


def test_a_branch_on_values_is_refused_with_its_line():
    with pytest.raises(porter.PorterError, match=r"(?s)depends on the values.*x\.sum\(\) > 0"):
        porter.onnx.export(Net(lambda net, x: net.conv(x) if x.sum() > 0 else -x), IMAGE, "out.onnx")
    assert not files_here()


def test_fixing_an_axis_does_not_hide_a_fault_in_the_values():
    def differs_on_loud_values(net, x):
        return net.linear(x if torch.compiler.is_exporting() else x.clamp(max=6))

    result = porter.onnx.export(Net(differs_on_loud_values), SEQUENCES, "out.onnx")
    assert result.passed is False and not result.fixed and not files_here()


def test_inputs_of_several_sizes_for_an_axis_that_must_be_fixed():
    Path("data").mkdir()
    for length in (5, 6):
        np.save(f"data/{length}.npy", SEQUENCES[0, :length])
    with pytest.raises(porter.PorterError, match=r"(?s)cannot keep the length free.*5 to 6"):
        porter.onnx.export(Net(lambda net, x: net.linear(x) / int(x.shape[1])), "data", "out.onnx")


def generated(path, ids, heads, width, steps):
    """Greedy decoding, as a user of ONNX Runtime writes it."""
    session = onnxruntime.InferenceSession(path)
    slots = [given.name.partition(".")[2] for given in session.get_inputs() if given.name.startswith("past")]
    past, start = {f"past_key_values.{slot}": np.zeros((1, heads, 0, width), "f4") for slot in slots}, 0
    for _ in range(steps):
        end = ids.shape[1]
        feed = {"input_ids": ids[:, start:], "attention_mask": np.ones((1, end), "i8")}
        feed["position_ids"] = np.arange(start, end)[None]
        logits, *present = session.run(["logits", *(f"present.{slot}" for slot in slots)], feed | past)
        past, start = dict(zip(past, present, strict=True)), end
        ids = np.append(ids, logits[:, -1:].argmax(-1), 1)
    return ids.tolist()


def generated_by(model, ids, steps):
    return model.generate(ids, do_sample=False, max_new_tokens=steps, eos_token_id=None, pad_token_id=0).tolist()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("MistralForCausalLM", {"sliding_window": 8}),
        pytest.param("Gemma2ForCausalLM", {"sliding_window": 8, "head_dim": 8}, marks=pytest.mark.nightly),
        pytest.param("MixtralForCausalLM", {"num_local_experts": 4}, marks=pytest.mark.nightly),
    ],
)
def test_a_decoder_generates_from_its_cache(kind, config):
    model, ids = saved(kind, num_key_value_heads=2, **config), padded(1, 5)["input_ids"]
    result = porter.onnx.export("source", None, "out.onnx")
    assert result.passed and "cached decoding" in result.report.exercised
    assert generated("out.onnx", ids.numpy(), 2, 8, steps=20) == generated_by(model, ids, 20)


def test_a_file_that_is_wrong_only_from_its_cache_is_caught(monkeypatch):
    saved("LlamaForCausalLM", num_hidden_layers=1)
    with_cache = exporter.decoding.with_cache

    def with_stale_values(model, arguments, past):
        return with_cache(model, arguments, [tensor * (1 + number % 2) for number, tensor in enumerate(past)])

    monkeypatch.setattr(exporter.decoding, "with_cache", with_stale_values)
    result = porter.onnx.export("source", None, "out.onnx")
    assert result.passed is False and "decoding from the cache" in str(result) and not Path("out.onnx").exists()


def sentence_encoder(pooling, *steps):
    model = saved("BertModel")
    kinds = ["Transformer", "Pooling", *steps]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in zip(paths, kinds, strict=True)
    ]
    Path("source/modules.json").write_text(json.dumps(modules))
    Path("source/1_Pooling").mkdir()
    Path("source/1_Pooling/config.json").write_text(json.dumps(pooling))
    return model


def test_a_sentence_encoder_gives_its_embedding_and_compare_checks_it():
    model, feeds = sentence_encoder({"pooling_mode_mean_tokens": True}, "Normalize"), padded(3, 9)
    assert list(porter.onnx.export("source", None, "out.onnx").outputs) == ["last_hidden_state", "sentence_embedding"]
    states, lengths = model(**feeds).last_hidden_state.detach(), feeds["attention_mask"].sum(1)
    expected = F.normalize(torch.stack([rows[:length].mean(0) for rows, length in zip(states, lengths, strict=True)]))
    assert error(expected, outputs_of(feeds)["sentence_embedding"]) < 1e-5
    assert porter.compare("source", "out.onnx", feeds, only_given_inputs=True)
    Path("source/1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    assert not porter.compare("source", "out.onnx", feeds, only_given_inputs=True)


def test_a_sentence_encoder_with_an_unknown_step_is_refused():
    sentence_encoder({}, "WordWeights")
    with pytest.raises(porter.PorterError, match="WordWeights"):
        porter.onnx.export("source", None, "out.onnx")


@pytest.mark.nightly
@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_each_pooling_against_sentence_transformers(mode):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    saved("BertModel", "bert")
    steps = (
        Transformer("bert"),
        Pooling(32, pooling_mode=mode),
        Dense(32, 8),
    )
    model, texts = SentenceTransformer(modules=list(steps)), LINES.split("\n\n")
    model.save("source")
    assert porter.onnx.export("source", None, "out.onnx")
    assert error(model.encode(texts), outputs_of(tokenizer()(texts, padding=True))["sentence_embedding"]) < 1e-5


@pytest.mark.nightly
def test_port_gives_the_same_names_and_the_embedding():
    sentence_encoder({"pooling_mode_mean_tokens": True})
    assert porter.port("bert", "source", to="onnx", out="port.onnx") and porter.onnx.export("source", None, "out.onnx")
    ported, exported = (outputs_of(padded(3, 9), path) for path in ("port.onnx", "out.onnx"))
    assert list(ported) == list(exported) and error(exported["sentence_embedding"], ported["sentence_embedding"]) < 1e-6
    assert porter.verify("bert", "port.onnx", against="source")
    Path("source/1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    assert not porter.verify("bert", "port.onnx", against="source")


@pytest.mark.nightly
def test_port_gives_a_decoder_its_cache_and_its_loader_takes_ids_alone():
    model, ids = saved("LlamaForCausalLM", num_key_value_heads=2), padded(1, 5)["input_ids"]
    result = porter.port("llama", "source", to="onnx", out="out.onnx")
    assert result.passed and "cached decoding" in result.report.exercised
    assert generated("out.onnx", ids.numpy(), 2, 8, steps=10) == generated_by(model, ids, 10)
    assert error(model(ids).logits.detach(), runpy.run_path(str(result.loader))["load"]()(ids)) < 1e-5


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: timm.create_model("resnet10t"), {"x": ["batch", 3, "height", "width"]}),
        (lambda: timm.create_model("vit_tiny_patch16_224", depth=2, img_size=64), {"x": ["batch", 3, 64, 64]}),
        (
            lambda: saved(
                "BartForConditionalGeneration",
                d_model=32,
                encoder_layers=1,
                decoder_layers=1,
                decoder_attention_heads=4,
            ),
            {"input_ids": ["batch", "length"], "decoder_input_ids": ["batch", "decoder_length"]},
        ),
        (
            lambda: saved("Wav2Vec2ForCTC", conv_dim=(8,) * 7, num_conv_pos_embedding_groups=4),
            {"input_values": ["batch", "length"]},
        ),
    ],
)
def test_a_librarys_model_gets_inputs_from_its_config(make, inputs):
    result = porter.onnx.export(make(), None, "out.onnx")
    assert result.passed and {name: result.inputs[name] for name in inputs} == inputs


@pytest.mark.nightly
def test_trained_models():
    from sentence_transformers import SentenceTransformer

    texts = ["The film was wonderful.", "I did not like it at all, and I left early."]
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert porter.onnx.export(f"hf://{name}", None, "sst.onnx")
    feeds = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True)
    assert outputs_of(feeds, "sst.onnx")["logits"].argmax(1).tolist() == [1, 0]

    assert porter.onnx.export("hf://timm/resnet18.a1_in1k", None, "resnet.onnx")
    x, model = torch.randn(3, 3, 160, 192), timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    assert error(model(x).detach(), outputs_of({"x": x}, "resnet.onnx")["output"]) < 1e-5

    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert porter.onnx.export(f"hf://{name}", None, "mini.onnx")
    feeds = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True)
    expected = SentenceTransformer(name).encode(texts)
    assert error(expected, outputs_of(feeds, "mini.onnx")["sentence_embedding"]) < 1e-5


@pytest.mark.nightly
def test_trained_smollm2_generates_the_same_32_tokens():
    name = "HuggingFaceTB/SmolLM2-135M"
    assert porter.onnx.export(f"hf://{name}", None, "out.onnx")
    ids = transformers.AutoTokenizer.from_pretrained(name)("The ferry leaves the island", return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert generated("out.onnx", ids.numpy(), 3, 64, steps=32) == generated_by(model, ids, 32)
