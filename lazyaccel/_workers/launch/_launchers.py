"""The launchers that are known, and the variables that each gives its ranks."""

import json
import zlib
from collections.abc import Mapping

from ..._records import Record


class Launcher(Record):
    variable: str  # holds the local rank
    marks: tuple[str, ...] = ()  # variables that tell one of its launches from another
    daemons: tuple[str, ...] = ()  # the programs that are its ranks' parents

    def launch(self, variables: Mapping[str, str]) -> list[str | None]:
        """What these variables hold of this launcher's doing."""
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


def digest(values: object) -> int:
    """A short stand-in for a launch's values, to keep in a variable."""
    return zlib.crc32(json.dumps(values).encode())
