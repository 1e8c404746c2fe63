"""The tracker's verdict on CUDA, against what a real forked child then does."""

import pytest

from support import needs, nvml
from support.running import really_on, shown
from support.runtimes import CUDA, EXPERIMENT, VERDICT

NO_DEVICE, NOT_INITIALIZED = 100, 3
LOAD = "ctypes.CDLL('libcuda.so.1')"
BINDING = "from cuda.bindings import driver; driver"
HARMLESS = [
    pytest.param("", id="nothing"),
    pytest.param(LOAD, id="loading"),
    pytest.param(f"{BINDING}.cuDriverGetVersion()", id="the version", marks=needs.cuda_python),
]
STARTS = [
    pytest.param("cu_init()", id="ctypes"),
    pytest.param(f"{BINDING}.cuInit(0)", id="cuda-python", marks=needs.cuda_python),
    pytest.param(
        "import threading; t = threading.Thread(target=cu_init); t.start(); t.join()",
        id="another thread",
    ),
]


def experiment(action):
    """lazyaccel is imported only after the action."""
    return shown(VERDICT, CUDA, action, EXPERIMENT)


@pytest.mark.parametrize("action", HARMLESS)
def test_nvidias_driver_before_cuinit(real_libcuda, action):
    assert experiment(action) == ["clean", "clean", NO_DEVICE]


@pytest.mark.parametrize("action", STARTS)
def test_nvidias_driver_after_a_failed_cuinit(real_libcuda, action):
    """vllm#32611, and the case that the usual NOT_INITIALIZED check misses."""
    usual_check = """
        count = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        assert count == 3
    """
    found = shown(VERDICT, CUDA, action, usual_check, EXPERIMENT)
    assert found == ["failed", "poisoned", "SIGSEGV"]


@pytest.mark.parametrize("action", STARTS)
def test_a_successful_cuinit(stand_in_cuda, action):
    assert experiment(action) == ["started", "poisoned", NOT_INITIALIZED]


@pytest.mark.parametrize("fork", ["forked(ask)", "forked(lambda: forked(ask))"])
def test_a_descendant_that_imports_lazyaccel_only_after_the_fork(real_libcuda, fork):
    check = f"ask = lambda: verdict('cuda'); show({fork})"
    assert shown(VERDICT, CUDA, "cu_init()", check) == "poisoned"
    assert shown(VERDICT, CUDA, LOAD, check) == "clean"


def test_a_fork_by_native_code_runs_no_hook(stand_in_cuda):
    found = shown(
        VERDICT,
        CUDA,
        """
        cu_init(), verdict("cuda")
        if ctypes.PyDLL(None).fork() == 0:
            show(verdict("cuda"))
            os._exit(0)
        os.wait()
        """,
    )
    assert found == "poisoned"


@pytest.mark.parametrize(("node", "expected"), [("dev/dxg", "uncertain"), ("dev/other", "clean")])
def test_nvml_alone_is_a_hazard_only_under_wsl(machine, stand_in_nvml, node, expected):
    """vllm#32749"""
    machine.write(node)
    env = nvml.reporting(nvml.gpu(0))
    code = "import pynvml; pynvml.nvmlInit(); show(verdict('cuda'))"
    assert shown(VERDICT, code, env=env, under=really_on(machine, "dev")) == expected
    assert shown(VERDICT, code, env=env) == "clean"  # A simulated WSL2 is no hazard.


def test_a_simulation_does_not_hide_the_hazard_of_wsl(machine, stand_in_nvml):
    machine.write("dev/dxg")
    code = """
        import pynvml
        from lazyaccel.testing import simulate
        pynvml.nvmlInit()
        with simulate(cuda=1):
            show([verdict("cuda"), forked(lambda: verdict("cuda"))])
    """
    found = shown(VERDICT, code, env=nvml.reporting(nvml.gpu(0)), under=really_on(machine, "dev"))
    assert found == ["uncertain", "poisoned"]


def test_looking_loads_nothing(real_libcuda):
    code = "verdict('cuda'); show('libcuda' in open('/proc/self/maps').read())"
    assert shown(VERDICT, code) is False


def test_a_driver_whose_file_was_replaced(stand_in_cuda_folder, tmp_path):
    library = tmp_path / "libcuda.so.580.65.06"
    library.write_bytes((stand_in_cuda_folder / "libcuda.so.1").read_bytes())
    code = f"ctypes.CDLL({str(library)!r}).cuInit(0); os.remove({str(library)!r})"
    assert shown(VERDICT, CUDA, code, "show(verdict('cuda'))") == "started"


def test_importing_torch_is_safe(torch, stand_in_cuda):
    """pytorch#116276"""
    assert experiment("import torch") == ["clean", "clean", 0]


@pytest.mark.gpu
@pytest.mark.parametrize("action", HARMLESS)
def test_a_real_gpu_before_cuinit(action):
    assert experiment(action) == ["clean", "clean", 0]


@pytest.mark.gpu
@pytest.mark.parametrize("action", [*STARTS, "import lazyaccel; lazyaccel.init('cuda')"])
def test_a_real_gpu_after_cuinit(action):
    parent, child, result = experiment(action)
    assert (parent, child) == ("started", "poisoned")
    assert result != 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "action",
    ["import pynvml; pynvml.nvmlInit()", "os.environ['CUDA_VISIBLE_DEVICES'] = ''; cu_init()"],
)
def test_a_real_gpu_is_never_falsely_safe(action):
    unmask = "os.environ.pop('CUDA_VISIBLE_DEVICES', None)"
    parent, _, result = experiment(f"{action}; {unmask}")
    assert result == 0 or parent != "clean"
