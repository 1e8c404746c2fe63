"""Takes a snapshot, by noting what the real queries read."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ... import __version__, _detect
from ..._backends import builds, registry
from ..._errors import LazyAccelError
from ..._host import files
from ..._host.cache import clear_cache
from ..extensions import installed_extensions
from . import _format
from ._anonymize import anonymize
from ._simulate import relevant_variables

Value = TypeVar("Value")
_SECTIONS = ("answers", "builds", "facts", "modules", "packages")


def take() -> dict[str, Any]:
    """This machine as this process sees it, with nothing that identifies it."""
    with recording() as recorder:
        _ask_everything()
    return {
        "format": _format.FORMAT,
        "version": _format.VERSION,
        "made_by": f"lazyaccel {__version__}",
        **anonymize({"env": relevant_variables(os.environ), **recorder.notes()}),
    }


def save(snapshot: dict[str, Any], path: str) -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(json.dumps(snapshot, indent=2) + "\n")
    except OSError as error:
        raise LazyAccelError(f"cannot write the snapshot to {path}: {error.strerror}") from None


def _ask_everything() -> None:
    from .. import doctor  # It is slow to import, and `simulate` does not need it.

    registry.learn()
    for package in builds.PACKAGES:
        builds.is_installed(package)
        builds.build_of(package)
    for package in _detect.known_packages():
        doctor.version_of(package)
    for package in (*builds.PACKAGES, *installed_extensions()):
        _detect.builds(package)
    for name in registry.backends():
        _detect.built_by(name)
        _detect.probe(name)  # First, since the details may wake a device and change its files.
        _detect.devices(name, visible=False)  # A replay may try another mask.
        if _detect.devices(name):
            _detect.free_memory(name)
    for asker in (None, *_detect.known_packages()):
        with suppress(ValueError):  # A bad LAZYACCEL_BACKEND is worth a bug report too.
            _detect.current(package=asker)
    with suppress(ValueError):
        doctor.findings()


@contextmanager
def recording() -> Iterator["Recorder"]:
    """Note all that detection learns inside the block. It starts with nothing cached."""
    top, source = files.root(), files.machine()
    recorder = files.machines[top] = Recorder(source)
    clear_cache()
    try:
        yield recorder
    finally:
        files.machines[top] = source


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
