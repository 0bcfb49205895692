"""What a plugin says about a family of decoders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from porter.declare.architecture import Trait
from porter.declare.layers import Settings
from porter.declare.listing import Listing


@dataclass(frozen=True)
class ConfigTrait:
    """A trait of one family, and where each library keeps it."""

    trait: Trait
    #: Its name in config.json, and the value that transformers takes without it.
    field: str
    default: Any
    #: Its key in a GGUF file, after the architecture's name.
    key: str = ""
    #: For a trait with no key: the value that llama.cpp always computes with, or a function of the settings.
    in_llama_cpp: Any = None
    #: If it is the square of what divides the attention scores, which can be folded into the queries.
    scales_queries: bool = False
    #: What to write for 0, if llama.cpp cannot switch it off. It must be so large that it has no effect.
    key_for_zero: float = 0

    @property
    def is_fixed_in_llama_cpp(self) -> bool:
        return self.in_llama_cpp is not None

    def fixed_value(self, settings: Settings) -> Any:
        return self.in_llama_cpp(settings) if callable(self.in_llama_cpp) else self.in_llama_cpp


@dataclass(frozen=True, kw_only=True)
class Windows:
    """Attention that sees only the last few tokens."""

    #: What transformers takes if the config has no `sliding_window`, or 0 for none.
    default: int = 4096
    #: The config needs `use_sliding_window` too.
    has_switch: bool = False
    #: The config's `layer_types` say which layers have the window.
    by_layer: bool = False
    #: Every layer with this number, counted from 1, sees all tokens. llama.cpp applies only windows with a period.
    period: int = 0
    #: The layers with a window have their own RoPE base, and no scaling.
    own_rope: bool = False


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts in place of each block's MLP."""

    #: What the files of transformers call the mixture, and an expert's gate, up and down projections.
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    #: The config's names for the number of experts, and for the width of each.
    count_field: str
    width_field: str
    #: How many experts each token uses if the config does not say.
    used: int


@dataclass(frozen=True)
class Decoder:
    """How a family differs from Llama."""

    name: str
    summary: str
    _: KW_ONLY
    #: transformers' class and its config's `model_type`, if that is not the name. llama.cpp's architecture.
    model_class: str
    model_type: str = ""
    gguf: str

    #: The queries, keys and values have biases.
    has_biases: bool = False
    #: Each head's queries and keys are normalised.
    has_head_norms: bool = False
    #: The results of the attention and of the MLP are normalised too.
    has_post_norms: bool = False
    #: One matrix holds the queries, keys and values, and another the gate and the up projection.
    is_fused: bool = False
    #: RoPE may turn only a part of each head.
    may_rotate_part: bool = False
    #: transformers adds this to the weights of every norm.
    norm_offset: int = 0
    #: llama.cpp never reads a head of its own.
    is_always_tied: bool = False
    experts: Experts | None = None
    windows: Windows | None = None
    traits: Sequence[ConfigTrait] = ()
    #: The RoPE scalings that llama.cpp has for it, besides linear and YaRN.
    gguf_scalings: tuple[str, ...] = ()
    #: Other names that its configs have for a RoPE scaling.
    scaling_names: Mapping[str, str] = field(default_factory=dict)

    #: transformers' defaults for `heads`, `epsilon`, `rope_theta`, `context` and `tied`, where they are not Llama's.
    defaults: Settings = field(default_factory=dict)
    #: If the config has `original_max_position_embeddings` beside its RoPE's fields: the default of that.
    original_context: int = 0
    #: As in `TransformersConfig`.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    harmless: tuple[str, ...] = ()
    other_classes: tuple[str, ...] = ()
    token_ids: Callable[[Settings], Mapping[str, Any]] | None = None
    #: The traits that the tensors of a transformers checkpoint show, for one with no config.
    without_config: Callable[[Listing, Settings], Settings] | None = None
    #: As in `Flavour`, before the kit's own guesses.
    assumes: Callable[[Settings], Settings] | None = None
