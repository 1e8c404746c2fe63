"""Gives each rank of a launcher its own devices."""

from ._cpus import bind_cpus
from ._env import meant, pinned_env, whole, worker_env
from ._mark import pinned_variables
from ._mask import mask_for
from ._pin import pin, pin_process
from ._rank import local_rank
from ._replace import replace_with

__all__ = ["bind_cpus", "local_rank", "mask_for", "meant", "pin", "pin_process", "pinned_env"]
__all__ += ["pinned_variables", "replace_with", "whole", "worker_env"]
