"""Takes a snapshot, by noting what the real queries read."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from importlib import metadata
from typing import Any

from .. import _builds, _choice, _detect, _doctor, _registry
from .._errors import LazyAccelError
from .._host import replay, user
from . import _format, _variables
from ._anonymize import anonymize


def take() -> dict[str, Any]:
    """This machine as this process sees it, with nothing that identifies it."""
    with replay.recording() as recorder:
        _ask_everything()
    return {
        "format": _format.FORMAT,
        "version": _format.VERSION,
        "made_by": f"lazyaccel {_own_version()}",
        **anonymize({"env": _variables.relevant(os.environ), **recorder.notes()}),
    }


def save(snapshot: dict[str, Any], path: str) -> None:
    try:
        user.write(path, json.dumps(snapshot, indent=2) + "\n")
    except OSError as error:
        raise LazyAccelError(f"cannot write the snapshot to {path}: {error.strerror}") from None


def _ask_everything() -> None:
    for package in _builds.PACKAGES:
        _builds.is_installed(package)
        _builds.build_of(package)
    for name in _registry.backends():
        _registry.built_by(name)
        _detect.probe(name)  # First, since the details may wake a device and change its files.
        _detect.devices(name)
    for asker in (None, *_registry.known_packages()):
        with suppress(ValueError):  # A bad LAZYACCEL_BACKEND is worth a bug report too.
            _choice.current(package=asker)
    with suppress(ValueError):
        _doctor.findings()


def _own_version() -> str:
    try:
        return metadata.version("lazyaccel")
    except metadata.PackageNotFoundError:  # run from a source tree
        return "(not installed)"
