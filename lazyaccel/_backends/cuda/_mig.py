"""MIG: which instances exist, and which of them one process is given."""

from ..._host import files
from ..._records import Device
from ._scan import PROC, Gpu, Instance, major, parse_fields

# Source: "MIG Device Names" in NVIDIA's MIG User Guide.
_FIRST_BRANCH_WITH_MANY_INSTANCES = 570
_MOST_INSTANCES = 64


def enumerated(chosen: list[tuple[Gpu, int]], version: str | None) -> list[tuple[Gpu, int]]:
    """Of the chosen (GPU, position among its devices), those that the driver hands out."""
    instances = [(gpu, part) for gpu, part in chosen if gpu.instances is not None]
    branch = major(version) or 0
    if not instances:
        return chosen
    if branch < _FIRST_BRANCH_WITH_MANY_INSTANCES:
        return instances[:1]
    kept, taken = [], set[object]()
    for gpu, part in chosen:
        if gpu.instances is not None:
            # One compute instance from each GPU instance.
            owner = gpu.instances[part].gpu_instance
            key = (id(gpu), ("unknown", part) if owner is None else owner)
            if key in taken or len(taken) == _MOST_INSTANCES:
                continue
            taken.add(key)
        kept.append((gpu, part))
    return kept


def instances_in_files(gpu: Gpu) -> tuple[Instance, ...] | None:
    folder = f"{PROC}/capabilities/gpu{gpu.minor}/mig"
    gpu_instances = files.numbered(folder, "gi")
    if not gpu_instances:
        return None
    return tuple(
        Instance(Device("cuda", pci_address=gpu.device.pci_address), gi, ci)
        for gi in gpu_instances
        for ci in files.numbered(f"{folder}/gi{gi}", "ci")
        if _is_granted(f"{folder}/gi{gi}/ci{ci}/access")
    )


def _is_granted(capability: str) -> bool:
    minor = files.number(parse_fields(files.read(capability) or "").get("DeviceFileMinor", ""))
    # These nodes are read-only, so can_use() would refuse them all.
    return files.exists(f"/dev/nvidia-caps/nvidia-cap{minor}")
