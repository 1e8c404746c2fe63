"""defer()'s rules, on a torch small enough for any platform. The next file has the real one."""

import pytest

from lazyaccel.testing import simulate
from support import needs
from support.running import really_on, shown

# What this torch answers for itself is "own", and `asked` lists what it was asked.
TORCH = {
    "torch/__init__.py": "asked = []\nfrom . import _C, version, cuda",
    "torch/version.py": "cuda, hip = '13.0', None",
    "torch/_C.py": """
import torch
def _cuda_getDeviceCount():
    torch.asked.append("count")
    return 99
""",
    "torch/cuda/__init__.py": """
import torch
from . import memory
default_generators = ()
class _CudaDeviceProperties:
    name = major = minor = total_memory = gcnArchName = warp_size = newer_field = None
def init():
    global default_generators
    torch.asked.append("init")
    default_generators = ("a generator",)
    return "own"
def is_available():
    return torch._C._cuda_getDeviceCount() > 0
def device_count():
    return "own"
def current_device():
    '''Its docstring.'''
    return init()
def get_device_properties(device=None):
    return init()
def _get_device_index(device, optional):
    return current_device() if device is None else device
""",
    "torch/cuda/memory.py": "import torch\ndef memory_stats():\n    return list(torch.asked)",
}
CUDA = TORCH["torch/cuda/__init__.py"]
DEFERRED = "import lazyaccel\nlazyaccel.defer()\nimport torch\nfrom torch import cuda"
COUNTS = "[torch._C._cuda_getDeviceCount(), cuda.device_count()]"


@pytest.fixture(autouse=True)
def _small_torch(install):
    install(TORCH)


@pytest.fixture
def two_gpus():
    with simulate(cuda=2):
        yield


def test_it_imports_no_framework():
    code = "import lazyaccel; lazyaccel.defer(); lazyaccel.current(); show('torch' in sys.modules)"
    assert shown(code) is False


@pytest.mark.parametrize(
    "beginning",
    [
        f"{DEFERRED}\nfrom torch.cuda import *",
        f"from torch.cuda import *\n{DEFERRED}",
        f"{DEFERRED}\nlazyaccel.defer()\nfrom torch.cuda import *",
        f"import lazyaccel, importlib.util as u\nlazyaccel.defer()\nu.find_spec('torch')\n"
        f"{DEFERRED}\nfrom torch.cuda import *",
    ],
    ids=["before", "after", "twice", "looked for first"],
)
def test_questions_are_answered_however_they_were_imported(two_gpus, beginning):
    code = """
        name = get_device_properties(device=1).name
        show([is_available(), device_count(), current_device(), name, torch.asked])
    """
    assert shown(beginning, code) == [True, 2, 0, "NVIDIA H100 80GB HBM3", []]


def test_torch_looks_as_it_did(two_gpus):
    code = """
        import inspect, pickle
        question = cuda.current_device
        show([
            question.__doc__, question.__module__, str(inspect.signature(question)),
            inspect.getsource(question), pickle.loads(pickle.dumps(question)) is question,
            type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__,
        ])
    """
    assert shown(DEFERRED, code) == shown("import torch; from torch import cuda", code)


def test_a_missing_package_is_still_missing():
    code = """
        import lazyaccel
        lazyaccel.defer()
        sys.path[:] = [os.path.dirname(os.__file__)]
        try:
            import torch
        except ModuleNotFoundError as error:
            show(error.name)
    """
    assert shown(code) == "torch"


@pytest.mark.parametrize(
    "machine_", [{}, {"rocm": 1}, {"cuda": 2, "env": {"CUDA_VISIBLE_DEVICES": "-1"}}], ids=str
)
def test_with_no_usable_gpu_it_says_so(machine_):
    with simulate(**machine_):
        found = shown(DEFERRED, f"show([cuda.is_available(), {COUNTS}, torch.asked])")
    assert found == [False, [0, 0], []]


@pytest.mark.parametrize("question", ["current_device()", "get_device_properties(0)"])
def test_with_no_driver_the_error_is_left_to_the_framework(question):
    with simulate():
        assert shown(DEFERRED, f"show(cuda.{question})") == "own"


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("raise RuntimeError(os.environ['CUDA_VISIBLE_DEVICES'])", ["-1", "0,0"]),
        ("raise NotImplementedError", ["own", "own"]),
        ("pass", ["own", "own"]),
    ],
    ids=["torch's error", "another kind", "it starts after all"],
)
def test_with_no_gpu_the_error_comes_from_a_child(
    install, two_gpus, stand_in_cuda, start, expected
):
    install({"torch/_C.py": f"{TORCH['torch/_C.py']}import os\ndef _cuda_init(): {start}"})
    code = """
        import ctypes
        ctypes.CDLL("libcuda.so.1")
        def outcome(mask, question):
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
            try:
                return question()
            except RuntimeError as error:
                return str(error)
        show([outcome("-1", cuda.current_device), outcome("0,0", cuda.get_device_properties)])
    """
    assert shown(DEFERRED, code) == expected


def test_a_runtime_too_new_for_the_driver_counts_nothing_though_nvml_would(install, two_gpus):
    install({"torch/version.py": "cuda, hip = '14.0', None"})
    assert shown(DEFERRED, f"show([{COUNTS}, torch.asked])") == [[0, 2], []]


def test_it_follows_the_mask_and_the_simulated_machine(two_gpus):
    code = f"""
        from lazyaccel.testing import simulate
        found = [{COUNTS}]
        for mask in ("1", "-1", "1,0"):
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
            found.append({COUNTS})
        with simulate(cuda=8):
            found.append({COUNTS})
        show([found, torch.asked])
    """
    assert shown(DEFERRED, code) == [[[2, 2], [1, 1], [0, 0], [2, 2], [8, 8]], []]


def test_rocm(install):
    install({"torch/version.py": "cuda, hip = None, '7.1'"})
    code = f"""
        os.environ["HIP_VISIBLE_DEVICES"] = "1,2"
        gpu = cuda.get_device_properties()
        show([{COUNTS}, gpu.gcnArchName, gpu.warp_size, "gcnArchName" in repr(gpu), torch.asked])
    """
    with simulate(rocm=4, cuda=1):
        assert shown(DEFERRED, code) == [[2, 2], "gfx942:sramecc+:xnack-", 64, True, []]


def test_after_a_start_the_framework_answers_for_itself(two_gpus, stand_in_cuda):
    code = f"""
        import ctypes
        before = {COUNTS}
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        show([before, {COUNTS}, cuda.device_count.__code__.co_filename == cuda.__file__])
    """
    assert shown(DEFERRED, code) == [[2, 2], [99, "own"], True]


@pytest.mark.parametrize("inherited", [False, True], ids=["started", "poisoned"])
def test_a_simulated_hazard_brings_no_real_start(two_gpus, inherited):
    code = f"""
        from lazyaccel.testing import simulate_hazard
        with simulate_hazard("cuda", inherited={inherited}):
            during = {COUNTS}
        show([during, {COUNTS}, torch.asked])
    """
    assert shown(DEFERRED, code) == [[2, 2], [2, 2], []]


def test_a_child_is_answered_until_its_parent_has_started(two_gpus, stand_in_cuda):
    code = f"""
        import ctypes
        clean = forked(lambda: {COUNTS})
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        show([clean, forked(lambda: {COUNTS})])
    """
    assert shown(DEFERRED, code) == [[2, 2], [99, "own"]]


@pytest.mark.parametrize("device", [2, -1, "cuda:0", True])
def test_a_doubtful_device_goes_to_the_framework(two_gpus, device):
    assert shown(DEFERRED, f"show(cuda.get_device_properties({device!r}))") == "own"


def test_a_bad_call_gets_the_frameworks_error(two_gpus):
    code = """
        try:
            cuda.current_device(1)
        except TypeError as error:
            show(str(error))
    """
    assert shown(DEFERRED, code) == shown("from torch import cuda", code)


def test_a_machine_that_cannot_be_read_goes_to_the_framework(machine):
    machine.write("dev/dxg")  # WSL2, whose files show no GPU
    env = {"LAZYACCEL_TIMEOUT": "0.001"}
    assert shown(DEFERRED, f"show({COUNTS})", env=env) == [99, "own"]


@needs.linux
def test_a_count_that_no_runtime_confirmed_goes_to_the_framework(machine, stand_in_cuda):
    """This driver lacks cuDeviceGetName, so the child that asks it fails."""
    under = really_on(machine.nvidia(2), "dev", "sys", "proc/driver")
    code = f"show([{COUNTS}, cuda.get_device_properties(0)])"
    assert shown(DEFERRED, code, under=under, env={"LAZYACCEL_ROOT": ""}) == [[99, 2], "own"]


@needs.linux
def test_a_driver_that_refuses_to_start_has_no_devices(machine, stand_in_cuda, stand_in_calls):
    under = really_on(machine.nvidia(2), "dev", "sys", "proc/driver")
    env = {"LAZYACCEL_ROOT": "", "STAND_IN_CUDA_RESULT": 802}  # the fabric manager is not running
    code = f"show([{COUNTS}, cuda.is_available(), lazyaccel.is_fork_safe()])"
    assert shown(DEFERRED, code, under=under, env=env) == [[0, 2], False, True]
    assert stand_in_calls() == ["cuInit"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"torch/cuda/__init__.py": CUDA.replace("(device=None)", "(device=None, fresh=False)")},
            [2, 0, "own"],
        ),
        ({"torch/cuda/__init__.py": f"{CUDA}del _get_device_index"}, [2, 0, "own"]),
        (
            {"torch/cuda/__init__.py": f"{CUDA}del memory, default_generators, device_count"},
            [2, 0, 9],
        ),
        ({"torch/version.py": ""}, [99, "own", "own"]),
        ({"torch/__init__.py": "asked = []\nfrom . import _C, version"}, [99, "own", "own"]),
    ],
    ids=["new parameter", "no helper", "parts missing", "no version", "lazy submodule"],
)
def test_an_unknown_shape_is_left_alone(install, two_gpus, files, expected):
    install(files)
    code = """
        gpu = cuda.get_device_properties(0)
        show([torch._C._cuda_getDeviceCount(), cuda.current_device(), getattr(gpu, "major", gpu)])
    """
    assert shown(DEFERRED, code) == expected


def test_a_torch_without_gpu_code_is_left_alone(install, two_gpus):
    install({"torch/_C.py": ""})
    assert shown(DEFERRED, "show(cuda.device_count())") == "own"


def test_a_mock_of_torch_stays_a_mock(two_gpus):
    code = """
        import lazyaccel
        from unittest.mock import MagicMock
        torch = sys.modules["torch"] = MagicMock()
        lazyaccel.defer()
        torch.cuda.device_count.return_value = 5
        torch.cuda.memory.memory_stats.return_value = 6
        show([torch.cuda.device_count(), torch.cuda.memory.memory_stats()])
    """
    assert shown(code) == [5, 6]


def test_properties_have_this_torchs_fields_and_are_read_only(two_gpus):
    code = """
        gpu = cuda.get_device_properties(0)
        try:
            gpu.major = 1
        except AttributeError:
            pass
        is_torchs = isinstance(gpu, cuda._CudaDeviceProperties)
        show([is_torchs, gpu.major, hasattr(gpu, "pci_bus_id"), repr(gpu), torch.asked])
    """
    text = "name='NVIDIA H100 80GB HBM3', major=9, minor=0, total_memory=81080MB"
    assert shown(DEFERRED, code) == [True, 9, False, f"_CudaDeviceProperties({text})", []]


@pytest.mark.parametrize(
    ("question", "expected"), [("is_available", []), ("current_device", ["init"])]
)
def test_statistics_start_the_runtime_only_if_a_question_would_have_set_torch_up(
    two_gpus, question, expected
):
    code = f"cuda.{question}(); show([cuda.memory.memory_stats(), list(cuda.default_generators)])"
    assert shown(DEFERRED, code) == [expected, ["a generator"] * len(expected)]


def test_what_a_simulated_machine_was_asked_starts_nothing_afterwards():
    code = """
        from lazyaccel.testing import simulate
        with simulate(cuda=1):
            cuda.current_device()
        show(cuda.memory.memory_stats())
    """
    assert shown(DEFERRED, code) == []


def test_the_generators_are_there_after_a_question_that_would_have_made_them(two_gpus):
    code = "show(cuda.default_generators[cuda.current_device()])"
    assert shown(DEFERRED, code) == "a generator"


def test_threads_share_one_child(machine, stand_in_cuda, stand_in_calls):
    machine.nvidia(2)
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda _: cuda.is_available(), range(32)))
        show([found, torch.asked, lazyaccel.is_fork_safe()])
    """
    assert shown(DEFERRED, code) == [[True] * 32, [], True]
    assert stand_in_calls() == ["cuInit"]
