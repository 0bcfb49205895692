"""Llama in Meta's checkpoints, in transformers and in llama.cpp."""

from dataclasses import replace

from porter.plugin import Architecture, hookimpl

from . import meta_flavour
from .releases import from_kit

llama = replace(from_kit, flavours=[meta_flavour.flavour, *from_kit.flavours])


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [llama]
