"""Turns a fresh fork of the template into what a spawned child of the parent would be."""

import ctypes
import io
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver

assert sys.platform != "win32"
# ruff: noqa: E402
from ..._host import after_fork
from ._traits import take_traits

_c_flush = ctypes.CDLL(None).fflush


def become_worker(
    standard: Callable[..., int],
    variables_then: dict[str, str],
    kept_open: int,
    inbox: int,
    fds: list[int],
    unused: list[int],
    handlers: object,
) -> int:
    """Stands in front of the forkserver's `standard` start of a worker. Returns the exit code."""
    vars(forkserver)["_serve_one"] = standard
    template = os.getppid()
    try:
        variables, streams, traits = pickle.loads(_read(inbox, forkserver.read_signed(inbox)))
    except EOFError:  # The template turned out to be spoilt, or the parent has gone.
        return 1
    _take_variables(variables_then, variables)
    for number in reversed(streams):
        os.dup2(fds[-1], number)
        os.close(fds.pop())
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.write_through:
        sys.stdout.reconfigure(line_buffering=os.isatty(1))
    take_traits(traits)
    sys.path_importer_cache.clear()  # It remembers for ever that a folder did not exist.
    _reseed()
    # The parent takes this pipe's closing for the worker's end, so hold it past the template's.
    status = [os.dup(unused[1])]
    after_fork(lambda: os.close(status.pop()) if status else None)
    code = standard(inbox, fds, [*unused, kept_open], handlers)
    flush()
    if status and os.getppid() != template:
        with suppress(OSError):
            forkserver.write_signed(status[0], code & 0xFF)
    return code


def flush() -> None:
    """Write out what Python and C have buffered, which `os._exit` does not."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # closed, None, or whatever a program has put there
            stream.flush()
    _c_flush(None)


def _read(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.read(descriptor, size - len(data))):
            raise EOFError
        data += more
    return data


def _take_variables(then: dict[str, str], now: dict[str, str]) -> None:
    """Follow the parent's changes since the template began. What a preloaded module set stays."""
    for name in then.keys() - now.keys():
        os.environ.pop(name, None)
    os.environ.update(now.items() - then.items())


def _reseed() -> None:
    """Or every worker would draw the same numbers. Python's `random` sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
