"""Find the softmax in which a model ends, which a loss would apply again, and leave it out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from porter.jobs.translate.values import Value
from porter.network.operators.arithmetic import Pointwise, Softmax
from porter.network.steps import Network, Step, pruned


def of(network: Network) -> dict[int, Step]:
    """Give the softmaxes by the places of their outputs. A model without any may end in sigmoids."""
    makers = {edge: step for step in network.steps for edge in step.outputs}
    last = {place: makers[edge] for place, edge in enumerate(network.outputs) if edge in makers}
    softmaxes = {place: step for place, step in last.items() if isinstance(step.operator, Softmax)}
    return softmaxes or {place: step for place, step in last.items() if step.operator == Pointwise("sigmoid")}


def without(network: Network, endings: Mapping[int, Step]) -> Network:
    outputs = [endings[place].inputs[0] if place in endings else edge for place, edge in enumerate(network.outputs)]
    return replace(network, outputs=outputs, steps=pruned(network.steps, outputs))


def _name(step: Step) -> str:
    return "sigmoid" if not isinstance(step.operator, Softmax) else "log_softmax" if step.operator.is_log else "softmax"


def put_back(model: Any, endings: Mapping[int, Step], outputs: Sequence[Value]) -> None:
    """Have the torch model give what the source does, so that the proof can compare the two."""

    def ended(place: int, tensor: Any) -> Any:
        if place not in endings:
            return tensor
        operator = endings[place].operator
        dims = [outputs[place].dim(operator.axis)] if isinstance(operator, Softmax) else []
        return getattr(tensor, _name(endings[place]))(*dims)

    def hook(_model: Any, _inputs: Any, result: Any) -> Any:
        return tuple(map(ended, range(len(result)), result)) if isinstance(result, tuple) else ended(0, result)

    model.register_forward_hook(hook)


def notes(endings: Mapping[int, Step], names: Sequence[str], *, are_left_out: bool) -> list[str]:
    if not endings:
        return ["The model does not end in a softmax or a sigmoid, so --logits changed nothing."] * are_left_out
    function = _name(next(iter(endings.values())))
    where = f" ({', '.join(names[place] for place in endings)})" if len(names) > 1 else ""
    if are_left_out:
        return [f"The class gives logits. The source's last {function}{where} was applied to them only for the proof."]
    advice = "which CrossEntropyLoss would apply again. For training, translate it with --logits."
    return [f"The model ends in a softmax{where}, {advice}"] * (function == "softmax")
