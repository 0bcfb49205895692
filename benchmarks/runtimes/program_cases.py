"""In these cases the target is a program. The wrong ones are right on the given input and wrong on others."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import numpy_runtimes
import sources
from case import Case, check_right_port, relative_error


def program_case(model, runtime, inputs, other_inputs, *, precision=None, places=(), kinds=(), **switches):
    """Build a case, which is wrong if it has places. Only the fixture check sees `other_inputs`."""
    settings, weights = Path("settings.json").resolve(), Path("weights.npz").resolve()
    settings.write_text(json.dumps({"runtime": runtime, "precision": precision, **switches}))
    np.savez(weights, **sources.weights_of(model))
    command = [sys.executable, numpy_runtimes.__file__, str(settings), str(weights)]

    def run_program(values):
        Path("fed").mkdir(exist_ok=True)
        for index, array in enumerate(sources.as_tuple(values)):
            np.save(f"fed/input{index}.npy", array)
        subprocess.run([*command, "fed", "answered"], check=True)
        return np.load("answered/output.npy")

    def check():
        given = check_right_port(run_program(inputs), sources.run(model, inputs), precision)
        actual, expected = run_program(other_inputs), sources.run(model, other_inputs)
        other = relative_error(actual, expected) if places else check_right_port(actual, expected, precision)
        assert not places or other > 1e-3, "The other input does not show the fault."
        return f"output off by {given:.1e} on the given input and by {other:.1e} on another"

    target = f"run:{shlex.join(command)} {{input}} {{output}}"
    return Case(model, target, inputs, precision, not places, places, kinds, check)


def right_program_decoder():
    return program_case(sources.decoder(), "decoder", sources.tokens(), sources.tokens(3, 70))


def right_program_encoder_float16():
    longer = (sources.tokens(3, 40), np.ones((3, 40), np.int64))
    inputs = sources.as_tuple(sources.padded_sentences())
    return program_case(sources.encoder(), "encoder", inputs, longer, precision="float16")


def wrong_program_decoder_no_sliding_window():
    """The program attends to every earlier token, while the source attends to the last sixteen."""
    return program_case(
        sources.decoder(window=16),
        "decoder",
        sources.tokens(),
        sources.tokens(1, 24),
        places=("kq_soft_max-0", "kqv_out-0"),
        kinds=("attention",),
    )


def wrong_program_mobilenet_relu_without_ceiling():
    """The program uses ReLU for ReLU6, and no activation reaches six on the given dim image."""
    places = ("stem", "expand", "depthwise", "last")
    return program_case(
        sources.mobilenet(),
        "mobilenet",
        0.5 * sources.images(),
        4 * sources.images(),
        ceiling=1e30,
        places=places,
        kinds=("activation",),
    )
