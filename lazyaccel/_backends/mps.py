"""Apple's GPU, through Metal. It shows in no file, and has no mask."""

import os
import sys

from .._host import files
from .._host.guest import hints
from .._host.process import Process
from .._records import Build, Device, Inventory, Sign
from . import _signs
from .base import Backend
from .catalogue import CATALOGUE

_OLDEST_DARWIN = [21, 4]  # macOS 12.3


class Mps(Backend):
    name = "mps"

    def scan(self, details: bool) -> Inventory:
        if files.platform() != "darwin":
            return Inventory("absent", "this machine is not a Mac")
        # Darwin Kernel Version 23.4.0: Fri Mar 15 ...; root:xnu-.../RELEASE_ARM64_T6000
        # Unlike the machine's name, it tells the truth under Rosetta.
        kernel = files.fact("mps.kernel", _kernel) or ""
        if "ARM64" not in kernel:
            return Inventory("unknown", "only Metal itself can tell whether an Intel Mac has a GPU")
        if "VMAPPLE" in kernel:
            return Inventory("unknown", "in a virtual Mac, Metal may offer a GPU that cannot work")
        if darwin_release() < _OLDEST_DARWIN:
            return Inventory("no-driver", "MPS needs macOS 12.3 or later")
        name, memory = (details and files.fact("mps.chip", _chip)) or (None, None)
        device = Device("mps", name=name, memory=memory, physical_index=0, integrated=True)
        return Inventory("available", "", (device,))

    def signs(self, process: Process) -> Sign | None:
        if sign := _signs.bad_fork(process, "torch._C", "_mps_is_in_bad_fork"):
            return sign
        has_framework = any(map(process.flag, CATALOGUE["mps"].modules))
        # Metal itself is loaded in most processes; the GPU's driver, once a device is created.
        if process.libraries(*CATALOGUE["mps"].libraries):
            if has_framework:
                return Sign("started", "Metal has loaded the GPU's driver.")
            return Sign("uncertain", "Metal has loaded the GPU's driver, perhaps only to draw.")
        if has_framework and _has_had_threads(process):
            # Source: _objc_atfork_child in apple-oss-distributions/objc4.
            return Sign(
                "uncertain", "Threads have run here, so a child's first use of Metal aborts."
            )
        return None

    def objection(self, inventory: Inventory, build: Build) -> str | None:
        # Its toolkit is the oldest macOS that it needs. Darwin 22 is macOS 13, and 25 is 26.
        needed, darwin = files.number((build.toolkit or "").partition(".")[0]), darwin_release()[0]
        macos = darwin - 9 if darwin < 25 else darwin + 1
        if needed and darwin and macos < needed:
            return f"needs macOS {needed} or later for the GPU, and this is macOS {macos}"
        return None


def darwin_release() -> list[int]:
    release = (files.fact("mps.kernel", _kernel) or "").partition("Version ")[2]
    return [files.number(part) or 0 for part in release.split(".")[:2]]


def _has_had_threads(process: Process) -> bool:
    libraries = map(process.handle, process.libraries("libsystem_pthread"))
    return any(library and library.pthread_is_threaded_np() for library in libraries)


def _kernel() -> str:
    if sys.platform == "win32":
        return ""
    return os.uname().version


def _chip() -> "list[hints.Any]":
    """The processor's name, and the memory that it shares with its GPU."""
    from .._host import system

    return [system.sysctl_text("machdep.cpu.brand_string"), system.sysctl_number("hw.memsize")]


BACKEND = Mps()
