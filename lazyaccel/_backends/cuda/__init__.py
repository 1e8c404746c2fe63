"""NVIDIA GPUs. Only the scan is on the import path; the rest loads when it is needed."""

from __future__ import annotations

import os

from ..._host import files, no_fork
from .. import Backend
from . import _scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from ..._host.process import Process
    from ..._records import Device, Inventory, Sign
    from .._finding import Finding

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
#: The first driver branch that runs each major version of CUDA.
FIRST_BRANCH = {9: 384, 10: 410, 11: 450, 12: 525, 13: 580}


def major(version: str | None) -> int | None:
    """13 for CUDA's "13.0", and the branch, 580, for a driver's "580.65.06"."""
    return files.number((version or "").partition(".")[0])


class Cuda(Backend):
    name = "cuda"
    dist_backend = "nccl"
    masks = (MASK, ORDER)
    _trap = f"{__name__}._trap"
    _remedies = {  # noqa: RUF012 (a Mapping, as declared in Backend)
        "no-driver": "Install NVIDIA's driver and reboot. If it is installed, `sudo dmesg | grep "
        "NVRM` says why it did not load: often Secure Boot, or a kernel upgrade.",
        "container": "Start it with `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman), "
        "`--nv` (Apptainer) or a `nvidia.com/gpu` limit (Kubernetes).",
        "not-built": "Install a CUDA build in this environment. On Linux that is torch's default "
        "wheel (not `+cpu`), `jax[cuda12]` or `onnxruntime-gpu`.",
    }

    def scan(self, details: bool) -> Inventory:
        return _scan.detailed() if details else _scan.quick()

    def select(self, inventory: Inventory) -> Inventory:
        assert isinstance(inventory, _scan.Gpus)
        mask = os.environ.get(MASK)
        if mask is None and inventory.is_uniform and not inventory.has_mig:
            return super().select(inventory)
        with no_fork:
            from ._select import select
        return select(inventory, mask, by_bus=os.environ.get(ORDER) == "PCI_BUS_ID")

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        with no_fork:
            from ._select import mask_for
        return {MASK: mask_for(devices, os.environ.get(MASK))}

    def signs(self, process: Process) -> Sign | None:
        with no_fork:
            from ._runtime import signs
        return signs(process)

    def start(self) -> None:
        with no_fork:
            from ._runtime import start
        start()

    def _objection(self, inventory: Inventory, toolkit: str | None) -> str | None:
        needed, branch = major(toolkit), major(inventory.driver_version)
        # A CUDA newer than the table is always worth a look.
        if needed is None or branch is None or branch >= FIRST_BRANCH.get(needed, branch + 1):
            return None
        with no_fork:
            from ._libcuda import too_new
        return too_new(inventory, str(toolkit))

    def _diagnose(
        self, inventory: Inventory, toolkits: Mapping[str, str | None]
    ) -> Iterable[Finding]:
        with no_fork:
            from ._diagnose import diagnose
        return diagnose(inventory, toolkits)

    def _runtime_devices(self) -> list[dict[str, str | None]]:
        from ._libcuda import start_and_list

        return start_and_list()

    def _use_runtime(self) -> bool:
        self._runtime_devices()  # A poisoned child gets no further than cuInit.
        return True


BACKEND = Cuda()
