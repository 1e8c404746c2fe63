"""doctor on machines where the obvious advice would not help."""

import json

import pytest

import lazyaccel
from lazyaccel import Build
from lazyaccel._backends import registry
from lazyaccel._backends.cuda import _libcuda
from lazyaccel._backends.cuda._in_child import CuInitError
from lazyaccel._tools import snapshots
from lazyaccel.testing import simulate
from support import vendors
from support.computer import R470, R535, R570, R580, RADEON_TORCH, TORCH_13, Computer, Report
from support.machine import GTX_1080, H100, L4, RTX_5090, V100, gpu_address

SPARE = "0000:65:00.0"
PASCAL, TURING, ADA, BLACKWELL, FERMI = 0x1B82, 0x1F08, 0x2684, 0x2C02, 0x104A
CPU_TORCH = {"cpu": ["torch"]}


def with_module(computer, kind, arch="x86_64"):
    name = f"Open Kernel Module for {arch}" if kind == "open" else f"{arch} Kernel Module"
    computer.write("proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX {name}  1.0\n")
    return computer


@pytest.mark.parametrize(
    ("working", "driver", "module", "chip", "words"),
    [
        (L4, R570, "open", PASCAL, "open kernel module cannot drive.*proprietary kernel modules"),
        (L4, R570, "closed", BLACKWELL, "proprietary kernel module cannot.*open kernel modules"),
        (L4, R535, "open", BLACKWELL, "535 is too old.*570 or later with the open"),
        (V100, R470, "closed", ADA, "470 is too old.*520 or later"),
        (V100, R535, "closed", 0x102D, "535 is too new.*branch 470.*reboot.(?! No module)"),
        (L4, R535, "closed", 0x102D, "535 is too new.*branch 470.*No module drives both"),
        (V100, R535, "closed", 0x128B, "branch 470.*holds the newer GPUs to it too"),
        (V100, R535, "closed", 0x2342, "proprietary kernel module cannot.*open kernel modules"),
        (RTX_5090, R580, "open", PASCAL, "No module drives both"),
        (L4, R580, "open", TURING, "says why the driver left it"),
    ],
)
def test_a_card_that_the_driver_did_not_take(working, driver, module, chip, words):
    computer = with_module(Computer().with_gpus(working, driver=driver), module)
    computer.pci(SPARE, 0x10DE, chip)
    report = Report(computer)
    assert report.faults == ["idle-card"]
    assert report.says(f"{SPARE}.*{words}")


def test_a_card_that_is_left_out_on_purpose_is_no_fault():
    computer = Computer().with_gpus(L4)
    computer.pci(SPARE, 0x10DE, ADA, driver="vfio-pci")
    computer.pci("0000:66:00.0", 0x10DE, FERMI)
    computer.pci("0000:66:00.1", 0x10DE, 0x10F0, 0x040300)
    report = Report(computer)
    assert (report.faults, report.notes) == ([], ["idle-card"])
    assert report.says("virtual machine")


@pytest.mark.parametrize(
    ("lay_out", "vendor", "chip"),
    [(vendors.amd, 0x1002, 0x7550), (lambda m: vendors.intel(m, vendors.A770), 0x8086, 0xE20B)],
)
def test_other_vendors_idle_cards(lay_out, vendor, chip):
    computer = lay_out(Computer())
    computer.pci(SPARE, vendor, chip)
    report = Report(computer)
    assert report.faults == ["idle-card"]
    assert report.says(f"{SPARE}.*kernel")


@pytest.mark.parametrize(("module", "is_blamed"), [("closed", True), ("open", False)])
def test_a_blackwell_that_is_bound_and_cannot_start(module, is_blamed):
    computer = with_module(Computer().with_gpus(RTX_5090), module)
    computer.listed.clear()
    report = Report(computer, TORCH_13)
    assert (report.faults, report.says("open kernel modules")) == (["lost"], is_blamed)


@pytest.mark.parametrize(
    ("vendor", "chip", "module"),
    [(0x10DE, ADA, "nvidia"), (0x1002, 0x744C, "amdgpu"), (0x8086, 0xE20B, "xe")],
)
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"etc/modprobe.d/gpu.conf": "# off\nblacklist {}\n"}, "in /etc/modprobe.d/gpu.conf"),
        ({"etc/modprobe.d/a.conf": "blacklist {} # for the guest"}, "in /etc/modprobe.d/a.conf"),
        ({"usr/lib/modprobe.d/a.conf": "install {} /bin/false"}, "in /usr/lib/modprobe.d/a.conf"),
        ({"proc/cmdline": "ro modprobe.blacklist=nouveau,{} quiet"}, "command line"),
        ({"etc/modprobe.d/a.conf": "#blacklist {0}\nblacklist {0}fb"}, None),
        ({"etc/modprobe.d/a.conf.bak": "blacklist {}"}, None),
        ({"lib/modprobe.d/a.conf": "blacklist {}", "etc/modprobe.d/a.conf": ""}, None),
    ],
)
def test_a_blacklisted_module(vendor, chip, module, settings, words):
    computer = Computer()
    computer.pci(SPARE, vendor, chip)
    for path, text in settings.items():
        computer.write(path, text.format(module))
    report = Report(computer)
    assert report.faults == ["no-driver"]
    assert report.says(words) if words else not report.says("blacklist")


def test_a_snapshot_keeps_only_what_bears_on_the_advice():
    computer = Computer()
    computer.pci(SPARE, 0x10DE, ADA)
    computer.write("proc/cmdline", "ip=10.1.2.3 token=secret module_blacklist=nvidia")
    computer.write("proc/cpuinfo", "CPU implementer\t: 0x61\nSerial\t: secret\n" * 2)
    with simulate(computer.snapshot):
        computer.snapshot = snapshots.take()
    assert "secret" not in json.dumps(computer.snapshot)
    assert Report(computer).says("command line.*Mac")


PLACED, EMPTY = "0x00000000a0000000 0x00000000a0ffffff 0x40200\n", "0x0 0x0 0x0\n"


@pytest.mark.parametrize(("vendor", "chip"), [(0x10DE, ADA), (0x1002, 0x744C), (0x8086, 0xE20B)])
@pytest.mark.parametrize(
    ("rows", "is_blamed"),
    [
        ([], True),
        ([PLACED], True),
        ([PLACED, "0x0 0xfffffff 0x2014220c\n", EMPTY, PLACED], True),
        ([PLACED, EMPTY, PLACED], False),
    ],
)
def test_a_card_without_memory_regions(vendor, chip, rows, is_blamed):
    computer = Computer()
    folder = computer.pci(SPARE, vendor, chip)
    computer.write(f"{folder}/resource", "".join(rows) + EMPTY * (13 - len(rows)))
    report = Report(computer)
    assert (report.faults, report.says("pci=realloc")) == (["no-driver"], is_blamed)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("blacklist-nvidia", "# Generated by EnvyControl\nblacklist nvidia", "-s hybrid"),
        ("system76-power", "blacklist nvidia", "graphics hybrid"),
        ("mine", "blacklist nvidia", "blacklisted in /etc/modprobe.d/mine.conf"),
        ("nvidia", "blacklist nouveau", None),
    ],
)
def test_a_card_that_was_switched_off_the_bus(name, text, words):
    computer = Computer()
    computer.write(f"etc/modprobe.d/{name}.conf", text)
    report = Report(computer, TORCH_13)
    assert (report.faults, report.says(words) if words else not report.notes) == ([], True)
    assert Report(computer, **CPU_TORCH).notes == []  # Nothing here wants such a card.


def test_a_radeon_that_was_switched_off_the_bus():
    computer = Computer()
    computer.write("etc/modprobe.d/mine.conf", "blacklist amdgpu")
    report = Report(computer, RADEON_TORCH)
    assert (report.faults, report.says("amdgpu module is blacklisted")) == ([], True)
    assert Report(computer, TORCH_13).notes == []


@pytest.mark.parametrize(
    ("loaded", "words"),
    [
        ("/usr/local/cuda/compat", "Put /usr/local/nvidia/lib64"),
        ("/usr/local/nvidia/lib64", "host"),
    ],
)
def test_an_old_libcuda_ahead_of_the_mounted_one(loaded, words):
    computer = Computer(".dockerenv", "usr/local/nvidia/lib64/libcuda.so.1").with_gpus(L4)
    library = {"state": "found", "path": f"{loaded}/libcuda.so.{R570}", "cuda_version": "12.8"}
    report = Report(computer.answer(_libcuda.ANSWER, library), TORCH_13)
    assert (report.faults, report.says(words)) == (["library-mismatch"], True)


@pytest.mark.parametrize(
    "folder",
    [
        *("usr/local/nvidia/lib64", "var/lib/nvidia/lib64", "run/nvidia/driver/usr/lib64"),
        "run/nvidia/driver/usr/lib/aarch64-linux-gnu",
    ],
)
def test_a_driver_that_is_mounted_off_the_loaders_path(folder):
    computer = Computer(".dockerenv", f"{folder}/libcuda.so.1").with_gpus(L4).without_libraries()
    report = Report(computer, TORCH_13)
    assert report.says(f"Add /{folder} to LD_LIBRARY_PATH")
    assert not report.says("container toolkit")


@pytest.mark.parametrize(
    ("files", "is_mac"),
    [
        ({"proc/cpuinfo": "CPU implementer\t: 0x61\n"}, True),
        ({"proc/cpuinfo": "vendor_id\t: VirtualApple\n"}, True),
        ({"proc/sys/kernel/osrelease": "6.10-linuxkit", "proc/sys/kernel/arch": "aarch64"}, True),
        ({"proc/sys/kernel/osrelease": "6.10-linuxkit", "proc/sys/kernel/arch": "x86_64"}, False),
        ({"proc/cpuinfo": "CPU implementer\t: 0x41\n", "proc/sys/kernel/arch": "aarch64"}, False),
    ],
)
def test_a_container_on_a_mac(files, is_mac):
    computer = Computer(".dockerenv")
    computer.snapshot["files"].update(files)
    report = Report(computer, **CPU_TORCH)
    assert (report.faults, report.says("Mac"), report.says("--gpus")) == ([], is_mac, not is_mac)


@pytest.mark.parametrize(
    ("variables", "words", "may_unset"),
    [
        ({"RAY_JOB_ID": "01"}, "num_gpus", False),
        ({"SLURM_JOB_ID": "7"}, "--gpus=1", False),
        ({}, "num_gpus", True),
    ],
)
def test_a_mask_that_a_scheduler_emptied(variables, words, may_unset):
    """ray#24455"""
    report = Report(Computer().with_gpus(L4), CUDA_VISIBLE_DEVICES="", **variables)
    assert (report.faults, report.says(words), report.says("unset")) == (
        ["masked"],
        True,
        may_unset,
    )


def test_a_misspelt_order_stops_the_driver():
    report = Report(Computer().with_gpus(L4), TORCH_13, CUDA_DEVICE_ORDER="pci_bus_id")
    assert (report.faults, report.current) == (["masked"], None)
    assert report.says("unless it is PCI_BUS_ID.*unset CUDA_DEVICE_ORDER")


def test_error_3_in_a_fresh_process():
    """open-gpu-kernel-modules#947"""
    with simulate(cuda=1):
        assert "uvm_disable_hmm=1" in registry.get("cuda").tools().explain(CuInitError(3))


@pytest.mark.parametrize(
    ("gpu", "driver", "arch", "words", "downgrades"),
    [
        (H100, R535, "aarch64", "/whl/cu126", True),
        (GTX_1080, R580, "aarch64", 'builds for ARM.*compile it for "6.1"', False),
        (V100, R470, "x86_64", "/whl/cu118", True),
        (RTX_5090, R570, "x86_64", "/whl/cu128", True),
        (RTX_5090, R580, "x86_64", "/whl/cu130", False),
    ],
)
def test_an_index_suits_the_processor_and_admits_a_downgrade(gpu, driver, arch, words, downgrades):
    computer = with_module(Computer().with_gpus(gpu, driver=driver), "open", arch)
    report = Report(computer, **CPU_TORCH)
    assert (report.says(words), report.says("downgrade")) == (True, downgrades)


def test_there_is_no_rocm_index_for_arm():
    computer = vendors.amd(Computer())
    computer.write("proc/sys/kernel/arch", "aarch64\n")
    assert Report(computer, **CPU_TORCH).says("no builds for ARM")


def test_a_thor_is_told_of_the_index_that_has_its_code():
    computer = with_module(Computer("etc/nv_tegra_release").with_gpus(H100), "open", "aarch64")
    computer.write(f"sys/bus/pci/devices/{gpu_address(0)}/device", "0x2b00")
    computer.listed[0]["capability"] = [11, 0]
    torch = Build("torch", "cuda", "12.9", ("sm_80", "sm_90", "sm_100", "sm_120", "compute_120"))
    with simulate(computer.snapshot, built=[torch]):
        assert lazyaccel.current(package="torch") is None
    assert Report(computer, torch).says("sm_110.*/whl/cu130")
