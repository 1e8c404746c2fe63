"""Finds the launcher that started this process, and the rank that it gave."""

import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping

from .._errors import LazyAccelError
from .._host import files
from .._host.guest import swallow
from .._host.process import parse_stat
from .._records import Record

_MOST_GENERATIONS = 64  # Process ids are reused, so a walk over living processes could loop.
_FIRST_RESERVED_STEP = 0xFFFFFFF0  # Slurm's batch script, salloc's shell and the like


class Launcher(Record):
    variable: str  # holds the local rank
    marks: tuple[str, ...] = ()  # variables that tell one of its launches from another
    daemons: tuple[str, ...] = ()  # the programs that are its ranks' parents

    def launch(self, variables: Mapping[str, str]) -> list[str | None]:
        """The values that this launcher has set among these variables."""
        return [variables.get(name) for name in (self.variable, *self.marks)]


# DeepSpeed and Accelerate set LOCAL_RANK too. LOCAL_SIZE is DeepSpeed's.
TORCHRUN = Launcher("LOCAL_RANK", ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "LOCAL_SIZE"))
FLUX = Launcher("FLUX_TASK_LOCAL_ID", ("FLUX_JOB_ID",), ("flux-shell",))
SLURM = Launcher("SLURM_LOCALID", ("SLURM_JOB_ID", "SLURM_STEP_ID"), ("slurmstepd",))
CRAY = (Launcher("PALS_LOCAL_RANKID", ("PALS_APID",), ("palsd",)), Launcher("PMI_LOCAL_RANK"))

# In the order in which they usually nest, innermost first.
LAUNCHERS = (
    TORCHRUN,
    Launcher("HOROVOD_LOCAL_RANK", ("HOROVOD_GLOO_RENDEZVOUS_PORT",)),
    Launcher("OMPI_COMM_WORLD_LOCAL_RANK", ("PMIX_NAMESPACE",), ("orted", "prted")),
    Launcher("MV2_COMM_WORLD_LOCAL_RANK", daemons=("mpispawn",)),  # MVAPICH2
    Launcher("MVP_COMM_WORLD_LOCAL_RANK", daemons=("mpispawn",)),  # MVAPICH 3 and later
    Launcher("MPI_LOCALRANKID", daemons=("hydra_pmi_proxy",)),  # MPICH and Intel MPI
    Launcher("MPT_LRANK"),  # HPE MPT
    FLUX,
    *CRAY,
    SLURM,
)


def local_rank() -> int | None:
    """Return this process's rank among its launcher's workers on this node, or None.

    It understands torchrun, Horovod, Open MPI, MPICH, Intel MPI, MVAPICH, HPE MPT, Cray PALS, Flux
    and Slurm. When they nest, the innermost wins. `virtual_rank` does not hide the rank from it.

    Raises:
        LazyAccelError: The launcher's variable holds no number.

    Example:
        >>> lazyaccel.local_rank()  # in the third task that srun starts on this node
        2
    """
    variables = with_true_rank(os.environ)
    launcher = innermost(variables)
    if launcher is None:
        return None
    text = variables[launcher.variable]
    rank = files.number(text.strip())
    if rank is None:  # Passing over it would put every worker on the same device.
        raise LazyAccelError(
            f"{launcher.variable}={text!r} is not a local rank. "
            "Set it to an integer, 0 or more, or unset it."
        )
    return rank


def innermost(variables: Mapping[str, str]) -> Launcher | None:
    """The launcher nearest to this process, of those that have a rank in `variables`."""
    present = [each for each in LAUNCHERS if _gave_a_rank(each, variables)]
    if len(present) > 1 and _is_a_copy(present, variables):
        present.remove(TORCHRUN)
    if len(present) > 1:
        present = _nearest(present, variables)
    return present[0] if present else None


def _gave_a_rank(launcher: Launcher, variables: Mapping[str, str]) -> bool:
    rank = variables.get(launcher.variable, "")
    if rank.strip() in ("", "-1"):  # Scripts write these for "not distributed".
        return False
    if launcher in CRAY:  # On a Cray, srun's tasks have these too.
        return not (_is_in_slurm_step() and rank == variables.get(SLURM.variable))
    return launcher is not SLURM or _slurm_gave_a_rank()


def _is_a_copy(present: list[Launcher], variables: Mapping[str, str]) -> bool:
    """Whether LOCAL_RANK only repeats another rank, as job scripts and containers make it do."""
    rank, *marks = TORCHRUN.launch(variables)
    others = [variables[each.variable] for each in present if each is not TORCHRUN]
    return rank in others and not any(marks)


def _nearest(present: list[Launcher], variables: Mapping[str, str]) -> list[Launcher]:
    """Those whose variables were set last: the first that an ancestor was not started with."""
    for start in ancestry():
        # A daemon on another node, or root's, has none of the variables that it passed on.
        if by_name := [each for each in present if start.program in each.daemons]:
            return by_name
        if start.variables is None:
            break
        then = with_true_rank(start.variables)
        if new := [each for each in present if each.launch(then) != each.launch(variables)]:
            return new
    return present


# Virtual ranks tell a framework that its device is number 0, and keep a note of the true rank.
# The schedulers' and MPI's own variables stay as they are, since communication depends on them.


TRUE_RANK_VARIABLE = "LAZYACCEL_LOCAL_RANK"
# Without it, JAX takes the device numbered by Slurm's or MPI's rank.
_JAX_VARIABLE = "JAX_LOCAL_DEVICE_IDS"
VIRTUAL_VARIABLES = (TORCHRUN.variable, _JAX_VARIABLE, TRUE_RANK_VARIABLE)


def virtual_variables(truth: Mapping[str, str], own: int) -> dict[str, str]:
    """The variables that make a rank virtual, for a worker that has `own` devices to itself."""
    rank, *marks = TORCHRUN.launch(truth)
    return {
        TORCHRUN.variable: "0",
        _JAX_VARIABLE: ",".join(map(str, range(own))),
        TRUE_RANK_VARIABLE: f"{rank or ''}:{digest(marks)}",
    }


def with_true_rank(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables with LOCAL_RANK as it truly is."""
    truth = dict(variables)
    rank, *marks = TORCHRUN.launch(variables)
    former, colon, launch = variables.get(TRUE_RANK_VARIABLE, "").rpartition(":")
    # The first worker of an inner torchrun inherits the note too, and its 0 is true.
    if colon and rank == "0" and (launch == str(digest(marks)) or not any(marks)):
        del truth[TORCHRUN.variable]
        truth.update({TORCHRUN.variable: former} if former else {})
    return truth


def digest(values: object) -> int:
    """A short stand-in for a launch's values, to keep in a variable."""
    return zlib.crc32(json.dumps(values).encode())


# What Slurm's variables say about this task.


def _slurm_gave_a_rank() -> bool:
    """Whether SLURM_LOCALID is a rank. A batch script or a shell has 0 too, and hands it to all."""
    if os.environ.get("SLURM_LOCALID") != "0":
        return True
    return _is_in_slurm_step() and not _is_slurm_shell()


def _is_in_slurm_step() -> bool:
    """Whether srun started this process or one of its ancestors."""
    step = files.number(_setting("SLURM_STEP_ID", "SLURM_STEPID"))
    if step is None:
        return not _setting("SLURM_JOB_ID", "SLURM_JOBID")
    return step < _FIRST_RESERVED_STEP


def _is_slurm_shell() -> bool:
    """Whether this is under the shell of `srun --pty bash`, or is a lone `srun --pty python`."""
    if not _setting("SLURM_PTY_PORT"):
        return False
    # Any step started from such a shell inherits the port, but its tasks have no terminal.
    has_terminal = _reads_a_terminal(files.number(_setting("SLURM_TASK_PID")))
    if (files.number(_setting("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")) or 1) == 1:
        return has_terminal is not False
    return has_terminal is True and not is_slurm_task()


def is_slurm_task() -> bool:
    """Whether this is the very process that srun started, not one of its descendants."""
    return _setting("SLURM_TASK_PID") == str(os.getpid())


def slurm_binds(visible: int, per_worker: int) -> bool:
    """Whether srun was told to bind its tasks, and `visible` devices are one task's share."""
    kind, _, argument = _slurm_binding().removeprefix("verbose,").partition(":")
    # Asking is not enough: a node that names no device files allocates without binding.
    if kind == "per_task":
        return visible <= (files.number(argument) or 0)
    if kind == "mask_gpu":  # 0x0f*4,0xf0*4
        masks = re.findall(r"(?:^|,)(?:0x)?([0-9a-f]+)", argument.lower())
        return any(visible <= int(mask, 16).bit_count() for mask in masks)
    # "closest" can leave several tasks the same group of devices, still to be dealt out.
    return kind not in ("", "none") and visible <= per_worker


def devices_in_slurm_step() -> int | None:
    """How many devices all of the step's tasks have on this node, if Slurm says."""
    listed = _setting("SLURM_STEP_GPUS")
    counted = files.number(_setting("SLURM_GPUS_ON_NODE"))
    return max(len(listed.split(",")) if listed else 0, counted or 0) or None


def _slurm_binding() -> str:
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


# What this process and its ancestors were started with. Only Linux tells.


class Start(Record):
    """A program's name, cut to 15 bytes by the kernel, and the variables that it was given."""

    program: str
    variables: dict[str, str] | None  # None for another user's process


def ancestry() -> Iterator[Start]:
    """This process's start, then its parent's, and so on for as far as they can be read."""
    process = "self"
    for _ in range(_MOST_GENERATIONS):
        try:
            program, parent, _ = parse_stat(_read(process, "stat") or "")
        except OSError as error:
            swallow(error)
            return
        yield Start(program, _variables(process))
        process = str(parent)


def _reads_a_terminal(pid: int | None) -> bool | None:
    """Whether a process's standard input is a pseudo-terminal, or None if that cannot be seen."""
    try:
        return os.readlink(f"/proc/{pid}/fd/0").startswith("/dev/pts/") if pid else None
    except OSError as error:
        swallow(error, strict=True)
        return None


def _variables(process: str) -> dict[str, str] | None:
    text = _read(process, "environ")
    if text is None:
        return None
    entries = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, equals, value in entries if equals}


def _read(process: str, name: str) -> str | None:
    try:
        with open(f"/proc/{process}/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError as error:
        swallow(error, strict=True)
        return None
