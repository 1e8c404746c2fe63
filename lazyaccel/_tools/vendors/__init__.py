"""What doctor, verify, simulate and check-import know of each vendor.

No query or fork loads this folder. Importing it is what gives `Backend.tools()` its answers.
"""

from ._contract import TEXT, BackendTools, Finding, Model, Trap

__all__ = ["TEXT", "BackendTools", "Finding", "Model", "Trap"]
