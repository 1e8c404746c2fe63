import json
import os
import textwrap
from pathlib import Path
from traceback import StackSummary

import pytest

from lazyaccel._fork import stacks
from support import acme, native, needs
from support.running import PRELUDE, cli, run

HELPERS = """
import ctypes, lazyaccel
def origins():
    return {h.backend: h.origin and h.origin[-1].line for h in lazyaccel.fork_hazards()}
def error_of(function):
    try:
        function()
    except lazyaccel.LazyAccelError as error:
        return f"{type(error).__name__}: {error}"
def c_variable(name):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return (getenv(name.encode()) or b"").decode()
"""


class Script:
    """A program in a file, so that its lines can be named."""

    def __init__(self, path):
        self.path = path

    def write(self, source):
        self.path.write_text(PRELUDE + HELPERS + textwrap.dedent(source))
        return self.path

    def __call__(self, source, **options):
        done = run(self.write(source), **options)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    def at(self, mark):
        lines = self.path.read_text().splitlines()
        (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
        return f"{self.path}:{number}"


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path / "script.py")


@pytest.fixture(scope="session")
def injecting_folder(tmp_path_factory):
    return native.stand_in(tmp_path_factory, "injecting.c", "libcuda.so.1")


@pytest.fixture
def working_cuda(injecting_folder, monkeypatch):
    """A driver whose cuInit succeeds, and calls the injection hook."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(injecting_folder), prepend=":")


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
        import multiprocessing
        def work():
            lazyaccel.watch()
            ctypes.CDLL("libcuda.so.1").cuInit(0)
            return origins()
        if __name__ == "__main__":
            lazyaccel.watch()
            in_fork = forked(work)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                spawned = pool.apply(work)
            show([spawned, in_fork])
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


def test_a_start_on_a_native_thread_is_said_to_be_one(script, real_libcuda, tmp_path):
    path = native.library(tmp_path / "threaded.so", native.ON_A_THREAD)
    assert "started at a thread with no Python code" in script(f"""
        lazyaccel.watch()
        ctypes.CDLL("{path}").start_and_wait()
        show(error_of(lazyaccel.require_fork_safe))
    """)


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


class TestTrace:
    LATE = """
        import multiprocessing
        driver = ctypes.CDLL("libcuda.so.1")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        forked(int)
        driver.cuInit(0)  # start
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        os.environ["UNRELATED"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"  # mask
        del os.environ["CUDA_VISIBLE_DEVICES"]  # unset
        os.system("true")
        multiprocessing.get_context("fork").Pool(3).terminate()  # fork
        sys.exit(7)
    """

    def test_it_reports_the_start_and_only_what_came_too_late(self, script, real_libcuda):
        done = cli("trace", "--json", script.write(self.LATE), env={"PYTHONWARNINGS": "ignore"})
        events = [json.loads(line) for line in done.stderr.splitlines()]
        assert [(e["event"], e["backend"], "{path}:{line}".format(**e["at"])) for e in events] == [
            ("start", "cuda", script.at("start")),
            ("mask", "cuda", script.at("mask")),
            ("mask", "cuda", script.at("unset")),
            ("fork", "cuda", script.at("fork")),
        ]
        assert (done.returncode, done.stdout) == (7, "")

    def test_in_words(self, script, working_cuda):
        report = cli("trace", script.write(self.LATE)).stderr
        assert f"cuda was started at {script.at('start')}\n    driver.cuInit(0)" in report
        assert f"CUDA_VISIBLE_DEVICES changed at {script.at('mask')} after cuda" in report
        assert f"forked at {script.at('fork')} after cuda" in report

    def test_the_report_survives_a_killed_program(self, script, pocl):
        path = script.write("""
            import pyopencl
            pyopencl.create_some_context(interactive=False)  # start
            os.kill(os.getpid(), 9)
        """)
        done = cli("trace", path)
        assert done.returncode == -9
        assert done.stderr.startswith(f"lazyaccel: opencl was started at {script.at('start')}\n")

    def test_a_start_that_left_only_signs_is_reported_at_the_end(self, script, install):
        install(acme.FILES)
        done = cli("trace", script.write("import acme_framework\nacme_framework.start()"))
        assert done.stderr == "lazyaccel: acme was started (the line is not known)\n"

    PROGRAM = """
import atexit, multiprocessing, pickle, sys
def double(x):
    return 2 * x
if __name__ == "__main__":
    print(sys.argv, sys.path[0], __file__, __spec__ and __spec__.name, input())
    atexit.register(lambda: print(len(pickle.dumps(double))))
    if "spawn" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(double, (21,)))
    exec(sys.argv[1])
"""

    @pytest.mark.parametrize(
        "words",
        [
            ["app/__main__.py", "sys.exit(3)", "spawn", "--json", "-m", "--", "-h"],
            ["-m", "app", "sys.exit('words')", "--help"],
            ["app", "pass"],
            ["app/__main__.py", "raise ValueError('theirs')"],
            ["-m", "app", "raise BrokenPipeError"],
            ["-m", "missing"],
        ],
        ids=" ".join,
    )
    def test_the_program_runs_unchanged(self, tmp_path, words):
        (tmp_path / "app").mkdir()
        (tmp_path / "app/__main__.py").write_text(self.PROGRAM)
        plain = run(*words, cwd=tmp_path, input="typed")
        traced = cli("trace", *words, cwd=tmp_path, input="typed")
        assert (traced.returncode, traced.stdout) == (plain.returncode, plain.stdout)
        assert traced.stderr == plain.stderr + "lazyaccel: no runtime was started in this process\n"

    @pytest.mark.parametrize(("words", "text"), [([], "needs a script"), (["no.py"], "'no.py'")])
    def test_bad_usage(self, words, text):
        done = cli("trace", *words)
        assert done.returncode == 2
        assert text in done.stderr
        assert len(done.stderr.splitlines()) == 1


SITE, STANDARD = "/env/site-packages", Path(os.__file__).parent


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
    rows = (frame.rsplit(" ", 1) for frame in frames)
    stack = StackSummary.from_list(
        [(os.path.normpath(path), n, name, "") for n, (path, name) in enumerate(rows, 1)]
    )
    assert stacks.blame(stack) == expected.replace("/", os.sep)
