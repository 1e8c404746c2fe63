"""A process pool whose workers are clean, replaceable, and held to a memory limit."""

from ._executor import Pool

__all__ = ["Pool"]
