"""Keeps this process on the CPUs next to its devices."""

import os
import sys

from ..._detect.queries import devices
from ..._host import numa
from ._mark import without_peers


def bind_cpus(backend: str | None = None) -> str | None:
    """Narrow the allowed CPUs to those near its own devices, or return why it cannot be.

    With no device, or a single node, there is nothing to be near to, and nothing to report.
    """
    found = without_peers(devices(backend, details=False))
    if not found or found[0].backend == "cpu":
        return None
    if sys.platform != "linux":
        return "this system has no CPU affinity"
    if numa.node_count() == 1:
        return None
    if any(device.pci_address is None for device in found):  # The driver may know their order.
        found = without_peers(devices(backend))
    if not found or any(device.cpus is None for device in found):
        return "the CPUs near the device are not known"
    near = os.sched_getaffinity(0) & {cpu for device in found for cpu in device.cpus or ()}
    if not near:
        return (
            "none of the CPUs allowed to this process is near the device. If the launcher bound "
            "it, turn that off (mpirun --bind-to none, srun --cpu-bind=none)"
        )
    try:
        os.sched_setaffinity(0, near)
    except OSError as error:  # A sandbox may forbid it.
        return f"the system refused: {error.strerror}"
    return None
