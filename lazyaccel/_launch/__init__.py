"""Gives each rank of a launcher its own devices."""

from ._env import worker_env

__all__ = ["worker_env"]
