"""OpenCL. Files name the drivers, and only a running driver knows its devices."""

import os

from ..._host.process import Process
from ..._records import Inventory, Sign
from ..base import Backend
from ..catalogue import CATALOGUE
from . import _scan

# Drivers known by name, each with the device node that it opens once it is in use.
_NODES = {
    "libnvidia-opencl": "/dev/nvidia-uvm",
    "libamdocl": "/dev/kfd",
    "libigdrcl": "/dev/dri/renderD",
    "libRusticlOpenCL": "/dev/dri/renderD",
    "libMesaOpenCL": "/dev/dri/renderD",
}
_LOADERS = ("libOpenCL", "OpenCL")
_KNOWN_DRIVERS = tuple(name for name in CATALOGUE["opencl"].libraries if name not in _LOADERS)


class OpenCL(Backend):
    name = "opencl"
    device_type = "cpu"  # torch has no OpenCL device that works without a plug-in.
    settings = (*_scan.VARIABLES, "POCL_DEVICES")
    last_resort = True

    def scan(self, details: bool) -> Inventory:
        return _scan.scan(*map(os.environ.get, self.settings))

    def signs(self, process: Process) -> Sign | None:
        drivers = process.libraries(*_KNOWN_DRIVERS)
        if process.libraries(*_LOADERS):
            drivers += process.libraries(*_scan.loadable_stems())
        if not drivers:
            return None
        name = os.path.basename(min(drivers))
        # Threads do not survive a fork, so a driver whose workers are here was started here.
        if _has_workers(process, drivers):
            return Sign("started", "An OpenCL driver's worker threads are running.")
        if _was_inherited(process, drivers):
            return Sign("inherited", f"The OpenCL driver {name} was in use before the fork.")
        if evidence := _evidence_of_use(process):
            return Sign("started", evidence)
        return Sign("uncertain", f"The OpenCL driver {name} is loaded, and may be in use.")

    def start(self) -> None:
        from ._runtime import start

        start()


def _has_workers(process: Process, drivers: list[str]) -> bool:
    return any(process.waits_inside(path) for path in dict.fromkeys(drivers))


def _evidence_of_use(process: Process) -> str | None:
    if process.libraries("libpocl-devices-"):
        return "PoCL has loaded its device drivers."
    for driver, node in _NODES.items():
        if process.libraries(driver) and any(f.startswith(node) for f in process.open_files()):
            return f"The OpenCL driver {driver} is loaded, and its device is open."
    return None


def _was_inherited(process: Process, drivers: list[str]) -> bool:
    """The evidence that is left when lazyaccel was not there to see the fork."""
    parent = process.forked_from()
    if parent is None:
        return False
    theirs = sorted(set(parent.libraries("")).intersection(drivers))
    if not theirs:
        return False
    is_in_use = _has_workers(parent, theirs) or _evidence_of_use(parent)
    return bool(is_in_use) or _was_inherited(parent, theirs)


BACKEND = OpenCL()
