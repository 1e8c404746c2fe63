"""What follows from a hazard: descendants, start methods and the fork policy."""

import multiprocessing

import pytest

import lazyaccel
from support import needs
from support.running import run, shown
from support.runtimes import CUDA

STARTED = CUDA + "import lazyaccel, multiprocessing, subprocess; cu_init()"


@pytest.mark.gpu
def test_a_bad_fork_is_per_backend_and_holds_in_grandchildren():
    code = """
        ask = lambda: [lazyaccel.in_bad_fork(name) for name in ("cuda", "opencl", None)]
        show([ask(), forked(ask), forked(lambda: forked(ask))])
    """
    assert shown(STARTED, code) == [[False] * 3, [True, False, True], [True, False, True]]


PLUGIN = """
import os, sys, lazyaccel
class Acme(lazyaccel.Backend):
    name = "acme"
    def scan(self, details): ...
    def signs(self, process):
        if getattr(sys, "acme_started_in", None) == os.getpid():
            return lazyaccel.Sign("started", "It says so.")
BACKEND = Acme()
"""
REFUSER = """
class Refuser:
    def find_spec(self, name, path=None, target=None):
        if name == "lazyaccel_plugins" and not sys.meta_path.remove(self):
            raise ImportError("not just now")
sys.meta_path.insert(0, Refuser())
"""


@needs.posix
@pytest.mark.parametrize("finder", ["", REFUSER], ids=["plain", "refused once"])
def test_a_plugins_start_is_seen_by_a_process_that_has_only_imported_lazyaccel(install, finder):
    install({"lazyaccel_plugins/acme.py": PLUGIN})
    code = """
        import lazyaccel
        sys.acme_started_in = os.getpid()
        show(forked(lambda: lazyaccel.in_bad_fork("acme")))
    """
    assert shown(finder, code) is True


@needs.linux
def test_a_bare_parents_child_knows_that_its_fork_was_seen():
    code = """
        import lazyaccel
        class Acme(lazyaccel.Backend):
            name = "acme"
            def scan(self, details): ...
            def signs(self, process):
                return lazyaccel.Sign("inherited" if process.forked_from() else "started", "")
        def child():
            lazyaccel.register(Acme())
            return [lazyaccel.is_initialized("acme"), lazyaccel.in_bad_fork("acme")]
        assert "lazyaccel._backends.registry" not in sys.modules
        show(forked(child))
    """
    assert shown(code) == [True, False]


@pytest.mark.gpu
def test_spawn_and_exec_are_clean_even_from_a_poisoned_child():
    code = """
        def descendants():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                spawned = pool.apply(lazyaccel.in_bad_fork)
            check = "import lazyaccel as a, sys; sys.exit(a.in_bad_fork() or not a.is_fork_safe())"
            return [spawned, subprocess.call([sys.executable, "-c", check])]
        show(forked(descendants, 60))
    """
    assert shown(STARTED, code) == [False, 0]


@pytest.mark.gpu
def test_a_hazard_means_spawn():
    """vllm#15681"""
    code = "show([lazyaccel.safe_start_method(m) for m in (None, 'fork', 'forkserver')])"
    assert shown(STARTED, code) == ["spawn"] * 3


def test_asking_does_not_fix_the_start_method():
    found = shown(
        """
        import lazyaccel, multiprocessing
        default = lazyaccel.safe_start_method()
        multiprocessing.set_start_method("spawn")
        show([default, lazyaccel.safe_start_method()])
        """
    )
    assert found == [multiprocessing.get_all_start_methods()[0], "spawn"]


@pytest.mark.gpu
def test_require_fork_safe_gives_evidence_and_remedy():
    """lightning#21389"""
    done = run("-c", STARTED + "; lazyaccel.require_fork_safe()")
    for words in ("UnsafeForkError", "cuInit has run", "lazyaccel trace", '"spawn"'):
        assert words in done.stderr


@pytest.mark.parametrize(
    "fork",
    [
        "os.fork()",
        "os.forkpty()",
        "multiprocessing.get_context('fork').Process(target=print).start()",
    ],
)
@pytest.mark.parametrize("by_variable", [False, True])
@pytest.mark.gpu
def test_raise_stops_the_fork(fork, by_variable):
    policy = "" if by_variable else "lazyaccel.on_unsafe_fork('raise')"
    code = f"""
        try:
            {fork}
        except lazyaccel.UnsafeForkError:
            try:
                os.wait()
            except ChildProcessError:
                show("no child")
    """
    env = {"LAZYACCEL_ON_FORK": "raise"} if by_variable else {}
    assert shown(STARTED, policy, code, env=env) == "no child"


@pytest.mark.gpu
def test_raise_leaves_subprocess_and_safe_forks_alone():
    code = """
        import lazyaccel, subprocess
        lazyaccel.on_unsafe_fork("raise")
        results = [forked(int)]
        cu_init()
        results += [subprocess.call("true"), subprocess.call("true", preexec_fn=int)]
        lazyaccel.on_unsafe_fork("ignore")
        show([*results, forked(int)])
    """
    assert shown(CUDA, code) == [0, 0, 0, 0]


@pytest.mark.parametrize(("policy", "warnings"), [("ignore", 0), ("warn", 1)])
@pytest.mark.gpu
def test_warn_points_at_the_fork(policy, warnings):
    code = f"{STARTED}\nimport os; lazyaccel.on_unsafe_fork({policy!r})\nos.fork()"
    done = run("-c", code)
    assert done.returncode == 0
    assert done.stderr.count(f":{len(code.splitlines())}: UnsafeForkWarning") == warnings


def test_mistakes_name_the_choices():
    with pytest.raises(ValueError, match="ignore, warn, raise"):
        lazyaccel.on_unsafe_fork("error")
    with pytest.raises(ValueError, match="spawn"):
        lazyaccel.safe_start_method("thread")
    done = run("-c", "import lazyaccel", env={"LAZYACCEL_ON_FORK": "yes"})
    assert done.returncode == 0
    assert "LAZYACCEL_ON_FORK is ignored" in done.stderr
