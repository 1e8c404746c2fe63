"""With files or the process itself out of order: no traceback, no hang and no false "safe"."""

import errno
import json
import subprocess
import sys
import textwrap

import pytest

import lazyaccel
from support import needs, nvml
from support.running import AS_USER, PRELUDE, TESTS, cli, run, unshared
from support.runtimes import CUDA, VERDICT
from support.specimens import MACHINES, PACKAGE_FILES

pytestmark = [needs.linux, pytest.mark.slow]

SUPPORT = f"sys.path += [{str(TESTS)!r}, {str(TESTS / 'programs')!r}]; from support import faults"


def program(*code):
    return "\n".join([PRELUDE, SUPPORT, *map(textwrap.dedent, code)])


def quietly(*code, **options):
    """As `running.shown`, but an exception that a fork hook only prints is a failure too."""
    done = run("-W", "ignore::DeprecationWarning", "-c", program(*code), **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


# The files are real. Only the children's answers are the specimen's, since children are slow.
ON_DISK = """
import lazyaccel
from lazyaccel._backends.opencl import _scan as _icd
from lazyaccel._host import files, replay
from support import specimens

def use_machine(name, root):
    backend, snapshot = specimens.MACHINES[name]
    specimens.lay_out(root, snapshot["files"], snapshot["links"])
    os.environ["LAZYACCEL_ROOT"] = root
    files.machine().platform = snapshot["platform"]
    facts = {name: fact for name, fact in snapshot["facts"].items() if name != "opencl.drivers"}
    left_open = {replay.LEFT_OPEN: ("facts", "modules", "packages", "builds")}
    files.machine().recall = replay.Replay({**snapshot, "facts": facts, **left_open}).recall
    return backend
"""


@pytest.mark.parametrize("name", [name for name in MACHINES if name != "mps"])  # It has no files.
def test_each_machine_file_broken_in_each_way(name, tmp_path):
    code = f"""
        root = {str(tmp_path)!r}
        backend = use_machine({name!r}, root)
        def ask():
            lazyaccel.refresh()
            return *specimens.sound_answers(backend), backend == "opencl" and _icd.drivers()
        assert ask()[1].state == "available"
        show(faults.each_file_broken(ask, root))
    """
    paths, mattered = quietly(ON_DISK, code)
    assert len(paths) >= mattered >= 2


def test_each_package_file_broken_in_each_way(tmp_path, install):
    site = install(PACKAGE_FILES)
    code = f"""
        import importlib
        use_machine("cuda", {str(tmp_path / "root")!r})
        def ask():
            importlib.invalidate_caches(), lazyaccel.refresh()
            builders = lazyaccel._detect.built_by("cuda")
            return builders, lazyaccel.current(), lazyaccel.probe("opencl").state
        assert ask()[1] == "cuda"
        show(faults.each_file_broken(ask, {str(site)!r}))
    """
    paths, mattered = quietly(ON_DISK, code)
    assert {path for path, text in PACKAGE_FILES.items() if text} <= set(paths)
    assert mattered >= 5


POCL = "import pyopencl; pyopencl.get_platforms()[0].get_devices()"


@pytest.fixture(params=["cuda", "cuda that failed", "opencl"])
def started(request, monkeypatch):
    """Code that starts a runtime behind lazyaccel's back, and names it `backend`."""
    if request.param == "opencl":
        request.getfixturevalue("pocl")
        return f"backend = 'opencl'; {POCL}"
    request.getfixturevalue("stand_in_cuda")  # The GPU model cannot run without /proc.
    monkeypatch.setenv("STAND_IN_CUDA_RESULT", "0" if request.param == "cuda" else "100")
    return f"{CUDA}\nbackend = 'cuda'; cu_init()"


def test_no_broken_proc_file_hides_a_started_runtime(started, tmp_path):
    code = f"""
        from broken_proc import break_each_file
        show(break_each_file(backend, {str(tmp_path / "copy")!r}))
    """
    assert "/proc/self/maps" in quietly(started, code)


def without_proc():
    return unshared("mount -t tmpfs none /proc")


def with_nowhere_to_write():
    folders = "/tmp /var/tmp /usr/tmp $TMPDIR $PWD"
    remount = 'mount --rbind "$f" "$f" && mount -o remount,bind,ro "$f"'
    # The plain files that stand for device nodes have to stay writable.
    return unshared(
        '{ [ -z "$LAZYACCEL_ROOT" ] || mount --bind "$LAZYACCEL_ROOT" "$LAZYACCEL_ROOT"; } && '
        f'for f in {folders}; do [ ! -d "$f" ] || {{ {remount}; }}; done && cd "$PWD"'
    )


def shell(redirections):
    return lambda: ["sh", "-c", f'exec "$@" {redirections}', "sh"]


# What the program runs under, what it does first, and whether its children can still answer.
PROCESS_FAULTS = {
    "no /proc": (without_proc, "assert not os.path.exists('/proc/self')", True),
    "no temp folder": (with_nowhere_to_write, "assert not os.access('/tmp', os.W_OK)", True),
    "SIGCHLD ignored": (list, "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)", True),
    "no stdin or stdout": (shell("<&- >&-"), "assert sys.stdin is sys.stdout is None", True),
    "no current folder": (list, "os.mkdir('a'); os.chdir('a'); os.rmdir('../a')", True),
    "not a Python": (list, "sys.executable = '/bin/false'", False),
}
# It neither waits for its child nor writes to stdout, which the faults rule out.
EVERY_QUERY = """
import lazyaccel
def survey():
    return {
        "current": lazyaccel.current(among=["cuda"]),
        "memory": [device.memory for device in lazyaccel.devices("cuda")],
        "states": {lazyaccel.probe(name).state for name in ("cuda", "rocm", "xpu")} - {"absent"},
        "hazards": [hazard.backend for hazard in lazyaccel.fork_hazards()],
        "method": lazyaccel.safe_start_method("fork"),
    }
def in_child(function):
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.write(writer, json.dumps(function()).encode())
        os._exit(0)
    os.close(writer)
    return json.loads(os.read(reader, 9999))
def report(value):
    print(json.dumps(value, default=sorted), file=sys.stderr)
"""


def under(fault, tmp_path, *code):
    wrapper, first, _ = PROCESS_FAULTS[fault]
    python = [*AS_USER, sys.executable, "-W", "ignore::DeprecationWarning", "-c"]
    done = subprocess.run(
        [*wrapper(), *python, program(first, *code)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "", 1), done.stderr
    return json.loads(done.stderr)


@pytest.fixture
def one_gpu(machine, stand_in_nvml, monkeypatch):
    machine.nvidia(1)
    for name, value in nvml.reporting(nvml.gpu(0)).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("fault", PROCESS_FAULTS)
def test_a_clean_process_gets_its_answers(fault, one_gpu, tmp_path):
    code = "report([survey(), in_child(lazyaccel.in_bad_fork)])"
    found, is_poisoned = under(fault, tmp_path, EVERY_QUERY, code)
    assert not is_poisoned
    # Under a root, an NVML child with no /proc cannot rule out that it reached the host's GPUs.
    has_details = PROCESS_FAULTS[fault][2] and fault != "no /proc"
    assert found == {
        "current": "cuda",
        "memory": [nvml.MEMORY if has_details else None],
        "states": ["available"],
        "hazards": [],
        "method": "fork",
    }


def test_without_proc_a_library_that_can_start_threads_is_not_vouched_for(tmp_path):
    code = "sys.modules['polars'] = sys; report(lazyaccel.is_fork_safe())"
    assert under("no /proc", tmp_path, EVERY_QUERY, code) is False


@pytest.mark.parametrize("fault", PROCESS_FAULTS)
def test_a_started_runtime_is_never_missed(fault, started, machine, tmp_path):
    code = """
        poisoned = in_child(lambda: lazyaccel.in_bad_fork(backend))
        report([poisoned, survey()["hazards"] == [backend], survey()["method"]])
    """
    assert under(fault, tmp_path, started, EVERY_QUERY, code) == [True, True, "spawn"]


@pytest.mark.parametrize("fault", PROCESS_FAULTS)
def test_opencl_is_asked_in_a_child_or_is_broken(fault, pocl, tmp_path):
    state = under(fault, tmp_path, EVERY_QUERY, "report(lazyaccel.probe('opencl').state)")
    assert state == ("available" if PROCESS_FAULTS[fault][2] else "broken")


def test_a_simulation_says_that_it_needs_a_temp_folder(tmp_path):
    code = """
        import lazyaccel.testing
        try:
            with lazyaccel.testing.simulate(cuda=1):
                pass
        except lazyaccel.LazyAccelError as error:
            report(str(error))
    """
    assert "TMPDIR" in under("no temp folder", tmp_path, EVERY_QUERY, code)


@pytest.mark.parametrize("kind", ["none", "missing", "folder", "text", "hangs"])
def test_an_executable_that_is_no_python_gives_broken(kind, machine, tmp_path, monkeypatch):
    machine.write("dev/dxg")  # Only a child can tell.
    (tmp_path / "folder").mkdir()
    for name, text in (("text", "not a program"), ("hangs", "#!/bin/sh\nexec sleep 600\n")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", None if kind == "none" else str(tmp_path / kind))
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "0.2")
    probe = lazyaccel.probe("cuda")
    assert (probe.state, lazyaccel.current(among=["cuda"])) == ("broken", None)
    assert ("gave no answer" if kind == "hangs" else "could not start") in probe.reason


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_timeout_is_an_error_that_names_it(value, one_gpu, monkeypatch):
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", value)
    assert lazyaccel.device_count("cuda") == 1  # No child is needed.
    with pytest.raises(ValueError, match=f"LAZYACCEL_TIMEOUT must be .* not '{value}'"):
        lazyaccel.devices("cuda")
    monkeypatch.delenv("LAZYACCEL_TIMEOUT")
    assert lazyaccel.devices("cuda")[0].memory == nvml.MEMORY


def test_a_bad_timeout_on_the_command_line(one_gpu):
    done = cli(env={"LAZYACCEL_TIMEOUT": "soon"})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "LAZYACCEL_TIMEOUT" in done.stderr


QUERIES = """
import lazyaccel
def queries():
    return [
        lazyaccel.current(),
        lazyaccel.current(package="torch", among=["rocm", "opencl", "cuda"]),
        lazyaccel.is_built("cuda"),
        lazyaccel.is_available("cuda"),
        [lazyaccel.probe(name).state for name in ("cuda", "xpu")],
        lazyaccel.device_count(),
        [device.memory for device in lazyaccel.devices()],
        [device.index for device in lazyaccel.devices(visible=False, details=False)],
        lazyaccel.device_type(),
        lazyaccel.dist_backend(),
        lazyaccel.is_initialized(),
        lazyaccel.in_bad_fork(),
        [hazard.backend for hazard in lazyaccel.fork_hazards()],
        lazyaccel.is_fork_safe(),
        lazyaccel.safe_start_method("fork"),
    ]
"""
HEALTHY = [
    *("cuda", "cuda", True, True, ["available", "absent"], 1, [nvml.MEMORY], [0], "cuda", "nccl"),
    *(False, False, [], True, "fork"),
]
HOW_MUCH_IS_LOADED = {
    "nothing": "",
    "the names": "[getattr(lazyaccel, name) for name in lazyaccel.__all__ if name != 'Pool']",
    "everything": "queries(); lazyaccel.refresh()",
}


OR_ERROR = """
def or_error(query):
    try:
        return query()
    except OSError as error:
        return error.errno
"""


@pytest.mark.parametrize(
    ("loaded", "free", "state"),
    [
        ("nothing", 0, errno.EMFILE),
        ("the names", 0, errno.EMFILE),
        ("everything", 0, "unknown"),
        ("nothing", 1, "available"),
    ],
)
def test_nothing_wrong_stays_once_descriptors_are_back(loaded, free, state, one_gpu, install):
    install({"torch/__init__.py": "", "torch/version.py": "cuda = '13.0'"})
    code = f"""
        with faults.only_descriptors({free}):
            or_error(queries)
            during = or_error(lambda: lazyaccel.probe("cuda").state)
        show([during, queries()])
    """
    assert quietly(QUERIES, OR_ERROR, HOW_MUCH_IS_LOADED[loaded], code) == [state, HEALTHY]


@pytest.mark.parametrize("loaded", HOW_MUCH_IS_LOADED)
def test_a_started_runtime_is_not_missed_without_descriptors(loaded, started, machine):
    code = """
        with faults.only_descriptors(0) as recover:
            safe = or_error(lambda: lazyaccel.is_fork_safe())
            if os.fork() == 0:
                during = or_error(lambda: lazyaccel.in_bad_fork(backend))
                recover()
                hazards = [hazard.backend for hazard in lazyaccel.fork_hazards()]
                show([safe, during, verdict(backend), hazards == [backend]])
                os._exit(0)
        os.wait()
    """
    found = quietly(VERDICT, QUERIES, OR_ERROR, HOW_MUCH_IS_LOADED[loaded], started, code)
    answers = [errno.EMFILE] * 2 if loaded == "nothing" else [False, True]
    assert found == [*answers, "poisoned", True]


@pytest.mark.parametrize("loaded", HOW_MUCH_IS_LOADED)
def test_a_clean_parent_without_descriptors_poisons_nobody(loaded, on_gpu, machine):
    on_gpu("H100", "H100")
    code = """
        with faults.only_descriptors(0) as recover:
            if os.fork() == 0:
                or_error(lambda: lazyaccel.is_fork_safe()), recover()
                before = lazyaccel.fork_hazards()
                cu_init()
                show([before, verdict("cuda")])
                os._exit(0)
        os.wait()
        ctypes.CDLL("libcuda.so.1")
        assert forked(lambda: verdict("cuda")) == verdict("cuda") == "clean"
    """
    assert quietly(VERDICT, CUDA, QUERIES, OR_ERROR, HOW_MUCH_IS_LOADED[loaded], code) == [
        [],
        "started",
    ]


@pytest.mark.parametrize(("policy", "outcome"), [("warn", "forked"), ("raise", "refused")])
def test_the_fork_policy_holds_without_descriptors(policy, outcome, on_gpu):
    on_gpu("H100", "H100")
    code = f"""
        import lazyaccel, warnings
        from lazyaccel import UnsafeForkError
        lazyaccel.on_unsafe_fork({policy!r}), cu_init()
        with faults.only_descriptors(0), warnings.catch_warnings(record=True) as caught:
            try:
                os.fork() or os._exit(0)
                assert caught[0].category.__name__ == "UnsafeForkWarning"
                show("forked")
            except UnsafeForkError:
                show("refused")
    """
    assert quietly(CUDA, code) == outcome


def test_a_plugin_that_cannot_be_loaded_yet_is_not_called_safe(install):
    plugin = """
        import lazyaccel
        class Acme(lazyaccel.Backend):
            name = "acme"
            def scan(self, details): ...
        BACKEND = Acme()
    """
    install({"lazyaccel_plugins/acme.py": textwrap.dedent(plugin)})
    code = """
        import lazyaccel
        from lazyaccel import backends, fork_hazards
        assert "acme" in backends()
        with faults.only_descriptors(0):
            during = [hazard.backend for hazard in fork_hazards()]
        show(["acme" in during, fork_hazards()])
    """
    assert quietly(code) == [True, []]


def test_a_parent_whose_threads_may_not_be_read_still_shows_pocl(pocl, debian_pocl):
    """As under Yama, Ubuntu's default, where a child may read its parent's maps but not syscall."""
    code = """
        def yama(path, *arguments, original=open, **options):
            if str(path).endswith("/syscall") and "/self/" not in path:
                raise PermissionError(1, "Operation not permitted")
            return original(path, *arguments, **options)
        __builtins__.open = yama
        show(forked(lambda: verdict("opencl"), 60))
    """
    assert quietly(VERDICT, POCL, code, env={"OCL_ICD_VENDORS": debian_pocl}) == "poisoned"


def test_with_no_proc_looking_does_not_deadlock_with_loading(stand_in_cuda_folder, tmp_path):
    code = f"""
        import ctypes, shutil, signal, threading
        signal.alarm(30)
        done = threading.Event()
        def look():
            while not done.is_set():
                lazyaccel.fork_hazards()
        threading.Thread(target=look).start()
        for number in range(50):
            library = {str(stand_in_cuda_folder / "libcuda.so.1")!r}
            ctypes.CDLL(shutil.copy(library, f"./libcopy{{number}}.so"))
        done.set()
        report(len(lazyaccel.Process().libraries("libcopy")))
    """
    assert under("no /proc", tmp_path, EVERY_QUERY, code) == 50
