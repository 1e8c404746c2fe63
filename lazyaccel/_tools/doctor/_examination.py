"""Gathers the findings on each backend and on the installs, and sums them up."""

import os
from collections.abc import Iterator, Sequence

from ... import _detect
from ..._backends import registry
from ..._detect import OVERRIDE_VARIABLE, current, device_count
from ..._errors import LazyAccelError
from ..._host import files
from ..._words import counted
from ..vendors import Finding
from . import _frameworks, _installs, _states, _trial

_ON_THE_CPU = "No fault. This process would use the CPU."


def findings(*, tries: bool = True) -> tuple[Finding, ...]:
    """All that doctor has to say, faults first. If it `tries` a runtime, it does so in a child."""
    if files.root() and not files.exists("/"):
        raise LazyAccelError(f"{files.ROOT_VARIABLE}={files.root()!r} is not a folder: unset it.")
    try:
        by_backend = {name: list(_examine(name, tries)) for name in registry.backends()}
        of_installs = _installs.findings() or []
    except OSError as error:
        raise LazyAccelError(f"the machine could not be read: {error}") from error
    has_working = any(_works(name, found) for name, found in by_backend.items())
    found = [each for of_one in by_backend.values() for each in _excused(of_one, has_working)]
    if _states_found() - {"absent", "unknown"} or any(finding.is_fault for finding in found):
        # Windows and WSL2 leave every other vendor in doubt, which matters only to its own builds.
        found = [f for f in found if f.code != "unknown" or _is_wanted(str(f.backend))]
    found += (*of_installs, *_surroundings(found))
    return tuple(sorted(found, key=lambda finding: not finding.is_fault))


def summary(found: Sequence[Finding]) -> str:
    """The last word on these findings."""
    if faults := sum(finding.is_fault for finding in found):
        return f"Found {counted(faults, 'fault')}."
    present = [name for name in _accelerators() if registry.inventory(name).visible]
    in_doubt = dict.fromkeys(str(f.backend) for f in found if f.code == "unknown")
    if chosen := current():
        if not (count := device_count(chosen)):
            return f"No fault was found, but {OVERRIDE_VARIABLE} chooses {chosen}, with no device."
        seen = counted(count, "device")
        return f"No fault. This process would use {chosen}, with {seen}.\n{_checked(chosen)}"
    if os.environ.get(OVERRIDE_VARIABLE):
        return _ON_THE_CPU
    for name in present:
        if users := _frameworks.users_without_framework(name, found):
            return f"No fault. {' and '.join(users)} can use {name}.\n{_checked(name)}"
    told = {finding.backend for finding in found if finding.code == "not-built"}
    if idle := [name for name in present if name not in told and _frameworks.has_builds(name)]:
        return (
            f"No fault. {' and '.join(idle)} can be used once a framework for it is installed."
            f"\n{_checked(idle[0])}"
        )
    if in_doubt:
        return (
            f"No fault was found, but it is not known whether {' or '.join(in_doubt)} can be used."
        )
    if present or any(f.backend in _accelerators() and f.code != "plugin" for f in found):
        return _ON_THE_CPU
    return "No fault. No accelerator was found."


def _checked(name: str) -> str:
    """What "No fault" rests on."""
    built = _frameworks.builds_for(name, registry.inventory(name))
    of_installs = _installs.findings()
    unread = {each.package for each in of_installs or () if each.code == "unreadable-library"}
    built = [build for build in built if build.package not in unread]
    has_archs = any(device.arch for device in registry.inventory(name, masked=False).devices)
    by_code = [build.package for build in built if build.archs and has_archs]
    by_label = [build.package for build in built if build.package not in by_code]
    parts = ["the driver, the permissions and the masks"]
    if by_code:
        parts.append(f"the device code in {', '.join(by_code)}")
    if by_label:
        parts.append(f"the build, but not the device code, of {', '.join(by_label)}")
    if built and of_installs is not None:
        parts.append("their requirements" + " and libraries" * (files.platform() == "linux"))
    if _trial.outcome(name) is True:
        parts.append("that the runtime starts")
    option = " --package torch" * ("torch" in by_code + by_label)
    further = "Only its framework can try it for real."
    if option or registry.get(name).tools().list_devices:
        further = f"`lazyaccel verify{option}` tries it for real."
    return (
        f"Checked: {'; '.join(parts)}. {further}\n"
        "If only forked workers fail, `lazyaccel check-import MODULE` finds the import to blame."
    )


def _accelerators() -> list[str]:
    """The backends but for a last resort, whose devices are the others' again, or CPUs."""
    return [name for name in registry.backends() if not registry.get(name).last_resort]


def _states_found() -> set[str]:
    return {registry.inventory(name, masked=False).state for name in _accelerators()}


def _examine(name: str, tries: bool) -> Iterator[Finding]:
    backend = registry.get(name)
    # The details come first, since they can show that a device is of no use.
    found = registry.inventory(name, details=not backend.last_resort)
    hardware, built = registry.inventory(name, masked=False), _frameworks.builds_for(name, found)
    diagnose = backend.tools().diagnose
    own = list(diagnose(found, built)) if diagnose else []
    if hardware.state == "available":
        yield from _states.of_masks(backend, found)
    elif hardware.state != "absent" and not own:
        yield _states.of_hardware(backend, hardware, bool(built))
    of_machine = [finding for finding in own if finding.package is None]
    yield from _trial.judge(name, of_machine) if tries else of_machine
    yield from _frameworks.examine(backend, found, built, own)


def _is_wanted(name: str) -> bool:
    return bool(_detect.built_by(name) or registry.inventory(name, masked=False).devices)


def _works(name: str, found: Sequence[Finding]) -> bool:
    is_usable = name in _accelerators() and registry.inventory(name).state == "available"
    return is_usable and not any(finding.is_fault for finding in found)


def _excused(of_one: Sequence[Finding], has_working: bool) -> Iterator[Finding]:
    """One backend's findings, as notes if nobody seems to want its devices."""
    is_unwanted = any(
        finding.code == "not-built" and not _frameworks.built_by(str(finding.backend))
        for finding in of_one
    )
    for finding in of_one:
        backend = registry.get(str(finding.backend))
        is_integrated = backend.tools().is_integrated
        if finding.is_fault and (has_working or is_unwanted) and is_integrated and is_integrated():
            why = " beside a working one" if has_working else ", so that may be as meant"
            advice = f"It is an integrated GPU{why}. To use it: {finding.advice}"
            yield finding.replace(advice=advice, is_fault=False)
        else:
            yield finding.replace(is_fault=False) if backend.last_resort else finding


def _surroundings(found: Sequence[Finding]) -> Iterator[Finding]:
    if forced := os.environ.get(OVERRIDE_VARIABLE):
        problem = f"{OVERRIDE_VARIABLE}={forced!r} decides the backend, whatever is here."
        yield Finding(None, "override", problem, "Unset it to let lazyaccel choose.", False)
    is_explained = any(finding.code == "container" for finding in found)
    if _states_found() == {"absent"} and files.in_container() and not is_explained:
        problem = "This is a container, and no accelerator shows in it."
        advice = "If the host has one, start the container with it, as by `--gpus` or `--device`."
        yield Finding(None, "container", problem, advice, False)
