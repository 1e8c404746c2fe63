"""Keeps this process on the CPUs next to its devices."""

from ..._detect.queries import devices
from . import _numa
from ._mark import without_peers


def bind_cpus(backend: str | None = None) -> str | None:
    """Narrow the allowed CPUs to its own devices' NUMA nodes, or return why it cannot be.

    With no device, or a single node, there is nothing to be near to, and nothing to report.
    """
    found = without_peers(devices(backend, details=False))
    if not found:
        return None
    allowed = _numa.allowed_cpus()
    if allowed is None:
        return "this system has no CPU affinity"
    if _numa.node_count() == 1:
        return None
    if any(device.numa_node is None for device in found):
        found = without_peers(devices(backend))
    nodes = {device.numa_node for device in found if device.numa_node is not None}
    if not nodes or any(device.numa_node is None for device in found):
        return "the device's NUMA node is not known"
    near = {cpu for node in nodes for cpu in _numa.cpus_on(node, allowed)}
    if not near:
        return (
            f"none of the CPUs allowed to this process is on NUMA node "
            f"{' or '.join(map(str, sorted(nodes)))}. If the launcher bound it, turn that off "
            "(mpirun --bind-to none, srun --cpu-bind=none)"
        )
    try:
        _numa.allow_only(near)
    except OSError as error:  # A sandbox may forbid it.
        return f"the system refused: {error.strerror}"
    return None
