"""Tells a framework that its device is number 0, and keeps a note of the true rank.

The schedulers' and MPI's own variables stay as they are, since communication rests on them.
"""

from collections.abc import Mapping

from ._launchers import TORCHRUN, digest

NOTE = "LAZYACCEL_LOCAL_RANK"
JAX = "JAX_LOCAL_DEVICE_IDS"  # Without it, JAX takes the device numbered by Slurm's or MPI's rank.
VARIABLES = (TORCHRUN.variable, JAX, NOTE)


def applied(truth: Mapping[str, str], own: int) -> dict[str, str]:
    """What to set over the variables `truth`, for a worker whose first `own` devices are its."""
    rank, *marks = TORCHRUN.launch(truth)
    return {
        TORCHRUN.variable: "0",
        JAX: ",".join(map(str, range(own))),
        NOTE: f"{rank or ''}:{digest(marks)}",
    }


def undone(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables with LOCAL_RANK as it truly is."""
    truth = dict(variables)
    rank, *marks = TORCHRUN.launch(variables)
    former, colon, launch = variables.get(NOTE, "").rpartition(":")
    # The first worker of an inner torchrun inherits the note too, and its 0 is true.
    if colon and rank == "0" and (launch == str(digest(marks)) or not any(marks)):
        del truth[TORCHRUN.variable]
        truth.update({TORCHRUN.variable: former} if former else {})
    return truth
