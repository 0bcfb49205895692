"""A dump of another runtime is paired with the source by its values, in whatever layout it has."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import porter
from porter.proof.locating import ValueIndex
from runtimes import (
    Case,
    checked_arrays,
    dump,
    fails,
    gpt2,
    hooked,
    images,
    llama,
    passes,
    resnet,
    save,
    tiny_gpt2,
    tiny_llama,
    tiny_resnet,
    tokens,
    with_strays,
)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_an_array_is_found_in_any_order_of_axes(shape, data):
    random = np.random.default_rng(0)
    held = [random.normal(size=shape) for _ in range(4)]
    chosen = data.draw(st.integers(0, 3))
    moved = np.squeeze(held[chosen].transpose(data.draw(st.permutations(range(len(shape))))))
    found = next(ValueIndex({place: values.size for place, values in enumerate(held)}, held.__getitem__).ranked(moved))
    assert found.name == chosen and found.is_likely
    assert np.array_equal(found.as_held(moved), held[chosen])
    assert np.array_equal(found.as_own(held[chosen], moved.shape), moved)


def test_an_unrelated_array_is_like_none():
    held = np.random.default_rng(0).normal(size=(200, 4, 6, 16))
    index = ValueIndex(dict.fromkeys(range(1, 200), held[0].size), held.__getitem__)
    assert not any(found.is_likely for found in index.ranked(held[0]))


def test_reversed_axes_and_strays():
    report = passes(dump(tiny_llama(), llama, tokens(1), "dump.npz", with_strays))
    assert len(report.probes) == 36
    assert "arena, cache_slots, padded_mask" in str(report) and "axes reversed" in str(report)


def test_channels_last_under_the_sources_name():
    case = dump(
        tiny_resnet(), resnet, images(), "dump.safetensors", lambda arrays: {"logits": arrays.pop("output"), **arrays}
    )
    assert len(passes(replace(case, target=Path(case.target))).probes) == 15


@pytest.mark.parametrize("change", [np.asfortranarray, lambda values: values.astype(">f8"), np.ravel])
def test_any_storage(change):
    source, ids = tiny_gpt2(), tokens()
    arrays, _ = checked_arrays(source, gpt2, ids, blocks_only=True)
    Path("my dump").mkdir()
    for name, values in arrays.items():
        np.save(f"my dump/{name}.npy", change(values))
    Path("my dump/._output.npy").write_bytes(b"\0\5\x16\7")
    assert len(passes(Case(source, "my dump", ids, 0)).probes) == 4


def test_a_dump_is_read_one_array_at_a_time():
    """Arrays of a size that the source never computes are not even opened."""
    source, ids = tiny_gpt2(), tokens()
    save(checked_arrays(source, gpt2, ids)[0], "dump")
    np.lib.format.open_memmap("dump/arena.npy", "w+", "f4", (1 << 33,))
    assert "arena" in str(passes(Case(source, "dump", ids, 0)))


def test_no_output_is_no_pass():
    source, ids = tiny_llama(), tokens()
    arrays, _ = checked_arrays(source, llama, ids)
    del arrays["output"]
    with pytest.raises(porter.PorterError, match="cut.npz has no array called output or logits"):
        porter.compare(source, save(arrays, "cut.npz"), ids)


def test_only_the_last_position():
    source, ids = tiny_llama(), tokens()
    arrays, _ = checked_arrays(source, llama, ids)
    fails(
        Case(source, save(arrays | {"output": arrays["output"][:, -1]}, "dump.npz"), ids, 0),
        {"output"},
        {"output-structure"},
    )


@pytest.mark.parametrize("holds_input", [False, True])
def test_other_inputs_are_blamed(holds_input):
    case = dump(
        tiny_llama(), llama, tokens(), "dump.npz", lambda arrays: arrays | ({"input0": tokens()} if holds_input else {})
    )
    report = replace(case, inputs=tokens(seed=1)).compare()
    assert report.passed is False and "input" in report.cause.message
    assert report.cause.kind == ("input-convention" if holds_input else "unknown")


def test_outputs_that_ignore_the_input_prove_nothing():
    source = nn.Sequential(nn.Linear(8, 4)).eval()
    source[0].weight.data.zero_()
    inputs = np.random.default_rng(0).normal(size=(1, 8)).astype("f4")
    assert porter.compare(source, save(hooked(source, inputs), "dump.npz"), inputs).is_inconclusive


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.boxes, self.scores = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.boxes(x), self.scores(x)


def test_every_output_counts():
    source, inputs = TwoHeads(), torch.randn(3, 8)
    boxes, scores = (tensor.detach().numpy() for tensor in source(inputs))
    assert porter.compare(source, save({"output0": boxes, "output_1": scores}, "both.npz"), inputs).passed
    assert not porter.compare(source, save({"output0": scores, "output1": boxes}, "swapped.npz"), inputs).passed
    lacking = porter.compare(source, save({"output": scores}, "one.npz"), inputs)
    assert lacking.cause.kind == "output-structure" and "--output" in lacking.cause.message
    assert porter.compare(source, "one.npz", inputs, outputs=["1"]).passed


def test_a_dump_as_the_source():
    model, ids = tiny_llama(), tokens()
    original = save(checked_arrays(model, llama, ids)[0], "original.npz")
    assert porter.compare(original, model, ids).passed
    wrong = copy.deepcopy(model)
    wrong.model.layers[1].self_attn.scaling = 0.3
    report = porter.compare(original, wrong, ids)
    assert (report.first_divergence, report.cause.kind) == ("model.layers.1.self_attn", "attention")
    assert "the target scales the scores by 0.3" in report.cause.message


def test_two_dumps():
    model, ids = tiny_llama(), tokens()
    right = dump(model, llama, ids, "right.npz").target
    assert porter.compare(
        right,
        dump(model, llama, ids, "reversed.npz", lambda arrays: {name: arrays[name].T for name in arrays}).target,
        ids,
    ).passed
    assert (
        porter.compare(
            right, dump(model, llama, ids, "wrong.npz", wrong_at="q_turned-0", pairs=True).target, ids
        ).passed
        is False
    )


def test_a_bfloat16_array_that_numpy_saved_is_named():
    import ml_dtypes

    np.savez("dump.npz", output=np.ones((3, 4), ml_dtypes.bfloat16))
    with pytest.raises(porter.PorterError, match="dump.npz. Save the values as float32"):
        porter.compare(TwoHeads(), "dump.npz", np.ones((3, 8)))


class Head(nn.Module):
    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, size, 1)

    def forward(self, x):
        return self.conv(x).permute(0, 2, 3, 1)


@pytest.mark.parametrize(("channels", "kind"), [(5, "output-structure"), (8, "inconclusive")])
def test_a_reshape_in_place_of_a_permute_is_no_layout(channels, kind):
    source, batch = Head(channels), images(size=8)
    values = source.conv(torch.as_tensor(batch)).detach().numpy()
    report = porter.compare(source, save({"output": values.reshape(4, 8, 8, channels)}, "dump.npz"), batch)
    assert (report.passed, report.cause.kind) == (False, kind)


def test_one_sample_whose_softmax_is_saturated():
    torch.manual_seed(0)
    source, sample = nn.Sequential(nn.Linear(8, 4), nn.Softmax(1)).eval(), torch.rand(1, 8)
    source[0].bias.data[0] += 14
    np.save("result.npy", source(sample).detach().numpy())
    assert porter.compare(source, "result.npy", sample).passed
