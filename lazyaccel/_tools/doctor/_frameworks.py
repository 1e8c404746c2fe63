"""What the installed frameworks' builds mean for hardware that is here."""

from collections.abc import Iterator

from ..._backends import Backend
from ..._backends._tools import Finding
from ..._detect import builds, choice, registry


def toolkits(name: str) -> dict[str, str | None]:
    """The frameworks built for a backend, each with its toolkit version where it is known."""
    return {
        package: builds.toolkit(name, package)
        for package in choice.built_by(name)
        if package not in builds.BINDINGS
    }


def not_built_for(backend: Backend) -> Iterator[Finding]:
    """A fault if no framework can use this hardware; a note for those that cannot, if one can."""
    name, able = backend.name, toolkits(backend.name)
    others = [package for package in _installed() if package not in able]
    if able:  # Then only a wheel that has a counterpart for this backend is worth a word.
        others = [package for package in others if name in builds.possible_backends(package)]
    if not others:
        return
    targets = "; ".join(f"{package} is for {_targets(package)}" for package in others)
    verdict = "not every installed framework" if able else "no installed framework"
    yield Finding(
        name,
        "not-built",
        f"This machine has {name} hardware, but {verdict} was built for it: {targets}.",
        backend.tools().remedies.get(
            "not-built", f"Install a build for {name} in this environment."
        ),
        is_fault=not able,
    )


def _installed() -> list[str]:
    frameworks = (package for package in builds.PACKAGES if package not in builds.BINDINGS)
    return [p for p in frameworks if builds.is_installed(p) or builds.build_of(p)]


def _targets(package: str) -> str:
    names = [name for name in registry.backends() if choice.is_built(name, package)]
    return " and ".join(names) or "the CPU alone"
