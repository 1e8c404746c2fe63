"""What users' own tests import."""

from .._simulate import simulate

__all__ = ["simulate"]
