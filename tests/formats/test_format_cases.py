"""Checkpoints that the real libraries wrote, over ten years of their versions."""

from pathlib import Path

import pytest

from formats_kit import CASES, case, command
from helpers import FRAMEWORKS, run

pytestmark = pytest.mark.quick

NAMES = sorted(path.parent.name for path in CASES.glob("*/case.json"))


def check(name, runner):
    wanted = case(name)
    done = runner("inspect", wanted["path"], "--sha256", "--json", status=2 if "refuse" in wanted else 0)
    if "refuse" in wanted:
        assert any(word in done.err.lower() for word in wanted["refuse"]), done.err
        assert done.json["error"] in done.err
    else:
        found, expected = (
            {one["name"]: (one["shape"], one["dtype"], one["sha256"]) for one in listing["tensors"]}
            for listing in (done.json, wanted)
        )
        assert found == expected
        assert not Path(wanted.get("must_not_create", "nothing")).exists()


def test_no_case_is_missing():
    assert len(NAMES) == 56


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    check(name, command)


@pytest.mark.parametrize(
    "name", ["torch_py2_net_wrapper", "tf1_partitioned", "keras3_archive", "onnx_external_data", "bad_torch_zip_half"]
)
def test_case_through_the_real_command_without_frameworks(name):
    absent = (*FRAMEWORKS, "onnx", "safetensors", "google.protobuf")
    check(name, lambda *arguments, status: run(*arguments, status=status, without=absent))
