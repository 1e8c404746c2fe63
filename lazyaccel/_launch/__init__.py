"""Gives each rank of a launcher its own devices."""

from ._cpus import bind_cpus
from ._env import worker_env
from ._pin import pin, pin_before_exec, pinned_env
from ._rank import local_rank

__all__ = ["bind_cpus", "local_rank", "pin", "pin_before_exec", "pinned_env", "worker_env"]
