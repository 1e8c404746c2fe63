"""Finds the launcher that started this process, and the rank that it gave."""

import os
from collections.abc import Mapping

from ..._errors import LazyAccelError
from ..._host import files
from . import _lineage, _slurm, _virtual
from ._launchers import CRAY, LAUNCHERS, SLURM, TORCHRUN, Launcher


def local_rank() -> int | None:
    """Return this process's rank among its launcher's workers on this node, or None.

    It understands torchrun, Horovod, Open MPI, MPICH, Intel MPI, MVAPICH, HPE MPT, Cray PALS, Flux
    and Slurm. When they nest, the innermost wins. `virtual_rank` does not hide the rank from it.

    Raises:
        LazyAccelError: The launcher's variable holds no number.
    """
    variables = _virtual.undone(os.environ)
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
        return not (_slurm.is_in_a_step() and rank == variables.get(SLURM.variable))
    return launcher is not SLURM or _slurm.is_worker()


def _is_a_copy(present: list[Launcher], variables: Mapping[str, str]) -> bool:
    """Whether LOCAL_RANK only repeats another rank, as job scripts and containers make it do."""
    rank, *marks = TORCHRUN.launch(variables)
    others = [variables[each.variable] for each in present if each is not TORCHRUN]
    return rank in others and not any(marks)


def _nearest(present: list[Launcher], variables: Mapping[str, str]) -> list[Launcher]:
    """Those whose variables were set last: the first that an ancestor was not started with."""
    for start in _lineage.starts():
        # A daemon on another node, or root's, has none of the variables that it passed on.
        if by_name := [each for each in present if start.program in each.daemons]:
            return by_name
        if start.variables is None:
            break
        then = _virtual.undone(start.variables)
        if new := [each for each in present if each.launch(then) != each.launch(variables)]:
            return new
    return present
