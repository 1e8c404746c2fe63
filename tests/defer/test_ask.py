"""ask() brings back what came of a call, and leaves its host as it was."""

import logging
import os
import subprocess
import sys
import time
import warnings

import pytest

import lazyaccel
from support import needs
from support.running import run, shown

pytestmark = needs.linux
ASK = "import lazyaccel, signal, threading, time\nfrom lazyaccel import ask"
CU_INIT = "import ctypes\ndef cu_init(): return ctypes.CDLL('libcuda.so.1').cuInit(0)"
HAS_CHILDREN = """
    def has_children():
        try:
            return bool(os.waitpid(-1, os.WNOHANG))
        except ChildProcessError:
            return False
"""


class PickyError(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"error {code}")
        self.detail = detail


def test_a_closure_runs_in_a_copy_and_changes_nothing_here():
    seen = []
    result = lazyaccel.ask(lambda x, *, function: seen.append(x) or [seen, function], 1, function=2)
    assert (result, seen) == ([[1], 2], [])
    assert lazyaccel.ask(os.getppid) == os.getpid()


def test_a_large_result_arrives_whole():
    assert lazyaccel.ask(lambda: b"x" * (5 << 20)) == b"x" * (5 << 20)


@pytest.mark.parametrize(
    "error",
    [
        PickyError(3, detail=[1]),
        FileNotFoundError(2, "gone", "a file"),
        TimeoutError("its own"),
        SystemExit(4),
        UnicodeDecodeError("ascii", b"\xff", 0, 1, "no"),
    ],
    ids=repr,
)
def test_an_exception_comes_back_with_its_traceback(error):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        lazyaccel.ask(fail)
    assert (str(caught.value), vars(caught.value)) == (str(error), vars(error))
    assert "in fail" in str(caught.value.__cause__)


def test_a_warning_is_given_here_as_the_call_would_give_it():
    def warn():
        warnings.warn("inside", UserWarning, stacklevel=1)
        warnings.warn("outside", FutureWarning, stacklevel=2)

    def given(call):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            call(warn) if call else warn()
        return [(str(w.message), w.category, w.filename, w.lineno) for w in found]

    assert given(lazyaccel.ask) == given(None) != []


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: lambda: None, "cannot be pickled.*: a function"),
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: __import__("ctypes").string_at(0), "killed by SIGSEGV"),
        (lambda: time.sleep(60), "gave no answer in 2 s"),
    ],
)
def test_a_copy_that_fails_is_a_clear_error(monkeypatch, function, words):
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "2" if "answer" in words else "60")
    with pytest.raises(lazyaccel.LazyAccelError, match=words):
        lazyaccel.ask(function)


def test_what_cannot_be_called_is_refused():
    with pytest.raises(TypeError, match="needs a function"):
        lazyaccel.ask(True)


def test_with_no_memory_to_fork_it_says_so_and_leaks_nothing():
    code = """
        import ctypes
        from lazyaccel._defer import _copy
        def fork():
            ctypes.set_errno(12)
            return -1
        ask(int)
        _copy._with_gil.fork, before = fork, os.listdir("/proc/self/fd")
        try:
            ask(int)
        except lazyaccel.LazyAccelError as error:
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            show([str(error), os.listdir("/proc/self/fd") == before, list(blocked)])
    """
    text = "the copy of this process could not be made: [Errno 12] Cannot allocate memory"
    assert shown(ASK, code) == [text, True, []]


def test_the_driver_starts_only_in_the_copy_and_later_it_is_a_plain_call(on_gpu):
    on_gpu("H100")
    code = """
        found = [ask(cu_init), lazyaccel.is_fork_safe(), forked(cu_init, 60), cu_init()]
        show([*found, ask(os.getpid) == os.getpid()])
    """
    assert shown(ASK, CU_INIT, code) == [0, True, 0, 0, True]


def test_output_appears_once_and_in_order_and_exit_work_runs_once(tmp_path):
    code = f"""if True:
        import atexit, gc, lazyaccel, logging, sys
        atexit.register(print, "exit")
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        class Garbage:
            def __del__(self):
                open({str(tmp_path / "log")!r}, "a").write("finalized")
        gc.disable()
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        print("before")
        lazyaccel.ask(lambda: (gc.collect(), logging.error("logged"), print("inside")))
        print("after")
        gc.collect()"""
    done = run("-c", code)
    assert (done.stdout.split(), done.stderr) == (
        ["before", "logged", "inside", "after", "exit"],
        "",
    )
    assert (tmp_path / "log").read_text() == "finalized"


def test_native_output_and_subprocesses_work_as_in_a_plain_call():
    code = """if True:
        import ctypes, lazyaccel, subprocess, sys
        def work():
            sleeper = subprocess.Popen(["sleep", "60"], stdout=sys.stdout)
            sleeper.terminate()
            sys.stdout.buffer.write(b"bytes\\n")
            return ctypes.CDLL(None).puts(b"inside") and sleeper.wait()
        ctypes.CDLL(None).puts(b"before")
        print(lazyaccel.ask(work))"""
    assert run("-c", code).stdout == run("-c", code.replace("lazyaccel.ask(work)", "work()")).stdout


def test_a_threaded_host_gets_answers_and_no_warning():
    code = """
        import warnings
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("always")
        filters, warned = list(warnings.filters), []
        warnings.showwarning = lambda *warning: warned.append(str(warning[0]))
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda n: ask(lambda: n * n), range(16)))
        show([found, warned, warnings.filters == filters, has_children()])
    """
    assert shown(ASK, HAS_CHILDREN, code) == [[n * n for n in range(16)], [], True, False]


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: has_children()"])
def test_a_host_may_reap_every_child(handler):
    code = f"""
        signal.signal(signal.SIGCHLD, {handler})
        found = [ask(abs, -n) for n in range(5)]
        try:
            ask(os._exit, 1)
        except lazyaccel.LazyAccelError:
            show(found)
    """
    assert shown(ASK, HAS_CHILDREN, code) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["KeyboardInterrupt", "TimeoutError", "OSError"])
def test_the_hosts_exception_ends_the_copy(kind):
    code = f"""
        def interrupt(number, frame):
            raise {kind}("the host's")
        signal.signal(signal.SIGUSR1, interrupt)
        try:
            ask(lambda: (os.kill(os.getppid(), signal.SIGUSR1), time.sleep(60)))
        except {kind} as error:
            show([str(error), has_children()])
    """
    assert shown(ASK, HAS_CHILDREN, code) == ["the host's", False]


def test_only_a_fork_of_the_programs_own_runs_its_hooks():
    code = """
        ran = []
        for moment in ("before", "after_in_parent", "after_in_child"):
            os.register_at_fork(**{moment: lambda moment=moment: ran.append(moment)})
        show([ask(lambda: ask(lambda: ran)), ran[:], ask(lambda: forked(lambda: ran))])
    """
    assert shown(ASK, code) == [[], [], ["before", "after_in_child"]]


def test_log_records_reach_the_hosts_handlers(caplog):
    def fail():
        try:
            raise KeyError("why")
        except KeyError:
            logging.getLogger("app").exception("no %s", "luck", extra={"what": fail, "code": 3})

    lazyaccel.ask(fail)
    (record,) = caplog.records
    assert (record.name, record.getMessage(), record.code) == ("app", "no luck", 3)
    assert "KeyError: 'why'" in caplog.text


def test_a_signal_to_the_whole_group_runs_the_handler_in_the_host_alone():
    code = """
        os.setpgid(0, 0)
        handled = []
        signal.signal(signal.SIGINT, lambda *_: handled.append(1))
        show([ask(lambda: (os.killpg(0, signal.SIGINT), time.sleep(0.2), handled)[2]), handled])
    """
    assert shown(ASK, code) == [[], [1]]


def test_the_copy_dies_with_its_parent():
    code = "import lazyaccel, os, time; lazyaccel.ask(lambda: (os.write(2, b'x'), time.sleep(60)))"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as host:
        assert host.stderr.read(1) == b"x"
        host.kill()
        assert host.communicate(timeout=30)[1] == b""  # The copy holds the pipe while it lives.


@pytest.mark.wheels
@pytest.mark.parametrize(
    "patch",
    [
        "from gevent import monkey, spawn; monkey.patch_all()",
        "import eventlet; from eventlet import spawn; eventlet.monkey_patch()",
    ],
    ids=["gevent", "eventlet"],
)
def test_other_greenlets_run_meanwhile_and_only_in_the_host(patch, tmp_path):
    code = f"""
        def tick():
            while True:
                open({str(tmp_path / "log")!r}, "a").write(f"{{os.getpid()}} ")
                time.sleep(0.01)
        spawn(tick)
        show([ask(lambda: time.sleep(0.5) or 7), os.getpid()])
    """
    result, pid = shown(patch, ASK, code)
    ticks = (tmp_path / "log").read_text().split()
    assert (result, set(ticks), len(ticks) > 1) == (7, {str(pid)}, True)
