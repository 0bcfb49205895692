"""Say why a file matches no architecture, and what to do with it."""

from pathlib import Path

from porter.catalogue import identifying
from porter.catalogue.registry import Registry
from porter.formats.checkpoint import Checkpoint
from porter.mapping import names
from porter.mapping.listing import listing_of
from porter.support.errors import PorterError, some


def no_match(registry: Registry, checkpoint: Checkpoint, label: str) -> PorterError:
    every = identifying.likenesses(registry, checkpoint, thorough=True)
    lines = [f"{label} matches no installed architecture"]
    if nearest := max(every, key=_share, default=None):
        lines += _why_not(nearest, checkpoint)
    else:
        lines.append("  nearest  none: it shares no tensor's name with any")
    path = Path(label) if Path(label).exists() else checkpoint.path
    if any(framework.family and framework.holds_model(path) for framework in registry.frameworks.values()):
        lines.append(f"Write it as a PyTorch class with: porter translate {label} -o model.pt")
    else:
        lines.append(
            "`porter translate` takes a whole Keras or TensorFlow model. With both models in code, use `porter match`."
        )
    return PorterError("\n".join(lines))


def _share(likeness: identifying.Likeness) -> float:
    """A tensor of the right name counts half if its shape is wrong."""
    found = likeness.found
    return (len(found.names) - len(found.misshapen) / 2) / (len(found.names) + len(found.missing))


def _why_not(likeness: identifying.Likeness, checkpoint: Checkpoint) -> list[str]:
    found, shapes = likeness.found, listing_of(checkpoint)[0].shapes
    fitting, total = len(found.names) - len(found.misshapen), len(found.names) + len(found.missing)
    lines = [f"  nearest  {found.model}: {fitting} of its {total} tensors fit"]
    if likeness.lookalike:
        lines.append(f"  but      it is {likeness.lookalike}")
    if found.missing:
        lines.append(f"  missing  {some(names.brief(found.missing), 3)}")
    if wrong := [f"{name} is {shapes[name]}, not {shape}" for name, shape in found.misshapen.items() if name in shapes]:
        lines.append(f"  shape    {some(wrong, 2)}")
    return lines
