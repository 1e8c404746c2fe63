"""Finds the installs that cannot work, among the packages with device code and their needs."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..._backends import builds
from ..._host import packages
from ..._host.cache import cached
from ..environment import indexes, installers
from ..environment.distributions import (
    FRAMEWORKS,
    HAS_PACKAGING,
    Distribution,
    installed,
    with_requirements,
)
from ..extensions import installed_extensions
from ..vendors import Finding
from . import _idle_packages, _loading

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_IN_A_SNAPSHOT = ("code", "problem", "advice", "is_fault", "package")  # of a finding's fields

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


def _examine() -> Iterator[Finding]:
    add_ons = sorted({*builds.add_on_modules(), *builds.torch_add_ons()})
    frameworks = (package for package in builds.PACKAGES if package not in builds.BINDINGS)
    names = dict.fromkeys(filter(packages.is_installed, (*frameworks, *add_ons)))
    names |= dict.fromkeys(installed_extensions())
    roots = _with_device_code([*names, "jax_plugins"])
    needed = _with_requirements(roots)
    causes = [*_unmet_requirements(roots, needed), *_overwritten_libraries(roots, needed)]
    causes += _other_toolkits({finding.package for finding in causes if finding.is_fault})
    yield from causes
    explained = {finding.package for finding in causes if finding.is_fault}
    for finding in _loading.findings(list(names)):
        if not (finding.code == "missing-symbol" and finding.package in explained):
            yield finding
    yield from _idle_packages.findings(list(names))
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
        elif each.libraries and each.frameworks():
            found[each] = each.name  # A CPU build of torchvision is as tied to its torch.
    return found


def _with_requirements(roots: Mapping[Distribution, str]) -> _Needed:
    """These distributions, and all that they require."""
    found: _Needed = {each: (package, set()) for each, package in roots.items()}
    for root, package in roots.items():
        for each, extras in with_requirements(root).items():
            found.setdefault(each, (package, set()))[1].update(extras)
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
            is_framework = other in roots and not other.frameworks()
            is_tied = is_framework or other.name.startswith(each.name)
            is_fault = (is_tied and each in roots) or other.is_older_than(need)
            problem = f"{each} requires {need}, but {other} is installed."
            advice = _how_to_meet(need, each, other)
            if is_tied and other.name in FRAMEWORKS and each.name not in indexes.TORCH_FAMILY:
                advice = f"Install the {each.name} that was made for {other}. Or: {advice}"
            elif not is_fault:
                advice = f"That often works. If {package} fails: {advice}"
            yield Finding(None, "unmet-requirement", problem, advice, is_fault, package)


def _how_to_meet(need: Requirement, each: Distribution, other: Distribution) -> str:
    """The cure if `each` needs another release of `other`."""
    is_older = other.is_older_than(need)
    if other.name != "torch":
        advice = installers.install(str(need))
    elif each.name in indexes.TORCH_FAMILY:  # That one gives way, since torch may have been chosen.
        return indexes.beside_torch(each.name) + f" That downgrades {each.name}." * is_older
    else:
        names, index = indexes.family(), indexes.address_of(other.version)
        advice = installers.install(str(need), *names[1:], instead_of=names, index=index)
    return advice if is_older else f"{advice} That downgrades {other.name}."


def _other_toolkits(explained: set[str | None]) -> Iterator[Finding]:
    """torch's companions refuse a torch for another CUDA, which no requirement can express."""
    ours = (builds.toolkit("cuda", "torch") or "").partition(".")[0]
    for package in indexes.TORCH_FAMILY[1:] if ours else ():
        # PyPI's wheels have their label only in this file.
        version = packages.parse_setting(packages.read(package, "version.py"), "__version__")
        label = re.search(r"\+cu(\d\d)\d$", version or installers.version_of(package) or "")
        if label and label[1] != ours and package not in explained:
            problem = f"{package} is for CUDA {label[1]}, and refuses this torch for CUDA {ours}."
            advice = indexes.beside_torch(package)
            yield Finding(None, "unmet-requirement", problem, advice, True, package)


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
        names = [each.name for each in rivals]
        advice = "Keep only the one that you need. "
        advice += installers.install(f"{kept.name}=={kept.version}", instead_of=names)
        advice = advice if is_fault else f"That often works. To be sure of it: {advice}"
        yield Finding(None, "overwritten-library", problem, advice, is_fault, needed[loser][0])


def _is_gpu_build(name: str, of: str) -> bool:
    """As onnxruntime-gpu is of onnxruntime, and xgboost of xgboost-cpu."""
    return name.startswith(of.removesuffix("-cpu")) and not name.endswith("-cpu")
