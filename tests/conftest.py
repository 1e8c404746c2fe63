import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

import lazyaccel
from support import gpu_model, native, needs, running
from support.machine import Machine, new_machine

AFFECTS_ANSWERS = re.compile(
    r"VISIBLE|RANK|^(LAZYACCEL|CUDA|HSA|ZE|ONEAPI|NEURON|TPU|HLS|OCL|OPENCL|POCL)_(?!TEST_)"
    r"|^(SLURMD?|O?MPI|PMIX?)_"
)
GPU_NODES = list(Path("/dev").glob("nvidia[0-9]*"))
IS_HARDWARE = GPU_NODES and "MODEL_GPUS" not in os.environ  # pytest itself may be on the model.


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"wheels", "full"} or {"torch", "pocl"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # before any other reason to skip
def pytest_runtest_setup(item):
    mark = item.get_closest_marker("gpu")
    if mark and mark.kwargs.get("computes") and not IS_HARDWARE:
        pytest.skip("needs an NVIDIA GPU")
    if mark and GPU_NODES:
        if item.get_closest_marker("wheels"):
            needs.module("torch")  # A GPU's machine may lack the rest, so its tests ask for them.
    elif item.get_closest_marker("wheels") and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("needs the packages in .ci/wheels.txt")


@pytest.fixture(scope="session")
def mps_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mps")


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch, mps_folder):
    for name in filter(AFFECTS_ANSWERS.search, list(os.environ)):
        monkeypatch.delenv(name)
    # The real cuInit would otherwise connect to whatever MPS daemon the machine has.
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(mps_folder))
    lazyaccel.refresh()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty machine, which this process and its children now take for the real one."""
    made = new_machine(tmp_path / "root")
    monkeypatch.setenv("LAZYACCEL_ROOT", str(made.root))
    return made


@pytest.fixture
def on_gpu(monkeypatch):
    """Choose the modelled machine on which `support.running` starts this test's children.

        on_gpu("H100", "T4", libcuda="575", nvml=False)
        on_gpu("MI210", "MI300X")

    It returns the start of a command, for Popen. See support/gpu_model for the chips, and for
    LAZYACCEL_TEST_CUDA_COMPAT, which says where the vendors' libraries are.
    """

    def choose(*gpus, **options):
        try:
            command = gpu_model.command(*gpus, **options)
        except gpu_model.Unavailable as reason:
            pytest.skip(str(reason))
        monkeypatch.setattr(running, "on_model", command)
        return list(command)

    return choose


@pytest.fixture
def working_cuda(on_gpu):
    """Children get NVIDIA's own driver on modelled GPUs, so that cuInit succeeds."""
    on_gpu("H100", "H100")


@pytest.fixture(autouse=True)
def gpu(request):
    """Children of a test marked `gpu` run on the real GPU, or else on two modelled H100s.

    This is the start of a command that runs there. A test that needs a kernel's result says
    `gpu(computes=True)`, and runs only on hardware.
    """
    mark = request.node.get_closest_marker("gpu")
    if mark is None or GPU_NODES:
        return []
    return request.getfixturevalue("on_gpu")("H100", "H100")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put files, given as {path: text}, where this process and its children import from."""
    site = Machine(tmp_path / "site")
    monkeypatch.syspath_prepend(site.root)
    monkeypatch.setenv("PYTHONPATH", str(site.root), prepend=os.pathsep)

    def write(files):
        for path, text in files.items():
            site.write(path, text)
        importlib.invalidate_caches()
        lazyaccel.refresh()
        return site.root

    return write


@pytest.fixture(scope="session")
def stand_in_cuda_folder(tmp_path_factory):
    return native.stand_in(tmp_path_factory, "libcuda.c", "libcuda.so.1")


@pytest.fixture(scope="session")
def stand_in_nvml_folder(tmp_path_factory):
    return native.stand_in(tmp_path_factory, "nvml.c", "libnvidia-ml.so.1")


@pytest.fixture
def stand_in_cuda(stand_in_cuda_folder, monkeypatch):
    """Children load support/libcuda.c as their driver."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_cuda_folder), prepend=":")


@pytest.fixture
def stand_in_nvml(stand_in_nvml_folder, monkeypatch):
    """Children load support/nvml.c as their NVML."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_nvml_folder), prepend=":")


@pytest.fixture
def stand_in_calls(tmp_path, monkeypatch):
    """A function that lists the stand-ins' cuInit and nvmlInit calls so far, in any process."""
    log = tmp_path / "calls"
    log.touch()
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    return lambda: log.read_text().split()


@pytest.fixture(params=["12.9.1", "13.2.0"])
def real_libcuda(request, monkeypatch):
    """Children load NVIDIA's own libcuda, whose cuInit fails for want of a kernel driver."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    folder = gpu_model.LIBRARIES / f"compat-{request.param}/cuda-compat"
    if not folder.is_dir():
        pytest.skip("needs the libraries that scripts/fetch-runtimes downloads")
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("needs a machine without an NVIDIA driver")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
    return folder


@pytest.fixture
def pocl(tmp_path, monkeypatch):
    """The only OpenCL driver that children find is the PoCL inside the pyopencl wheel."""
    needs.module("pyopencl")
    if not (Path(importlib.util.find_spec("pyopencl").origin).parent / ".libs/pocl.icd").exists():
        pytest.skip("needs pyopencl[pocl]")
    (tmp_path / "vendors").mkdir()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "vendors"))
    return tmp_path / "vendors"


@pytest.fixture
def debian_pocl():
    """The ICD file of Debian's PoCL."""
    icd = Path("/etc/OpenCL/vendors/pocl.icd")
    if sys.platform != "linux" or not icd.exists():  # Wine shows its host's /etc.
        pytest.skip("needs Debian's pocl-opencl-icd")
    return icd


@pytest.fixture
def torch():
    """Children can import the real torch."""
    needs.module("torch")
