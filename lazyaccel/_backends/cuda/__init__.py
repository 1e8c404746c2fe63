"""NVIDIA GPUs. Only what current() needs is here; the rest loads when it is needed."""

import os

from ..._host import cached, files, no_fork
from .. import Backend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from ..._host.process import Process
    from ..._records import Device, Inventory, Sign
    from .._finding import Finding

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
PROC = "/proc/driver/nvidia"
#: The first driver branch that runs each major version of CUDA.
FIRST_BRANCH = {9: 384, 10: 410, 11: 450, 12: 525, 13: 580}


def major(version: str | None) -> int | None:
    """13 for CUDA's "13.0", and the branch, 580, for a driver's "580.65.06"."""
    return files.number((version or "").partition(".")[0])


@cached
def module_version() -> str | None:
    return files.read("/sys/module/nvidia/version")


def shows_mig(minors: list[int | None]) -> bool:
    """Whether there are MIG instances: any that we were granted, or any on these GPUs."""
    if any(3 <= n <= 4322 for n in files.numbered("/dev/nvidia-caps", "nvidia-cap")):
        return True
    return any(files.numbered(f"{PROC}/capabilities/gpu{minor}/mig", "gi") for minor in minors)


def _is_whole_uuid(text: str) -> bool:
    return len(text) == 40 and text.startswith("GPU-") and not text[4:].strip("0123456789abcdef-")


def _runs_on(toolkit: str | None, version: str | None) -> bool:
    """Whether a kernel module is known to be new enough. A CUDA past the table never is."""
    needed, branch = major(toolkit), major(version) or 0
    return needed is None or branch >= FIRST_BRANCH.get(needed, branch + 1)


@cached
def _has_ordinary_gpus(count: int, uuid: str = "") -> bool:
    """Whether that many GPUs, or the one named, are awake, whole and ours. It reads no further."""
    for address in files.names(f"{PROC}/gpus") if files.can_use("/dev/nvidiactl") else ():
        if files.read(f"/sys/bus/pci/devices/{address}/power/runtime_status") != "active":
            return False
        information = files.read(f"{PROC}/gpus/{address}/information") or ""
        minor = information.partition("\nDevice Minor:")[2].partition("\n")[0].strip()
        if "Yes" in information or not minor.isdigit() or shows_mig([files.number(minor)]):
            return False
        count -= uuid in information and files.can_use(f"/dev/nvidia{minor}")
        if not count:
            return True
    return False


class Cuda(Backend):
    name = "cuda"
    dist_backend = "nccl"
    masks = (MASK, ORDER)
    _trap = f"{__name__}._trap"
    _remedies = {
        "no-driver": "Install NVIDIA's driver and reboot. If it is installed, `sudo dmesg | grep "
        "NVRM` says why it did not load: often Secure Boot, or a kernel upgrade.",
        "container": "Start it with `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman), "
        "`--nv` (Apptainer) or a `nvidia.com/gpu` limit (Kubernetes).",
        "not-built": "Install a CUDA build in this environment. On Linux that is torch's default "
        "wheel (not `+cpu`), `jax[cuda12]` or `onnxruntime-gpu`.",
    }

    def scan(self, details: bool) -> "Inventory":
        with no_fork:
            from . import _scan
        return _scan.detailed() if details else _scan.quick()

    def select(self, inventory: "Inventory") -> "Inventory":
        with no_fork:
            from ._select import select
        return select(inventory, os.environ.get(MASK), by_bus=os.environ.get(ORDER) == "PCI_BUS_ID")

    def restrict(self, devices: "tuple[Device, ...]") -> dict[str, str]:
        with no_fork:
            from ._select import mask_for
        return {MASK: mask_for(devices, os.environ.get(MASK))}

    def signs(self, process: "Process") -> "Sign | None":
        with no_fork:
            from ._runtime import signs
        return signs(process)

    def start(self) -> None:
        with no_fork:
            from ._runtime import start
        start()

    def _is_plainly_usable(self, toolkit: str | None) -> bool:
        # Anything but distinct indices or distinct whole UUIDs is left to the full grammar.
        entries = os.environ.get(MASK, "0").split(",")
        indices = [files.number(entry) for entry in entries]
        if None not in indices and len(set(indices)) == len(entries):
            is_there = _has_ordinary_gpus((indices[0] or 0) + 1)
        else:
            uuids = {entry for entry in entries if _is_whole_uuid(entry)}
            is_there = len(uuids) == len(entries) and _has_ordinary_gpus(1, entries[0])
        return is_there and _runs_on(toolkit, module_version())

    def _objection(self, inventory: "Inventory", toolkit: str | None) -> str | None:
        if major(inventory.driver_version) is None or _runs_on(toolkit, inventory.driver_version):
            return None
        with no_fork:
            from ._libcuda import too_new
        return too_new(inventory, str(toolkit))

    def _diagnose(
        self, inventory: "Inventory", toolkits: "Mapping[str, str | None]"
    ) -> "Iterable[Finding]":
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
