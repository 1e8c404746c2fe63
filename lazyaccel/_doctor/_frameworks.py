"""What the installed frameworks' builds mean for hardware that is here."""

from __future__ import annotations

from collections.abc import Iterator

from .. import _builds, _registry
from .._backends import Backend
from .._backends._finding import Finding


def toolkits(name: str) -> dict[str, str | None]:
    """The frameworks built for a backend, each with its toolkit version where it is known."""
    return {
        package: _builds.toolkit(name, package)
        for package in _registry.built_by(name)
        if package not in _builds.BINDINGS
    }


def not_built_for(backend: Backend) -> Iterator[Finding]:
    """A fault if no framework can use this hardware; a note for those that cannot, if one can."""
    name, able = backend.name, toolkits(backend.name)
    others = [package for package in _installed() if package not in able]
    if able:  # Then only a wheel that has a counterpart for this backend is worth a word.
        others = [package for package in others if name in _builds.possible_backends(package)]
    if not others:
        return
    builds = "; ".join(f"{package} is for {_targets(package)}" for package in others)
    verdict = "not every installed framework" if able else "no installed framework"
    yield Finding(
        name,
        "not-built",
        f"This machine has {name} hardware, but {verdict} was built for it: {builds}.",
        backend._remedies.get("not-built", f"Install a build for {name} in this environment."),
        is_fault=not able,
    )


def _installed() -> list[str]:
    frameworks = (package for package in _builds.PACKAGES if package not in _builds.BINDINGS)
    return [p for p in frameworks if _builds.is_installed(p) or _builds.build_of(p)]


def _targets(package: str) -> str:
    names = [name for name in _registry.backends() if _registry.is_built(name, package)]
    return " and ".join(names) or "the CPU alone"
