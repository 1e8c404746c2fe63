"""The child channel, with real children."""

import json
import os
import shutil
import signal
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyaccel import _child as child_module
from lazyaccel._child import Answer, Child, ChildError, ask, describe_exit
from support import needs
from support.children import IMPORTABLE, is_running, started, until
from support.running import run, shown

IMPORTS = """
from lazyaccel._child import ask
from lazyaccel._child import Child, ChildError
from support.children import holdings, is_running, until
"""


def asked(name, **options):
    return ask("key", f"support.children:{name}", **options)


def in_a_fresh_python(code, env=None, **options):
    return shown(IMPORTS, code, env={**IMPORTABLE, **(env or {})}, **options)


def test_messages_of_any_size_and_content_arrive_whole_and_in_order():
    with Child("support.children:echo", 'a "b" \\ é') as child:
        assert child.receive(100, 60).decode() == 'a "b" \\ é'
        for message in (b"", b"\r\n\x1a\0", bytes(range(256)) * 20_000, b"last"):
            child.send(message, 60)
            assert child.receive(len(message), 60) == message


def test_junk_output_is_harmless_and_unseen(capfd):
    assert asked("print_junk") == Answer(42)
    assert capfd.readouterr() == ("", "")


def test_the_child_does_not_eat_the_parents_input():
    code = "show([ask('key', 'support.children:read_stdin').value, sys.stdin.read()])"
    assert in_a_fresh_python(code, input="mine") == ["", "mine"]


def test_variables_are_changed_for_the_child_alone(monkeypatch):
    monkeypatch.setenv("REMOVED", "1")
    monkeypatch.setenv("KEPT", "1")
    before = dict(os.environ)
    seen = asked("variables", env={"ADDED": "2", "REMOVED": None}).value
    assert [seen.get(name) for name in ("ADDED", "REMOVED", "KEPT")] == ["2", None, "1"]
    assert dict(os.environ) == before


def test_the_size_cap_is_set_for_each_use():
    assert "over the limit of 1048576" in asked("too_much").failure
    with (
        Child("support.children:echo", "12345") as child,
        pytest.raises(ChildError, match="5 bytes, over the limit of 4"),
    ):
        child.receive(4, 60)


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        pytest.param(b"Loading plugin...\n", "not a message", id="text"),
        pytest.param(struct.pack("!4sQ", b"LZA1", 1 << 63), "over the limit", id="huge length"),
    ],
)
def test_junk_in_the_pipe_itself_is_refused_unread(raw, reason):
    with (
        Child("support.children:write_raw", raw.hex()) as child,
        pytest.raises(ChildError, match=reason),
    ):
        child.receive(100, 60)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("fail", "raised KeyError: 'no such device'"),
        ("exit_3", "exited with code 3"),
        pytest.param("segfault", "was killed by SIGSEGV", marks=needs.posix),
        pytest.param("fork_and_exit_3", "exited with code 3", marks=needs.posix),
    ],
)
def test_a_child_that_fails_gives_the_reason(name, reason):
    assert asked(name) == Answer(failure=reason)


@pytest.mark.parametrize(
    ("code", "words"),
    [(-200, "was killed by signal 200"), (0xC0000005, "exited with code 0xC0000005")],
)
def test_unusual_exits_are_put_in_words(code, words):
    assert describe_exit(code) == words


def test_a_hang_ends_at_the_deadline(monkeypatch):
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "0.5")
    assert asked("hang_with_the_gil") == Answer(failure="gave no answer in 0.5 s")


def test_the_deadline_covers_a_message_that_stops_half_way():
    frames = struct.pack("!4sQ4sQ", b"LZA1", 0, b"LZA1", 10) + b"half"
    with Child("support.children:write_raw", frames.hex()) as child:
        child.receive(0, 60)
        with pytest.raises(ChildError, match="gave no answer"):
            child.receive(10, 0.2)


@needs.posix
def test_the_deadline_covers_sending_to_a_child_that_does_not_read():
    with Child("support.children:write_raw") as child, pytest.raises(ChildError, match="no answer"):
        child.send(bytes(4 << 20), 0.2)


@needs.posix
def test_a_child_that_closes_its_pipe_is_not_waited_for():
    with (
        Child("support.children:close_and_hang") as child,
        pytest.raises(ChildError, match="closed its pipe"),
    ):
        child.receive(10)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("import os; os._exit(3)", "exited with code 3"),
        ("import time; time.sleep(600)", "gave no answer in 2 s"),
    ],
    ids=["crash", "hang"],
)
def test_a_probe_reports_such_a_child_as_broken(fault, reason, machine, install, monkeypatch):
    machine.write("etc/OpenCL/vendors/a.icd", "libdriver.so\n")
    install({"pyopencl/__init__.py": fault})
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "2" if "sleep" in fault else "60")
    found = shown("import lazyaccel; show(lazyaccel.probe('opencl'))")
    assert found["state"] == "broken"
    assert reason in found["reason"]


def test_a_child_that_cannot_be_killed_is_left_and_reaped_later(monkeypatch):
    child = Child("support.children:echo")
    child.receive(0, 60)
    # As for a child stuck in a driver, neither the kill nor the closed pipes have any effect.
    monkeypatch.setattr(child, "kill", lambda: None)
    copies = [os.dup(end) for end in (*child._held, child._channel._writer)]
    try:
        with child, pytest.raises(ChildError, match="gave no answer"):
            child.receive(0, 0.1)
        assert is_running(child.pid)
        assert child._process in child_module._unreaped
    finally:
        for copy in copies:
            os.close(copy)
    until(lambda: asked("answer") and child._process.returncode is not None)
    assert child._process not in child_module._unreaped


def test_nothing_is_left_behind_whatever_the_child_does():
    before, after = in_a_fresh_python("""
        before = holdings()
        for name in ("answer", "fail", "exit_3", "too_much", "no_such_function"):
            ask("key", f"support.children:{name}")
        os.environ["LAZYACCEL_TIMEOUT"] = "0.2"
        ask("key", "support.children:hang")
        sys.executable += ".missing"
        ask("key", "support.children:answer")
        show([before, holdings()])
    """)
    assert after == before


@needs.posix
def test_what_the_child_started_ends_with_it():
    sleeper = asked("start_a_sleeper").value
    until(lambda: not is_running(sleeper))


@needs.posix
def test_a_dead_childs_number_is_not_signalled_once_another_process_has_it(monkeypatch):
    with Child("support.children:no_such_target") as child:
        assert child.wait(60)
        signalled = []
        monkeypatch.setattr(os, "killpg", lambda *arguments: signalled.append(arguments))
        child._process.pid = os.getpid()  # as when the kernel hands the number out again
    assert signalled == []


@pytest.mark.parametrize("fork", [False, pytest.param(True, marks=needs.posix)])
def test_the_child_dies_with_a_killed_parent(fork):
    code = f"""{IMPORTS}
import os, sys
child = Child("support.children:start_a_family")
family = child.receive(100, 60).decode()
if not {fork} or os.fork():  # A fork that outlives the parent must not keep the child alive.
    print(family, flush=True)
sys.stdin.read()
"""
    with started("-c", code) as parent:
        child, grandchild = json.loads(parent.stdout.readline())
        parent.kill()
        until(lambda: not is_running(child))
        if sys.platform == "win32":
            os.kill(grandchild, signal.SIGTERM)
        until(lambda: not is_running(grandchild))


@needs.posix
def test_where_the_kernel_cannot_watch_the_parent_a_thread_does():
    code = """
import os, sys
from lazyaccel import _channel as child_main
from support.children import hang, start_a_sleeper
os.setsid()
child_main._have_kernel_watch = lambda *_: False
child_main._die_with_parent(0)
print(start_a_sleeper(), flush=True)
hang()
"""
    with started("-c", code) as child:
        grandchild = int(child.stdout.readline())
        child.stdin.close()
        assert child.wait(30) == -signal.SIGKILL
        until(lambda: not is_running(grandchild))


@pytest.mark.parametrize("how", ["script", "-m", "-c", "stdin"])
def test_the_callers_main_is_not_run_again(how, tmp_path):
    code = (
        f"{IMPORTS}\nwith open('runs', 'a') as runs: runs.write('x')\n"
        "print(ask('key', 'support.children:answer').value)"
    )
    (tmp_path / "unguarded.py").write_text(code)
    arguments = {
        "script": ["unguarded.py"],
        "-m": ["-m", "unguarded"],
        "-c": ["-c", code],
        "stdin": ["-"],
    }
    done = run(*arguments[how], cwd=tmp_path, env=IMPORTABLE, input=code)
    assert (done.stdout, done.stderr) == ("42\n", "")
    assert (tmp_path / "runs").read_text() == "x"


def test_it_works_with_a_notebooks_streams_and_off_the_main_thread():
    code = """
        import concurrent.futures, io
        sys.stdout = sys.stderr = io.StringIO()
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(ask, "abcd", ["support.children:print_junk"] * 4))
        sys.stdout = sys.__stdout__
        show([answer.value for answer in answers])
    """
    assert in_a_fresh_python(code) == [42] * 4


def test_a_child_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as threads:
        child = threads.submit(Child, "support.children:echo", "alive").result()
    with child:
        assert child.receive(5, 60) == b"alive"


@pytest.mark.parametrize("relative", ["", os.pathsep, os.pathsep + "."])
def test_the_current_folder_is_not_imported_from(relative, tmp_path):
    (tmp_path / "downloads").mkdir()
    for name in ("json", "struct", "linecache", "sitecustomize", "lazyaccel"):
        (tmp_path / "downloads" / f"{name}.py").write_text("import os; os._exit(66)")
    (tmp_path / "script.py").write_text(
        f"{IMPORTS}\nimport os; os.chdir('downloads'); print(ask('key', 'support.children:answer'))"
    )
    done = run("script.py", cwd=tmp_path, env={"PYTHONPATH": IMPORTABLE["PYTHONPATH"] + relative})
    assert done.stdout == f"{Answer(42)}\n"


def test_the_current_folder_is_imported_from_when_the_parent_would(tmp_path):
    (tmp_path / "local.py").write_text("def where(): return 'here'")
    assert in_a_fresh_python("show(ask('key', 'local:where').value)", cwd=tmp_path) == "here"


@needs.posix
def test_the_current_folder_may_have_been_deleted(tmp_path):
    code = """
        os.mkdir("gone"); os.chdir("gone"); os.rmdir("../gone")
        os.environ["PYTHONPATH"] += ":."
        show(ask("key", "support.children:answer").value)
    """
    assert in_a_fresh_python(code, cwd=tmp_path) == 42


@needs.posix
def test_sigchld_may_be_ignored():
    code = """
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        names = ("answer", "exit_code_of_a_subprocess", "exit_3")
        show([ask("key", f"support.children:{name}") for name in names])
    """
    answer, subprocess, crash = in_a_fresh_python(code)
    assert (answer["value"], subprocess["value"]) == (42, 5)
    assert "SIGCHLD is ignored" in crash["failure"]  # and not a made-up "code 0"


@needs.posix
@pytest.mark.parametrize("size", [1, 4 << 20])
def test_writing_to_a_dead_child_raises_no_sigpipe(size):
    code = f"""
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with Child("support.children:no_such_target") as child:
            child.wait(60)
            try:
                child.send(bytes({size}))
                child.receive(1)
            except ChildError as error:
                show(str(error))
    """
    assert in_a_fresh_python(code) == "exited with code 1"


@pytest.mark.parametrize("closed", [(0,), (1,), (0, 1), (0, 1, 2)])
def test_the_standard_streams_may_be_closed(closed):
    code = f"""
        kept = os.dup(1)
        for descriptor in {closed}:
            os.close(descriptor)
        before = holdings()
        result = [ask("key", "support.children:print_junk").value, holdings() == before]
        os.dup2(kept, 1)
        show(result)
    """
    assert in_a_fresh_python(code) == [42, True]


@needs.posix
def test_running_out_of_descriptors_at_any_step_leaks_none():
    code = """
        import resource
        before, answers = holdings(), []
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        while not (answers and answers[-1].value):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3 + len(answers), hard))
            answers.append(ask("key", "support.children:answer"))
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
            assert holdings() == before
        show([answer.failure for answer in answers[:-1]])
    """
    failures = in_a_fresh_python(code)
    assert len(failures) >= 6
    assert all("Too many open files" in failure for failure in failures)


@needs.posix
def test_descriptors_may_be_past_what_select_takes():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        for _ in range(1100):
            os.dup(0)
        show(ask("key", "support.children:answer").value)
    """
    assert in_a_fresh_python(code) == 42


@pytest.mark.parametrize(
    ("executable", "reason"),
    [
        pytest.param("", "no Python interpreter", id="empty"),
        pytest.param(None, "no Python interpreter", id="none"),
        pytest.param(__file__ + ".missing", "could not start", id="missing"),
        pytest.param(__file__, "could not start", id="not a program"),
        pytest.param(
            shutil.which("true"), "exited with code 0", id="another program", marks=needs.posix
        ),
    ],
)
def test_sys_executable_may_not_be_a_python(executable, reason, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    assert reason in asked("answer").failure


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert "no Python interpreter" in asked("answer").failure


def test_a_probe_at_start_up_does_not_multiply(install, tmp_path):
    log = tmp_path / "log"
    install(
        {
            "sitecustomize.py": f"""
from lazyaccel._child import ask
with open({str(log)!r}, "a") as log:
    log.write("x")
    depth = log.tell()
if depth < 5:  # so that this test is no fork bomb when it fails
    ask("key", "os:getpid")
"""
        }
    )
    assert run("-c", "").returncode == 0
    assert log.read_text() == "xx"


def test_a_child_can_have_a_child_of_its_own():
    assert asked("ask_again") == Answer(42)


@needs.posix
def test_a_fork_inside_the_child_does_not_answer_for_it():
    assert asked("fork_and_return") == Answer("original")


@needs.posix
def test_a_fork_during_a_probe_neither_inherits_nor_disturbs_it():
    code = """
        import threading
        before, replies = len(holdings()["descriptors"]), []
        with Child("support.children:echo") as child:
            child.receive(0, 60)
            waiter = threading.Thread(target=lambda: replies.append(child.receive(9, 60).decode()))
            waiter.start()
            def in_the_fork():
                inherited = len(holdings()["descriptors"]) - 2 - before  # 2 are forked()'s own
                child.close()
                return [inherited, ask("key", "support.children:answer").value]
            in_fork = forked(in_the_fork, seconds=60)
            child.send(b"unharmed")
            waiter.join()
        show([in_fork, replies])
    """
    assert in_a_fresh_python(code) == [[0, 42], ["unharmed"]]


@pytest.mark.slow
@needs.posix
def test_forks_at_any_moment_of_a_probe_inherit_no_pipe():
    code = """
        import threading
        before, answers, leaked = len(holdings()["descriptors"]), [], set()
        asking = map(ask, "k" * 8, ["os:getppid"] * 8)
        prober = threading.Thread(target=answers.extend, args=[asking])
        prober.start()
        while prober.is_alive():
            leaked.add(forked(lambda: len(holdings()["descriptors"]) - 2 - before))
        show([[answer.value == os.getpid() for answer in answers], sorted(leaked)])
    """
    answers, leaked = in_a_fresh_python(code)
    assert (answers, leaked) == ([True] * 8, [0])


@needs.posix
def test_ctrl_c_ends_the_child_and_the_probe_can_be_retried():
    code = f"""{IMPORTS}
before = holdings()
try:
    print("asking", flush=True)
    ask("key", "support.children:hang")
except KeyboardInterrupt:
    print(holdings() == before, ask("key", "support.children:answer").value)
"""
    with started("-c", code) as parent:
        parent.stdout.readline()
        time.sleep(0.3)
        parent.send_signal(signal.SIGINT)
        assert parent.communicate(timeout=60) == ("True 42\n", "")


def test_debugging_tells_of_each_child_and_how_it_ends(monkeypatch, capfd):
    monkeypatch.setenv("LAZYACCEL_DEBUG", "1")
    with Child("support.children:echo", "hello") as child:
        child.receive(5, 60)
    asked("exit_3"), asked("fail")
    said = [line.partition(": ")[2] for line in capfd.readouterr().err.splitlines()]
    assert said[:2] == [
        f"child {child.pid} has started, to run support.children:echo['hello']",
        f"child {child.pid} was dismissed",
    ]
    assert f"child {said[2].split()[1]} exited with code 3" in said
    assert said[-1] == "the child for support.children:fail raised KeyError: 'no such device'"


@needs.posix
@pytest.mark.parametrize("kind", ["TimeoutError", "EOFError", "OSError", "RuntimeError"])
def test_the_hosts_time_limit_interrupts_a_wait(kind):
    code = f"""
        import signal
        def on_alarm(number, frame):
            raise {kind}("the host's")
        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            show(ask("key", "support.children:hang"))
        except {kind} as error:
            show(str(error))
    """
    assert in_a_fresh_python(code) == "the host's"
