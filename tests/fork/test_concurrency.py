"""Threads, forks and Ctrl-C at any moment: no deadlock, and nothing that cannot be tried again."""

import json
import os
import sys
import sysconfig
import textwrap

import pytest

from support import needs, nvml
from support.running import PRELUDE, TESTS, run
from support.runtimes import CUDA, VERDICT

pytestmark = [needs.linux, pytest.mark.slow]
beside_busy_threads = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="free-threaded Python can hang in such a child, with or without lazyaccel",
)

COMMON = f"""
sys.path += [{str(TESTS)!r}, {str(TESTS / "programs")!r}]
import faulthandler, signal, threading, time
from races import *
from support import faults
"""


def outcome(*code, **options):
    program = "\n".join([PRELUDE, COMMON, *map(textwrap.dedent, code)])
    done = run("-W", "ignore::DeprecationWarning", "-c", program, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return json.loads(done.stdout)


@pytest.fixture(autouse=True)
def _two_gpus(machine, stand_in_nvml, monkeypatch):
    machine.nvidia(2)
    for name, value in nvml.reporting(nvml.gpu(0), nvml.gpu(1)).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Imports are repeated many times, so let them keep their bytecode somewhere."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    if sys.dont_write_bytecode:
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))


@pytest.mark.full
@beside_busy_threads
def test_a_thousand_forks_beside_threads_that_ask_refresh_and_initialize():
    code = """
        faulthandler.register(signal.SIGALRM, chain=True), signal.alarm(150)
        show(race(1000))
    """
    assert outcome(code, timeout=170) > 1


# The first process forks through ctypes, which runs no hook, and so imports nothing.
WITHOUT_HOOKS = """
import ctypes
def fork_once_unseen(fork=os.fork, parent=os.getpid()):
    return ctypes.PyDLL(None).fork() if os.getpid() == parent else fork()
os.fork = fork_once_unseen
"""


@beside_busy_threads
def test_forks_that_race_with_the_late_imports(compiled):
    """Each round starts from a process that has only imported lazyaccel."""
    code = f"""
        def slowly():  # so that a fork is all but sure to meet an import
            sys.addaudithook(lambda event, _: event == "exec" and time.sleep(0.001))
            last_hooks.append(lambda: time.sleep(0.003))
            race(6, lambda: lazyaccel.probe("xpu"))
        for _ in range({5 * int(os.environ.get("LAZYACCEL_TEST_FUZZ", 1))}):
            in_child(slowly)
        show(len([name for name in sys.modules if name.startswith("lazyaccel")]))
    """
    assert outcome(WITHOUT_HOOKS, code) == 6


@pytest.mark.parametrize(
    "call", ['init("acme")', "ask(int)", "watch()", "Pool(1).shutdown()", "get_context() is None"]
)
def test_a_first_call_while_another_thread_imports_typing(call):
    code = f"""
        sys.modules.pop("typing", None), acme()
        stalled = threading.Event()
        def stall(event, arguments):
            if event == "exec" and "typing" in sys.modules and not stalled.is_set():
                stalled.set(), time.sleep(0.5)
        sys.addaudithook(stall)
        threading.Thread(target=__import__, args=["typing"]).start(), stalled.wait()
        show(lazyaccel.{call})
    """
    assert not outcome(code)


@needs.cuda_python
def test_forks_while_a_probe_and_the_real_binding_are_under_way(stand_in_cuda, stand_in_calls):
    code = """
        def child():
            ask()
            if lazyaccel.is_fork_safe():
                return cu_init()  # which fails if the parent had got that far
            try:
                lazyaccel.init("cuda")
            except lazyaccel.PoisonedForkError:
                return 0
            return 98
        jobs = [lambda: lazyaccel.init("cuda"), lambda: lazyaccel.devices("cuda")] * 2
        threads = [threading.Thread(target=job) for job in jobs]
        [thread.start() for thread in threads]
        codes = {in_child(child)}
        while any(thread.is_alive() for thread in threads):
            codes.add(in_child(child))
        show([*codes, verdict("cuda")])
    """
    assert outcome(VERDICT, CUDA, code) == [0, "started"]
    assert stand_in_calls().count("nvmlInit") == 1


def test_a_child_probes_for_itself_while_its_parent_still_waits(stand_in_calls):
    code = """
        threading.Thread(target=lazyaccel.devices, args=["cuda"], daemon=True).start()
        while not open(os.environ["STAND_IN_LOG"]).read():
            time.sleep(0.01)
        del os.environ["STAND_IN_NVML_INIT"]
        show(forked(lambda: lazyaccel.devices("cuda")[0].memory, 60))
        os._exit(0)
    """
    assert outcome(code, env={"STAND_IN_NVML_INIT": "hang"}) == nvml.MEMORY


@pytest.mark.parametrize(
    "importing",
    [
        "import lazyaccel._slow",  # as the first use of lazyaccel.Pool does
        "import lazyaccel_plugins.slow",
    ],
    ids=["lazyaccel", "a plugin"],
)
def test_a_fork_hook_that_holds_a_lock_which_an_import_needs(importing, install, on_gpu):
    """logging's hook was registered after ours, so it takes its lock before ours runs."""
    on_gpu("H100", "H100")
    slow = "import __main__; __main__.needs_logging()"
    site = install({"lazyaccel_plugins/slow.py": slow, "ours/_slow.py": slow})
    code = f"""
        lazyaccel.__path__.append({str(site / "ours")!r})
        assert "logging" not in sys.modules
        importing, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        import logging
        def needs_logging():
            importing.set(), forking.wait(), logging.getLogger("late")
        def other():
            {importing}
        signal.alarm(60), cu_init()
        threading.Thread(target=other).start(), importing.wait()
        show(forked(lambda: verdict("cuda"), 30))
    """
    assert outcome(VERDICT, CUDA, code) == "poisoned"


@pytest.mark.parametrize("module", ["lazyaccel._child", "ctypes"])
def test_a_child_does_not_wait_for_an_import_that_the_fork_cut_short(module, on_gpu):
    on_gpu("H100", "H100")
    code = f"""
        parent, stuck = os.getpid(), threading.Event()
        def stall(event, arguments):
            if event == "exec" and {module!r} in sys.modules and os.getpid() == parent:
                if threading.current_thread().daemon:
                    stuck.set(), time.sleep(600)
        sys.addaudithook(stall)
        threading.Thread(target=__import__, args=[{module!r}], daemon=True).start(), stuck.wait()
        def child():
            import ctypes
            ctypes.CDLL("libcuda.so.1")
            return [lazyaccel.devices("cuda")[0].memory, lazyaccel.is_fork_safe()]
        show(forked(child, 60))
    """
    assert outcome(code) == [nvml.MEMORY, True]


AT_EVERY_PLACE = """
def interrupt_everywhere(action, check):
    '''In one fork after another, interrupt `action` one step later. Return how many there were.'''
    def attempt():
        with faults.Interruptions(number) as interruptions:
            action()
        check()
        return interruptions.left >= 0
    number = 0
    while not in_child(attempt):
        number += 1
    return number
"""


def test_ctrl_c_anywhere_in_init_can_be_retried():
    code = """
        import lazyaccel._fork.stacks
        backend, ran = acme(), []
        for number in range(3):
            lazyaccel.on_init("acme", lambda number=number: ran.append(number))
        def check():
            assert not backend.starts or not lazyaccel.is_fork_safe()
            in_thread(lambda: lazyaccel.init("acme"))
            assert lazyaccel.is_initialized("acme")
            # Only a callback that was itself interrupted is lost.
            assert ran in ([0, 1, 2], [0, 1], [0, 2], [1, 2])
        show(interrupt_everywhere(lambda: lazyaccel.init("acme"), check))
    """
    assert outcome(AT_EVERY_PLACE, code) > 50


def test_ctrl_c_anywhere_in_a_query_can_be_retried():
    code = """
        def query():
            return lazyaccel.current(among=["cuda"]), lazyaccel.probe("cuda")
        expected, number = query(), 0
        signal.alarm(100)
        while True:
            lazyaccel.refresh()
            with faults.Interruptions(number) as interruptions:
                query()
            assert in_thread(query) == expected
            if interruptions.left >= 0:
                break
            number += 1
        show(number)
    """
    assert outcome(code) > 100


def test_ctrl_c_in_the_fork_hook_does_not_make_the_child_look_safe(on_gpu):
    on_gpu("H100", "H100")
    code = """
        lazyaccel.fork_hazards(), cu_init()
        sys.unraisablehook = lambda unraisable: None  # Python reports it, and forks all the same.
        with faults.Interruptions(5):
            show(forked(lambda: [verdict("cuda"), verdict("rocm")]))
    """
    assert outcome(VERDICT, CUDA, code) == ["poisoned", "clean"]


CTRL_C = """
def interrupted(action):
    '''Send a real SIGINT once a stand-in has been called.'''
    def send():
        while not open(os.environ["STAND_IN_LOG"]).read():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sender = threading.Thread(target=send)
    try:
        sender.start(), action()
    except KeyboardInterrupt:
        return sender.join() or True
"""


def test_ctrl_c_during_a_probe_leaves_nothing_behind(stand_in_calls):
    code = """
        descriptors = os.listdir("/proc/self/fd")
        assert interrupted(lambda: lazyaccel.devices("cuda"))
        assert os.listdir("/proc/self/fd") == descriptors
        try:
            os.wait()
        except ChildProcessError:
            del os.environ["STAND_IN_NVML_INIT"]
            show(in_thread(lambda: lazyaccel.devices("cuda")[0].memory))
    """
    assert outcome(CTRL_C, code, env={"STAND_IN_NVML_INIT": "hang"}) == nvml.MEMORY


@needs.cuda_python
def test_ctrl_c_during_cuinit(stand_in_cuda, stand_in_calls):
    code = """
        ran = []
        lazyaccel.on_init("cuda", lambda: ran.append(1))
        assert interrupted(lambda: lazyaccel.init("cuda"))
        before = [lazyaccel.is_fork_safe(), *ran]
        in_thread(lambda: lazyaccel.init("cuda"))
        show([before, ran, verdict("cuda")])
    """
    found = outcome(VERDICT, CTRL_C, code, env={"STAND_IN_CUDA_SECONDS": 20})
    assert found == [[False], [1], "started"]
    assert stand_in_calls() == ["cuInit"]


def test_after_a_forced_start_a_new_callback_runs_at_once():
    code = """
        acme(), lazyaccel.init("acme")
        def child():
            ran = []
            lazyaccel.init("acme", force=True)
            lazyaccel.on_init("acme", lambda: ran.append(1))
            return ran
        show(forked(child))
    """
    assert outcome(code) == [1]
