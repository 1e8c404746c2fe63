"""AMD GPUs. Each part loads when a question first needs it."""

from __future__ import annotations

import os

from ..._host import no_fork
from .. import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._host.process import Process
    from ..._records import Device, Inventory, Sign

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
CUDA = "CUDA_VISIBLE_DEVICES"
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
# Wheels bundle copies under other suffixes. Windows has HIP alone.
LIBRARIES = ("libhsa-runtime64", "amdhip64")


class Rocm(Backend):
    name = "rocm"
    device_type = "cuda"
    dist_backend = "nccl"  # RCCL answers to that name.
    masks = (ROCR, HIP, CUDA)
    settings = (OVERRIDE,)
    _remedies = {
        "no-driver": "Install the amdgpu driver that comes with ROCm, and reboot.",
        "container": "Start the container with `--device /dev/kfd --device /dev/dri`.",
        "permission": "Run `sudo usermod -aG render,video $USER`, and log in again.",
        "not-built": "Install the ROCm build of your framework: for torch, one marked +rocm.",
    }

    def scan(self, details: bool) -> Inventory:
        with no_fork:
            from ._scan import scan
        return scan(details)

    def select(self, inventory: Inventory) -> Inventory:
        if not any(name in os.environ for name in self.masks):
            return super().select(inventory)
        with no_fork:
            from ._mask import select
        return select(inventory)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        with no_fork:
            from ._mask import masks_for
        return masks_for(devices, self.scan(False))

    def signs(self, process: Process) -> Sign | None:
        if not process.libraries(*LIBRARIES):
            return None
        with no_fork:
            from ._runtime import signs
        return signs(process)

    def start(self) -> None:
        with no_fork:
            from ._runtime import start
        start()

    def _is_integrated(self) -> bool:
        with no_fork:
            from ._scan import has_only_apus
        return has_only_apus()

    def _runtime_devices(self) -> list[dict[str, str | None]]:
        from ._runtime import list_devices

        return list_devices()

    def _use_runtime(self) -> bool:
        from ._runtime import create_queue

        return create_queue()


BACKEND = Rocm()
