"""What passes between a parent and any kind of worker: its settings, and pickles."""

import io
import multiprocessing
import os
import pickle
import signal
import struct
import sys
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from multiprocessing import spawn
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

from .._errors import LazyAccelError
from .._host.forks import after_fork, no_fork
from .import_watch import watching

NUMBER = struct.Struct("q")  # a pid, an exit code or a length
MOST_DESCRIPTORS = 250  # in one message on a socket
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

#: What the main script defines under its guard, which a worker's copy of it lacks.
guarded_names: set[str] = set()
after_fork(guarded_names.clear)


class PreloadError(LazyAccelError):
    """A module could not be preloaded, and trying again would not help."""


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from another process: its traceback there, as text."""


class Settings(NamedTuple):
    """The two halves of what `spawn.prepare` takes."""

    basics: dict[str, Any]  # the parent's path, folder, arguments and key
    main: dict[str, str]  # where its main script is

    def for_a_fork(self) -> "Settings":
        """A template has the parent's path already, with whatever its modules have added."""
        return Settings({k: v for k, v in self.basics.items() if k != "sys_path"}, self.main)


def current_settings(name: str) -> Settings:
    with no_fork:
        chosen = multiprocessing.get_start_method(allow_none=True)
        data = spawn.get_preparation_data(name)
        if chosen is None:  # That has fixed the start method, which is the application's to choose.
            multiprocessing.set_start_method(None, force=True)
            data.pop("start_method", None)
    data["authkey"] = bytes(data["authkey"])  # Its own class refuses to be pickled.
    data.pop("init_main_from_path", None)
    if module := data.pop("init_main_from_name", None):
        return Settings(data, {"init_main_from_name": module})
    script = main_script()
    path = os.path.join(data["orig_dir"] or "", script or "")
    return Settings(data, {"init_main_from_path": os.path.normpath(path)} if script else {})


def import_as_worker(module: str, main: dict[str, str]) -> list[str]:
    """Import a module, or for "__main__" the parent's script, as "spawn" does.

    If this returns any names, it has stopped because the template imported those too early.
    """
    with importing_main(), watching() as too_early:
        if module == "__main__":
            spawn.prepare(main)
        else:
            __import__(module)
    return too_early


@contextmanager
def importing_main() -> Iterator[None]:
    """Stop an unguarded script from starting workers, each of which would import it in turn."""
    process: Any = multiprocessing.current_process()
    before, process._inheriting = is_importing_main(), True
    try:
        yield
    finally:
        process._inheriting = before


def is_importing_main() -> bool:
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def main_script() -> str | None:
    """The file that a worker runs again. A prompt has none, and a package's is never run again."""
    main = sys.modules["__main__"]
    if getattr(sys, "frozen", False):  # Its __file__ does not exist.
        return None
    if f".{getattr(getattr(main, '__spec__', None), 'name', '')}".endswith(".__main__"):
        return None
    # Python removes __file__ after the script's last line, while its jobs may still be waiting.
    loader = None if hasattr(sys, "ps1") else getattr(main, "__loader__", None)
    path = getattr(main, "__file__", None) or getattr(loader, "path", "<stdin>")
    # From Python 3.13, the prompt is itself a module.
    return None if path.endswith("<stdin>") or f"{os.sep}_pyrepl{os.sep}" in path else str(path)


def set_ignored(number: int, is_ignored: bool) -> None:
    """Give a signal the handler that a new Python has, if its parent ignores it or does not."""
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    if signal.getsignal(number) in (usual, signal.SIG_IGN):  # A preloaded module's own stays.
        signal.signal(number, signal.SIG_IGN if is_ignored else usual)


def is_in_a_package_folder(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY)


def file_stamp(path: str) -> object:
    """A value that changes when the file does."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def pickled(value: object, *, prefix: bytes = b"", kind: Any = None) -> bytes:
    """Pickle as multiprocessing does, which knows connections and, with torch, shares tensors.

    Such a pickle may be loaded only once.
    """
    file = io.BytesIO()
    file.write(prefix)
    kind = kind or (ForkingPickler if main_script() else by_value_pickler())
    kind(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()  # This is no copy.


@cache
def by_value_pickler() -> Any:
    """A ForkingPickler that sends whole the functions and classes that a worker cannot import."""
    try:
        base = import_module("cloudpickle").CloudPickler
    except ImportError:
        return _ImportableOnly

    class ByValue(base):  # type: ignore[misc, valid-type]
        dispatch_table = ChainMap(ForkingPickler._extra_reducers, base.dispatch_table)  # type: ignore[attr-defined]

        def reducer_override(self, value: object) -> Any:
            # cloudpickle would copy all of the script's, and each copy has globals of its own.
            return NotImplemented if is_in_the_script(value) else super().reducer_override(value)

    return ByValue


class _ImportableOnly(ForkingPickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, FunctionType | type) or is_in_the_script(value):
            return NotImplemented
        if value.__module__ != "__main__" and "<" not in value.__qualname__:
            return NotImplemented
        by_value_pickler.cache_clear()  # A notebook can follow this advice without a restart.
        raise LazyAccelError(
            f"a worker cannot import {value.__qualname__}. Install cloudpickle, or define it at "
            "the top level of a module and import it from there."
        )


def is_in_the_script(value: object) -> bool:
    """Whether it is a function or class that a worker has once it has run the main script."""
    if not isinstance(value, FunctionType | type) or value.__module__ != "__main__":
        return False
    found: object = sys.modules["__main__"]
    for name in (names := value.__qualname__.split(".")):
        found = getattr(found, name, None)
    return found is value and names[0] not in guarded_names and bool(main_script())
