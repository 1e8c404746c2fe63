"""defer() with the real torch, triton, cupy, cutlass, bitsandbytes and torchao.

An answer is compared with the package's own, on a stand-in H100 and on a real GPU if there is one.
NVIDIA's libcuda shows that a forked child survives.
"""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from lazyaccel.testing import simulate
from support import h100, native, needs, vendors
from support.running import TESTS, program, run, shown
from support.runtimes import CUDA

pytestmark = pytest.mark.timeout(600)  # A test may import torch eight times.
wheels = pytest.mark.wheels
DEFER = "import lazyaccel; lazyaccel.defer()"
PLAIN = "import lazyaccel"
NO_DEVICE = 100


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "120")  # Some answers take an import of torch.


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    needs.compiler()
    return h100.build(tmp_path_factory.mktemp("h100"), 2)


@pytest.fixture(
    params=[pytest.param("stand-in", marks=wheels), pytest.param("real", marks=pytest.mark.gpu)]
)
def gpus(request):
    """The variables for a machine on which CUDA starts."""
    needs.module("triton")
    return request.getfixturevalue("stand_in") if request.param == "stand-in" else {}


def test_a_simulated_gpu_counts_only_for_a_torch_built_for_it(torch):
    code = "import torch; show([torch.version.cuda, torch.cuda.is_available()])"
    with simulate(cuda=1):
        toolkit, is_available = shown(DEFER, code)
    assert is_available == (toolkit is not None)


def test_every_answer_is_torchs_own(gpus):
    def ask(*words):
        done = run(program("questions"), *words, env=gpus, timeout=170)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    plain = ask()
    assert (plain["answers"]["available"], plain["safe"]) == ([True, True], False)
    for deferred in (ask("defer"), ask("defer", "late")):
        assert deferred["answers"] == deferred["started"] == plain["answers"]
        assert deferred["early"] == plain["answers"]["properties"][0]
        assert (deferred["safe"], deferred["real"]) == (True, True)


def test_a_forked_child_uses_the_gpu(gpus):
    code = """
        import torch
        torch.cuda.get_device_capability()
        show(forked(lambda: torch.cuda.mem_get_info()[1] > 0, 60))
    """
    assert "Cannot re-initialize CUDA" in shown(PLAIN, code, env=gpus)
    assert shown(DEFER, code, env=gpus) is True


@wheels
def test_a_mask_set_after_the_questions_holds_and_the_driver_is_asked_once(
    stand_in, stand_in_calls
):
    code = """
        import torch
        first, second = map(torch.cuda.get_device_properties, (0, 1))
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        ask = lambda: [torch.cuda.device_count(), torch.cuda.get_device_properties(0).pci_bus_id]
        found = [ask(), open(os.environ["STAND_IN_LOG"]).read()]
        del vars(first)["warp_size"], vars(second)["warp_size"]  # as if torch had a newer field
        found += [second.warp_size, torch.cuda.is_initialized(), ask()]
        try:
            first.warp_size
        except RuntimeError as error:
            show([*found, "a mask now hides it" in str(error)])
    """
    assert shown(DEFER, code, env=stand_in) == [[1, 0x11], "cuInit\n", 32, True, [1, 0x11], True]


def test_what_takes_a_question_for_a_start_still_works(gpus):
    code = """
        import torch, triton
        from cuda.bindings import driver
        def after_a_question(use):
            return forked(lambda: (torch.cuda.current_device(), use())[1], 60)
        show([after_a_question(use) for use in (
            lambda: len(torch.cuda.memory_stats()) > 0,
            lambda: torch.cuda.reset_peak_memory_stats(0),
            lambda: torch.cuda.default_generators[0].device.index,
            lambda: driver.cuDeviceGetCount()[0].name,
            lambda: triton.runtime.driver.active.utils.get_device_properties(0)["warpSize"],
        )])
    """
    assert shown(DEFER, code, env=gpus) == [True, None, 0, "CUDA_SUCCESS", 32]


COMPILED = """
    import torch
    from torch.cuda import is_available
    def whole(x):
        if is_available() and torch.accelerator.is_available():
            x = x + torch.cuda.get_device_capability()[0] + torch.cuda.current_device()
            x = x + torch.cuda.get_device_properties(0).warp_size
        return x + 1
    def broken(x):  # This question breaks the graph.
        return (x + torch.cuda.device_count()) * 2
    graphs = []
    def backend(graph, inputs):
        graphs.append(graph)
        return graph
    x = torch.zeros(1)
    compiled = torch.compile(whole, backend=backend, fullgraph=True)(x)
    assert compiled == whole(x)
    assert torch.compile(broken, backend=backend)(x) == broken(x)
    show([compiled.item(), len(graphs)])
"""


@pytest.mark.parametrize("mask", ["0", ""])
def test_torch_compile(gpus, mask):
    env = {**gpus, "CUDA_VISIBLE_DEVICES": mask}
    assert shown(DEFER, COMPILED, env=env) == shown(PLAIN, COMPILED, env=env)


@wheels
def test_with_no_gpu_torch_says_what_it_would_and_a_child_survives(real_libcuda):
    code = """
        import torch
        cuda, accelerator = torch.cuda, torch.accelerator
        found = [
            torch._C._get_accelerator().type,
            cuda.is_available(), cuda.device_count(), cuda.is_bf16_supported(),
            accelerator.is_available(), accelerator.device_count(),
        ]
        for ask in (cuda.current_device, cuda.get_device_name, accelerator.current_device_index):
            try:
                ask()
            except RuntimeError as error:
                found.append(repr(error))
        show([found, forked(cu_init)])
    """
    plain, _ = shown(CUDA, PLAIN, code)
    assert shown(CUDA, DEFER, code) == [plain, NO_DEVICE]


@wheels
@pytest.mark.parametrize("real_libcuda", ["13.2.0"], indirect=True)
@pytest.mark.parametrize("package", ["bitsandbytes", "torchao"])
def test_an_import_is_forkable_and_configured_the_same(package, stand_in, real_libcuda, tmp_path):
    def report(*words, **env):
        path = tmp_path / "report.json"
        run(program("import_report"), path, f"import {package}", *words, env=env).check_returncode()
        found = json.loads(path.read_text())
        assert found["error"] is None
        return found

    plain, deferred = report(**stand_in), report("defer", **stand_in)
    assert (plain["result"], deferred["result"]) == (3, 0)
    theirs = [name for name in plain["settings"] if name.startswith(package)]
    assert len(theirs) > 100
    assert [name for name in theirs if plain["settings"][name] != deferred["settings"][name]] == []
    with simulate(cuda=1):
        assert (report()["child"], report("defer")["child"]) == ("SIGSEGV", "survived")


@pytest.mark.parametrize("mask", ["0", ""])
def test_triton_without_torch(gpus, mask):
    code = """
        from triton.backends.nvidia.driver import CudaDriver
        found = [CudaDriver.is_active()]
        if found[0]:
            found.append(CudaDriver().utils.get_device_capability(0))
            found.append(CudaDriver().utils.get_device_properties(0))
        show([found, "torch" in sys.modules, lazyaccel.is_fork_safe()])
    """
    env = {**gpus, "CUDA_VISIBLE_DEVICES": mask}
    plain = shown(PLAIN, code, env=env)[0]
    assert plain[0] == bool(mask)
    assert shown(DEFER, code, env=env) == [plain, False, True]


@pytest.mark.parametrize("mask", ["0", ""])
def test_cutlass(gpus, mask):
    needs.module("cutlass")
    code = """
        import cutlass.cute
        from cutlass.base_dsl.env_manager import detect_gpu_arch
        show([detect_gpu_arch("CUTE_DSL"), lazyaccel.is_fork_safe()])
    """
    env = {**gpus, "CUDA_VISIBLE_DEVICES": mask}
    assert shown(DEFER, code, env=env) == [shown(PLAIN, code, env=env)[0], True]


CUPY = """
    import cupy
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        count = f"{error!r} {vars(error)}"
    show([count, cupy.cuda.is_available(), forked(cu_init)])
"""


@wheels
@pytest.mark.parametrize("real_libcuda", ["13.2.0"], indirect=True)
def test_cupy(real_libcuda):
    error, *rest = shown(CUDA, PLAIN, CUPY)
    assert rest == [False, "SIGSEGV"]
    assert shown(CUDA, DEFER, CUPY) == [error, False, NO_DEVICE]
    with simulate(cuda=2):
        assert shown(CUDA, DEFER, CUPY) == [2, True, NO_DEVICE]


@wheels
@pytest.mark.parametrize("real_libcuda", ["12.9.1"], indirect=True)
def test_cupy_gives_its_own_error_for_an_old_driver(real_libcuda):
    error = shown(CUDA, PLAIN, CUPY)[0]
    assert "InsufficientDriver" in error
    assert shown(CUDA, DEFER, CUPY)[0] == error


@pytest.mark.gpu
def test_cupy_on_a_gpu():
    needs.module("cupy")
    assert shown(CUDA, DEFER, CUPY) == [*shown(CUDA, PLAIN, CUPY)[:2], 0]


@wheels
def test_rocm_is_read_where_amds_headers_put_each_field(machine, tmp_path):
    headers = Path(find_spec("triton").origin).with_name("backends") / "amd/include"
    source = f'#include "{TESTS / "support/mi300.c"}"'
    library = native.library(tmp_path / "libamdhip64.so", source, f"-I{headers}")
    vendors.amd(machine, 1)
    env = {"LD_LIBRARY_PATH": tmp_path, "TRITON_LIBHIP_PATH": library, "TRITON_HOME": tmp_path}
    code = """
        from lazyaccel._backends.rocm import BACKEND
        from triton.backends.amd.driver import HIPUtils
        ask = HIPUtils().get_device_properties
        (described,) = BACKEND.properties(lazyaccel.devices("rocm"))
        show([described, ask(0), hasattr(ask, "__wrapped__")])
    """
    described, own, _ = shown(PLAIN, code, env=env)
    assert shown(DEFER, code, env=env) == [described, own, True]
    assert list(described.values()) == [
        *("AMD Instinct MI300X", "gfx942:xnack-", vendors.amd_uuid(0)),
        *("61626330-3030-3030-3030-303030303031", 1 << 37, *range(1, 22)),
    ]
