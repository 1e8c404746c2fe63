"""OpenCL. Files name the drivers, and only a running driver knows its devices."""

from __future__ import annotations

import os

from ..._host import cached, files, no_fork, packages
from ..._records import Device, Inventory, Sign
from .. import Backend
from . import _icd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._host.process import Process

# Drivers known by name, each with the device node that it opens once it is in use.
_NODES = {
    "libnvidia-opencl": "/dev/nvidia-uvm",
    "libamdocl": "/dev/kfd",
    "libigdrcl": "/dev/dri/renderD",
    "libRusticlOpenCL": "/dev/dri/renderD",
    "libMesaOpenCL": "/dev/dri/renderD",
}
_KNOWN_DRIVERS = (*_NODES, "libpocl", "libintelocl", "libCLRendererGPU", "libcldcpuengine")


class OpenCL(Backend):
    name = "opencl"
    device_type = "cpu"  # torch has no OpenCL device that works without a plug-in.
    settings = (*_icd.VARIABLES, "POCL_DEVICES")
    _last_resort = True
    _trap = f"{__name__}._trap"

    def scan(self, details: bool) -> Inventory:
        return _scan(*map(os.environ.get, self.settings))

    def signs(self, process: Process) -> Sign | None:
        drivers = process.libraries(*_KNOWN_DRIVERS)
        if process.libraries("libOpenCL", "OpenCL"):
            drivers += process.libraries(*_icd.loadable_stems())
        if not drivers:
            return None
        name = os.path.basename(min(drivers))
        evidence = _evidence_of_use(process, drivers)
        # Threads do not survive a fork, so a driver whose workers are here was started here.
        if evidence != _WORKERS and _was_inherited(process, drivers):
            return Sign("inherited", f"The OpenCL driver {name} was in use before the fork.")
        if evidence:
            return Sign("started", evidence)
        return Sign("uncertain", f"The OpenCL driver {name} is loaded, and may be in use.")

    def start(self) -> None:
        with no_fork:
            from ._runtime import start
        start()

    def _runtime_devices(self) -> list[dict[str, str | None]]:
        from ._exercise import start_and_list

        return start_and_list()

    def _use_runtime(self) -> bool:
        from ._exercise import copy_on_each_device

        copy_on_each_device()
        return True


_WORKERS = "An OpenCL driver's worker threads are running."


def _evidence_of_use(process: Process, drivers: list[str]) -> str | None:
    if any(process.waits_inside(path) for path in dict.fromkeys(drivers)):
        return _WORKERS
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
    theirs = set(parent.libraries("")).intersection(drivers)
    return bool(theirs) and _evidence_of_use(parent, sorted(theirs)) is not None


@cached
def _scan(*settings: str | None) -> Inventory:
    drivers = _icd.drivers()
    if not drivers:
        return Inventory("absent", "no OpenCL driver is installed")
    named = ", ".join(drivers)
    if not packages.is_installed("pyopencl"):
        return Inventory(
            "unknown", f"listing the devices of {named} needs pyopencl: install lazyaccel[opencl]"
        )
    with no_fork:
        from ..._host.ask import ask
    answer = ask(f"{__package__}._runtime:list_devices", _icd.confined_to(files.root()))
    if answer.failure:
        return Inventory("broken", f"the OpenCL child {answer.failure}")
    if not answer.value["devices"]:
        errors = answer.value["errors"]
        if errors:
            return Inventory("broken", f"OpenCL cannot list its devices: {errors[0]}")
        return Inventory("absent", f"no OpenCL driver offers a device (installed: {named})")
    devices = tuple(Device("opencl", **fields) for fields in answer.value["devices"])
    return Inventory("available", "", devices, answer.value["driver_version"])


BACKEND = OpenCL()
