"""Text as input. The ids are judged by transformers' own tokenizers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import porter
from helpers import run
from porter.declare.inputs import reading, text
from text_kit import LINES, WORDS, saved, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ["input_ids", "attention_mask", "token_type_ids"]
SENTENCES = st.lists(
    st.lists(st.sampled_from([*WORDS[5:], "The", "zebra"]), min_size=1, max_size=9).map(" ".join),
    min_size=1,
    max_size=8,
)


@pytest.mark.parametrize("has_only_vocabulary", [False, True])
@given(SENTENCES, st.sampled_from(["\n", "\r\n", " \n\n"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_lines_become_what_the_tokenizer_gives(has_only_vocabulary, lines, ending, encoding):
    if has_only_vocabulary:
        Path("vocab.txt").write_text("\n".join(WORDS) + "\n")
    elif not Path("tokenizer.json").exists():
        tokenizer().save_pretrained(".")
    Path("lines.txt").write_bytes(ending.join(lines).encode(encoding))
    (samples,) = reading.read("lines.txt", NAMES)
    assert {name: values.tolist() for name, values in samples.inputs.items()} == dict(tokenizer()(lines, padding=True))


def test_a_long_line_is_cut_as_transformers_cuts_it():
    saved("BertModel", max_position_embeddings=6)
    Path("lines.txt").write_text(LINES)
    (samples,) = reading.read(text.file_of("lines.txt", Path("source")))
    assert samples.names == ["lines.txt:1", "lines.txt:3"]
    assert samples.inputs.tolist() == tokenizer()(LINES.split("\n\n"), truncation=True, max_length=6)["input_ids"]


@pytest.mark.parametrize(
    ("content", "words"), [(b" \n", "holds no text"), (b"caf\xe9", "UTF-8"), (b"a", "no tokenizer")]
)
def test_a_bad_file_is_refused_with_its_cause(content, words):
    Path("lines.txt").write_bytes(content)
    with pytest.raises(porter.PorterError, match=f"lines.txt.*{words}"):
        porter.compare(torch.nn.Embedding(9, 4), torch.nn.Embedding(9, 4), "lines.txt")


@pytest.fixture
def exported():
    model = saved("BertForSequenceClassification")
    Path("lines.txt").write_text(LINES)
    assert porter.onnx.export("source", "lines.txt", "source/model.onnx", only_given_inputs=True)
    return model


def test_compare_match_and_edit_take_text(exported):
    model, quick = exported, {"only_given_inputs": True}
    assert porter.compare("source", "source/model.onnx", "lines.txt", **quick).samples["count"] == 2
    assert porter.match("source", type(model)(model.config), "lines.txt", **quick)
    renamed = porter.onnx.Rename(tensor="logits", to="scores")
    assert porter.onnx.edit("source/model.onnx", [renamed], "edited.onnx", inputs="lines.txt", **quick)
    model.classifier.bias.data += 1
    assert not porter.compare("source/model.onnx", model, "lines.txt", **quick)


@pytest.mark.nightly
def test_the_other_commands_take_text(exported):
    run("translate", "source/model.onnx", "-o", "translated.pt", "--input", "lines.txt")
    Path("source/model.onnx").unlink()
    run("record", "source", "--input", "lines.txt", "-o", "layers.npz")
    assert np.load("layers.npz")["input0"].tolist() == tokenizer()(LINES.split("\n\n"), padding=True)["input_ids"]
    run("compare", "source", "layers.npz", "--input", "lines.txt")
    run("record", "bert", "source", "--input", "lines.txt", "-o", "reference.npz")
    assert run("port", "bert", "source", "-o", "google", "--input", "lines.txt", "--json").json["samples"]["count"] == 2
    run("verify", "bert", "source", "--against", "source", "--input", "lines.txt")
