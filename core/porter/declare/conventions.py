"""How a framework lays out and names its tensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conventions:
    """The facts about a framework that other code may act on, in place of its name."""

    name: str
    #: Feature maps are (batch, height, width, channels).
    channels_last: bool = False
    #: Each model chooses its own order of axes, and `channels_last` only says what is usual.
    either_order: bool = False
    #: Kernels and dense weights have their outputs on the last axis.
    outputs_last: bool = False
    #: A trace shows its layers, and not only its outputs.
    shows_layers: bool = True
    #: Its models take weights of any float type. Otherwise, ports to it are written in float32.
    keeps_dtypes: bool = False
    #: What it calls the step count that it stores with a batch norm.
    step_counter: str = ""
    #: Its files may repeat a layer's name, as in `dense/dense/kernel`.
    repeats_scopes: bool = False
    #: It adds the terms of a mean one after the other, so that long sums lose accuracy. torch adds them in pairs.
    sums_in_order: bool = False
    #: Its kernels round more than float32 does, in ways that `Runner.kernel_rounding` measures.
    rounds_inside: bool = False
    #: A run gives a dump: arrays under any names and in any layouts, of which some are its outputs.
    gives_dumps: bool = False
