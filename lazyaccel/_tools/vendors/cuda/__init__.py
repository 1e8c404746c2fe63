"""What the tools know of CUDA."""

from ._table import TOOLS

__all__ = ["TOOLS"]
