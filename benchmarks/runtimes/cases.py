"""This module gathers every case by name. Each case builds its files in the current directory."""

import dump_cases
import onnx_cases
import program_cases
import tflite_cases
import torch_cases
from case import cases_in

CASES = {
    name: build
    for module in (dump_cases, program_cases, torch_cases, onnx_cases, tflite_cases)
    for name, build in cases_in(vars(module)).items()
}
