"""current(), and the queries that default to it."""

import pytest

import lazyaccel


@pytest.fixture
def torch_for(install):
    return lambda version: install({"torch/__init__.py": "", "torch/version.py": version})


@pytest.fixture
def opencl_gpu(machine, install):
    """A binding that reports a GPU, since the only real OpenCL device here is a CPU."""
    machine.write("etc/OpenCL/vendors/acme.icd", "libacme.so\n")
    binding = """
from types import SimpleNamespace as Thing
Error = OSError
device_type = Thing(CPU=2, GPU=4)
gpu = Thing(type=4, name="Acme", global_mem_size=1, driver_version="1")
get_platforms = lambda: [Thing(get_devices=lambda: [gpu])]
"""
    install({"pyopencl/__init__.py": binding})


def test_the_order_of_priority():
    assert lazyaccel.backends() == (
        *("mtia", "cuda", "rocm", "xpu", "hpu", "npu", "neuron", "tpu", "mps"),
        *("mlu", "musa", "opencl"),
    )


def test_built_and_available(machine, torch_for):
    """pytorch#144152"""
    machine.nvidia(2)
    torch_for("cuda = '13.0'")
    assert lazyaccel.current(package="torch") == lazyaccel.current() == "cuda"
    assert (lazyaccel.device_type(), lazyaccel.dist_backend()) == ("cuda", "nccl")
    assert lazyaccel.is_fork_safe()


def test_built_with_no_gpu(machine, torch_for):
    torch_for("cuda = '13.0'")
    assert lazyaccel.current(package="torch") is None
    assert lazyaccel.current(package="torch", check_available=False) == "cuda"
    assert (lazyaccel.device_type(), lazyaccel.dist_backend()) == ("cpu", "gloo")
    assert lazyaccel.device_count() == 0
    with pytest.raises(lazyaccel.NoAcceleratorError, match="cuda: absent: no NVIDIA GPU"):
        lazyaccel.current(package="torch", required=True)


def test_a_gpu_with_no_build(machine, torch_for):
    """vllm#11739"""
    machine.nvidia(2)
    torch_for("cuda = None")
    with pytest.raises(lazyaccel.NoAcceleratorError, match="cuda: a device is present, but torch"):
        lazyaccel.current(package="torch", required=True)
    assert lazyaccel.current(among=["cuda"]) == "cuda"
    assert lazyaccel.current(among=["cuda"], package="torch") is None


def test_a_launcher_with_no_framework_still_counts(machine, install, monkeypatch):
    machine.nvidia(2)
    install({"torch.py": "", "cuda.py": "", "pyopencl.py": ""})
    assert lazyaccel.current() is None
    assert lazyaccel.device_count() == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert lazyaccel.devices(details=False) == ()
    assert len(lazyaccel.devices(visible=False, details=False)) == 2


def test_among_keeps_the_callers_order():
    assert lazyaccel.current(among=iter(["rocm", "cuda"]), check_available=False) == "rocm"
    assert lazyaccel.current(among=[]) is None


def test_the_override_wins_without_probing(machine, monkeypatch):
    monkeypatch.setenv("LAZYACCEL_BACKEND", "rocm")
    assert lazyaccel.current() == "rocm"
    assert lazyaccel.device_type() == "cuda"
    assert lazyaccel.current(among=["cuda"]) is None
    machine.nvidia(1)
    monkeypatch.setenv("LAZYACCEL_BACKEND", "cpu")
    assert (lazyaccel.current(), lazyaccel.device_count()) == (None, 0)
    with pytest.raises(lazyaccel.NoAcceleratorError, match="LAZYACCEL_BACKEND='cpu'"):
        lazyaccel.current(required=True)
    monkeypatch.setenv("LAZYACCEL_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"LAZYACCEL_BACKEND.*'gpu'.*cuda"):
        lazyaccel.current()


def test_opencl_is_a_last_resort(machine, opencl_gpu, torch_for, monkeypatch):
    torch_for("cuda = '13.0'")
    assert lazyaccel.current() == "opencl"
    machine.nvidia(1)
    lazyaccel.refresh()
    assert lazyaccel.current() == "cuda"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert lazyaccel.current() is None


@pytest.mark.parametrize(
    "query",
    [
        *("is_built", "is_available", "probe", "device_count", "devices", "device_type"),
        *("dist_backend", "in_bad_fork", "is_initialized", "init"),
    ],
)
@pytest.mark.parametrize("name", ["CUDA", ""])
def test_an_unknown_backend_names_the_choices(query, name):
    with pytest.raises(ValueError, match=f"{name!r}.*cuda, rocm"):
        getattr(lazyaccel, query)(name)


@pytest.mark.parametrize("among", ["cuda", ["cuda", "gpu"]])
def test_a_mistaken_among(among):
    with pytest.raises(ValueError, match="cuda"):
        lazyaccel.current(among=among)
