"""Records what detection asks of a machine, and gives the same answers later from memory.

A replayed machine's files are never written out: so a stranger's path can touch nothing, root is
denied what its owner was denied, and /sys's colons and links work on every platform.
"""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from .._errors import LazyAccelError
from . import clear_cache, files

Value = TypeVar("Value")

#: What `Machine.recall` can be asked for.
SECTIONS = ("answers", "builds", "facts", "modules")
_MOST_LINKS = 16


def replayable(name: str) -> Callable[[Callable[[], Value]], Callable[[], Value]]:
    """Put a fact that lies in no file under the root into snapshots, as `name`.

    The function takes no argument and returns what JSON keeps unchanged (lists, not tuples). It
    is not called under a snapshot that holds the fact.
    """

    def decorate(function: Callable[[], Value]) -> Callable[[], Value]:
        @wraps(function)
        def lookup() -> Value:
            return files.machine().recall("facts", name, function)

        return lookup

    return decorate


class NoFolderError(LazyAccelError, OSError):
    """There is nowhere to write a recording."""


class LinkError(ValueError):
    """A path cannot be followed to its end inside the root."""


class Replay(files.Machine):
    """A machine as a snapshot describes it. Paths in a snapshot have no leading slash."""

    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        self.platform = snapshot["platform"]
        self._snapshot = snapshot
        self._files: Mapping[str, str] = snapshot["files"]
        self._links: Mapping[str, str] = snapshot["links"]
        self._denied = set(snapshot["denied"])
        self._solid = {"", *self._files, *self._denied, *snapshot["present"]}
        self._entries: dict[str, set[str]] = {}
        for path in (*self._solid, *self._links):
            while path:
                path, _, name = path.rpartition("/")
                if path in self._entries:  # and so are the folders above it
                    self._entries[path].add(name)
                    break
                self._entries[path] = {name}
        self._solid.update(self._entries)

    @classmethod
    def load(cls, top: str) -> Replay:
        with open(f"{top}/{files.RECORDING}", encoding="ascii") as file:
            return cls(json.load(file))

    def read(self, path: str) -> str | None:
        found = self._find(path)
        if found is None or found in self._denied or found not in self._files:
            return None
        return self._files[found].strip()

    def names(self, path: str, prefix: str) -> list[str]:
        found = self._find(path)
        if found is None or found in self._denied:
            return []
        return sorted(name for name in self._entries.get(found, ()) if name.startswith(prefix))

    def link_name(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        found = self._find(folder)
        target = None if found is None else self._links.get(f"{found}/{name}".lstrip("/"))
        return None if target is None else target.rpartition("/")[2]

    def exists(self, path: str) -> bool:
        return self._find(path) is not None

    def can_use(self, node: str) -> bool:
        found = self._find(node)
        return found is not None and found not in self._denied

    def recall(self, section: str, name: str, find_out: Callable[[], Value]) -> Value:
        if name in self._snapshot[section]:
            return cast(Value, self._snapshot[section][name])
        if section == "answers":  # A child would ask the host's driver.
            return cast(Value, {"failure": "was not asked when this snapshot was taken"})
        return find_out()

    def resolve(self, path: str) -> str:
        """Where a path leads. A link that was recorded along with its contents is not followed."""
        here, ahead, followed = "", path.split("/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name == "..":
                if not here:
                    raise LinkError("leaves the snapshot's root")
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                there = f"{here}/{name}" if here else name
                if there in self._solid or there not in self._links:
                    here = there
                elif (followed := followed + 1) > _MOST_LINKS:
                    raise LinkError(f"passes through more than {_MOST_LINKS} links")
                else:
                    ahead += self._links[there].split("/")[::-1]
        return here

    def _find(self, path: str) -> str | None:
        try:
            found = self.resolve(path)
        except LinkError:
            return None
        return found if found in self._solid else None


class Recorder(files.Machine):
    """Passes each question on to another machine, and notes the answer."""

    def __init__(self, source: files.Machine) -> None:
        self.platform = source.platform
        self._source = source
        self._files: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._present: set[str] = set()
        self._denied: set[str] = set()
        self._recalled: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}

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
    top, source = files.root(), files.machine()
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
