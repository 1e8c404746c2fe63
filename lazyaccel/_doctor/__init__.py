"""Crosses what is installed with what is there, and says what is wrong and what to do."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from .. import _registry
from .._backends._finding import Finding
from .._choice import OVERRIDE_VARIABLE, current
from .._detect import device_count
from .._errors import LazyAccelError
from .._host import ROOT_VARIABLE, files
from .._words import counted
from . import _frameworks, _states


def findings() -> tuple[Finding, ...]:
    """All that doctor has to say, faults first. It starts no runtime in this process."""
    if files.root() and not files.exists("/"):
        raise LazyAccelError(f"{ROOT_VARIABLE}={files.root()!r} is not a folder: unset it.")
    try:
        by_backend = {name: list(_examine(name)) for name in _registry.backends()}
    except OSError as error:
        raise LazyAccelError(f"the machine could not be read: {error}") from error
    has_working = any(_works(name, found) for name, found in by_backend.items())
    found = [_excused(finding, has_working) for of_one in by_backend.values() for finding in of_one]
    if any(_registry.inventory(name, masked=False).devices for name in _accelerators()):
        # Windows and WSL2 leave every other vendor in doubt, which matters only to its own builds.
        found = [f for f in found if f.code != "unknown" or _is_wanted(str(f.backend))]
    found += _surroundings()
    return tuple(sorted(found, key=lambda finding: not finding.is_fault))


def summary(found: Sequence[Finding]) -> str:
    """The last word on these findings."""
    if faults := sum(finding.is_fault for finding in found):
        return f"Found {counted(faults, 'fault')}."
    present = [name for name in _accelerators() if _registry.inventory(name).visible]
    if choice := current():
        seen = counted(device_count(choice), "device")
        return f"No fault. This process would use {choice}, with {seen}."
    if os.environ.get(OVERRIDE_VARIABLE):
        return "No fault. This process would use the CPU."
    if present:
        return f"No fault. {' and '.join(present)} can be used once a framework is installed."
    return "No fault. No accelerator was found."


def _accelerators() -> list[str]:
    """The backends but for a last resort, whose devices are the others' again, or CPUs."""
    return [name for name in _registry.backends() if not _registry.is_last_resort(name)]


def _examine(name: str) -> Iterator[Finding]:
    backend, hardware = _registry.get(name), _registry.inventory(name, masked=False)
    if hardware.state == "absent":
        return
    own = list(backend._diagnose(hardware, _frameworks.toolkits(name)))
    if hardware.state == "available":
        yield from _states.of_masks(backend, _registry.inventory(name))
    elif not own:
        yield _states.of_hardware(backend, hardware)
    yield from own
    if hardware.state not in ("unknown", "broken") and not backend._last_resort:
        yield from _frameworks.not_built_for(backend)


def _is_wanted(name: str) -> bool:
    return bool(_registry.built_by(name) or _registry.inventory(name, masked=False).devices)


def _works(name: str, found: Sequence[Finding]) -> bool:
    is_usable = name in _accelerators() and _registry.inventory(name).state == "available"
    return is_usable and not any(finding.is_fault for finding in found)


def _excused(finding: Finding, has_working: bool) -> Finding:
    backend = _registry.get(str(finding.backend))
    if finding.is_fault and has_working and backend._is_integrated():
        advice = f"It is an integrated GPU beside a working one. To use it too: {finding.advice}"
        return finding.replace(advice=advice, is_fault=False)
    return finding.replace(is_fault=False) if backend._last_resort else finding


def _surroundings() -> Iterator[Finding]:
    if forced := os.environ.get(OVERRIDE_VARIABLE):
        problem = f"{OVERRIDE_VARIABLE}={forced!r} decides the backend, whatever is here."
        yield Finding(None, "override", problem, "Unset it to let lazyaccel choose.", False)
    states = {_registry.inventory(name, masked=False).state for name in _accelerators()}
    if states == {"absent"} and files.in_container():
        problem = "This is a container, and no accelerator shows in it."
        advice = "If the host has one, start the container with it, as by `--gpus` or `--device`."
        yield Finding(None, "container", problem, advice, False)
