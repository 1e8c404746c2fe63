"""The vendors' real libraries start on the modelled machines, and see the GPUs asked for."""

import subprocess

import pytest

from support import gpu_model
from support.running import shown

NAMES = """
    import ctypes
    library, count, name = ctypes.CDLL("{}"), ctypes.c_int(), ctypes.create_string_buffer(99)
    assert library.{prefix}Init(0) == 0 and library.{}(ctypes.byref(count)) == 0
    read = lambda index: library.{prefix}DeviceGetName(name, 99, index) or name.value.decode()
    show([read(index) for index in range(count.value)])
"""


@pytest.mark.parametrize(
    ("libcuda", "nvml"),
    [("595", True), ("595", False), ("575", False), ("550", True), ("535", True)],
)
def test_libcuda_lists_the_fastest_first(on_gpu, libcuda, nvml):
    on_gpu("T4", "H100", libcuda=libcuda, nvml=nvml)
    names = shown(NAMES.format("libcuda.so.1", "cuDeviceGetCount", prefix="cu"))
    assert names == ["NVIDIA H100 80GB HBM3", "Tesla T4"]


def test_nvidia_smi_lists_in_pci_order(on_gpu):
    query = ["nvidia-smi", "--query-gpu=name,uuid", "--format=csv,noheader"]
    assert subprocess.check_output([*on_gpu("T4", "L4"), *query], text=True).splitlines() == [
        f"Tesla T4, {gpu_model.nvidia_uuid(0)}",
        f"NVIDIA L4, {gpu_model.nvidia_uuid(1)}",
    ]


def test_hip_accepts_every_chip(on_gpu):
    on_gpu(*gpu_model.AMD_CHIPS)
    names = shown(NAMES.format("libamdhip64.so", "hipGetDeviceCount", prefix="hip"))
    assert len(names) == len(gpu_model.AMD_CHIPS)
