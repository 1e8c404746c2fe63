"""Where neither files nor a runtime can tell, the framework is asked in a child."""

import sys

import pytest

import lazyaccel
from lazyaccel._host import files
from lazyaccel._tools.snapshots import take
from lazyaccel.testing import simulate
from support.running import program, shown

GCU = {"torch_gcu-2.8.dist-info/entry_points.txt": "[torch.backends]\ngcu = torch_gcu.x:load\n"}
MLX = """
from types import SimpleNamespace
metal, gpu = SimpleNamespace(is_available=lambda: True), None
def ones(*arguments, **options): ...
add = eval = ones
"""


@pytest.fixture
def torch_that(install, machine, monkeypatch, stand_in_calls):
    def has(devices, version="2.8.0", cuda=None, more=()):
        monkeypatch.setenv("FAKE_TORCH", devices)
        install(
            {
                "torch/__init__.py": program("fake_torch").read_text(),
                "torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\n",
                **dict(more),
            }
        )

    return has


@pytest.fixture
def virtual_mac(machine, monkeypatch):
    monkeypatch.setattr(files.machine(), "platform", "darwin")
    monkeypatch.setattr("lazyaccel._host.packages.is_apple_silicon", lambda: True)
    kernel = "Darwin Kernel Version 24.1.0: root:xnu/RELEASE_ARM64_VMAPPLE"
    monkeypatch.setattr("lazyaccel._backends.mps._kernel", lambda: kernel)


def test_a_vendor_that_poses_as_cuda(torch_that, stand_in_calls):
    """LMCache#3856"""
    torch_that("cuda 2", "2.8.0+metax3.3", cuda="11.6")
    assert lazyaccel.device_count("cuda") == 2
    assert (lazyaccel.current(package="torch"), lazyaccel.device_type()) == ("cuda", "cuda")
    assert [device.name for device in lazyaccel.devices()] == ["Model 0", "Model 1"]
    assert lazyaccel.worker_env(1)["CUDA_VISIBLE_DEVICES"] == "1"
    assert stand_in_calls() == ["torch"]


def test_the_framework_applies_its_own_mask(torch_that, monkeypatch):
    torch_that("cuda 4", "2.8.0+metax3.3", cuda="11.6")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert lazyaccel.device_count("cuda") == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert lazyaccel.probe("cuda").state == "masked"


@pytest.mark.parametrize(
    "version", ["2.8.0", "2.8.0+cu128", "2.8.0a0+5228986c39.nv25.06", "2.9.0a0+gitba56102"]
)
def test_an_ordinary_machine_starts_no_child(torch_that, stand_in_calls, version):
    known = {"torch_npu-2.8.dist-info/entry_points.txt": "[torch.backends]\nnpu = torch_npu:load"}
    torch_that("cuda 1", version, cuda="12.8", more=known)
    assert lazyaccel.current(package="torch") is None
    assert lazyaccel.probe("cuda").state == "absent"
    assert stand_in_calls() == []


def test_a_backend_that_lazyaccel_does_not_know(torch_that, stand_in_calls):
    torch_that("gcu 3", more=GCU)
    assert (lazyaccel.device_type(), lazyaccel.dist_backend()) == ("gcu", "eccl")
    assert (lazyaccel.current(), lazyaccel.device_count()) == ("gcu", 3)
    assert stand_in_calls() == ["torch"]
    assert getattr(sys.modules.get("torch"), "gcu", None) is None


def test_another_process_may_name_that_backend_first(torch_that):
    torch_that("gcu 3", more=GCU)
    assert lazyaccel.device_count("gcu") == 3


def test_an_unknown_backend_without_its_hardware(torch_that):
    torch_that("gcu 0", more=GCU)
    with pytest.raises(lazyaccel.NoAcceleratorError, match="gcu: absent: torch itself was asked"):
        lazyaccel.current(package="torch", required=True)


@pytest.mark.slow
def test_a_snapshot_holds_the_answer(torch_that, stand_in_calls):
    torch_that("gcu 3", more=GCU)
    with simulate(take()):
        assert lazyaccel.device_type() == "gcu"
    assert stand_in_calls() == ["torch"]


def test_a_framework_that_asks_lazyaccel_as_it_is_imported(torch_that, stand_in_calls, monkeypatch):
    torch_that("gcu 1", more=GCU)
    monkeypatch.setenv("FAKE_TORCH_ASKS", "1")
    assert lazyaccel.device_type() == "gcu"
    assert stand_in_calls() == ["torch"]


def test_a_virtual_mac_whose_gpu_works(torch_that, virtual_mac):
    torch_that("mps 1")
    assert lazyaccel.device_type() == "mps"


def test_a_virtual_mac_whose_gpu_fails_for_torch_alone(torch_that, virtual_mac, install):
    """actions/runner-images#9918"""
    torch_that("mps 1 MPS backend out of memory")
    assert lazyaccel.device_type() == "cpu"
    assert "out of memory" in lazyaccel.probe("mps").reason
    install({"mlx/core.py": MLX, "mlx/lib/mlx.metallib": ""})
    assert (lazyaccel.current(package="mlx"), lazyaccel.device_type()) == ("mps", "cpu")


def test_a_framework_that_cannot_be_imported_leaves_the_doubt(torch_that, virtual_mac):
    torch_that("mps 1", more={"torch/__init__.py": "raise SystemExit(3)"})
    assert lazyaccel.probe("mps").state == "unknown"


def test_the_real_torch_reports_a_backend_that_is_added_to_it(torch):
    reports = shown(
        """
        import types, torch
        from lazyaccel._backends.framework import ask_torch
        torch.utils.rename_privateuse1_backend("acme")
        module = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)
        torch._register_device_module("acme", module)
        show({report.pop("type"): report for report in ask_torch()})
        """
    )
    assert reports["cuda"] == {"names": [], "error": None, "dist_backend": "nccl"}
    assert reports["acme"]["names"] == [None, None]
    assert reports["acme"]["error"]  # It has no kernels.


def test_a_framework_that_finds_nothing_leaves_the_doubt(torch_that, virtual_mac):
    torch_that("mps 0")
    probe = lazyaccel.probe("mps")
    assert probe.state == "unknown"
    assert probe.reason.endswith("torch itself was asked, and finds no device")


@pytest.mark.parametrize(
    ("backend", "platform", "variable"),
    [
        ("rocm", "linux", "HIP_VISIBLE_DEVICES"),
        ("rocm", "win32", "HIP_VISIBLE_DEVICES"),
        ("xpu", "win32", "ZE_AFFINITY_MASK"),
    ],
)
def test_devices_that_only_the_framework_knows_are_dealt_out(backend, platform, variable):
    def says(count):
        kind = lazyaccel.device_type(backend)
        report = {"type": kind, "names": ["GPU"] * count, "error": None, "dist_backend": None}
        return {"value": [report]}

    machine = {
        "platform": platform,
        "files": {},
        "builds": {"torch": {backend: "7.0"}},
        "packages": {"torch_label": "acme1"},
        "answers": {"torch": says(4), "torch, masked": says(2)},
    }
    with simulate(machine):
        assert lazyaccel.worker_env(1, backend=backend) == {variable: "1"}
    with simulate(machine, env={variable: "2,3"}):
        assert lazyaccel.worker_env(1, backend=backend) == {variable: "3"}
    refused = pytest.raises(lazyaccel.LazyAccelError, match=f"{variable}='7,6' cannot be narrowed")
    with simulate(machine, env={variable: "7,6"}), refused:
        lazyaccel.worker_env(1, backend=backend)
