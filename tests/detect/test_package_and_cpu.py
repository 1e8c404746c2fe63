"""Backends and torch's device types: "cuda" is both, and "cpu" is only the second."""

import pytest

import lazyaccel
from lazyaccel import Build, device_count, device_type, devices
from lazyaccel.testing import simulate


@pytest.mark.parametrize(
    ("machine", "built", "backend", "count"),
    [
        ({"cuda": 4}, ["cuda"], "cuda", 4),
        ({"rocm": 4}, ["rocm"], "rocm", 4),
        ({"cuda": 2, "rocm": 3}, ["rocm"], "rocm", 3),
        ({"xpu": 2}, ["xpu"], "xpu", 2),
        ({"tpu": 4}, {"torch": ["tpu"]}, "tpu", 4),
        ({"cuda": 4}, {"torch": [], "jax": ["cuda"]}, None, 0),
        ({"cuda": 4}, ["rocm"], None, 0),
        ({"cuda": 4}, [Build("torch", "cuda", "12.8", ("sm_70",))], None, 0),
        ({}, ["cuda"], None, 0),
    ],
)
def test_the_devices_that_torch_can_use(machine, built, backend, count):
    with simulate(built=built, **machine):
        assert device_count(package="torch") == count
        assert [each.backend for each in devices(package="torch")] == [backend] * count
        assert device_count(lazyaccel.current(package="torch"), package="torch") == count
        assert device_count(device_type(), package="torch") == (count or 1)
        assert devices(device_type(), package="torch")[0].backend == (backend or "cpu")


def test_a_named_backend_with_a_package():
    with simulate(cuda=1, rocm=2, xpu=3, built={"torch": ["rocm", "xpu"], "jax": ["cuda"]}):
        counts = [device_count(name, package="torch") for name in ("cuda", "rocm", "xpu", "npu")]
        assert counts == [2, 2, 3, 0]
        assert [device_count(name, package="jax") for name in ("cuda", "rocm")] == [1, 0]


def test_without_a_package_cuda_is_nvidia_and_the_reason_says_so():
    with simulate(rocm=2, built=["rocm"]):
        assert (device_count("cuda"), lazyaccel.is_available("cuda")) == (0, False)
        assert 'are the backend "rocm"' in lazyaccel.probe("cuda").reason
    with simulate(built=["rocm"]):
        assert "rocm" not in lazyaccel.probe("cuda").reason


def test_a_packages_devices_follow_the_mask_and_the_override(monkeypatch):
    with simulate(rocm=2, built=["rocm"]), monkeypatch.context() as patch:
        assert device_count(package="torch") == 2
        patch.setenv("HIP_VISIBLE_DEVICES", "")
        assert device_count(package="torch") == 0
        assert len(devices("cuda", package="torch", visible=False)) == 2
        patch.delenv("HIP_VISIBLE_DEVICES")
        patch.setenv("LAZYACCEL_BACKEND", "cpu")
        assert (device_count(package="torch"), device_count("rocm", package="torch")) == (0, 0)


@pytest.mark.parametrize("ask", [device_count, devices])
def test_unknown_names(ask):
    with simulate(cuda=1, built=["cuda"]):
        for backend in (None, "cuda", "cpu"):
            with pytest.raises(ValueError, match="cannot read what 'trch' was built for"):
                ask(backend, package="trch")
        with pytest.raises(ValueError, match="unknown backend 'gpu'"):
            ask("gpu", package="torch")


@pytest.mark.parametrize("machine", [{}, {"cuda": 2}, {"opencl": 2}])
def test_cpu(machine):
    with simulate(built=["cuda", "opencl"], **machine):
        assert (device_type("cpu"), lazyaccel.dist_backend("cpu")) == ("cpu", "gloo")
        assert (lazyaccel.is_available("cpu"), lazyaccel.probe("cpu").state) == (True, "available")
        assert device_count("cpu") == device_count("cpu", package="pyopencl") == 1
        assert [(d.backend, d.index, d.kind) for d in devices("cpu")] == [("cpu", 0, "cpu")]
        assert lazyaccel.worker_env(5, backend="cpu") == lazyaccel.mask_for(devices("cpu")) == {}
        lazyaccel.pin(5, backend="cpu")
        assert device_count("cuda") == machine.get("cuda", 0)
    assert "cpu" not in lazyaccel.backends()
