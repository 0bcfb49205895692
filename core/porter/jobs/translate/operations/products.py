"""Matrix products and Fourier transforms."""

from dataclasses import replace

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression, call
from porter.jobs.translate.values import Value, plain
from porter.network.steps import Step
from porter.network.translator import Translator

_TRANSFORMS = {"FFT": "fft", "IFFT": "ifft", "RFFT": "rfft", "IRFFT": "irfft"}


def _operand(code: Code, x: Value, *, is_transposed: object) -> Value:
    order = plain(x.rank)
    return code.arranged(x, (*order[:-2], order[-1], order[-2]) if is_transposed else order)


def _product(code: Code, step: Step, left: Value, right: Value) -> Value:
    settings = step.settings
    left = _operand(code, left, is_transposed=settings.get("transpose_a") or settings.get("adj_x"))
    right = _operand(code, right, is_transposed=settings.get("transpose_b") or settings.get("adj_y"))
    result = code.result(f"{left} @ {right}")
    # A product of two batches of matrices is no image, so its axes stay where they are.
    return replace(result, channels=1) if right.rank > 3 else result


def _einsum(code: Code, step: Step, *operands: Value) -> Value:
    result = code.result(call("torch.einsum", step.settings["equation"], *map(Expression, operands)))
    return replace(result, channels=1) if all(operand.rank > 3 for operand in operands) else result


def _fourier(code: Code, step: Step, x: Value, sizes: Value | None = None) -> str:
    name, is_2d = step.kind.removeprefix("tf.").removesuffix("2D"), step.kind.endswith("2D")
    length = None if sizes is None else code.integers(sizes)
    if is_2d:
        return call(f"torch.fft.{_TRANSFORMS[name]}2", Expression(x), s=length)
    return call(f"torch.fft.{_TRANSFORMS[name]}", Expression(x), n=length and length[0])


TRANSLATORS = [
    *(
        Translator(f"tf.{name}", _product, any_layout=True)
        for name in ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
    ),
    Translator("tf.Einsum", _einsum),
    *(Translator(f"tf.{name}{ending}", _fourier) for name in _TRANSFORMS for ending in ("", "2D")),
]
