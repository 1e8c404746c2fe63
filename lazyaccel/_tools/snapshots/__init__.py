"""Snapshots of machines, and the simulation that puts one in the real machine's place."""

from ._capture import save, take
from ._simulate import simulate, simulated_environment
from ._variables import settable, settable_names

__all__ = ["save", "settable", "settable_names", "simulate", "simulated_environment", "take"]
