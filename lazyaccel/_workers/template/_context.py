"""The multiprocessing context, and its way of starting a Process."""

import os
import sys
from functools import partial
from multiprocessing import context, pool, popen_forkserver, resource_sharer, util
from typing import Any, NoReturn, SupportsIndex

assert sys.platform != "win32"
# ruff: noqa: E402
from ..sending import pickled, preparation
from ._template import template_for

_MOST_DESCRIPTORS = 200  # One message to the template holds about 250.

_contexts: dict[tuple[str, ...], "TemplateContext"] = {}


def context_for(preload: tuple[str, ...]) -> "TemplateContext":
    return _contexts.get(preload) or _contexts.setdefault(preload, TemplateContext(preload))


class TemplateContext(context.SpawnContext):
    _name = "forkserver"

    def __init__(self, preload: tuple[str, ...]) -> None:
        self._preload = preload
        # A class, since programs derive from it.
        vars(self)["Process"] = type("TemplateProcess", (TemplateProcess,), {"_preload": preload})
        vars(self)["Pool"] = partial(_Pool, context=self)

    def set_forkserver_preload(self, *_: object, **__: object) -> NoReturn:
        raise ValueError("this context's modules are fixed: use lazyaccel.get_context(preload=...)")

    def __reduce__(self) -> tuple[Any, ...]:
        return context_for, (self._preload,)


class TemplateProcess(context.ForkServerProcess):
    _start_method = None  # type: ignore[assignment]  # A worker's default is its parent's.
    _preload: tuple[str, ...]

    @staticmethod
    def _Popen(process: Any) -> Any:
        vars(util)["_flush_std_streams"]()
        settings = pickled(preparation(process.name))
        descriptors: Any = _Descriptors()
        context.set_spawning_popen(descriptors)
        try:
            message = pickled(process, prefix=settings)
        finally:
            context.set_spawning_popen(None)
        return template_for(process._preload).use(
            lambda server: server.fork(message, descriptors.inherited, dict(os.environ), (0, 1, 2))
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if type(self).__module__ != __name__:
            return super().__reduce_ex__(protocol)
        return object.__new__, (TemplateProcess,), vars(self)  # A context's class has no name.


class _Pool(pool.Pool):
    """Sends a notebook's functions whole. The standard one would wait for ever on them."""

    def _setup_queues(self: Any) -> None:
        vars(pool.Pool)["_setup_queues"](self)
        writer = self._inqueue._writer
        self._quick_put = lambda task: writer.send_bytes(pickled(task))


class _Descriptors:
    """Collects those that a process's pickle refers to, for the worker to inherit."""

    def __init__(self) -> None:
        self.inherited: list[int] = []

    def duplicate_for_child(self, fd: int) -> object:
        if len(self.inherited) >= _MOST_DESCRIPTORS:  # a model's tensors, say
            return resource_sharer.DupFd(fd)
        self.inherited.append(fd)
        return popen_forkserver._DupFd(len(self.inherited) - 1)

    def DupFd(self, duplicate: object) -> object:
        return duplicate
