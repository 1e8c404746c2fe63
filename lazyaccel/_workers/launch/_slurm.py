"""What Slurm's variables say about this task."""

import os
import re

from ..._host import files
from . import _lineage

_FIRST_RESERVED_STEP = 0xFFFFFFF0  # the batch script, salloc's shell and the like


def is_worker() -> bool:
    """Whether SLURM_LOCALID is a rank. A batch script or a shell has 0 too, and hands it to all."""
    if os.environ.get("SLURM_LOCALID") != "0":
        return True
    return is_in_a_step() and not _is_interactive()


def is_in_a_step() -> bool:
    """Whether srun started this process or one of its ancestors."""
    step = files.number(_setting("SLURM_STEP_ID", "SLURM_STEPID"))
    if step is None:
        return not _setting("SLURM_JOB_ID", "SLURM_JOBID")
    return step < _FIRST_RESERVED_STEP


def _is_interactive() -> bool:
    """Whether this is under the shell of `srun --pty bash`, or is a lone `srun --pty python`."""
    if not _setting("SLURM_PTY_PORT"):
        return False
    # Any step started from such a shell inherits the port, but its tasks have no terminal.
    has_terminal = _lineage.reads_a_terminal(files.number(_setting("SLURM_TASK_PID")))
    if (files.number(_setting("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")) or 1) == 1:
        return has_terminal is not False
    return has_terminal is True and not is_this_process()


def is_this_process() -> bool:
    """Whether this is the very process that srun started, not one of its descendants."""
    return _setting("SLURM_TASK_PID") == str(os.getpid())


def binds(visible: int, per_worker: int) -> bool:
    """Whether srun was told to bind its tasks, and `visible` devices are one task's share."""
    kind, _, argument = _binding().removeprefix("verbose,").partition(":")
    # Asking is not enough: a node that names no device files allocates without binding.
    if kind == "per_task":
        return visible <= (files.number(argument) or 0)
    if kind == "mask_gpu":  # 0x0f*4,0xf0*4
        masks = re.findall(r"(?:^|,)(?:0x)?([0-9a-f]+)", argument.lower())
        return any(visible <= int(mask, 16).bit_count() for mask in masks)
    # "closest" can leave several tasks the same group of devices, still to be dealt out.
    return kind not in ("", "none") and visible <= per_worker


def devices_in_step() -> int | None:
    """How many devices all of the step's tasks have on this node, if Slurm says."""
    listed = _setting("SLURM_STEP_GPUS")
    counted = files.number(_setting("SLURM_GPUS_ON_NODE"))
    return max(len(listed.split(",")) if listed else 0, counted or 0) or None


def _binding() -> str:
    """The value of --gpu-bind, whether given or implied by another option."""
    # "gpu:per_task:1" or "gres/gpu:verbose,closest+gres/nic:closest". srun sets the SLURMD_ one,
    # for this very step; all the others may have come down from sbatch.
    bindings = _setting("SLURMD_TRES_BIND", "SLURM_TRES_BIND")
    if match := re.search(r"(?:^|[/+;])gpu:([^+;]+)", bindings):
        return match[1]
    if given := _setting("SLURM_GPU_BIND"):
        return given
    # cpu=8,gres/gpu:a100=2 or cpu:8,gres:gpu:2
    requests = re.findall(r"gres[/:]gpu\b[^,]*", _setting("SLURM_TRES_PER_TASK"))
    if per_task := _setting("SLURM_GPUS_PER_TASK") or "".join(requests[:1]):
        return "per_task:" + re.split("[:=]", per_task)[-1]  # The model may come first.
    return "single" if _setting("SLURM_NTASKS_PER_GPU") else ""


def _setting(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
