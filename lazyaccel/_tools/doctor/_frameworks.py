"""What the installed packages' builds mean for hardware that is here."""

from collections.abc import Iterator, Sequence

from ... import _detect
from ..._backends import builds, registry
from ..._backends.base import Backend
from ..._records import Build, Inventory
from ..extensions import installed_extensions, possible_backends
from ..vendors import Finding
from . import _installs, _loading

_NO_BUILD = "No current build supports this device, so use the CPU or another device."


def builds_for(name: str, found: Inventory) -> list[Build]:
    """The frameworks' builds for a backend, and if it has devices, the other packages'."""
    has_extensions = found.devices and not registry.get(name).last_resort
    extensions = installed_extensions() if has_extensions else ()
    built = (*built_by(name), *(each for each in extensions if _detect.is_built(name, each)))
    return [builds.describe(name, package) for package in built]


def built_by(name: str) -> list[str]:
    return [package for package in _detect.built_by(name) if package not in builds.BINDINGS]


def users_without_framework(name: str, found: Sequence[Finding]) -> list[str]:
    """The packages that reach a backend's devices by themselves, and have no finding."""
    unable = {finding.package for finding in found if finding.backend == name}
    built = (build.package for build in builds_for(name, registry.inventory(name)))
    return [each for each in built if each not in unable and _serves_alone(each)]


def _serves_alone(package: str) -> bool:
    """Whether a package needs no framework, and is not in doubt itself."""
    is_plugin = package.partition("_")[0] in builds.PACKAGES and "_" in package  # as jax_cuda12
    in_doubt = any(
        each.package == package and (each.is_fault or each.code == "unreadable-library")
        for each in _installs.findings() or ()
    )
    return _loading.stands_alone(package) and not (is_plugin or in_doubt)


def has_builds(name: str) -> bool:
    """Whether a framework could be had for a backend's devices."""
    suggest_build = registry.get(name).tools().suggest_build
    return not suggest_build or bool(suggest_build(registry.inventory(name), Build("torch", name)))


def is_framework(package: str) -> bool:
    return package in _detect.known_packages()


def examine(
    backend: Backend, found: Inventory, built: Sequence[Build], own: Sequence[Finding]
) -> Iterator[Finding]:
    """The findings about packages. `own` are those that the backend has made itself."""
    about = [finding for finding in own if finding.package]
    # A backend objects to every build if its own library is at fault, and no other build helps.
    is_explained = any(f.is_fault and f.code.startswith("library-") for f in own)
    if found.state == "available":
        for build in built:
            is_told = is_explained or any(f.package == build.package for f in own)
            about += _misses(backend, found, build, is_told)
    unable = {finding.package for finding in about if finding.is_fault}
    able = [build.package for build in built if build.package not in unable]
    for finding in about:
        # Many an environment holds a second framework that nobody runs, or that only logs.
        is_spare = finding.code != "no-code" and any(map(is_framework, able))
        is_note = is_spare or not is_framework(str(finding.package))
        yield finding.replace(is_fault=False) if is_note else finding
    if not backend.last_resort and (found.devices or found.state in ("no-driver", "denied")):
        yield from _not_built(backend, found, [build.package for build in built], able)


def _misses(backend: Backend, found: Inventory, build: Build, is_told: bool) -> Iterator[Finding]:
    package, tools = build.package, backend.tools()
    can_run = tools.can_run or (lambda build, device: None)
    devices = found.devices
    if len(found.visible) == len(devices) and not any(device.arch for device in devices):
        # Their order is not known, but they are all visible.
        devices = registry.inventory(backend.name, details=True, masked=False).devices
    missed = [
        position
        for position, device in enumerate(devices)
        if found.devices[position].index is not None and can_run(build, device) is False
    ]
    if missed:
        problem = backend.objection(found.replace(devices=devices).showing(missed), build)
        advice = _suggest(backend, found, [build]) or _NO_BUILD
        served = tuple(device for device in found.visible if can_run(build, device))
        if served and (masks := backend.restrict(served)):
            settings = " ".join(f"{name}={value}" for name, value in masks.items())
            advice = f"To use only the other devices, set {settings}. To use all: {advice}"
        # Nobody misses the processor's GPU while a card comes first.
        is_integrated = all(devices[n].integrated for n in missed)
        is_fault = not (is_integrated and found.visible[0] in served)
        yield Finding(backend.name, "no-code", f"{package} {problem}.", advice, is_fault, package)
    elif not is_told and (problem := _detect.objection_to(package, backend.name, found)):
        advice = _suggest(backend, found, [build]) or _NO_BUILD
        yield Finding(backend.name, "cannot-run", f"{package} {problem}.", advice, True, package)


def _not_built(
    backend: Backend, found: Inventory, built: Sequence[str], able: Sequence[str]
) -> Iterator[Finding]:
    """A fault if nothing can use this hardware; a note for what cannot, if something can."""
    name, has_framework = backend.name, any(map(is_framework, built))
    others = [package for package in _installed() if package not in built]
    possible = [
        package
        for package in others
        if name in possible_backends(package) or package in backend.packages
    ]
    stranded = []
    if has_framework:  # Then only a wheel that has a counterpart for this backend is worth a word.
        stranded = list(filter(_is_stranded, installed_extensions() if found.devices else ()))
        others = possible + stranded
    if not others:
        return
    users = [] if has_framework else [package for package in able if _serves_alone(package)]
    verdict = "not every installed package" if has_framework else "no installed framework"
    targets = "; ".join(f"{package} is for {_targets(package)}" for package in others)
    problem = f"This machine has {name} hardware, but {verdict} was built for it: {targets}."
    problem += f" {' and '.join(users)} can use it." if users else ""
    cure = _suggest(backend, found, [Build(package, name) for package in possible])
    if stranded:
        advice = f"{cure} If you need {' or '.join(stranded)}, look for a build for {name}.".strip()
    elif not possible and has_builds(name):
        advice = f"lazyaccel knows of no {name} build of {' or '.join(others)}. To use the device: "
        advice += _suggest(backend, found, [Build("torch", name)])
    else:
        advice = cure or _NO_BUILD
    for package in possible if cure else ():
        for other in _detect.builds(package):
            if registry.inventory(other.backend).visible:
                advice += f" That may replace the build with which {package} uses {other.backend}."
    yield Finding(name, "not-built", problem, advice, bool(cure) and not (has_framework or users))


def _suggest(backend: Backend, found: Inventory, wanted: Sequence[Build]) -> str:
    """How to get such builds; "" if there are none to be had."""
    tools = backend.tools()
    general = tools.remedies.get("not-built", f"Install a build for {backend.name} here.")
    suggest_build = tools.suggest_build or (lambda found, build: general)
    return " ".join(dict.fromkeys(filter(None, (suggest_build(found, each) for each in wanted))))


def _installed() -> list[str]:
    frameworks = (package for package in builds.PACKAGES if package not in builds.BINDINGS)
    return [p for p in frameworks if builds.is_installed(p) or builds.build_of(p)]


def _targets(package: str) -> str:
    return " and ".join(build.backend for build in _detect.builds(package)) or "the CPU alone"


def _is_stranded(package: str) -> bool:
    """Whether all its device code is for hardware that is not here."""
    return not any(registry.inventory(each.backend).devices for each in _detect.builds(package))
