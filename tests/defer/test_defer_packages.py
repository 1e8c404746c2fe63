"""defer() with the real torch, transformers, triton, cupy, cutlass, JAX and bitsandbytes.

The expected value is always what the package does without defer(), on the real driver.
"""

import json
import re
import sys

import pytest

from lazyaccel.testing import simulate
from support import needs
from support.running import program, run, shown
from support.runtimes import CUDA

pytestmark = pytest.mark.timeout(900)
DEFER = "import lazyaccel; lazyaccel.defer()"
PLAIN = "import lazyaccel"
NO_DEVICE = 100
wheels, full = pytest.mark.wheels, pytest.mark.full


def on_a_gpu(test):
    return wheels(pytest.mark.gpu(test))


@pytest.fixture(autouse=True)
def _patience(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "120")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path_factory.getbasetemp()))


def output_of(name, *words):
    done = run(program(name), *words, timeout=420)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_simulated_gpu_counts_only_for_a_torch_built_for_it(torch):
    code = "import torch; show([torch.version.cuda, torch.cuda.is_available()])"
    with simulate(cuda=1):
        toolkit, is_available = shown(DEFER, code)
    assert is_available == (toolkit is not None)


@wheels
def test_the_real_packages_on_a_simulated_machine():
    code = """
        import cupy, torch
        cuda, gpu = torch.cuda, torch.cuda.get_device_properties(1)
        cuda.set_device(0), cuda.set_per_process_memory_fraction(0.5, 1)
        assert [cuda.get_per_process_memory_fraction(each) for each in (0, 1)] == [1, 0.5]
        show([
            cuda.get_device_name(0), cuda.get_device_capability(1), gpu.multi_processor_count,
            len(gpu.uuid.bytes), cuda.mem_get_info()[1] > 0, torch.get_device_module().__name__,
            "sm_90" in cuda.get_arch_list(), cupy.cuda.runtime.getDeviceCount(),
            lazyaccel.is_fork_safe(),
        ])
    """
    with simulate(cuda=["H100", "T4"]):
        found = shown(DEFER, code)
    assert found == ["NVIDIA H100 80GB HBM3", [7, 5], 40, 16, True, "torch.cuda", True, 2, True]


@on_a_gpu
@full
def test_every_answer_is_torchs_own():
    needs.module("triton")
    plain = output_of("questions")
    assert (plain["answers"]["available"], plain["safe"]) == ([True, True], False)
    for deferred in (output_of("questions", "defer"), output_of("questions", "defer", "late")):
        assert deferred["answers"] == deferred["started"] == plain["answers"]
        assert deferred["early"] == plain["answers"]["properties"][0]
        assert (deferred["safe"], deferred["real"]) == (True, True)


@wheels
@pytest.mark.gpu(computes=True)
@pytest.mark.parametrize("package", ["torch", "triton", "cupy", "numba", "jax"])
def test_forked_workers_compute_what_the_plain_program_does(package, monkeypatch):
    needs.module(package)
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")  # or it looks for a cloud's TPUs
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    plain = output_of("computations", package)
    assert not plain["is_safe"]
    cured = plain | {"is_safe": True, "results": plain["results"] * 3}
    assert output_of("computations", package, "defer") == cured


# The calls that need more of the runtime than an answer. Here, a chosen device is never the first.
USES = re.compile(
    r"[sS]tream|[gG]raph|rng_state|initial_seed|Pool|_handle|caching_allocator|synchronize|ipc_|"
    r"\.(init|cudart|set_device|set_device_idx|set_device_index|set_sync_debug_mode)$"
)


@wheels
def test_code_that_counts_on_a_question_does_what_it_did_without_defer(on_gpu):
    on_gpu("H100", "H100")
    plain, deferred = (
        {name: found[:-1] for name, found in output_of("torch_calls", *words).items()}
        for words in ([], ["defer"])
    )
    assert plain["seed_and_restore"][2][0] == [7, 8]
    assert plain["the_last_memory_fraction"][0] == "([0.5, 0.25], [0.5, 0.25])"
    assert deferred == plain


@wheels
@full
def test_each_call_does_what_it_did_without_defer_and_only_a_use_starts_cuda(on_gpu):
    on_gpu("H100", "H100")
    plain, deferred = output_of("torch_calls", "all"), output_of("torch_calls", "all", "defer")
    assert len(plain) > 200
    differing = {name for name in plain if plain[name][:-1] != deferred[name][:-1]}
    assert differing == {"torch.cuda.is_initialized"}  # Outside callers' fork guards read it.
    starting = [name for name in deferred if name.startswith("torch.") and not deferred[name][-1]]
    assert "torch.cuda.init" in starting
    assert [name for name in starting if not USES.search(name)] == []


@on_a_gpu
def test_one_start_answers_the_usual_questions_and_a_forked_child_uses_the_gpu():
    code = """
        import torch
        from lazyaccel._defer import _copy
        forks, fork = [], _copy._fork
        _copy._fork = lambda *arguments: forks.append(1) or fork(*arguments)
        lazyaccel.on_init("cuda", lambda: forks.append(torch.empty(2, device="cuda").numel()))
        torch.cuda.is_available(), torch.cuda.get_device_capability(), torch.cuda.get_arch_list()
        torch.__config__.show(), torch.cuda.memory_allocated(), torch.cuda.device_count()
        from torch.utils.checkpoint import checkpoint
        checkpoint(torch.sin, torch.ones(1), use_reentrant=False), torch.cuda.empty_cache()
        torch.accelerator.empty_cache(), torch.manual_seed(0)
        show([len(forks), forked(lambda: [torch.empty(1, device="cuda").is_cuda, forks], 120)])
    """
    assert shown(DEFER, code) == [1, [True, [1, 2]]]


@wheels
def test_masks_mocks_and_questions_that_ask_torch_in_turn(on_gpu, install):
    on_gpu("H100", "T4")
    install({"lib.py": "import torch\ndef name(): return torch.cuda.get_device_name()"})
    code = """
        import lazyaccel
        lazyaccel.defer("lib:name")
        import lib, torch
        from unittest import mock
        with mock.patch("torch._C._cuda_getDeviceCount", return_value=0):
            found = [torch.cuda.is_available(), lib.name.__name__]
            forked(torch.cuda.get_arch_list)
            torch.cuda.get_arch_list()
        found += [torch.cuda.is_available(), torch.cuda.device_count()]
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        found += [lib.name(), lazyaccel.is_fork_safe()]
        torch.manual_seed(0)
        torch.cuda.set_rng_state(torch.tensor([7] + [0] * 15, dtype=torch.uint8))
        show([*found, torch.cuda.initial_seed(), torch.cuda.device_count()])
    """
    assert shown(code) == [False, "name", True, 2, "Tesla T4", True, 7, 1]


@on_a_gpu
@full
def test_the_first_lines_of_a_program_stay_forkable(tmp_path):
    needs.module("transformers")
    code = """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
        torch.set_num_threads(2)
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=64))
        tokens = torch.tensor([[1, 2, 3]])
        for each in model.parameters():
            each.grad = torch.ones_like(each)
        lines = (
            lambda: model(tokens).logits.argmax(-1).tolist(),
            lambda: model.generate(tokens, max_new_tokens=2).tolist(),
            lambda: torch.optim.AdamW(model.parameters()).step(),
            lambda: str(TrainingArguments("output").device),
            lambda: [torch.cuda.get_device_name(), torch.cuda.memory_allocated()],
        )
        found = [(line(), lazyaccel.safe_start_method("fork")) for line in lines]
        def work():
            return [torch.ones(1 << 22).sum().item(), str(model.cuda().device)]
        show([*zip(*found), lazyaccel.is_fork_safe() and forked(work, 120)])
    """
    results, methods, _ = shown(PLAIN, code, cwd=tmp_path, timeout=400)
    assert methods == ["spawn"] * 5
    cured = [results, ["fork"] * 5, [1 << 22, "cuda:0"]]
    assert shown(DEFER, code, cwd=tmp_path, timeout=400) == cured


def test_a_parent_that_computed_on_the_cpu_does_not_hang_its_workers(torch):
    code = """
        import torch
        torch.set_num_threads(2)
        compute = lambda: torch.ones(1 << 22).sum().item()
        compute()
        grandchild = lambda: compute() and forked(compute, int(os.environ["SECONDS"]))
        show([forked(grandchild, int(os.environ["SECONDS"])), compute()])
    """
    if sys.platform != "linux":
        pytest.skip("needs GNU OpenMP")
    assert shown(PLAIN, code, env={"SECONDS": 3}) == ["SIGALRM", 1 << 22]
    assert shown(DEFER, code, env={"SECONDS": 60}) == [1 << 22, 1 << 22]


@needs.linux
@full
def test_nor_do_those_workers_hang_as_they_exit(torch):
    code = """
        import signal, torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).sum()
        if os.fork() == 0:
            signal.alarm(60)
            torch.ones(1 << 22).sum()
            sys.exit()
        show(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert shown(DEFER, code) == 0


@needs.linux
@full
def test_a_pool_that_was_inherited_is_not_waited_for(torch):
    code = """
        import lazyaccel, torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).sum()
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.read(reader, 1)
            show(lazyaccel.ask(abs, -1))
            os._exit(0)
        lazyaccel.ask(int)  # The parent's workers end, and no longer give the child's pool away.
        os.write(writer, b"x")
        os.wait()
    """
    assert shown(code) == 1


@on_a_gpu
@full
def test_when_the_cure_fails_it_says_where(tmp_path):
    (tmp_path / "app.py").write_text(
        "import lazyaccel; lazyaccel.defer(); import os, sys, torch\n"
        "lazyaccel.on_unsafe_fork('warn'); torch.cuda.get_device_name()\n"
        "os.wait() if os.fork() else os._exit(0); print('harmless', file=sys.stderr)\n"
        "exec(sys.argv[1])\n"
        "os.wait() if os.fork() else torch.empty(1, device='cuda')\n"
    )
    where = f"started at {tmp_path / 'app.py'}:4"
    use = run(tmp_path / "app.py", "torch.empty(1, device='cuda')").stderr
    silence, _, rest = use.partition("harmless")
    warning, _, error = rest.partition("Cannot re-initialize CUDA")
    assert ("lazyaccel" in silence, where in warning, where in error) == (False, True, True)
    backward = run(tmp_path / "app.py", "torch.ones(1, requires_grad=True).backward()").stderr
    assert where in backward


COMPILED = """
    import torch
    from torch.cuda import is_available
    if is_available():
        torch.cuda.get_device_name()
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


@on_a_gpu
@pytest.mark.parametrize("mask", ["0", ""])
@full
def test_torch_compile(mask):
    env = {"CUDA_VISIBLE_DEVICES": mask}
    assert shown(DEFER, COMPILED, env=env) == shown(PLAIN, COMPILED, env=env)


@wheels
@full
def test_with_no_gpu_torch_says_what_it_would_and_a_child_survives(real_libcuda):
    code = """
        import torch, warnings
        cuda, accelerator = torch.cuda, torch.accelerator
        with warnings.catch_warnings(record=True) as warned:
            found = [
                cuda.is_available(), torch._C._get_accelerator().type, cuda.device_count(),
                cuda.is_bf16_supported(), accelerator.is_available(), accelerator.device_count(),
            ]
        found += [[str(each.message), each.filename, each.lineno] for each in warned]
        for ask in (cuda.current_device, cuda.get_device_name, accelerator.current_device_index):
            try:
                ask()
            except RuntimeError as error:
                found.append(repr(error))
        show([found, forked(cu_init)])
    """
    plain, _ = shown(CUDA, PLAIN, code)
    assert ("driver on your system is too old" in str(plain[6])) == ("12.9" in str(real_libcuda))
    assert shown(CUDA, DEFER, code) == [plain, NO_DEVICE]


@on_a_gpu
@full
def test_an_import_is_forkable_and_configured_the_same(tmp_path):
    packages = ("bitsandbytes", "torchao")
    for package in packages:
        needs.module(package)

    def report(*words):
        path = tmp_path / "report.json"
        source = f"import {', '.join(packages)}"
        run(program("import_report"), path, source, *words, timeout=400).check_returncode()
        found = json.loads(path.read_text())
        assert found["error"] is None
        return found

    plain, deferred = report(), report("defer")
    assert (plain["result"], deferred["result"]) == (3, 0)
    theirs = [name for name in plain["settings"] if name.startswith(packages)]
    assert len(theirs) > 200
    assert [name for name in theirs if plain["settings"][name] != deferred["settings"][name]] == []


@on_a_gpu
@pytest.mark.parametrize("mask", ["0", ""])
@full
def test_triton(mask):
    needs.module("triton")
    code = """
        from triton.backends.nvidia.driver import CudaDriver
        found = [CudaDriver.is_active()]  # Older versions ask torch.
        if found[0]:
            found.append(CudaDriver().utils.get_device_properties(0))
        found.append(lazyaccel.is_fork_safe())
        if found[0]:  # This counts on the question to have started the driver.
            found.append(CudaDriver().utils.set_printf_fifo_size(1 << 20))
        show(found)
    """
    env = {"CUDA_VISIBLE_DEVICES": mask}
    plain = shown(PLAIN, code, env=env)
    assert plain[0] == bool(mask)
    plain[1 + bool(mask)] = True
    assert shown(DEFER, code, env=env) == plain


@wheels
@full
def test_triton_on_rocm(on_gpu):
    on_gpu("MI300X")
    code = """
        from triton.backends.amd import driver
        found = driver.HIPUtils().get_device_properties(0)
        is_safe = lazyaccel.is_fork_safe()
        use = driver.HIPUtils().load_binary.__name__
        show([found, use, driver.ARG_KERNEL, driver.HIPUtils().get_device_properties(0), is_safe])
    """
    *plain, is_safe = shown(PLAIN, code)
    assert (plain[0]["arch"][:6], is_safe) == ("gfx942", False)
    assert shown(DEFER, code) == [*plain, True]


@on_a_gpu
@pytest.mark.parametrize("mask", ["0", ""])
@full
def test_cutlass(mask):
    needs.module("cutlass")
    code = """
        import cutlass.cute
        from cutlass.base_dsl.env_manager import detect_gpu_arch
        show([detect_gpu_arch("CUTE_DSL"), lazyaccel.is_fork_safe()])
    """
    env = {"CUDA_VISIBLE_DEVICES": mask}
    assert shown(DEFER, code, env=env) == [shown(PLAIN, code, env=env)[0], True]


CUPY = """
    import cupy
    runtime = cupy.cuda.runtime
    try:
        found = [runtime.getDeviceCount(), runtime.getDevice(), runtime.driverGetVersion()]
        found.append(runtime.getDeviceProperties(0)["name"].decode())
    except runtime.CUDARuntimeError as error:
        found = f"{error!r} {vars(error)}"
    show([found, lazyaccel.is_fork_safe()])
"""


@wheels
@full
def test_cupy_gives_its_own_error_with_no_gpu(real_libcuda):
    error, _ = shown(PLAIN, CUPY)
    assert "cudaError" in error
    assert shown(DEFER, CUPY) == [error, True]


@on_a_gpu
def test_cupy():
    needs.module("cupy")
    found, is_safe = shown(PLAIN, CUPY)
    assert (found[0] > 0, is_safe) == (True, False)
    assert shown(DEFER, CUPY) == [found, True]


@needs.linux
@pytest.mark.slow
@full
def test_jax_answers_follow_its_configuration():
    needs.module("jax")
    code = """
        import jax
        from jax._src import xla_bridge
        found = [jax.device_count(), jax.default_backend()]
        jax.config.update("jax_num_cpu_devices", 3)
        found += [jax.local_device_count(), bool(xla_bridge._backends)]
        show([*found, len(jax.devices()), jax.device_count()])
    """
    assert shown(DEFER, code, env={"JAX_PLATFORMS": "cpu"}) == [1, "cpu", 3, False, 3, 3]
