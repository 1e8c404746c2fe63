"""Lays out a machine's files under a folder, for LAZYACCEL_ROOT."""

import json
import os
import uuid

from lazyaccel._host import files

H100 = "NVIDIA H100 80GB HBM3"
GTX_1080, V100, L4, RTX_5090 = (
    *("NVIDIA GeForce GTX 1080", "Tesla V100-SXM2-16GB", "NVIDIA L4", "NVIDIA GeForce RTX 5090"),
)
# Any other model passes for a Hopper.
PCI_IDS = {H100: 0x2330, GTX_1080: 0x1B80, V100: 0x1DB1, L4: 0x27B8, RTX_5090: 0x2B85}


def gpu_uuid(number):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(number))}"


def gpu_address(number):
    return f"0000:{0x10 + number:02x}:00.0"


class Machine:
    def __init__(self, root):
        self.root = root
        root.mkdir(exist_ok=True)

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    def read(self, path):
        return (self.root / path).read_text()

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(target)

    def remove(self, *paths):
        for path in paths:
            (self.root / path).unlink()

    def deny(self, *paths):
        """Root ignores this, so ask about such a machine through `support.running`."""
        for path in paths:
            (self.root / path).chmod(0)

    def pci(self, address, vendor, device, pci_class=0x030200, driver=None, numa_node=-1):
        folder = f"sys/bus/pci/devices/{address}"
        self.write(f"{folder}/vendor", f"{vendor:#06x}\n")
        self.write(f"{folder}/device", f"{device:#06x}\n")
        self.write(f"{folder}/class", f"{pci_class:#08x}\n")
        self.write(f"{folder}/numa_node", f"{numa_node}\n")
        self.write(f"{folder}/power/runtime_status", "active\n")
        if driver:
            self.link(f"{folder}/driver", f"../../drivers/{driver}")
        return folder

    def nvidia(self, models=8, *, version="580.65.06", minors=None, makes_nodes=True):
        """An NVIDIA driver with a number of H100s, or with one GPU for each name in a list."""
        models = [H100] * models if isinstance(models, int) else models
        self.write("sys/module/nvidia/version", f"{version}\n")
        self.write(
            "proc/driver/nvidia/version",
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Mon Jan  5 2026\n"
            "GCC version:  gcc version 12.2.0\n",
        )
        self.write("proc/driver/nvidia/params", f"ModifyDeviceFiles: {int(makes_nodes)}\n")
        self.write("dev/nvidiactl")
        self.write("dev/nvidia-uvm")
        for number, model in enumerate(models):
            address, minor = gpu_address(number), minors[number] if minors else number
            device = PCI_IDS.get(model, 0x2331 + models.index(model))
            self.pci(address, 0x10DE, device, driver="nvidia", numa_node=2 * number // len(models))
            self.write(f"dev/nvidia{minor}")
            self.write(
                f"proc/driver/nvidia/gpus/{address}/information",
                f"Model: \t\t {model}\nIRQ:   \t\t 16\nGPU UUID: \t {gpu_uuid(number)}\n"
                f"Bus Location: \t {address}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n",
            )
        return self

    def edit_gpu(self, number, old, new):
        path = f"proc/driver/nvidia/gpus/{gpu_address(number)}/information"
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new))


class _MachineOnWindows(Machine):
    """Windows's files have no colons, links or modes. From the first, this becomes a recording.

    Under a recording no probe child starts, and the files under `root` no longer count.
    """

    def __init__(self, root):
        super().__init__(root)
        # Late, since the core's tests run with the tools deleted.
        from lazyaccel._tools.snapshots._format import blank

        self._snapshot, self._is_recording = blank(), False
        self._snapshot["left_open"] = ["builds", "modules", "packages", "facts"]

    def write(self, path, text=""):
        content = text.decode(errors="replace") if isinstance(text, bytes) else text
        self._snapshot["files"][path] = content
        if self._is_recording or ":" in path:
            self._record()
        else:
            super().write(path, text)

    def read(self, path):
        return self._snapshot["files"][path]

    def link(self, path, target):
        self._snapshot["links"][path] = target
        self._record()

    def remove(self, *paths):
        for path in paths:
            del self._snapshot["files"][path]
        if self._is_recording:
            self._record()
        else:
            super().remove(*paths)

    def deny(self, *paths):
        self._snapshot["denied"] += paths
        self._record()

    def _record(self):
        self._is_recording = True
        (self.root / files.RECORDING).write_text(json.dumps(self._snapshot))
        files.machines.pop(str(self.root), None)


new_machine = _MachineOnWindows if os.name == "nt" else Machine
