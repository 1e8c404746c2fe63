"""What users' own tests import.

Every pytest run imports this package for its plugin, so each name loads when it is first used.
"""

from .._host import no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._simulate import simulate
    from ._imports import assert_import_clean

__all__ = ["assert_import_clean", "simulate"]

_MODULES = {"assert_import_clean": "testing._imports", "simulate": "_simulate"}

if not TYPE_CHECKING:  # Checkers would take any misspelt name for a lazy one.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with no_fork:
            module = __import__(_MODULES[name], globals(), fromlist=[name], level=2)
        return getattr(module, name)

    def __dir__() -> list[str]:
        return list(__all__)
