"""`defer()` with the options that concern workers. Programs import this as they start."""

from .._defer import importing, switch


def defer(*questions: str, clean_workers: bool = False, claim: bool = False) -> None:
    """Keep this process forkable until it really uses an accelerator.

    From now on, a question such as `torch.cuda.is_available()` is answered by the package itself,
    in a disposable copy of this process, and a torch model that is moved to the GPU waits in host
    memory. The first real use starts the runtime as always. Call it before the imports that ask.
    It imports no framework.

    `questions` are further functions to treat so, each named as "module:attribute". Name only
    those that return plain data and are not called for their effects.

    `clean_workers` is for a parent that computes on the GPU: multiprocessing's workers are no
    longer forked from it. With `claim`, each process calls `claim(share=True)` just before it
    starts the runtime. A later call can turn an option on, but never off.

    Raises:
        ValueError: A question's name is malformed.

    Example:
        >>> lazyaccel.defer("mypackage.gpu:count")
        >>> import bitsandbytes, mypackage
        >>> lazyaccel.is_fork_safe()
        True
    """
    switch.defer(*questions)
    if clean_workers:
        use_clean_workers()
    if claim:
        from .at_start import claim_at_start

        claim_at_start()


def use_clean_workers() -> None:
    """Make clean workers the default, in a program that imports multiprocessing or its copy."""
    for package in ("multiprocessing", "multiprocess"):
        importing.after_import(package, lambda package=package: _take_over(package))  # type: ignore[misc]


def _take_over(package: str) -> None:
    __import__("multiprocessing")  # Its own turn must not come while `clean` is half imported.
    from .clean import take_over

    take_over(package)
