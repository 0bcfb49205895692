"""Make a GPU compute as the CPU does. One model may use several libraries, so this covers all that are loaded."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off the shortcuts, such as TF32, that lose more than float32 rounding and would look like faults."""
    with ExitStack() as stack:
        if jax := sys.modules.get("jax"):
            stack.enter_context(jax.default_matmul_precision("highest"))
        if tf := sys.modules.get("tensorflow"):
            config = tf.config.experimental
            stack.callback(config.enable_tensor_float_32_execution, config.tensor_float_32_execution_enabled())
            config.enable_tensor_float_32_execution(False)
        if sys.modules.get("torch"):
            from porter.frameworks.torch import cuda

            cuda.turn_off_shortcuts(stack)
        yield


def rehearse(run: Callable[[], object]) -> None:
    """If torch uses a GPU, try a run with its indices checked. There, a bad one ends all CUDA work in the process."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        from porter.frameworks.torch import cuda

        with cuda.checking_as_on_cpu():
            run()
