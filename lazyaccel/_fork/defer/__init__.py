"""Answers frameworks' questions about their devices, so that only real use starts a runtime."""

from ._importing import adapt_on_import, is_on
from ._intercept import listeners

__all__ = ["defer", "is_on", "listeners"]

# Each module, with the adapter that changes it as soon as it has been imported.
_ADAPTERS = {
    "torch": "_torch",
    "triton.backends.nvidia.driver": "_triton",
    "triton.backends.amd.driver": "_triton",
    "cupy_backends.cuda.api.runtime": "_cupy",
    "cutlass.base_dsl.runtime.cuda": "_cutlass",
    "cuda.bindings.driver": "_bindings",
}


def defer() -> None:
    """Keep this process forkable until it really uses a GPU.

    From now on, questions such as `torch.cuda.is_available()` get the framework's own answer
    without starting CUDA or ROCm here. The first real use starts the runtime as always, and so
    does a question that cannot be answered exactly. Call it before the imports that ask. It imports
    no framework, and a second call does nothing.

    Example:
        >>> lazyaccel.defer()
        >>> import bitsandbytes
        >>> lazyaccel.is_fork_safe()
        True
    """
    adapt_on_import(_ADAPTERS)
