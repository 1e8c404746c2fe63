"""What the tools know of the vendors that need only a few lines each."""

from collections.abc import Iterator, Sequence
from functools import partial

from ..._backends import hpu, mlu, mps, musa, neuron, npu, tpu
from ..._backends._numbered import NumberedNodes
from ..._host import files
from ..._records import Build, Inventory
from ..environment import installers
from ..environment.indexes import family, is_arm
from ._contract import NUMBER, TEXT, BackendTools, Finding, Model

_MPS_PLUGINS = {"jax": "jax-mps", "tensorflow": "tensorflow-metal"}


def _hpu(model: Model, count: int) -> None:
    for minor, address in enumerate(
        model.cards(count, hpu.VENDOR, 0x1020, model.ACCELERATOR, "habanalabs")
    ):
        model.nodes(f"accel/accel{minor}", f"accel/accel_controlD{minor}")
        model.link(f"sys/class/accel/accel{minor}/device", model.pci(address))
        model.write(model.pci(address), module_id=minor, device_type="GAUDI2", pci_addr=address)


def _npu(model: Model, count: int) -> None:
    model.cards(count, npu.VENDOR, 0xD802, model.ACCELERATOR, "devdrv_device_driver")
    model.nodes("davinci_manager", *(f"davinci{minor}" for minor in range(count)))


def _neuron(model: Model, count: int) -> None:
    if count % 2:
        raise ValueError(f"neuron counts cores, and a chip has two: {count} must be even")
    for chip, _ in enumerate(
        model.cards(count // 2, neuron.VENDOR, 0x7264, 0x088000, "neuron-driver")
    ):
        model.nodes(f"neuron{chip}")
        folder = f"sys/devices/virtual/neuron_device/neuron{chip}/info/architecture"
        model.write(folder, device_name="Inferentia2")


def _tpu(model: Model, count: int) -> None:
    for group, address in enumerate(model.cards(count, tpu.VENDOR, 0x0063, 0xFF0000, "vfio-pci")):
        model.nodes("vfio/vfio", f"vfio/{group}")
        model.link(f"{model.pci(address)}/iommu_group", f"sys/kernel/iommu_groups/{group}")


def _numbered(backend: NumberedNodes, model: Model, count: int) -> None:
    model.cards(count, backend.vendor, 0, model.ACCELERATOR, backend.driver)
    model.nodes(*(f"{backend.node.removeprefix('/dev/')}{n}" for n in range(count)))


def _mps(model: Model, count: int) -> None:
    if count > 1:
        raise ValueError(f"mps cannot be {count}: a Mac has one GPU")
    model.snapshot["platform"] = "darwin"
    model.snapshot["facts"] |= {
        "mps.kernel": "Darwin Kernel Version 24.1.0: root:xnu/RELEASE_ARM64_T8112",
        "mps.chip": ["Apple M2", 16 << 30],
    }


def _diagnose_mps(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    if files.platform() == "linux" and _is_linux_on_a_mac():
        problem = "This is Linux on a Mac, and Apple's GPU can be used only from macOS itself."
        advice = "No option of Docker or a virtual machine helps. Run the program in macOS."
        yield Finding("mps", "container", problem, advice, is_fault=False)


def _is_linux_on_a_mac() -> bool:
    # 0x61 is Apple's number among ARM's implementers, and Rosetta poses as VirtualApple.
    processor = " ".join((files.read("/proc/cpuinfo") or "").split())
    if "CPU implementer : 0x61" in processor or "VirtualApple" in processor:
        return True
    # Some virtual machines hide the processor, but have a kernel or a vendor of their own.
    kernel = files.read("/proc/sys/kernel/osrelease") or ""
    is_apples = files.read("/sys/class/dmi/id/sys_vendor") == "Apple Inc."
    return "orbstack" in kernel or (("linuxkit" in kernel or is_apples) and is_arm())


def _suggest_mps_build(inventory: Inventory, build: Build) -> str:
    if build.toolkit:
        newest = "2.8" if mps.darwin_release()[0] >= 22 else "2.5"
        names = family()
        older = installers.install(f"torch=={newest}.*", *names[1:], instead_of=names)
        return f"Upgrade macOS, or downgrade torch: {older}"
    if plugin := _MPS_PLUGINS.get(build.package):
        return f"{installers.install(plugin)} It needs an arm64 Python."
    return f"Install an arm64 Python, and the arm64 build of {build.package} in it."


TOOLS = {
    "hpu": BackendTools(
        remedies={
            "no-driver": "Install the habanalabs driver from Intel's Gaudi software.",
            "container": "Start it with `--runtime=habana -e HABANA_VISIBLE_DEVICES=all`.",
            "not-built": "Install Intel's Gaudi bridge for torch, habana_frameworks.",
        },
        model=_hpu,
    ),
    "npu": BackendTools(
        remedies={
            "no-driver": "Install Huawei's Ascend driver and firmware.",
            "container": "Start the container with the Ascend runtime and ASCEND_VISIBLE_DEVICES.",
            "not-built": "Install torch-npu, in the version that matches torch.",
        },
        model=_npu,
        mask_must_rise=True,
    ),
    "neuron": BackendTools(
        remedies={
            "no-driver": "Install the aws-neuronx-dkms driver.",
            "container": "Start it with `--device /dev/neuron0`, and so on for each chip.",
            "not-built": "Install torch-neuronx or jax-neuronx from the AWS Neuron SDK.",
        },
        model=_neuron,
        inert_settings=neuron.BACKEND.settings,
    ),
    "tpu": BackendTools(
        remedies={
            "no-driver": "Use a TPU VM image, which comes with the driver.",
            "container": "Start it with each /dev/vfio/* or /dev/accel* as a `--device`.",
            "not-built": "Install jax[tpu], or for torch either torch-tpu or torch_xla[tpu].",
        },
        model=_tpu,
    ),
    "mlu": BackendTools(
        remedies={
            "no-driver": "Install Cambricon's MLU driver.",
            "container": "Start the container with each /dev/cambricon_* as a `--device`.",
            "not-built": "Install torch_mlu, in the version that matches torch.",
        },
        model=partial(_numbered, mlu.BACKEND),
    ),
    "musa": BackendTools(
        remedies={
            "no-driver": "Install Moore Threads' mtgpu driver.",
            "container": "Start the container with /dev/dri and each /dev/mtgpu.* as a `--device`.",
            "not-built": "Install torch_musa, in the version that matches torch.",
        },
        model=partial(_numbered, musa.BACKEND),
    ),
    "mps": BackendTools(
        remedies={"no-driver": "Upgrade macOS."},
        diagnose=_diagnose_mps,
        suggest_build=_suggest_mps_build,
        model=_mps,
        shapes={"mps.kernel": str, "mps.chip": [TEXT, NUMBER]},
    ),
    "mtia": BackendTools(),
}
