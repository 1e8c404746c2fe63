"""Forks workers from a template: a fresh interpreter that has imported, and has not computed."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.context import SpawnContext

from ..._child.child import Child

__all__ = ["child_starter", "get_context"]


def get_context(preload: Iterable[str] = ()) -> SpawnContext:
    """Return a multiprocessing context whose workers are clean, and start in milliseconds.

    Use it as you would the "spawn" context. Each worker is forked from a template, which has
    imported the `preload` modules under `defer()`, so this process's own state does not matter.
    The template starts with the first worker. Where fork cannot be trusted, this is "spawn".

    Raises:
        TypeError: `preload` is not a list of strings.
        ValueError: One of them is not a module's name.
        LazyAccelError: Later, from a worker's `start()`, if importing one of them fails.

    Example:
        >>> context = lazyaccel.get_context(preload=["torch"])
        >>> with context.Pool(4) as pool:
        ...     losses = pool.map(train, seeds)
    """
    modules = _module_names(preload)
    if sys.platform != "win32" and _can_fork():
        from ._context import context_for

        return context_for(modules)
    return multiprocessing.get_context("spawn")


def child_starter(preload: Iterable[str]) -> Callable[[str, dict[str, str | None]], Child]:
    """What starts a Child that shares our output, given its target and changes to the variables."""
    modules = _module_names(preload)
    if sys.platform != "win32" and modules and _can_fork():
        from ._forked import start_child

        return partial(start_child, modules)
    return lambda target, env: Child(target, env=env, stdout=None, stderr=None)


def _can_fork() -> bool:
    if sys.platform == "darwin" or getattr(sys, "frozen", False):
        return False
    # eventlet's sockets cannot pass descriptors, which a forkserver needs.
    return "forkserver" in multiprocessing.get_all_start_methods()


def _module_names(preload: Iterable[str]) -> tuple[str, ...]:
    is_list = isinstance(preload, Iterable) and not isinstance(preload, str)
    names = tuple(preload) if is_list else ()
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(f'preload must be a list of names, such as ["torch"], not {preload!r}')
    for name in names:
        if not all(name.split(".")) or "/" in name:
            raise ValueError(f"cannot preload {name!r}: it is not the full name of a module")
    return tuple(dict.fromkeys(names))
