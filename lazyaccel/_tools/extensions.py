"""Which packages have device code, or could have. A query only ever asks about one by name."""

import sys

from .._backends import builds
from .._backends.catalogue import CATALOGUE
from .._host import packages
from .._host.cache import cached

_PARTS_OF_FRAMEWORKS = ("jaxlib", "jax_plugins", "cupyx", "cupy_backends", "nvidia")


@cached
def installed_extensions() -> tuple[str, ...]:
    """Every installed package with device code, other than the frameworks."""

    def find() -> list[str]:
        from .._backends.device_code import recorded

        names = {name for site in sys.path for name in recorded(str(site) or ".")}
        names -= {*map(builds.module_of, builds.PACKAGES), *_PARTS_OF_FRAMEWORKS}
        return list(filter(builds.is_extension, sorted(names)))

    # Asked again, so that a recording of a recording holds each one's code too.
    return tuple(filter(builds.is_extension, packages.fact("extensions", find) or ()))


def possible_backends(package: str) -> tuple[str, ...]:
    """The built-in backends that one of the known frameworks can be built for."""
    own = builds.OWN_BACKENDS[package]
    return tuple(name for name, row in CATALOGUE.items() if name in own or package in row.packages)
