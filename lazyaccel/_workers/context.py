"""A multiprocessing context whose workers are forked from a template."""

import multiprocessing
import sys
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from multiprocessing import context, pool, resource_tracker, util
from typing import Any, NoReturn, SupportsIndex

from .sending import Settings, current_settings, pickled

Names = tuple[str, ...]

_contexts: dict[tuple[Names, Names], "TemplateContext"] = {}


def get_context(
    preload: Iterable[str] = (), *, import_once: Iterable[str] = ()
) -> context.SpawnContext:
    """Return a multiprocessing context whose workers are clean, and start in milliseconds.

    Use it as you would the "spawn" context. Each worker is forked from a template, which has
    imported the installed packages in `preload`, and those that your own modules in `preload`
    import. Each worker runs your own modules itself. The modules in `import_once` run in the
    template, and all workers share their state. Where fork cannot be trusted, this is "spawn".

    Raises:
        TypeError: `preload` or `import_once` is not a list of strings.
        ValueError: One of them is not a module's name.
        LazyAccelError: Later, from a worker's `start()`, if importing one of them fails.

    Example:
        >>> context = lazyaccel.get_context(preload=["torch"])
        >>> with context.Pool(4) as pool:
        ...     losses = pool.map(train, seeds)
    """
    key = module_names("preload", preload), module_names("import_once", import_once)
    if not can_have_template():
        return multiprocessing.get_context("spawn")
    return _contexts.get(key) or _contexts.setdefault(key, TemplateContext(*key))


def can_have_template() -> bool:
    is_linux = sys.platform == "linux" and not getattr(sys, "frozen", False)
    # There is no forkserver where sockets cannot pass descriptors, as under eventlet.
    return is_linux and "forkserver" in multiprocessing.get_all_start_methods()


def module_names(argument: str, given: Iterable[str]) -> Names:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(given) if is_list else ()
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(f'{argument} must be a list of names, such as ["torch"], not {given!r}')
    for name in names:
        if not all(name.split(".")) or "/" in name:
            raise ValueError(f"{name!r} in {argument} is not the full name of a module")
    return tuple(dict.fromkeys(names))


class TemplateContext(context.SpawnContext):
    _name = "forkserver"

    def __init__(self, preload: Names, import_once: Names) -> None:
        self._modules = preload, import_once
        # A class, since programs derive from it.
        self.Process = type("TemplateProcess", (TemplateProcess,), {"_modules": self._modules})  # type: ignore[misc]
        self.Pool = partial(_Pool, context=self)  # type: ignore[method-assign]

    def set_forkserver_preload(self, *_: object, **__: object) -> NoReturn:
        raise ValueError("this context's modules are fixed: use lazyaccel.get_context(preload=...)")

    def __reduce__(self) -> tuple[Any, ...]:
        preload, import_once = self._modules
        return partial(get_context, import_once=import_once), (preload,)


class TemplateProcess(context.SpawnProcess):
    _start_method = None  # type: ignore[assignment]  # A worker's default is its parent's.
    _modules: tuple[Names, Names]

    @classmethod
    def _Popen(cls, process: Any) -> Any:
        if sys.platform != "linux":
            raise NotImplementedError("only Linux has templates")
        from . import template

        shared = template.shared_template(*cls._modules)
        return start(process, current_settings(process.name), shared)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if type(self).__module__ != __name__:
            return super().__reduce_ex__(protocol)
        # The class that a context has made cannot be found by its name.
        return object.__new__, (context.SpawnProcess,), {**vars(self), "_start_method": None}


def start(process: object, settings: Settings, template: Any) -> Any:
    """Run a Process in a worker of this template, and return the worker."""
    util._flush_std_streams()  # type: ignore[attr-defined, unused-ignore]
    descriptors: Any = _Descriptors(resource_tracker.getfd())
    outer = context.get_spawning_popen()  # This may be a signal handler's start().
    context.set_spawning_popen(descriptors)
    try:
        message = pickled(process)
    finally:
        context.set_spawning_popen(outer)
    return template.start_process(settings, message, descriptors.passed)


class _Descriptors:
    """Stands in for a Popen while a Process is pickled, and collects the descriptors to pass."""

    def __init__(self, *first: int | None) -> None:
        self.passed = list(first)

    def duplicate_for_child(self, descriptor: int) -> int:
        self.passed.append(descriptor)
        return len(self.passed) - 1

    def DupFd(self, position: int) -> object:
        return import_module("multiprocessing.popen_forkserver")._DupFd(position)


class _Pool(pool.Pool):
    """Sends a notebook's functions whole. The standard one would wait for ever on them."""

    def _setup_queues(self: Any) -> None:
        super()._setup_queues()  # type: ignore[misc]
        writer = self._inqueue._writer
        self._quick_put = lambda task: writer.send_bytes(pickled(task))
