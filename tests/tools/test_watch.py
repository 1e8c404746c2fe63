import json
import os
import re
from pathlib import Path
from traceback import StackSummary

import pytest

from lazyaccel._fork import stacks
from lazyaccel._tools.culprits import cures
from support import acme, native, needs
from support.running import run
from support.watching import SMALL_TORCH, Script, script

__all__ = ["script"]  # a fixture


@needs.cuda_python
def test_every_error_names_the_line_that_started_the_real_driver(script, real_libcuda):
    messages = script("""
        import warnings
        from cuda.bindings import driver
        lazyaccel.watch()
        lazyaccel.watch()
        assert lazyaccel.is_fork_safe()
        assert driver.cuInit(0) == (100,)  # start
        driver.cuInit(0)
        lazyaccel.on_unsafe_fork("warn")
        with warnings.catch_warnings(record=True) as caught:
            poisoned = forked(lambda: lazyaccel.init("cuda"))
        warned = [w for w in caught if w.category is lazyaccel.UnsafeForkWarning]
        show([error_of(lazyaccel.require_fork_safe), poisoned, str(warned[0].message)])
    """)
    assert messages[1].startswith("PoisonedForkError")
    for message in messages:
        assert f"started at {script.at('start')}\n" in message


def test_without_watch_errors_say_how_to_find_the_line_but_init_always_records(
    script, working_cuda, pocl
):
    message = script("""
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        lazyaccel.init("opencl")  # start
        show(error_of(lazyaccel.require_fork_safe))
    """)
    assert "lazyaccel trace" in message
    assert "lazyaccel.watch()" in message
    assert f"started at {script.at('start')}\n" in message


@needs.linux
def test_watching_starts_nothing_and_leaves_nothing_open(script):
    assert script("""
        def state():
            return os.listdir("/proc/self/fd"), os.listdir("/proc/self/task"), dict(os.environ)
        before = state()
        lazyaccel.watch()
        stack = [line for line in open("/proc/self/maps") if "[stack]" in line][0]
        show([state() == before, lazyaccel.is_fork_safe(), stack.split()[1]])
    """) == [True, True, "rw-p"]


def test_a_library_loaded_through_a_reused_descriptor_is_not_mistaken_for_ours(script, tmp_path):
    path = native.library(tmp_path / "theirs.so", "int answer(void) { return 42; }")
    source = f"""
        lazyaccel.watch()
        show(ctypes.CDLL(f"/proc/{{os.getpid()}}/fd/{{os.open('{path}', 0)}}").answer())
    """
    assert script(source) == 42


TOOL = """
#include <stdio.h>
__attribute__((constructor)) static void loaded(void) { fputs("tool loaded\\n", stderr); }
int InitializeInjection(void) { fputs("tool called\\n", stderr); return 1; }
"""


def test_a_profilers_slot_is_left_alone(script, real_libcuda, tmp_path, install):
    tool = native.library(tmp_path / "tool.so", TOOL)
    site = install({"guilty.py": "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)"})
    path = script.write("""
        lazyaccel.watch()
        import guilty
        show([c_variable("CUDA_INJECTION64_PATH"), lazyaccel.fork_hazards()[0].origin[-1].filename])
    """)
    done = run(path, env={"CUDA_INJECTION64_PATH": tool})
    assert done.stderr == "tool loaded\ntool called\n"
    assert json.loads(done.stdout) == [str(tool), str(site / "guilty.py")]  # still to the module


def test_a_profiler_may_take_the_slot_later(script, real_libcuda, tmp_path):
    tool = native.library(tmp_path / "tool.so", TOOL)
    path = script.write(f"""
        with lazyaccel.forbid_init():
            os.environ.setdefault("CUDA_INJECTION64_PATH", "{tool}")
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    """)
    assert run(path).stderr == "tool loaded\ntool called\n"


def test_a_program_that_inherits_the_variable_loads_nothing(script, real_libcuda, tmp_path):
    # Any /proc/self/fd/N would be the tool here, and so would the bare name.
    tool = native.library(tmp_path / "tool.so", TOOL)
    child = Script(tmp_path / "child.py").write(f"""
        inherited = os.environ["CUDA_INJECTION64_PATH"]
        os.symlink("{tool}", os.path.basename(inherited))
        held = [os.open("{tool}", os.O_RDONLY) for _ in range(64)]
        show(ctypes.CDLL("libcuda.so.1").cuInit(0))
    """)
    source = f"""
        import subprocess
        lazyaccel.watch()
        subprocess.run([sys.executable, "{child}"], check=True)
        assert lazyaccel.is_fork_safe()
    """
    search = f"{real_libcuda}:{tmp_path}"
    assert script(source, cwd=tmp_path, env={"LD_LIBRARY_PATH": search}) == 100


def test_children_can_watch_for_themselves(script, real_libcuda):
    assert (
        script("""
        def work():
            lazyaccel.watch()
            ctypes.CDLL("libcuda.so.1").cuInit(0)
            return origins()
        if __name__ == "__main__":
            lazyaccel.watch()
            in_fork = forked(work)
            show([in_pool("spawn", work), in_fork])
        """)
        == [{"cuda": 'ctypes.CDLL("libcuda.so.1").cuInit(0)'}] * 2
    )


def test_the_slot_is_freed_once_the_driver_has_called_and_cupti_is_never_loaded(
    script, real_libcuda
):
    assert script("""
        lazyaccel.watch()
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        show([c_variable("CUDA_INJECTION64_PATH"), "cupti" in open("/proc/self/maps").read()])
    """) == ["", False]


@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"], ids=["without the GIL", "holding the GIL"])
def test_a_start_on_a_native_thread_is_said_to_be_one(script, real_libcuda, tmp_path, loader):
    path = native.library(tmp_path / "threaded.so", native.ON_A_THREAD)
    assert "started at a thread with no Python code" in script(f"""
        lazyaccel.watch()
        ctypes.{loader}("{path}").start_and_wait()
        show(error_of(lazyaccel.require_fork_safe))
    """)


#: The second thread arrives while the first is inside the runtime's lock, and keeps the GIL.
TOGETHER = """
    import threading
    sys.addaudithook(lambda *_: None)
    sys.setswitchinterval(1e-6)
    lazyaccel.watch()
    ours, theirs = ctypes.{loader}("{library}").{call}, ctypes.PyDLL("{library}").{call}
    begun = []
    def second():
        while not begun:
            pass
        sum(range(20_000))
        theirs(0, 0, 0)  # second
    (thread := threading.Thread(target=second)).start()
    begun.append(1)
    ours(0, 0, 0)  # first
    thread.join()
    show(error_of(lazyaccel.require_fork_safe))
"""


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"], ids=["without the GIL", "holding the GIL"])
def test_two_threads_may_start_cuda_together(script, working_cuda, loader):
    source = TOGETHER.format(loader=loader, library="libcuda.so.1", call="cuInit")
    named = re.findall("started at (.*)", script(source, timeout=60))
    assert named in ([script.at("first")], [script.at("second")]) or (loader, named) == ("CDLL", [])


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"], ids=["without the GIL", "holding the GIL"])
def test_two_threads_may_start_opencl_together(script, debian_pocl, loader):
    source = TOGETHER.format(loader=loader, library="libOpenCL.so.1", call="clGetPlatformIDs")
    assert "opencl: " in script(source, env={"OCL_ICD_VENDORS": debian_pocl}, timeout=60)


@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"], ids=["without the GIL", "holding the GIL"])
@pytest.mark.parametrize("starter", ["pool.submit(start).result()", "start()"])
def test_among_other_threads_the_line_is_known_at_once(script, real_libcuda, loader, starter):
    lines = script(f"""
        from concurrent.futures import ThreadPoolExecutor
        import time, weakref
        class Local: pass
        def call():
            freed.append(weakref.ref(local := Local()))
            ctypes.{loader}("libcuda.so.1").cuInit(0)  # start
        def start():
            call()  # caller
            origin = lazyaccel.fork_hazards()[0].origin
            return [f"{{each.filename}}:{{each.lineno}}" for each in origin[-2:]]
        lazyaccel.watch()
        pool, freed = ThreadPoolExecutor(1), []
        pool.submit(int).result()
        show({starter})
        pool.shutdown()
        for _ in range(1000):
            freed[0]() and time.sleep(0.01)
        assert freed[0]() is None
    """)
    assert lines == [script.at("caller"), script.at("start")]


@pytest.mark.parametrize("order", ["lazyaccel.watch(); import pyopencl", "import pyopencl"])
def test_pocl_is_blamed_on_the_line_that_lists_devices(script, pocl, order):
    assert script(f"""
        {order}
        lazyaccel.watch()
        platform = pyopencl.get_platforms()[0]
        first = origins()
        device = platform.get_devices()[0]
        pyopencl.CommandQueue(pyopencl.Context([device])).finish()
        show([first["opencl"], origins()["opencl"]])
    """) == ["platform = pyopencl.get_platforms()[0]", "device = platform.get_devices()[0]"]


def test_with_two_drivers_listing_platforms_is_the_start(script, pocl, debian_pocl):
    (pocl / "debian.icd").write_text(debian_pocl.read_text())
    assert script("""
        lazyaccel.watch()
        import pyopencl
        platforms = pyopencl.get_platforms()
        platforms[0].get_devices()
        show(origins())
    """) == {"opencl": "platforms = pyopencl.get_platforms()"}


def test_opencl_is_caught_without_pyopencl(script, debian_pocl):
    source = """
        from ctypes import byref, c_uint, c_uint64, c_void_p
        lazyaccel.watch()
        cl, platform, count = ctypes.CDLL("libOpenCL.so.1"), c_void_p(), c_uint()
        cl.clGetPlatformIDs(1, byref(platform), None)
        cl.clGetDeviceIDs(platform, c_uint64(0xFFFFFFFF), 0, None, byref(count))
        show([count.value, origins()["opencl"].partition("(")[0]])
    """
    assert script(source, env={"OCL_ICD_VENDORS": debian_pocl}) == [1, "cl.clGetDeviceIDs"]


OPENCL_ON_A_THREAD = """
#include <dlfcn.h>
#include <pthread.h>
static unsigned count;
static void *start(void *platform) {
    void *cl = dlopen("libOpenCL.so.1", RTLD_NOW);
    ((int (*)(int, void *, void *))dlsym(cl, "clGetPlatformIDs"))(1, &platform, 0);
    ((int (*)(void *, long, int, void *, void *))dlsym(cl, "clGetDeviceIDs"))(
        platform, 0xFFFFFFFF, 0, 0, &count);
    return 0;
}
int count_and_wait(void) {
    pthread_t thread;
    pthread_create(&thread, 0, start, 0);
    pthread_join(thread, 0);
    return count;
}
"""


@pytest.mark.parametrize("first", ["", "ctypes.CDLL('libOpenCL.so.1').clGetPlatformIDs(0, 0, 0)"])
def test_opencl_works_on_a_native_thread_while_the_gil_is_held(
    script, debian_pocl, tmp_path, first
):
    path = native.library(tmp_path / "threaded.so", OPENCL_ON_A_THREAD)
    source = f"""
        lazyaccel.watch()
        {first}
        show([ctypes.PyDLL("{path}").count_and_wait(), lazyaccel.is_fork_safe()])
    """
    assert script(source, env={"OCL_ICD_VENDORS": debian_pocl}, timeout=60) == [1, False]


def test_nobody_is_blamed_for_what_started_before_watch(script, pocl):
    assert script("""
        import pyopencl
        platform = pyopencl.get_platforms()[0]
        platform.get_devices()
        lazyaccel.watch()
        platform.get_devices()
        show(origins())
    """) == {"opencl": None}


def test_other_backends_are_blamed_on_a_module_only_if_it_was_being_imported(script, install):
    site = install({**acme.FILES, "guilty.py": "import acme_framework as a\na.start()", "b.py": ""})
    assert f"started at {site / 'guilty.py'}\n" in script("""
        lazyaccel.watch()
        import guilty
        show(error_of(lazyaccel.require_fork_safe))
    """)
    assert script("""
        lazyaccel.watch()
        import acme_framework
        acme_framework.start()
        import b
        show(origins())
    """) == {"acme": None}


def test_watched_imports_warn_and_fail_as_before(script, install):
    install({"old.py": "import warnings\nwarnings.warn('old', stacklevel=2)\n1 / 0"})
    plain, watched = (
        run(script.write(f"{first}\nimport old")).stderr for first in ("", "lazyaccel.watch()")
    )
    assert "UserWarning: old" in plain
    assert watched == plain


class TestForbidInit:
    @needs.cuda_python
    def test_it_names_the_line_and_then_lets_go(self, script, real_libcuda):
        message, *left = script("""
            from cuda.bindings import driver
            def block():
                with lazyaccel.forbid_init():
                    with lazyaccel.forbid_init():
                        driver.cuDriverGetVersion()
                    driver.cuInit(0)  # start
            load = sys.modules["_frozen_importlib"]._load_unlocked
            message = error_of(block)
            hooked = sys.modules["_frozen_importlib"]._load_unlocked is not load
            show([message, c_variable("OPENCL_LAYERS"), hooked])
        """)
        assert message.startswith("ForbiddenInitError")
        assert f"started at {script.at('start')}\n" in message
        assert left == ["", False]

    @needs.cuda_python
    def test_an_earlier_start_is_no_fault(self, script, working_cuda):
        assert script("""
            lazyaccel.init("cuda")
            with lazyaccel.forbid_init():
                lazyaccel.init("cuda")
            show(lazyaccel.is_initialized("cuda"))
        """)

    def test_it_does_not_end_a_watch(self, script, working_cuda):
        assert script("""
            lazyaccel.watch()
            with lazyaccel.forbid_init():
                pass
            ctypes.CDLL("libcuda.so.1").cuInit(0)
            show(origins())
        """) == {"cuda": 'ctypes.CDLL("libcuda.so.1").cuInit(0)'}

    def test_devices_of_a_platform_that_was_listed_before(self, script, pocl):
        message = script("""
            import pyopencl
            platform = pyopencl.get_platforms()[0]
            @lazyaccel.forbid_init()
            def block():
                platform.get_devices()  # start
            show(error_of(block))
        """)
        assert f"started at {script.at('start')}\n" in message

    def test_a_start_without_a_line_names_the_block_even_if_that_raises(self, script, install):
        install(acme.FILES)
        message, context = script("""
            import acme_framework
            try:
                with lazyaccel.forbid_init():  # block
                    acme_framework.start()
                    raise KeyError("theirs")
            except lazyaccel.ForbiddenInitError as error:
                show([str(error), repr(error.__context__)])
        """)
        assert f"somewhere in the block at {script.at('block')}\n" in message
        assert context == "KeyError('theirs')"


SITE, STANDARD = "/env/site-packages", Path(os.__file__).parent


def stack_of(frames):
    rows = (frame.rsplit(" ", 1) for frame in frames)
    return StackSummary.from_list(
        [(os.path.normpath(path), n, name, "") for n, (path, name) in enumerate(rows, 1)]
    )


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (["/app.py <module>", f"{SITE}/torch/cuda/__init__.py is_available"], "/app.py:1"),
        (["/app.py <module>", "/util.py f", f"{STANDARD}/functools.py get"], "/util.py:2"),
        (["/app.py <module>", "/project/cuda/setup.py f"], "/project/cuda/setup.py:2"),
        (["/app.py <module>", "<string> <module>"], "/app.py:1"),
        (["<string> <module>", f"{SITE}/torch/cuda/__init__.py init"], "<string>:1"),
        (
            ["/app.py <module>", f"{SITE}/torch/__init__.py <module>", f"{SITE}/torch/a.py f"],
            f"{SITE}/torch/__init__.py:2, reached from /app.py:1",
        ),
        (
            ["/app.py <module>", f"{SITE}/torchy/a.py f", f"{SITE}/cupy/a.py f"],
            f"{SITE}/torchy/a.py:2, reached from /app.py:1",
        ),
        ([f"{STANDARD}/threading.py run", f"{SITE}/torch/a.py f"], f"{SITE}/torch/a.py:2"),
    ],
)
def test_blame_chooses_the_callers_line(frames, expected):
    assert stacks.blame(stack_of(frames)) == expected.replace("/", os.sep)


@pytest.mark.full
@pytest.mark.wheels
def test_a_culprit_in_a_notebook_shows_the_cells_line(working_cuda, tmp_path):
    source = """if True:
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel(startup_timeout=100)
        try:
            for cell in (
                "import ctypes, lazyaccel; lazyaccel.watch()",
                "driver = ctypes.CDLL('libcuda.so.1')\\ndriver.cuInit(0)",
                "lazyaccel.require_fork_safe()",
            ):
                reply = client.execute(cell, reply=True, timeout=60)
            print(reply["content"]["evalue"])
        finally:
            manager.shutdown_kernel(now=True)
    """
    done = run("-c", source, env={"HOME": tmp_path})
    assert ".py:2 (`driver.cuInit(0)`)\n" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([f"{SITE}/lib/a.py <module>", f"{SITE}/torch/cuda/__init__.py device_count"], True),
        (["/app.py <module>", f"{SITE}/torch/cuda/__init__.py is_available"], False),
        ([f"{SITE}/lib/a.py <module>", f"{SITE}/torch/cuda/__init__.py init"], False),
        (
            [
                f"{SITE}/lib/a.py <module>",
                f"{SITE}/torch/cuda/memory.py mem_get_info",
                f"{SITE}/torch/cuda/__init__.py current_device",
            ],
            True,
        ),
        ([], False),
    ],
)
def test_only_a_question_in_an_installed_package_needs_defer(frames, expected):
    assert (cures.how() in stacks.account(stack_of(frames))[-1]) is expected


@pytest.mark.parametrize(
    ("line", "then", "words"),
    [
        ("torch.cuda.is_available()", "pass", "answers that question"),
        ("torch.cuda.is_available()", "lazyaccel.defer()", "is on: it does not cure this, or was"),
        ("torch.cuda.init()", "pass", "is not known to cure this"),
    ],
)
def test_errors_say_whether_defer_cures_an_installed_package(
    script, working_cuda, install, line, then, words
):
    site = install({**SMALL_TORCH, "site-packages/eager.py": f"import torch\n{line}"})
    source = f"""
        sys.path.append({str(site / "site-packages")!r})
        @lazyaccel.forbid_init()
        def load():
            import eager
            {then}
        show([error_of(load), error_of(lazyaccel.require_fork_safe)])
    """
    assert [f"\n    lazyaccel.defer() {words}" in error for error in script(source)] == [True] * 2
