"""Shared libraries made of Python functions, with which a backend's trap catches a native call."""

from . import elf, stand_ins
from .slots import Slot

__all__ = ["Slot", "elf", "stand_ins"]
