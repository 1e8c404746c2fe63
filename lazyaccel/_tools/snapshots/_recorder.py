"""Notes what detection asks of a machine, and puts such notes where detection will find them."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from ..._errors import LazyAccelError
from ..._host import clear_cache, files, root

Value = TypeVar("Value")
_SECTIONS = ("answers", "builds", "facts", "modules", "packages")


class NoFolderError(LazyAccelError, OSError):
    """There is nowhere to write a recording."""


class Recorder(files.Machine):
    """Passes each question on to another machine, and notes the answer."""

    def __init__(self, source: files.Machine) -> None:
        self.platform = source.platform
        self._source = source
        self._files: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._present: set[str] = set()
        self._denied: set[str] = set()
        self._recalled: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}

    def read(self, path: str) -> str | None:
        text = self._source.read(path)
        if text is not None:
            self._files.setdefault(path.strip("/"), text)
        return text

    def names(self, path: str, prefix: str) -> list[str]:
        found = self._source.names(path, prefix)
        self._present.update(f"{path.rstrip('/')}/{name}".lstrip("/") for name in found)
        return found

    def link_name(self, path: str) -> str | None:
        name = self._source.link_name(path)
        if name is not None:
            self._links[path.strip("/")] = f".../{name}"  # The rest of the target was not read.
            self.exists(path)
        return name

    def exists(self, path: str) -> bool:
        found = self._source.exists(path)
        if found:
            self._present.add(path.strip("/"))
        return found

    def can_use(self, node: str) -> bool:
        allowed = self._source.can_use(node)
        if self.exists(node) and not allowed:
            self._denied.add(node.strip("/"))
        return allowed

    def recall(self, section: str, name: str, find_out: Callable[[], Value]) -> Value:
        value = self._recalled[section][name] = self._source.recall(section, name, find_out)
        return value

    def notes(self) -> dict[str, Any]:
        """All that was learnt, as the parts of a snapshot."""
        return {
            "platform": self.platform,
            "files": dict(sorted(self._files.items())),
            "links": dict(sorted(self._links.items())),
            "present": sorted(self._present - self._denied - {"", *self._files}),
            "denied": sorted(self._denied),
            **self._recalled,
        }


@contextmanager
def recording() -> Iterator[Recorder]:
    """Note all that detection learns inside the block. It starts with nothing cached."""
    top, source = root(), files.machine()
    recorder = files.machines[top] = Recorder(source)
    clear_cache()
    try:
        yield recorder
    finally:
        files.machines[top] = source


@contextmanager
def root_holding(snapshot: Mapping[str, Any]) -> Iterator[str]:
    """A temporary folder that, as LAZYACCEL_ROOT, stands for a snapshot that has been checked."""
    try:
        owner, top = os.getpid(), os.path.abspath(tempfile.mkdtemp(prefix="lazyaccel-"))
    except OSError as error:
        raise NoFolderError(
            f"a simulated machine needs a temporary folder ({error}). Name one in TMPDIR."
        ) from error
    try:
        with open(f"{top}/{files.RECORDING}", "w", encoding="ascii") as file:
            json.dump(snapshot, file)
        yield top
    finally:
        files.machines.pop(top, None)
        if os.getpid() == owner:  # A forked child may leave the block before its parent does.
            shutil.rmtree(top, ignore_errors=True)
