"""Answers frameworks' questions about their devices, so that only real use starts a runtime."""

from ._importing import adapt_on_import

# Each module, with the adapter that changes it as soon as it has been imported.
_ADAPTERS = {
    "torch.cuda": "_torch",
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
