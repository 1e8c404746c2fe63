"""What users' own tests import.

Every pytest run imports this package for its plugin, so each name loads when it is first used.
"""

from .._host import export_lazily

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._tools.snapshots import simulate as simulate
    from ._hazard import simulate_hazard as simulate_hazard
    from ._imports import assert_import_clean as assert_import_clean
else:
    __all__, __getattr__, __dir__ = export_lazily(
        globals(),
        {
            "testing._hazard": "simulate_hazard",
            "testing._imports": "assert_import_clean",
            "_tools.snapshots": "simulate",
        },
    )
