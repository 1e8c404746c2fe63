"""Finds the launcher that started this process, and the rank that it gave."""

import os
from collections.abc import Mapping

from ..._errors import LazyAccelError
from ..._host import files
from ..._records import Record
from . import _lineage, _slurm


class Launcher(Record):
    variable: str  # holds the local rank
    marks: tuple[str, ...] = ()  # variables that tell one of its launches from another
    daemons: tuple[str, ...] = ()  # the programs that are its ranks' parents

    def launch(self, variables: Mapping[str, str]) -> list[str | None]:
        """What these variables hold of this launcher's doing."""
        return [variables.get(name) for name in (self.variable, *self.marks)]


# DeepSpeed and Accelerate set LOCAL_RANK too. LOCAL_SIZE is DeepSpeed's.
TORCHRUN = Launcher("LOCAL_RANK", ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "LOCAL_SIZE"))
SLURM = Launcher("SLURM_LOCALID", ("SLURM_JOB_ID", "SLURM_STEP_ID"), ("slurmstepd",))

# In the order in which they usually nest, innermost first.
LAUNCHERS = (
    TORCHRUN,
    Launcher("OMPI_COMM_WORLD_LOCAL_RANK", ("PMIX_NAMESPACE",), ("orted", "prted")),
    Launcher("MV2_COMM_WORLD_LOCAL_RANK", daemons=("mpispawn",)),  # MVAPICH2
    Launcher("MVP_COMM_WORLD_LOCAL_RANK", daemons=("mpispawn",)),  # MVAPICH 3 and later
    Launcher("MPI_LOCALRANKID", daemons=("hydra_pmi_proxy",)),  # MPICH and Intel MPI
    SLURM,
)


def local_rank() -> int | None:
    """Return this process's rank among its launcher's workers on this node, or None.

    It understands torchrun, Open MPI, MPICH, Intel MPI, MVAPICH and Slurm. When they nest, the
    innermost wins.

    Raises:
        LazyAccelError: The launcher's variable holds no number.
    """
    launcher = innermost()
    if launcher is None:
        return None
    text = os.environ[launcher.variable]
    rank = files.number(text.strip())
    if rank is None:  # Passing over it would put every worker on the same device.
        raise LazyAccelError(
            f"{launcher.variable}={text!r} is not a local rank. "
            "Set it to an integer, 0 or more, or unset it."
        )
    return rank


def innermost() -> Launcher | None:
    """The launcher nearest to this process, of those whose variables it has."""
    present = list(filter(_gave_a_rank, LAUNCHERS))
    if len(present) > 1 and _is_a_copy(present):
        present.remove(TORCHRUN)
    if len(present) > 1:
        present = _nearest(present)
    return present[0] if present else None


def _gave_a_rank(launcher: Launcher) -> bool:
    # Scripts write -1, or nothing, for "not distributed".
    if os.environ.get(launcher.variable, "").strip() in ("", "-1"):
        return False
    return launcher is not SLURM or _slurm.is_task()


def _is_a_copy(present: list[Launcher]) -> bool:
    """Whether LOCAL_RANK only repeats another rank, as job scripts and containers make it do."""
    rank, *marks = TORCHRUN.launch(os.environ)
    others = [os.environ[each.variable] for each in present if each is not TORCHRUN]
    return rank in others and not any(marks)


def _nearest(present: list[Launcher]) -> list[Launcher]:
    """Those whose variables were set last: the first that an ancestor was not started with."""
    for start in _lineage.starts():
        # A daemon on another node, or root's, has none of the variables that it passed on.
        if by_name := [each for each in present if start.program in each.daemons]:
            return by_name
        if start.variables is None:
            break
        if new := [e for e in present if e.launch(start.variables) != e.launch(os.environ)]:
            return new
    return present
