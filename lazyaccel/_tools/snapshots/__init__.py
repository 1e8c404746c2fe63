"""Snapshots of machines.

queries -> Recorder -> the machine        take(): the Recorder's notes, anonymized
queries -> Replay   -> a snapshot         simulate(): a file once it is checked, or a Model
"""

from ._record import recording, save, take
from ._simulate import settable, settable_names, simulate, simulated_environment

__all__ = [
    "recording",
    "save",
    "settable",
    "settable_names",
    "simulate",
    "simulated_environment",
    "take",
]
