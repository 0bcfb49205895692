"""Everything that a plugin needs from porter.

A plugin is a module named in the `porter` entry point group. It implements one or more of the hooks
in `Hooks`, each marked with `@hookimpl`.
"""

from typing import TYPE_CHECKING

from porter.catalogue.hooks import Hooks, hookimpl
from porter.declare.architecture import Architecture, Trait, Trim
from porter.declare.cases import Case
from porter.declare.configs.fields import Fields
from porter.declare.configs.json_config import JsonConfig
from porter.declare.configs.timm_config import TimmConfig
from porter.declare.configs.transformers_config import TransformersConfig
from porter.declare.conventions import Conventions
from porter.declare.flavour import Flavour, Ranks
from porter.declare.folds import fold_bias, fold_epsilon, fold_gamma, fold_sum
from porter.declare.inputs.tokens import Tokens
from porter.declare.keras_layers import KERAS
from porter.declare.layers import Layer, Settings
from porter.declare.listing import Listing
from porter.declare.preprocess import Preprocess
from porter.declare.probes import Probe, Tap
from porter.declare.rules import Absent, Counter, Derived, Fixed, Fold, Ignore, Map, Rule, Tied
from porter.declare.usual_rules import SLIM, TORCH
from porter.families.classifiers.family import Twin, family
from porter.families.classifiers.units import Unit, rounded_width
from porter.families.decoders.description import ConfigTrait, Decoder, Experts, Windows
from porter.families.decoders.family import decoder
from porter.formats.checkpoint import Checkpoint, Format, Tensor
from porter.formats.stacks import Stack
from porter.frameworks.framework import Framework
from porter.frameworks.keras.applications import is_preprocessed_so, keras_application, padded_symmetrically
from porter.frameworks.torch.adapting import adapted, timm_arguments, timm_features, without_top
from porter.running.calling import NotSupported, call_with
from porter.running.immutable import ImmutableWeightsRunner
from porter.running.operations import OperationSink, call_model, source_line
from porter.running.recorder import Recorder, leaves, usual_slot
from porter.running.runner import Runner
from porter.running.slots import Slot, gate_roles
from porter.running.survey import Operation
from porter.running.trace import Call, Trace
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.network.translator import Translator
else:

    def __getattr__(name: str) -> object:
        # Few plugins have translators, so the others do not pay for this import.
        if name != "Translator":
            raise AttributeError(f"module 'porter.plugin' has no attribute {name!r}")
        from porter.network.translator import Translator

        return Translator


__all__ = [
    "KERAS",
    "SLIM",
    "TORCH",
    "Absent",
    "Architecture",
    "Call",
    "Case",
    "Checkpoint",
    "ConfigTrait",
    "Conventions",
    "Counter",
    "Decoder",
    "Derived",
    "Experts",
    "Fields",
    "Fixed",
    "Flavour",
    "Fold",
    "Format",
    "Framework",
    "Hooks",
    "Ignore",
    "ImmutableWeightsRunner",
    "JsonConfig",
    "Layer",
    "Listing",
    "Map",
    "NotSupported",
    "Operation",
    "OperationSink",
    "PorterError",
    "Preprocess",
    "Probe",
    "Ranks",
    "Recorder",
    "Rule",
    "Runner",
    "Settings",
    "Slot",
    "Stack",
    "Tap",
    "Tensor",
    "Tied",
    "TimmConfig",
    "Tokens",
    "Trace",
    "Trait",
    "TransformersConfig",
    "Translator",
    "Trim",
    "Twin",
    "Unit",
    "Windows",
    "adapted",
    "call_model",
    "call_with",
    "decoder",
    "family",
    "fold_bias",
    "fold_epsilon",
    "fold_gamma",
    "fold_sum",
    "gate_roles",
    "hookimpl",
    "is_preprocessed_so",
    "keras_application",
    "leaves",
    "padded_symmetrically",
    "rounded_width",
    "source_line",
    "timm_arguments",
    "timm_features",
    "usual_slot",
    "without_top",
]
