"""Safe means that the child runs, and the method that `safe_start_method()` gives works."""

import shutil
import subprocess
import textwrap

import pytest

from support import native, needs
from support.running import run, shown
from support.runtimes import CUDA

pytestmark = needs.linux


# The start method, once the three ways to ask have agreed.
METHOD = """
    import lazyaccel
    def method():
        try:
            lazyaccel.require_fork_safe()
        except lazyaccel.UnsafeForkError as error:
            assert "threads" in str(error) and not lazyaccel.is_fork_safe()
            expected = "spawn"
        else:
            assert lazyaccel.is_fork_safe()
            expected = "fork"
        assert lazyaccel.safe_start_method("fork") == expected
        return expected
"""


@pytest.mark.slow
def test_a_cpu_operation_in_torch_is_unsafe_unless_deferred_and_is_no_hazard(torch):
    code = """
        import torch
        lazyaccel.on_unsafe_fork("raise"), torch.set_num_threads(2)
        def work():
            return torch.ones(1 << 20).exp().sum().item() > 0
        before = [method(), forked(work, 60)]
        work()
        after = [method(), lazyaccel.fork_hazards(), forked(work, 1)]
        lazyaccel.defer()
        deferred = [method(), forked(work, 60)]
        unit = torch.jit.CompilationUnit(
            "def inner(x):\\n  return x\\n"
            "def outer(x):\\n  return torch.jit.wait(torch.jit.fork(inner, x))\\n"
        )
        inter_op = lambda: unit.outer(torch.ones(1)).item()
        inter_op()
        show([before, after, deferred, [method(), forked(inter_op, 1)]])
    """
    assert shown(METHOD, code) == [
        ["fork", True],
        ["spawn", [], "SIGALRM"],
        ["fork", True],
        ["spawn", "SIGALRM"],
    ]


@pytest.fixture
def openmp(tmp_path):
    """Code that loads GNU OpenMP, and defines `work()`, which starts its workers."""
    source = "int n; void work(void) {\n#pragma omp parallel num_threads(2)\nn++; }"
    path = native.library(tmp_path / "libwork.so", source, "-fopenmp")
    return f"""{METHOD}
    import ctypes, threading
    work = ctypes.CDLL({str(path)!r}).work
    work.restype = None
    """


@pytest.mark.parametrize("policy", ["passive", pytest.param("active", marks=pytest.mark.slow)])
def test_gnu_openmp_itself_whether_its_workers_sleep_or_spin(openmp, policy):
    code = """
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        before = method()
        work()
        show([before, method()])
    """
    assert shown(openmp, code, env={"OMP_WAIT_POLICY": policy}) == ["fork", "spawn"]


def test_numpys_threads_are_not_taken_for_openmps(openmp):
    needs.module("numpy")
    code = "import numpy; square = numpy.ones((500, 500)); square @ square; show(method())"
    assert shown(openmp, code, env={"OPENBLAS_NUM_THREADS": 2}) == "fork"


@pytest.mark.slow
def test_a_forked_child_would_wait_for_its_ancestors_openmp_workers(openmp):
    code = "work(); show(forked(lambda: forked(lambda: [method(), forked(work, 1)], 60), 60))"
    assert shown(openmp, code) == ["spawn", "SIGALRM"]


ORPHAN = """
    def orphaned(function):
        reader, writer = os.pipe()
        if os.fork():
            os._exit(0)
        os.close(writer), os.read(reader, 1), show(function())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("work()", "int", ["spawn", "SIGALRM"]),
        ("work()", "lazyaccel.defer", ["spawn", "SIGALRM"]),
        ("lazyaccel.defer(), work()", "int", ["fork", None]),
        ("", "int", ["fork", None]),
    ],
)
def test_a_daemon_knows_of_the_workers_that_it_lost(openmp, before, after, expected):
    seconds = 1 if "SIGALRM" in expected else 60
    code = f"{before}\norphaned(lambda: {after}() or [method(), forked(work, {seconds})])"
    assert shown(openmp, ORPHAN, code) == expected


@pytest.mark.slow
def test_workers_that_were_lost_in_a_fork_by_native_code(openmp):
    code = """
        work()
        ask = lambda: [method(), forked(method), lazyaccel.defer(), forked(work, 1)]
        show(forked(ask, fork=ctypes.PyDLL(None).fork))
    """
    assert shown(openmp, code) == ["spawn", "spawn", None, "SIGALRM"]


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_workers_that_the_parent_starts_after_the_fork_do_not_count(openmp, fork):
    code = f"""
        reader, writer = os.pipe()
        if {fork}() == 0:
            os.read(reader, 1), show([method(), forked(work, 60)])
            os._exit(0)
        work(), os.write(writer, b"!"), os.wait()
    """
    assert shown(openmp, code) == ["fork", None]


@pytest.mark.wheels
def test_openmp_under_eventlet(openmp):
    code = "before = method(); work(); show([before, method()])"
    assert shown("import eventlet; eventlet.monkey_patch()", openmp, code) == ["fork", "spawn"]


JAX = """
    import jax.numpy as jnp
    def work(size=300):
        return (jnp.ones((size, size)) @ jnp.ones((size, size))).sum().item() > 0
"""
TENSORFLOW = """
    import tensorflow as tf
    def work(size=900):
        return bool(tf.function(lambda x: tf.reduce_sum(x @ x))(tf.ones((size, size))) > 0)
"""
ONNXRUNTIME = """
    import functools, numpy, onnxruntime
    from onnxruntime.datasets import get_example
    @functools.cache
    def session():
        options = onnxruntime.SessionOptions()
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.intra_op_num_threads = options.inter_op_num_threads = 2
        return onnxruntime.InferenceSession(get_example("sigmoid.onnx"), options)
    def work(size=None):
        return bool(session().run(None, {"x": numpy.ones((3, 4, 5), "f")}))
"""
POLARS = """
    import polars
    def work(size=100_000):
        return len(polars.DataFrame({"a": range(size)}).group_by("a").len()) == size
"""
POLARS_READING = """
    import polars
    path = os.environ["SCRATCH"] + "/table.parquet"
    forked(lambda: polars.DataFrame({"a": [1]}).write_parquet(path))
    def work(size=None):
        return bool(polars.read_parquet(path).height if size else polars.read_parquet_schema(path))
"""
LIBRARIES = {
    "jax": JAX,
    "tensorflow": TENSORFLOW,
    "onnxruntime": ONNXRUNTIME,
    "polars": POLARS,
    "polars reading": POLARS_READING,
    "polars renamed": f'\n    os.environ["POLARS_THREAD_NAME"] = "a-very-long-name"{POLARS}',
}


def offline():
    """The start of a command with no network. These libraries probe clouds, or send telemetry."""
    for options in ("-n", "-rn"):
        if shutil.which("unshare") and not subprocess.call(["unshare", options, "true"]):
            return ["unshare", options]
    pytest.skip("needs to be allowed a network namespace")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "jax",
        pytest.param("polars", marks=pytest.mark.wheels),
        pytest.param("polars reading", marks=pytest.mark.full),
        pytest.param("polars renamed", marks=pytest.mark.full),
        pytest.param("tensorflow", marks=pytest.mark.full),
        pytest.param("onnxruntime", marks=pytest.mark.full),
    ],
)
def test_a_library_that_has_computed_on_the_cpu_means_spawn(name, tmp_path):
    needs.module(name.split()[0])
    code = """
        before = [method(), forked(work, 60)]
        work()
        show([before, method(), forked(method, 60), forked(lambda: work(1000), 3)])
    """
    env = {"SCRATCH": tmp_path}
    *methods, in_a_fork = shown(METHOD, LIBRARIES[name], code, env=env, under=offline())
    assert methods == [["fork", True], "spawn", "spawn"]
    assert in_a_fork in ("SIGALRM", "SIGSEGV")


@pytest.mark.slow
def test_onnxruntime_with_one_thread_can_be_forked_and_preloaded():
    needs.module("onnxruntime")
    code = """
        import lazyaccel, warnings
        warnings.simplefilter("error", RuntimeWarning)
        work()
        worker = lazyaccel.get_context(["onnxruntime"]).Process()
        worker.start(), worker.join(60)
        show([lazyaccel.safe_start_method("fork"), forked(work, 60), worker.exitcode])
    """
    alone = ONNXRUNTIME.replace("ORT_PARALLEL", "ORT_SEQUENTIAL").replace("= 2", "= 1")
    env = {"ORT_DISABLE_TELEMETRY": 1}  # A worker's exit would wait for that thread.
    assert shown(alone, code, env=env, under=offline()) == ["fork", True, 0]


@needs.linux
def test_only_a_freeze_after_onnxruntimes_import_can_hide_a_session(install):
    install({"onnxruntime.py": "class InferenceSession: ..."})
    code = """
        import gc, lazyaccel
        gc.freeze()  # Python 3.12 begins with some objects frozen.
        import onnxruntime
        before = lazyaccel.safe_start_method("fork")
        session = onnxruntime.InferenceSession()
        gc.freeze()
        show([before, lazyaccel.safe_start_method("fork")])
    """
    assert shown(code) == ["fork", "spawn"]


@pytest.mark.slow
def test_a_module_that_has_computed_with_jax_is_not_preloaded(install):
    needs.module("jax")
    install({"computed.py": textwrap.dedent(JAX) + "work()"})
    code = """
        import lazyaccel, warnings
        with warnings.catch_warnings(record=True) as caught:
            with lazyaccel.Pool(1, import_once=["computed"]) as pool:
                found = pool.submit(eval, "__import__('computed').work(400)").result()
        show([found, str(caught[0].message)])
    """
    found, warning = shown(code, under=offline())
    assert found is True
    assert "computed: XLA has started threads" in warning


ASK = "print(lazyaccel.safe_start_method('forkserver'))"
PRELOAD = "multiprocessing.set_forkserver_preload"
START = "p = multiprocessing.get_context('forkserver').Process(); p.start(); p.join()"
SERVERS = {
    "the script": (ASK, "spawn"),
    "not imported": (f"{PRELOAD}(['eager']); {ASK}", "spawn"),
    "imported": (f"import json; {PRELOAD}(['json']); {ASK}", "forkserver"),
    "deferred": (f"import json; lazyaccel.defer(); {PRELOAD}(['json']); {ASK}", "spawn"),
    "running": (f"{PRELOAD}([]); {START}; {ASK}", "forkserver"),
    "poisoned": (f"{PRELOAD}(['eager']); {START}; {PRELOAD}([]); {ASK}", "spawn"),
}


@pytest.mark.parametrize(("script", "method"), SERVERS.values(), ids=SERVERS)
def test_a_forkserver_only_where_it_can_be_vouched_for(working_cuda, install, script, method):
    main = f"import lazyaccel, multiprocessing\nif __name__ == '__main__': {script}"
    site = install({"eager.py": f"{CUDA}cu_init()", "main.py": main})
    assert run(site / "main.py").stdout.split() == [method]


def in_ipython(tmp_path, *lines):
    code = "\n".join([CUDA, "import lazyaccel; cu_init()", *lines])
    command = ["-m", "IPython", "--quick", "--colors=nocolor", "-c", code]
    done = run(*command, env={"IPYTHONDIR": tmp_path})
    return done.stdout + done.stderr


@pytest.mark.wheels
def test_a_notebook_is_warned_about_spawn_and_told_to_restart(working_cuda, tmp_path):
    output = in_ipython(tmp_path, "lazyaccel.safe_start_method()", "lazyaccel.require_fork_safe()")
    assert "cannot find a function defined in a cell" in output
    assert "Restart the kernel" in output


@pytest.mark.wheels
def test_raise_leaves_a_notebooks_shell_commands_alone(stand_in_cuda, tmp_path):
    # system_piped is what a Jupyter kernel runs `!echo` with.
    lines = ["lazyaccel.on_unsafe_fork('raise')", "get_ipython().system_piped('echo $((6 * 7))')"]
    assert in_ipython(tmp_path, *lines).split() == ["42"]


def test_raise_leaves_a_terminal_that_is_made_for_exec_alone(stand_in_cuda):
    code = """
        import lazyaccel, pty
        lazyaccel.on_unsafe_fork("raise"), cu_init()
        def command():
            if (pid := pty.fork()[0]) == 0:
                os.execvp("true", ["true"])
            return os.waitpid(pid, 0)[1]
        show(command())
    """
    assert shown(CUDA, code) == 0


@pytest.mark.parametrize(
    ("library", "code", "expected"),
    [
        ("AppleParavirtGPUMetalIOGPUFamily", "", [True]),
        ("libsystem_pthread.dylib", "", [False]),
        ("libsystem_pthread.dylib", "del sys.modules['torch']", []),
        ("other", "", []),
        ("other", "sys.modules['torch._C']._mps_is_in_bad_fork = lambda: True", [True]),
    ],
)
def test_a_macs_signs(tmp_path, library, code, expected):
    path = native.library(tmp_path / library, "int pthread_is_threaded_np(void) { return 1; }")
    setup = f"""
        import ctypes, lazyaccel, types
        ctypes.CDLL({str(path)!r})
        sys.modules.update({{name: types.ModuleType(name) for name in ("torch", "torch._C")}})
    """
    assert shown(setup, code, "show([h.certain for h in lazyaccel.fork_hazards()])") == expected
