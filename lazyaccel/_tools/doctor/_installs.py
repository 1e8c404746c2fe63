"""Finds the installs that cannot load: unmet requirements, overwritten and missing libraries.

It covers the packages with device code and what they require. None of them is imported.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..._backends import builds, device_code, registry
from ..._host import packages
from ..._host.cache import cached
from ..vendors import Finding
from ..vendors._cards import TORCH_FAMILY
from . import _loader
from ._distributions import HAS_PACKAGING, Distribution, installed

_IN_A_SNAPSHOT = ("code", "problem", "advice", "is_fault", "package")  # of a finding's fields
_FRAMEWORKS = ("torch", "jax", "tensorflow", "paddlepaddle")  # that other packages extend
# The driver's own libraries come with no package, and its backend reports on them.
_DRIVER_LIBRARIES = ("libcuda.so", "libnvidia-")
_TORCH_SYMBOL = re.compile(r"_Z[A-Z]*(3c10|2at|5torch)")
_TOOLKIT_HOMES = ("CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX", "ROCM_PATH", "ASCEND_HOME_PATH")
_USUAL_HOMES = ("/usr/local/cuda", "/opt/rocm", "/usr/local/Ascend/ascend-toolkit/latest")

# Each distribution with the package that needs it, and the extras that were asked of it.
_Needed = dict[Distribution, tuple[str, set[str]]]


@cached
def findings() -> list[Finding] | None:
    """What is wrong with the installed packages; None if that is unknown, as in an old snapshot."""

    def find() -> list[dict[str, Any]] | None:
        if not HAS_PACKAGING:
            return None
        return [{field: vars(each)[field] for field in _IN_A_SNAPSHOT} for each in _examine()]

    found = packages.fact("installs", find)
    return None if found is None else [Finding(None, **fields) for fields in found]


def version_of(package: str) -> str | None:
    """The version of the distribution that provides a package."""

    def find() -> str | None:
        module = builds.module_of(package)
        # Others may put files in its folder, as PoCL's wheel does in pyopencl's, or overwrite it.
        ranked = sorted(
            (each for each in installed().values() if each.provides(module)),
            key=lambda each: (
                not each.name.startswith(module),
                not all(map(each.owns_copy_at, each.libraries)),
            ),
        )
        return ranked[0].version if ranked else None

    return packages.fact(f"version:{package}", find)


def stands_alone(package: str) -> bool:
    """Whether it reaches the device by itself, as ctranslate2 does and flash_attn does not."""
    needed = packages.fact(f"frameworks:{package}", lambda: _frameworks_needed_by(package))
    if needed is None:  # Where no record says, it is taken for an extension of torch, as most are.
        return not (builds.is_installed("torch") or builds.build_of("torch"))
    return not needed


def _frameworks_needed_by(package: str) -> list[str] | None:
    owners = [each for each in installed().values() if each.provides(package)]
    return sorted(set().union(*map(_frameworks_of, owners))) if owners else None


def _frameworks_of(each: Distribution) -> set[str]:
    """The frameworks that a distribution extends."""
    needs = (*each.requirements(), *each.implied_requirements())
    return {need.name for need in needs if need.name in _FRAMEWORKS}


def _examine() -> Iterator[Finding]:
    add_ons = sorted({*builds.add_on_modules(), *builds.torch_add_ons()})
    frameworks = (package for package in builds.PACKAGES if package not in builds.BINDINGS)
    names = dict.fromkeys(filter(packages.is_installed, (*frameworks, *add_ons)))
    names |= dict.fromkeys(builds.extensions())
    roots = _with_device_code([*names, "jax_plugins"])
    needed = _with_requirements(roots)
    causes = [*_unmet_requirements(roots, needed), *_overwritten_libraries(roots, needed)]
    yield from causes
    explained = {finding.package for finding in causes if finding.is_fault}
    for finding in _unloadable(list(names)):
        if not (finding.code == "missing-symbol" and finding.package in explained):
            yield finding
    for each in installed().values():
        if each.oddity:
            problem = f"The metadata of {each} was not fully checked, because {each.oddity}."
            advice = f"If {each.name} misbehaves, reinstall it."
            yield Finding(None, "odd-metadata", problem, advice, False, each.name)


def _with_device_code(names: Sequence[str]) -> dict[Distribution, str]:
    """The distributions that the checks start from, each with the package that it is known by."""
    found = {}
    for each in installed().values():
        if package := next(filter(each.provides, names), None):
            found[each] = package
        elif each.libraries and _frameworks_of(each):
            found[each] = each.name  # A CPU build of torchvision is as tied to its torch.
    return found


def _with_requirements(roots: Mapping[Distribution, str]) -> _Needed:
    """These distributions, and all that they require."""
    found: _Needed = {each: (package, set()) for each, package in roots.items()}
    ahead = list(found)[::-1]
    while ahead:
        package, extras = found[each := ahead.pop()]
        for need in each.requirements(extras):
            other = installed().get(need.name)
            if other and (other not in found or not need.extras <= found[other][1]):
                found.setdefault(other, (package, set()))[1].update(need.extras)
                ahead.append(other)
    return found


def _unmet_requirements(roots: Mapping[Distribution, str], needed: _Needed) -> Iterator[Finding]:
    for each, (package, extras) in needed.items():
        absent = [need for need in each.requirements(extras) if need.name not in installed()]
        if absent and each in roots:  # It may have been left out on purpose, or be conda's.
            problem = f"{each} requires what is not installed: {', '.join(map(str, absent))}."
            advice = f"If {package} fails, install that."
            yield Finding(None, "unmet-requirement", problem, advice, False, package)
        for need in (*each.requirements(extras), *each.implied_requirements()):
            other = installed().get(need.name)
            if other is None or other.meets(need) or not (each in roots or other.is_c_library):
                continue
            # Compiled against each other, these must match. Anything else usually works when it
            # is newer than its pin, and people upgrade NCCL and other extensions on purpose.
            is_tied = (other in roots and not _frameworks_of(other)) or other.name.startswith(
                each.name
            )
            is_fault = (is_tied and each in roots) or other.is_older_than(need)
            problem = f"{each} requires {need}, but {other} is installed."
            command = f'`pip install "{need}"`'
            if is_tied and other.name in _FRAMEWORKS:
                advice = f"Install the {each.name} that was made for {other}, or run {command}."
            elif is_fault:
                advice = f"Run {command}."
            else:
                advice = f"That often works. If {package} fails, run {command}."
            yield Finding(None, "unmet-requirement", problem, advice, is_fault, package)


def _overwritten_libraries(roots: Mapping[Distribution, str], needed: _Needed) -> Iterator[Finding]:
    owners: dict[str, list[Distribution]] = defaultdict(list)
    for each in installed().values():
        for path in each.libraries:
            owners[path].append(each)
    # One finding for each group of rivals, although they may share many files.
    contested = {
        tuple(rivals): path
        for path, rivals in owners.items()
        if len({each.libraries[path] for each in rivals}) > 1
    }
    for rivals, path in contested.items():
        winner = next((each for each in rivals if each.owns_copy_at(path)), None)
        losers = [each for each in rivals if each is not winner and each in needed]
        if not losers:
            continue
        loser = losers[0]
        needs = (need for each in needed for need in each.requirements(needed[each][1]))
        pins = [need for need in needs if need.name == loser.name and need.specifier]
        if winner is None:
            is_fault, kept = loser in roots, loser
        elif loser in roots:
            is_fault = not _is_gpu_build(winner.name, of=loser.name)
            kept = loser if is_fault else winner
        else:  # OpenCV's two wheels overwrite each other's module too, and either one serves.
            is_fault = loser.is_c_library and any(map(winner.is_older_than, pins))
            kept = loser if pins else winner
        problem = f"{' and '.join(map(str, rivals))} each install {os.path.basename(path)}"
        problem += f", and the copy of {winner.name} has replaced the other." if winner else "."
        advice = (
            f"Run `pip uninstall {' '.join(each.name for each in rivals)}`, and then install only "
            f"the one that you need, such as `{kept.name}=={kept.version}`."
        )
        advice = advice if is_fault else f"That often works. To be sure of it: {advice}"
        yield Finding(None, "overwritten-library", problem, advice, is_fault, needed[loser][0])


def _is_gpu_build(name: str, of: str) -> bool:
    """As onnxruntime-gpu is of onnxruntime, and xgboost of xgboost-cpu."""
    return name.startswith(of.removesuffix("-cpu")) and not name.endswith("-cpu")


def _unloadable(names: Sequence[str]) -> Iterator[Finding]:
    """Put each package's main library to the dynamic loader."""
    # These load their main library as they are imported, on any machine. Other add-ons find their
    # libraries by means of their own.
    eager = {*TORCH_FAMILY, *builds.torch_add_ons(), *(f"torch_{n}" for n in registry.backends())}
    main: dict[str, list[str]] = {}
    for package in names:
        read = device_code.read_all(device_code.libraries_of(package), most_units=1)
        if damaged := [path for path, library in read.items() if library.is_damaged]:
            problem = f"{damaged[0]} cannot be read, so the build of {package} is not known."
            advice = f"Check the file's permissions, or reinstall {package}."
            yield Finding(None, "unreadable-library", problem, advice, False, package)
        elif package in eager:
            main[package] = ([path for path in read if read[path].archs] or list(read))[:1]
        else:
            main[package] = _main_libraries(package, read)

    # An extension is loaded after torch, and uses the libraries that torch has brought.
    torch = main.pop("torch", [])
    if torch and (finding := _load("torch", torch, [])):
        yield finding
        if finding.is_fault:
            main = {package: main[package] for package in main if not _extends_torch(package)}
    before = [torch if _extends_torch(package) else [] for package in main]
    with ThreadPoolExecutor() as pool:
        yield from filter(None, pool.map(_load, main, main.values(), before))


def _extends_torch(package: str) -> bool:
    return package not in builds.PACKAGES and not stands_alone(package)


def _main_libraries(package: str, read: Mapping[str, device_code.Library]) -> list[str]:
    """The libraries of which one must load, for a package to use the devices that are here.

    That is the largest with code for them, or its namesake for another toolkit, as bitsandbytes
    has. The smaller ones are often optional, like onnxruntime's for TensorRT.
    """
    found: list[str] = []
    for backend in sorted({backend for library in read.values() for backend in library.archs}):
        is_meant = builds.is_built(backend, "torch" if _extends_torch(package) else package)
        if is_meant and registry.inventory(backend, masked=False).devices:
            stems = {p: re.sub(r"\d", "", p) for p in read if backend in read[p].archs}
            largest = next(iter(stems.values()))
            found += sorted((p for p in stems if stems[p] == largest), reverse=True)  # newest first
    return found


def _load(package: str, choices: Sequence[str], before: Sequence[str]) -> Finding | None:
    in_wheels = {
        os.path.basename(path): path for each in installed().values() for path in each.libraries
    }
    lacking: list[list[str]] = []
    unfit: list[Finding] = []
    for path in choices:
        trace = _loader.trace([*before, path], _opened_by_name(package, path), in_wheels)
        if trace is None:
            return None
        if trace.failure:
            unfit.append(_damaged(package, trace.failure))
        elif missing := [name for name in trace.missing if not name.startswith(_DRIVER_LIBRARIES)]:
            lacking.append(missing)
        elif (finding := _mismatch(package, path, trace, in_wheels)) and finding.is_fault:
            unfit.append(finding)
        else:
            return finding
    return unfit[0] if unfit else _missing(package, lacking) if lacking else None


def _opened_by_name(package: str, path: str) -> list[str]:
    """The library that a package opens at its first kernel, without linking to it."""
    if package == "cupy":  # It builds the name at run time, and looks in the toolkit's home too.
        toolkit = builds.toolkit("cuda", package) or ""
        name = f"libnvrtc.so.{toolkit}"
        return [name] if toolkit >= "12" and not _folder_off_the_path(name) else []
    # Other names, such as NCCL's, are for features that many programs never use.
    names = _loader.names_in(path, rb"lib(?:cu|hip|roc)blas\.so\.\d+") if package != "torch" else []
    return names if len(names) == 1 else []


def _damaged(package: str, failure: str) -> Finding:
    advice = _how_to_restore() or "Reinstall the package that the library came with."
    return Finding(
        None, "damaged-library", f"{package} cannot load: {failure}.", advice, True, package
    )


def _how_to_restore(name: str = "") -> str:
    """The cure for wheels that have lost this library or part of it; without a name, any."""
    wheels = [
        f"{each.name}=={each.version}"
        for each in installed().values()
        for path in each.libraries
        if name in ("", os.path.basename(path)) and each.has_lost_part_of(path)
    ]
    command = f"pip install --force-reinstall --no-deps {' '.join(dict.fromkeys(wheels))}"
    return f"A wheel's files were deleted or cut short. Run `{command}`." if wheels else ""


def _missing(package: str, lacking: Sequence[Sequence[str]]) -> Finding:
    names = min(lacking, key=len)
    listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
    problem = f"{package} needs {listed}, which neither the loader nor any installed wheel has."
    if len(lacking) > 1:
        problem += " Its builds for other versions cannot load either."
    stem = names[0].partition(".so")[0]
    others = (os.path.basename(path) for each in installed().values() for path in each.libraries)
    if restoring := _how_to_restore(names[0]):
        advice = restoring
    elif package != "torch" and any(name.startswith(("libc10_", "libtorch_")) for name in names):
        advice = (
            "It was built for another kind of torch, such as CUDA's where this one is for the CPU. "
            f"Install torch and {package} together, from the same index."
        )
    elif folder := _folder_off_the_path(names[0]):
        advice = f"Add {folder} to LD_LIBRARY_PATH, or source the toolkit's own set-up script."
    elif other := next((name for name in others if name.startswith(f"{stem}.so.")), None):
        advice = (
            f"This environment has {other}, from another version of the toolkit. Install a build "
            f"of {package} for that version, or install {names[0]} and add its folder to "
            "LD_LIBRARY_PATH."
        )
    else:
        advice = (
            "Install it from the system's packages or the vendor's toolkit, and add its folder to "
            f"LD_LIBRARY_PATH. If {package} was installed without its dependencies, install those."
        )
    return Finding(None, "missing-library", problem, advice, True, package)


def _mismatch(
    package: str, path: str, trace: _loader.Trace, in_wheels: Mapping[str, str]
) -> Finding | None:
    """A library that a variable puts in a wheel's place, or that lacks what the package calls."""
    # What replaces the libraries of an extension's torch has been said of torch already.
    is_extension = _extends_torch(package)
    replaced = [] if is_extension else _loader.replacements(trace, in_wheels)
    # Most packages may count on symbols that a library loaded earlier has made global, so an
    # undefined one proves nothing in itself.
    symbols = trace.undefined_symbols() if replaced or package == "torch" else []
    if is_extension and any(name.startswith(b"libtorch") for name in _loader.tables(path).needed):
        symbols = list(filter(_TORCH_SYMBOL.match, trace.undefined_symbols()))
    lacks = trace.versions or [f"the symbol {symbol}" for symbol in symbols]
    if replaced:
        variable, other, name = replaced[0]
        problem = f"{variable} makes {package} load {other} in place of its wheel's {name}."
        problem += f" It then cannot load, for want of {lacks[0]}." if lacks else ""
        advice = f"Take it out of {variable}" + ("." if lacks else ", unless that is meant.")
        return Finding(None, "replaced-library", problem, advice, bool(lacks), package)
    if not lacks:
        return None
    problem = f"{package} cannot load, because none of its libraries has {lacks[0]}."
    if trace.versions:
        advice = f"Upgrade that library, or install a build of {package} for this system."
    elif is_extension:
        advice = f"It was built for another torch. Install or compile {package} for this one."
    else:
        advice = f"Reinstall {package} together with its dependencies, in a fresh environment."
    return Finding(None, "missing-symbol", problem, advice, True, package)


def _folder_off_the_path(name: str) -> str | None:
    homes = (*filter(None, map(os.environ.get, _TOOLKIT_HOMES)), *_USUAL_HOMES)
    folders = (f"{home}/{folder}" for home in homes for folder in ("lib64", "lib"))
    return next((folder for folder in folders if os.path.exists(f"{folder}/{name}")), None)
