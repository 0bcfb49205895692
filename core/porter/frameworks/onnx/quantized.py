"""Write ONNX's quantized operators as DequantizeLinear, a float operator and QuantizeLinear."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from porter.frameworks.onnx.layers import attributes, name_of
from porter.support.arrays import Array

# QLinearAdd and its like take each operand with its scale and zero point, and then those of the result.
_PLAIN = ("Add", "Mul", "MatMul", "Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "AveragePool")
_PARTS = ("levels", "scales", "zeros")
_OWN_ATTRIBUTES = ("channels_last", "opset")
#: The operators that round, besides those that start with QLinear.
ROUNDING = (
    "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QGemm",
    "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QAttention",
    "DynamicQuantizeLSTM", "QEmbedLayerNormalization", "QMoE",
)  # fmt: skip


def rounds(node: NodeProto) -> bool:
    return node.op_type in ROUNDING or node.op_type.startswith("QLinear")


def _unpacked(packed: Array, bits: int) -> Array:
    """Split each byte of the last axis into its values, the lowest bits first."""
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(parts.reshape(*packed.shape[:-1], -1))


class QuantizedOperators:
    """Rewrites the nodes of one graph. It leaves a node as it is if it does not know its form."""

    def __init__(
        self, nodes: Sequence[NodeProto], constant: Callable[[str], Array | None], add: Callable[[str, Array], str]
    ) -> None:
        """`constant` reads a stored tensor. `add` stores a new one, and gives its name."""
        self._nodes, self._constant, self._add = nodes, constant, add
        self._makers = {name: node for node in nodes for name in node.output}
        self._readers: dict[str, list[NodeProto]] = {}
        for node in nodes:
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
        #: The first outputs of the nodes that an earlier one has taken in.
        self._absorbed: set[str] = set()
        self._before: list[NodeProto] = []
        self._rules: Mapping[str, Callable[[NodeProto, list[str]], list[NodeProto] | None]] = {
            **dict.fromkeys((f"QLinear{name}" for name in _PLAIN), self._plain),
            "QLinearConv": self._convolution,
            "QLinearConcat": self._concatenation,
            "QGemm": self._gemm,
            "MatMulInteger": self._integer_product,
            "ConvInteger": self._integer_product,
            "DynamicQuantizeMatMul": self._dynamic_product,
            "MatMulIntegerToFloat": self._product_to_float,
            "MatMulNBits": self._block_product,
            "DynamicQuantizeLSTM": self._recurrence,
        }

    def rewritten(self) -> list[NodeProto]:
        found: list[NodeProto] = []
        for node in self._nodes:
            if node.output[0] not in self._absorbed:
                self._before, rule = [], self._rules.get(node.op_type)
                # Optional inputs at the end may be left out.
                written = rule(node, [*node.input, *[""] * 12]) if rule else None
                found += [*self._before, *written] if written else [node]
        return found

    def _real(self, owner: NodeProto, levels: str, scale: str, zero: str, **settings: Any) -> str:
        name = f"{owner.output[0]}/operand_{len(self._before)}"
        self._before.append(helper.make_node("DequantizeLinear", [levels, scale, zero], [name], name, **settings))
        return name

    def _in_floats(
        self, node: NodeProto, operator: str, operands: Sequence[str], scale: str, zero: str
    ) -> list[NodeProto] | None:
        """The float operator, and the quantizer of its result if that has a scale."""
        settings: dict[str, Any] = attributes(node)
        if settings.get("channels_last"):
            return None
        result = f"{node.output[0]}/real" if scale else node.output[0]
        kept = {name: value for name, value in settings.items() if name not in _OWN_ATTRIBUTES}
        plain = helper.make_node(operator, operands, [result], name_of(node), **kept)
        quantizer = helper.make_node("QuantizeLinear", [result, scale, zero], node.output, f"{name_of(node)}/quantize")
        return [plain, quantizer] if scale else [plain]

    def _plain(self, node: NodeProto, given: list[str]) -> list[NodeProto] | None:
        count = 2 if node.op_type.endswith(("Add", "Mul")) else 1
        operands = [self._real(node, *given[3 * place : 3 * place + 3], axis=-1) for place in range(count)]
        return self._in_floats(node, node.op_type.removeprefix("QLinear"), operands, *given[3 * count : 3 * count + 2])

    def _concatenation(self, node: NodeProto, given: list[str]) -> list[NodeProto] | None:
        operands = [self._real(node, *given[start : start + 3]) for start in range(2, len(node.input), 3)]
        return self._in_floats(node, "Concat", operands, *given[:2])

    def _with_bias(self, node: NodeProto, given: list[str], bias: str, axis: int) -> list[str] | None:
        """Such a bias is in units of the input's scale times the weight's."""
        operands = [self._real(node, *given[:3]), self._real(node, *given[3:6], axis=axis)]
        first, second = self._constant(given[1]), self._constant(given[4])
        if first is None or second is None:
            return None
        if bias:
            operands.append(self._real(node, bias, self._add(f"{bias}/scale", first * second), "", axis=-1))
        return operands

    def _convolution(self, node: NodeProto, given: list[str]) -> list[NodeProto] | None:
        operands = self._with_bias(node, given, given[8], axis=0)
        return self._in_floats(node, "Conv", operands, *given[6:8]) if operands else None

    def _gemm(self, node: NodeProto, given: list[str]) -> list[NodeProto] | None:
        settings = attributes(node)
        operands = self._with_bias(node, given, given[6], axis=0 if settings.get("transB") else 1)
        return (
            self._in_floats(node, "Gemm", operands, *given[7:9]) if operands and settings.get("alpha", 1) == 1 else None
        )

    def _only_reader(self, name: str, operator: str) -> NodeProto | None:
        readers = self._readers.get(name, [])
        return readers[0] if len(readers) == 1 and readers[0].op_type == operator else None

    def _integer_product(self, node: NodeProto, given: list[str]) -> list[NodeProto] | None:
        """`quantize_dynamic` casts the integer sums, and multiplies them by the product of both operands' scales."""
        cast = self._only_reader(node.output[0], "Cast")
        scaling = self._only_reader(cast.output[0], "Mul") if cast else None
        if cast is None or scaling is None:
            return None
        both = self._makers.get(next((name for name in scaling.input if name != cast.output[0]), ""))
        if both is None or both.op_type != "Mul":
            return None
        is_product = node.op_type == "MatMulInteger"
        operands = [
            self._real(node, given[place], both.input[place], given[place + 2], axis=-1 if is_product else 0)
            for place in range(2)
        ]
        self._absorbed |= {cast.output[0], scaling.output[0]}
        operator = "MatMul" if is_product else "Conv"
        return [helper.make_node(operator, operands, scaling.output, name_of(node), **attributes(node))]

    def _product(self, node: NodeProto, operands: list[str], bias: str) -> list[NodeProto]:
        product = f"{node.output[0]}/product" if bias else node.output[0]
        nodes = [helper.make_node("MatMul", operands, [product], name_of(node))]
        return [*nodes, helper.make_node("Add", [product, bias], node.output, f"{product}/add")] if bias else nodes

    def _dynamic_product(self, node: NodeProto, given: list[str]) -> list[NodeProto]:
        return self._product(node, [given[0], self._real(node, *given[1:4], axis=-1)], given[4])

    def _product_to_float(self, node: NodeProto, given: list[str]) -> list[NodeProto]:
        operands = [self._real(node, *given[place:6:2], axis=-1) for place in range(2)]
        return self._product(node, operands, given[6])

    def _recurrence(self, node: NodeProto, given: list[str]) -> list[NodeProto] | None:
        """Its two matrices are those of an LSTM, transposed. Each direction has a scale, or each of its columns."""
        matrices = []
        for levels, scale, zero in ((given[1], *given[8:10]), (given[2], *given[10:12])):
            parts = [part for part in map(self._constant, (levels, scale, zero)) if part is not None]
            if len(parts) < len(_PARTS):
                return None
            arranged = [parts[0].swapaxes(1, 2), *(part.reshape(len(parts[0]), -1, 1) for part in parts[1:])]
            stored = [self._add(f"{levels}/{role}", values) for role, values in zip(_PARTS, arranged, strict=True)]
            matrices.append(self._real(node, *stored))
        return [
            helper.make_node("LSTM", [given[0], *matrices, *given[3:8]], node.output, name_of(node), **attributes(node))
        ]

    def _block_product(self, node: NodeProto, given: list[str]) -> list[NodeProto] | None:
        """MatMulNBits holds a row of packed blocks for each output, with a scale and a zero point for each block."""
        settings, (packed, scales, zeros) = attributes(node), map(self._constant, given[1:4])
        bits, outputs, block = settings.get("bits", 4), settings["N"], settings["block_size"]
        has_plain_zeros = not given[3] or (zeros is not None and zeros.dtype == np.uint8)
        if packed is None or scales is None or given[4] or not has_plain_zeros or 8 % bits:
            return None
        levels = _unpacked(packed.reshape(outputs, -1), bits)[:, : settings["K"]]
        scales = scales.reshape(outputs, -1)
        if zeros is None:
            zeros = np.full(scales.shape, 1 << bits - 1, np.uint8)
        else:
            zeros = _unpacked(zeros.reshape(outputs, -1), bits)[:, : scales.shape[1]]
        parts = zip(_PARTS, (levels, scales, zeros), strict=True)
        stored = [self._add(f"{given[1]}/{role}", values.T) for role, values in parts]
        return self._product(node, [given[0], self._real(node, *stored, axis=0, block_size=block)], given[5])
