"""Which installed architectures a checkpoint holds."""

from dataclasses import dataclass
from pathlib import Path

from porter.catalogue import joining
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture
from porter.declare.listing import Listing
from porter.formats.checkpoint import Checkpoint
from porter.mapping.listing import listing_of
from porter.mapping.recognise import Choices, Found, candidates
from porter.support.errors import PorterError


@dataclass(frozen=True)
class Likeness:
    found: Found
    #: What the plugin says that the file is, if it only resembles the architecture.
    lookalike: str | None = None


def likenesses(registry: Registry, checkpoint: Checkpoint, *, thorough: bool = False) -> list[Likeness]:
    """Match the checkpoint against every architecture, best match first.

    With `thorough`, an architecture is tried even if its `signs` or `lookalike` rules the file out.
    """
    checkpoint = checkpoint.dequantized()
    every, listing = [], listing_of(checkpoint)[0]
    for plugin, architecture in registry.unvalidated.values():
        try:
            every += _match(architecture, checkpoint, listing, thorough=thorough)
        except PorterError:
            continue
        except Exception as error:
            registry.problems.append((plugin, f"failed on this file: {type(error).__name__}: {error}"))
    return sorted(every, key=_match_rank)


def of_architecture(architecture: Architecture, checkpoint: Checkpoint, *, thorough: bool = False) -> list[Likeness]:
    return _match(architecture, checkpoint, listing_of(checkpoint)[0], thorough=thorough)


def _match(architecture: Architecture, checkpoint: Checkpoint, listing: Listing, *, thorough: bool) -> list[Likeness]:
    """Match one architecture. `listing` is the checkpoint's, which the caller makes once for all architectures."""
    if (joined := joining.joined(architecture, checkpoint, "")[0]) is not checkpoint:
        listing = listing_of(joined)[0]
    if architecture.signs and not thorough and not architecture.signs(listing):
        return []
    lookalike = architecture.lookalike(listing) if architecture.lookalike else None
    if lookalike and not thorough:
        return []
    return [Likeness(found, lookalike) for found in candidates(architecture, architecture.flavours, listing, Choices())]


def likeliest(registry: Registry, checkpoint: Checkpoint) -> list[str]:
    """Name the architecture that the checkpoint holds, or several if they match equally well."""
    held = [likeness for likeness in likenesses(registry, checkpoint) if likeness.found.has_body]
    return list(
        dict.fromkeys(
            match.found.model.architecture.name for match in held if _match_rank(match) == _match_rank(held[0])
        )
    )


def whole_model(checkpoint: Checkpoint) -> Path | None:
    """Return the Keras file or SavedModel that holds these weights together with their graph, if there is one."""
    if "class_name" in (checkpoint.config or {}):
        return checkpoint.path
    folder = checkpoint.path.parent.parent
    return folder if checkpoint.path.parent.name == "variables" and (folder / "saved_model.pb").is_file() else None


def _match_rank(likeness: Likeness) -> tuple[bool, int, bool]:
    found = likeness.found
    fitting = len(found.names) - len(found.misshapen)
    return bool(likeness.lookalike) or not found.has_body, len(found.missing) - fitting, not found.complete
