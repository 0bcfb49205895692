"""The edits, as data. A recipe's entries have the same fields."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _numbers(value: Any) -> Any:
    return value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else _listed(value)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1)]
Numbers = Annotated[list[FiniteFloat], BeforeValidator(_numbers), Field(min_length=1)]


class _Edit(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Rename(_Edit):
    kind: Literal["rename"] = "rename"
    tensor: Name
    to: Name


class Remove(_Edit):
    """Take a node out, and feed its readers what it was fed."""

    kind: Literal["remove"] = "remove"
    #: The node's name, or the name of one of its outputs.
    node: Name
    #: The input to bridge from, if more than one is not a constant.
    keep: Name | None = None


class Insert(_Edit):
    """Put a standard operator on a tensor.

    `after` leaves the name to the operator's input, and `before` gives it to the operator's result. A graph's
    inputs and outputs keep their names either way.
    """

    kind: Literal["insert"] = "insert"
    op: Name
    before: Name | None = None
    after: Name | None = None
    #: The operator's other inputs, in order. "" leaves an optional one out.
    constants: list[Any] = []
    attributes: dict[str, Any] = {}
    #: Where the tensor goes among the operator's inputs.
    position: int = Field(0, ge=0)
    name: Name | None = None

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if (self.before is None) == (self.after is None):
            raise ValueError("give either `before` or `after`")
        return self


class SetAttribute(_Edit):
    kind: Literal["set_attribute"] = "set_attribute"
    node: Name
    name: Name
    value: Any


class Cut(_Edit):
    """End the graph at these tensors."""

    kind: Literal["cut"] = "cut"
    tensor: Annotated[list[Name], BeforeValidator(_listed), Field(min_length=1)]


class Batch(_Edit):
    kind: Literal["batch"] = "batch"
    #: A number, or a name for a dynamic size.
    size: Annotated[PositiveInt | Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Field(union_mode="left_to_right")]

    @field_validator("size", mode="wrap")
    @classmethod
    def _in_plain_words(cls, value: Any, check: Any) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"give a positive number or a name such as N, not {value!r}") from None


class Preprocess(_Edit):
    """Build preprocessing in. It always runs in the order cast, layout, swap, mean, std."""

    kind: Literal["preprocess"] = "preprocess"
    #: Needed if several inputs are floats, unless just one of them is an image.
    input: Name | None = None
    input_dtype: Annotated[Literal["uint8"] | None, BeforeValidator(_lower)] = None
    input_layout: Annotated[Literal["nhwc"] | None, BeforeValidator(_lower)] = None
    swap_rb: bool = False
    mean: Numbers | None = None
    std: Numbers | None = None

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.std and 0 in self.std:
            raise ValueError("std must not be 0")
        if not (self.input_dtype or self.input_layout or self.swap_rb or self.mean or self.std):
            raise ValueError("give at least one of input_dtype, input_layout, swap_rb, mean and std")
        return self


class PreprocessByFlags(Preprocess):
    """Preprocessing from command-line flags. Unlike a recipe, it never picks among several float inputs."""


Edit = Rename | Remove | Insert | SetAttribute | Cut | Batch | Preprocess
KINDS = {
    kind.model_fields["kind"].default: kind for kind in (Rename, Remove, Insert, SetAttribute, Cut, Batch, Preprocess)
}
