"""Run a recognised checkpoint in a worker."""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.jobs.port import file_model, streaming
from porter.jobs.port.source import Source
from porter.proof.hosted import Hosted
from porter.proof.recording import Recorded, Sampled, oracle_in
from porter.support.arrays import Array


def fill(hosted: Hosted, source: Source) -> None:
    if hosted.framework.is_file:
        hosted.open(source.checkpoint.path)
    elif streaming.is_wanted(source.model, source.checkpoint.format):
        hosted.stream(streaming.of_source(source), streaming.own_folder(source))
    else:
        hosted.build(source.weights())


def check_structure(hosted: Hosted, source: Source, *, is_port: bool = False) -> file_model.ModelCheck:
    """Refuse a file whose own config or model is another network than the flavour's."""
    if hosted.is_streamed:
        return file_model.ModelCheck(
            basis=file_model.CONFIGURED if streaming.own_folder(source) else file_model.REBUILD
        )
    checkpoint = source.checkpoint
    real_names = {name: checkpoint.real_names.get(stored, stored) for name, stored in source.stored.items()}
    if source.model.flavour.varies:
        found = hosted.framework.weighted_structure(checkpoint.config or {}, hosted.runner, real_names)
    else:
        found = hosted.framework.structure(checkpoint.config or {}, hosted.runner, real_names, source.label)
    if found.difference:
        raise file_model.other_network(source, found.difference)
    return file_model.Check(hosted, source, found, is_port=is_port).run()


def recorded(registry: Registry, path: files.PathLike, models: Sequence[Model]) -> Recorded | Sampled:
    return oracle_in(files.open_with(registry, path), os.fspath(path), models)


def in_float32(tensors: Iterable[tuple[str, Array]]) -> Iterator[tuple[str, Array]]:
    return ((name, values.astype(np.float32, copy=False)) for name, values in tensors)


def build_from_checkpoint(hosted: Hosted, checkpoint: Checkpoint) -> None:
    hosted.build(in_float32(checkpoint.items()))
