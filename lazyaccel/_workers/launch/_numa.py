"""The machine's NUMA nodes, and the CPUs that this process may run on."""

import os
import sys

from ..._host import files

_NODES = "/sys/devices/system/node"


def node_count() -> int:
    return len(files.numbered(_NODES, "node"))


def allowed_cpus() -> set[int] | None:
    """The CPUs that this process may use, or None where the system has no affinity."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return None


def allow_only(cpus: set[int]) -> None:
    if sys.platform == "linux":
        os.sched_setaffinity(0, cpus)


def cpus_on(node: int, among: set[int]) -> set[int]:
    """Those of `among` that belong to a node."""
    spans = _parse_cpu_list(files.read(f"{_NODES}/node{node}/cpulist") or "")
    return {cpu for cpu in among if any(cpu in span for span in spans)}


def _parse_cpu_list(text: str) -> list[range]:
    # 0-23,48-71,96
    spans = []
    for entry in text.split(","):
        low, dash, high = entry.partition("-")
        first, last = files.number(low), files.number(high if dash else low)
        if first is None or last is None:
            return []
        spans.append(range(first, last + 1))
    return spans
