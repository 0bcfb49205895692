"""inspect, convert and diff, and ports from every format."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import porter
from formats_kit import case, command, read, sample, written
from helpers import error, files_here, same_bits

ONES = np.ones(2, np.float32)


def saved(tensors, path="in.pt"):
    porter.save(tensors, path)
    return path


def test_inspect_folds_blocks_and_shows_totals_and_metadata():
    blocks = {f"layer.{number}.weight": sample() for number in range(12)}
    shown = command("inspect", saved({"net": blocks, "epoch": 40})).out
    assert shown.startswith("in.pt: torch-zip, 12 tensors, 72 values, 288 bytes\n")
    assert "epoch = 40" in shown
    assert shown.splitlines()[-1].split() == ["net/layer.{0..11}.weight", "2×3", "float32", "×", "12"]


def test_inspect_marks_optimizer_state_and_ema_copies():
    found = command("inspect", case("tf1_prefix_adam_ema")["path"], "--filter", "*logits/biases*", "--json").json
    assert [row.get("role") for row in found["tensors"]] == [None, "optimizer state", "optimizer state", "EMA copy"]


def test_inspect_lists_what_it_did_not_execute():
    assert "system, not executed" in command("inspect", case("marker_torch_system")["path"]).out


def test_inspect_filter():
    path = saved({"conv.weight": ONES, "conv.bias": ONES, "a[0]": ONES})
    for pattern, wanted in {"*.bias": ["conv.bias"], "conv": ["conv.weight", "conv.bias"], "a[0]": ["a[0]"]}.items():
        assert [
            row["name"] for row in command("inspect", path, "--filter", pattern, "--json").json["tensors"]
        ] == wanted
    assert "Nearest: conv.weight" in command("inspect", path, "--filter", "conv.wieght", status=2).err


def test_inspect_values_and_statistics():
    large = np.random.default_rng(0).normal(1000, 2, 1_500_000) + np.arange(1_500_000)
    path = saved({"small": np.array([1, 3, np.nan, np.inf]).astype("bfloat16"), "large": large})
    small, found = (row["stats"] for row in command("inspect", path, "--stats", "--json").json["tensors"])
    assert small == {"min": 1, "max": 3, "mean": 2, "std": 1, "nan": 1, "inf": 1}
    assert found == pytest.approx(
        {"min": large.min(), "max": large.max(), "mean": large.mean(), "std": large.std(), "nan": 0, "inf": 0}
    )
    assert "[ 1.  3. nan inf]" in command("inspect", path, "--values").out
    assert command("inspect", path, "--filter", "small", "--values", "--json").json["tensors"][0]["values"] == [
        1,
        3,
        "nan",
        "inf",
    ]


def test_names_cannot_send_control_codes():
    evil = "a\x1b[2J\x9b\r\x07\u202e"
    path, other = saved({evil: np.float32([1e9]), "note" + evil: evil}), saved({"w": ONES}, "other.pt")
    runs = [
        command("inspect", path),
        command("inspect", path, "--json"),
        command("inspect", path, "--filter", "a[2J", status=2),
        command("diff", path, other, status=1),
        command("convert", path, "out.npz", "--dtype", "float16"),
    ]
    for done in runs:
        assert "[2J" in done.out + done.err
        assert (done.out + done.err).replace("\n", "").isprintable()


def test_select():
    path = saved({"net": {"head.w": ONES, "header.w": ONES * 2}, "ema": {"head.w": ONES * 3}, "epoch": 1})
    for key, wanted in {"ema": {"head.w": ONES * 3}, "net/head": {"w": ONES}, "net/head.w": {"head.w": ONES}}.items():
        command("convert", path, "out.npz", "--select", key, "--force")
        same_bits(read("out.npz"), wanted)
    assert "Did you mean net" in command("convert", path, "no.npz", "--select", "nett", status=2).err
    assert "no tensors" in command("convert", path, "no.npz", "--select", "epoch", status=2).err


def test_strip_prefix_takes_whole_segments_in_any_order():
    names = ["module._orig_mod.a", "_orig_mod.module.b", "submodule.c", "modules.d", "module.e.module.f"]
    path = saved({"net": dict.fromkeys(names, ONES)})
    command("convert", path, "out.pt", "--strip-prefix", "module.", "--strip-prefix", "_orig_mod")
    assert list(read("out.pt")) == ["net/a", "net/b", "net/submodule.c", "net/modules.d", "net/e.module.f"]
    assert "no name in in.pt starts" in command("convert", path, "no.pt", "--strip-prefix", "mod", status=2).err


def test_a_collision_after_stripping_is_an_error():
    done = command("convert", saved({"module.w": ONES, "w": ONES}), "out.pt", "--strip-prefix", "module", status=2)
    assert "module.w and w would both become w" in done.err


def test_a_cast_reports_overflow_and_leaves_integers():
    path = saved({"w": np.float32([1, 1e5, -1e5, np.inf]), "steps": np.int64(10**6)})
    assert "2 values of w are too large for fp16" in command("convert", path, "out.npz", "--dtype", "fp16").out
    same_bits(read("out.npz"), {"w": np.float16([1, np.inf, -np.inf, np.inf]), "steps": np.int64(10**6)})
    assert command("convert", path, "out.pt", "--dtype", "float8_e4m3fn", "--json").json["overflow"] == {"w": 2}
    assert "unknown float dtype" in command("convert", path, "no.pt", "--dtype", "int8", status=2).err


def test_bfloat16_never_goes_through_float16():
    values = np.float32([1e30, 1e-30]).astype("bfloat16")
    command("convert", saved({"w": values}), "same.safetensors")
    command("convert", "in.pt", "wide.npz", "--dtype", "float32")
    same_bits(read("same.safetensors"), {"w": values})
    same_bits(read("wide.npz"), {"w": values.astype(np.float32)})


@pytest.mark.parametrize("options", [[], ["--dtype", "float16"]])
@pytest.mark.parametrize(("source", "out"), [("in.pt", "out.npz"), ("in.safetensors", "out.pt")])
def test_convert_says_what_it_leaves_out(source, out, options):
    assert "not tensors: epoch" in command("convert", saved({"w": ONES, "epoch": 3}, source), out, *options).out


def test_convert_overwrites_nothing():
    path, before = saved({"w": ONES}), Path(written("out.npz", b"mine")).read_bytes()
    assert "--force" in command("convert", path, "out.npz", status=2).err
    assert Path("out.npz").read_bytes() == before
    os.link(path, "alias.pt")
    for out in (path, "alias.pt"):
        assert "is the source" in command("convert", path, out, "--dtype", "half", "--force", status=2).err
    assert "End its name in" in command("convert", path, "out.txt", status=2).err
    assert "a file is in the way" in command("convert", path, "out.npz/inner.pt", status=2).err
    command("convert", path, "out.npz", "--force")
    same_bits(read("out.npz"), read(path))
    assert files_here() == ["alias.pt", "in.pt", "out.npz"]


def test_a_failed_write_leaves_no_trace():
    path = case("bad_torch_flipped_byte")["path"]
    before = files_here()
    command("convert", path, "new/folder/out.ckpt", status=2)
    assert files_here() == before


def test_a_failure_between_two_files_restores_the_old_output(monkeypatch):
    saved({"w": ONES}, "out.ckpt")
    replace = Path.replace

    def failing(origin, target):
        if origin.name == "out.ckpt.index" and target == Path("out.ckpt.index"):
            raise OSError(28, "No space left on device")
        return replace(origin, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(porter.PorterError, match="No space left"):
        porter.save({"other": sample()}, "out.ckpt")
    same_bits(read("out.ckpt"), {"w": ONES})


@pytest.mark.parametrize(
    ("tensors", "path", "cause"),
    [
        ({}, "out.pt", "no tensors to write"),
        ({"w": object()}, "out.pt", "w holds object"),
        ({"a/b": ONES, "a": {"b": ONES}}, "out.pt", "cannot write out.pt: two tensors"),
        ({"\ud800": ONES}, "out.safetensors", "not valid Unicode"),
        ({"__metadata__": ONES}, "out.safetensors", "cannot hold a tensor named"),
        ({"a\0b": ONES}, "out.npz", "cannot hold the name"),
        ({"a" * 70_000: ONES}, "out.npz", "cannot hold the name"),
        ({"": ONES}, "out.ckpt", "no name"),
    ],
)
def test_save_refuses(tensors, path, cause):
    with pytest.raises(porter.PorterError, match=cause):
        porter.save(tensors, path)
    assert files_here() == []


def test_diff_across_formats():
    shared = {"same": sample(), "nan": np.float32([np.nan])}
    saved(shared | {"moved": np.float32([3, 4]), "shape": ONES, "cast": ONES, "here": ONES}, "a.pt")
    saved(
        shared | {"moved": np.float32([3, 4.5]), "shape": ONES[None], "cast": np.float16([1, 1]), "there": ONES},
        "b.ckpt",
    )
    found = command("diff", "a.pt", "b.ckpt", "--json", status=1).json
    assert (found["passed"], found["same"], found["only_a"], found["only_b"]) == (False, 2, ["here"], ["there"])
    changes = {one["name"]: (one["count"], one["max_abs"], one["error"]) for one in found["changed"]}
    assert changes == {"moved": (1, 0.5, 0.1), "shape": (None, None, None), "cast": (0, 0, 0)}
    shown = command("diff", "a.pt", "b.ckpt", status=1).out
    assert "shape 2 against 1×2" in shown and "float32 against float16; equal values" in shown
    command("convert", "a.pt", "a.safetensors")
    assert command("diff", "a.pt", "a.safetensors").out == "Same: all 6 tensors\n"


@pytest.mark.parametrize(
    ("one", "other", "within"),
    [
        ([1, -np.inf, np.nan], [1.0001, -np.inf, np.nan], True),
        ([1j, 2], [1.0001j, 2], True),
        ([1j, 2], [-1j, 2], False),
        ([1, 2], [1, np.nan], False),
        ([1, np.inf], [1, 2], False),
        ([0, 0], [0, 1e-9], False),
        ([1e200, 1.0], [1e200, 1e199], False),
        ([2e154, 1.0], [2e154, 1e153], False),
        ([True, False], [True, True], False),
    ],
)
def test_diff_tolerance(one, other, within):
    paths = saved({"w": np.array(one)}, "a.npz"), saved({"w": np.array(other)}, "b.npz")
    assert command("diff", *paths, "--json", status=1).json["changed"][0]["count"] == 1
    command("diff", *paths, "--tolerance", "1e-3", status=0 if within else 1)


def test_diff_of_large_tensors_that_arrive_in_different_chunks():
    values = np.random.default_rng(0).random(1_500_001, np.float32)
    np.savez_compressed("a.npz", w=values)
    changed = values.astype(np.float64)
    changed[[0, 1 << 20, -1]] += 1
    (change,) = command("diff", "a.npz", saved({"w": changed}), "--json", status=1).json["changed"]
    assert (change["count"], change["error"]) == (3, pytest.approx(error(values, changed)))


@pytest.fixture(scope="module")
def s3fd(s3fd_tensors):
    return {name: values.astype(np.float16) for name, values in s3fd_tensors.items()}


@pytest.mark.parametrize("ending", [".pt", ".safetensors", ".npz", ".ckpt"])
def test_the_one_candidate_is_chosen_and_named(s3fd, ending):
    wrapped = {f"_orig_mod.module.{name}": values for name, values in s3fd.items()}
    path = saved({"net": wrapped, "optimizer": {"state": {"exp_avg": ONES}}, "epoch": 3}, f"in{ending}")
    (match,) = command("inspect", path, "--json").json["matches"]
    assert (match["architecture"], match["flavour"], match["prefix"]) == (
        "s3fd",
        "deepfacelab",
        "net/module.",
    )
    assert "net/module." in command("port", "s3fd", path, "--dry-run").out


def test_several_candidates_are_listed(s3fd):
    path = written("in.pkl", pickle.dumps({"student": s3fd, "teacher": s3fd}))
    message = command("port", "s3fd", path, "--dry-run", status=2).err
    assert "student" in message and "teacher" in message
