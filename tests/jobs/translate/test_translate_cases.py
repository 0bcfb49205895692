"""The benchmark's cases. Those that failed at first run in CI, and the rest nightly."""

from pathlib import Path

import pytest

from helpers import is_older
from translations.cases import CASES, fault

ONCE_FAILED = (
    "k2_live_autoregressive_forecaster",
    "k3_keras_image_preprocessing",
    "k3_keras_tabular_with_named_inputs",
    "k3_export_segmenter_of_any_size",
    "frozen_atrous_segmenter",
    "frozen_classifier_cut_after_decoder",
    "frozen_speech_commands",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ONCE_FAILED else pytest.mark.nightly) for name in CASES]
)
def test_a_case(name):
    if name == "k3_keras_tabular_with_named_inputs" and is_older("keras", "3.16"):
        pytest.skip("older versions cannot run its model")
    assert fault(name, Path.cwd()) == ""
