"""Apple's GPU, through Metal. It shows in no file, and has no mask."""

from __future__ import annotations

import os
import sys

from .._host import files, no_fork
from .._records import Device, Inventory, Sign
from . import Backend, _signs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .._host.process import Process

_OLDEST_DARWIN = [21, 4]  # macOS 12.3
_FRAMEWORKS = ("torch", "mlx.core", "jax", "tensorflow")


class Mps(Backend):
    name = "mps"
    _remedies = {
        "not-built": "Install an arm64 Python, and your framework's arm64 build in it.",
    }

    def scan(self, details: bool) -> Inventory:
        if files.platform() != "darwin":
            return Inventory("absent", "this machine is not a Mac")
        # Darwin Kernel Version 23.4.0: Fri Mar 15 ...; root:xnu-.../RELEASE_ARM64_T6000
        # Unlike the machine's name, it tells the truth under Rosetta.
        kernel = files.machine().recall("facts", "mps.kernel", _kernel)
        if "ARM64" not in kernel:
            return Inventory("unknown", "only Metal itself can tell whether an Intel Mac has a GPU")
        if "VMAPPLE" in kernel:
            return Inventory("unknown", "in a virtual Mac, Metal may offer a GPU that cannot work")
        release = kernel.partition("Version ")[2].split(".")[:2]
        if [files.number(part) or 0 for part in release] < _OLDEST_DARWIN:
            return Inventory("no-driver", "MPS needs macOS 12.3 or later")
        name, memory = (
            files.machine().recall("facts", "mps.chip", _chip) if details else (None, None)
        )
        return Inventory("available", "", (Device("mps", name=name, memory=memory),))

    def signs(self, process: Process) -> Sign | None:
        # Metal itself is loaded in most processes; the GPU's driver, once a device is created.
        if not process.libraries("AGXMetal"):
            return None
        if sign := _signs.bad_fork(process, "torch._C", "_mps_is_in_bad_fork"):
            return sign
        if any(process.flag(framework) for framework in _FRAMEWORKS):
            return Sign("started", "Metal has loaded the GPU's driver.")
        return Sign("uncertain", "Metal has loaded the GPU's driver, perhaps only to draw.")


def _kernel() -> str:
    if sys.platform == "win32":
        return ""
    return os.uname().version


def _chip() -> list[Any]:
    """The processor's name, and the memory that it shares with its GPU."""
    with no_fork:
        from .._host import sysctl
    return [sysctl.text("machdep.cpu.brand_string"), sysctl.number("hw.memsize")]


BACKEND = Mps()
