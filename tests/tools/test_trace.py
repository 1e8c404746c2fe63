import json
import os
import re
import signal
import subprocess
import sys

import pytest

from support import acme, native, needs
from support.running import cli, run
from support.watching import CU_INIT, SMALL_TORCH, script

__all__ = ["script"]  # a fixture

ALL_CLEAR = "lazyaccel: no runtime was started in"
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


def test_it_reports_the_start_and_only_what_came_too_late(script, real_libcuda):
    done = cli("trace", "--json", script.write(LATE), env={"PYTHONWARNINGS": "ignore"})
    events = [json.loads(line) for line in done.stderr.splitlines()]
    assert [(e["event"], e["backend"], "{path}:{line}".format(**e["at"])) for e in events] == [
        ("start", "cuda", script.at("start")),
        ("mask", "cuda", script.at("mask")),
        ("mask", "cuda", script.at("unset")),
        ("fork", "cuda", script.at("fork")),
    ]
    assert (done.returncode, done.stdout) == (7, "")


def test_in_words(script, working_cuda):
    report = cli("trace", script.write(LATE)).stderr
    assert f"cuda was started at {script.at('start')}\n    driver.cuInit(0)" in report
    assert f"CUDA_VISIBLE_DEVICES changed at {script.at('mask')} after cuda" in report
    assert f"forked at {script.at('fork')} after cuda" in report


def test_an_extension_may_hold_the_gil_while_its_thread_starts_cuda(working_cuda, tmp_path):
    path = native.library(tmp_path / "threaded.so", native.ON_A_THREAD)
    done = cli("trace", "-c", f"import ctypes; ctypes.PyDLL('{path}').start_and_wait()")
    assert done.stderr == "lazyaccel: cuda was started (the line is not known)\n"
    assert done.returncode == 0


def test_a_threads_start_is_reported_although_the_main_thread_never_wakes(script, working_cuda):
    path = script.write("""
        import threading
        def work():
            ctypes.PyDLL("libcuda.so.1").cuInit(0)  # start
            os.kill(os.getpid(), 9)
        threading.Timer(0.1, work).start()
        threading.Event().wait()
    """)
    assert f"lazyaccel: cuda was started at {script.at('start')}\n" in cli("trace", path).stderr


def test_the_report_survives_a_killed_program(script, pocl):
    path = script.write("""
        import pyopencl
        pyopencl.create_some_context(interactive=False)  # start
        os.kill(os.getpid(), 9)
    """)
    done = cli("trace", path)
    assert done.returncode == -9
    assert done.stderr.startswith(f"lazyaccel: opencl was started at {script.at('start')}\n")


def test_a_start_that_left_only_signs_is_reported_at_the_end(script, install, tmp_path):
    install(acme.FILES)
    path = script.write("import acme_framework\nacme_framework.start()")
    done = cli("trace", path, cwd=tmp_path)  # Not the checkout, but the copy that a plugin imports.
    assert done.stderr == "lazyaccel: acme was started (the line is not known)\n"


DESCENDANTS = {
    "spawn": "in_pool('spawn', work)",
    "forkserver": "in_pool('forkserver', work)",
    "fork": "in_pool('fork', work)",
    "Pool": "lazyaccel.Pool(1).submit(work).result()",
    "silenced": "subprocess.run([sys.executable, __file__, 'work'], capture_output=True)",
    "through a shell": "os.system(f'{sys.executable} {__file__} work 2>&-')",
    "orphan": "subprocess.Popen([sys.executable, __file__, 'work'])",
}


@pytest.mark.slow
@pytest.mark.parametrize("how", DESCENDANTS)
def test_it_follows_a_descendant_and_names_it(script, working_cuda, tmp_path, how):
    path = script.write(f"""
        import pathlib, subprocess
        def work():
            pathlib.Path("pid").write_text(str(os.getpid()))
            ctypes.CDLL("libcuda.so.1").cuInit(0)  # start
        if __name__ == "__main__":
            work() if sys.argv[1:] else {DESCENDANTS[how]}
    """)
    report = cli("trace", path, cwd=tmp_path).stderr
    assert ALL_CLEAR not in report
    if how != "orphan" or "left processes running" not in report:  # on a slow machine
        pid = (tmp_path / "pid").read_text()
        assert f"in process {pid}, cuda was started at {script.at('start')}\n" in report


@pytest.mark.slow
@needs.posix
def test_a_descendant_whose_start_leaves_only_signs(script, install):
    install(acme.FILES)
    start = (
        "import acme_framework\nif not os.fork():\n    acme_framework.start()\n    {}\nos.wait()"
    )
    report = cli("trace", script.write(start.format("os._exit(0)"))).stderr
    assert re.fullmatch(r"lazyaccel: in process \d+, acme was started .*\n", report)
    report = cli("trace", script.write(start.format("os.kill(os.getpid(), 9)"))).stderr
    assert re.fullmatch(r"lazyaccel: process \d+ ended before it could be checked\n", report)


@pytest.mark.parametrize(
    "arguments",
    [
        "[sys.executable, '-I', '-c', 'pass']",
        "[sys.executable, '-W', 'ignore', '-uSc', 'pass']",
        "[sys.executable, '-c', 'pass'], env={**os.environ, 'PYTHONPATH': ''}",
    ],
)
def test_a_python_that_cannot_be_followed_is_no_all_clear(arguments):
    done = cli("trace", "-c", f"import os, subprocess, sys; subprocess.run({arguments})")
    assert done.stderr.startswith("lazyaccel: not traced, since")
    assert ALL_CLEAR not in done.stderr


@pytest.mark.full
@needs.linux
@pytest.mark.parametrize(
    "start",
    [
        "os.system(f'PYTHONPATH=. {sys.executable} {__file__} work')",
        "os.system(f'env -i {sys.executable} -c \"import time; time.sleep(1)\"')",
        "os.execlp('env', 'env', 'PYTHONPATH=.', sys.executable, __file__, 'work')",
        "os.environ['PYTHONPATH'] = '.'; in_pool('spawn', work)",
    ],
    ids=["shell", "env", "exec", "spawn"],
)
def test_nor_is_one_that_python_did_not_see_being_started(script, start):
    path = script.write(f"""
        import time
        def work():
            time.sleep(1)
        if __name__ == "__main__" and sys.argv[1:]:
            work()
        elif __name__ == "__main__":
            {start}
    """)
    report = cli("trace", path).stderr
    assert report.startswith("lazyaccel: not traced, since")
    assert ALL_CLEAR not in report


@needs.linux
def test_a_python_beside_the_program_or_behind_a_shell_is_no_doubt():
    beside = [sys.executable, "-I", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(beside, stdin=subprocess.PIPE):
        done = cli("trace", "sh", "-c", 'sleep 0.1; "$0" -c pass; true', sys.executable)
    assert done.stderr == f"{ALL_CLEAR} this process\n"


@pytest.mark.slow
@needs.linux
def test_no_all_clear_without_python_or_with_a_process_left_running():
    assert cli("trace", "true").stderr == "lazyaccel: no Python process was traced\n"
    source = "import subprocess as s; print(s.Popen(['sleep', '60'], stdout=-3, stderr=-3).pid)"
    done = cli("trace", "-c", source)
    os.kill(int(done.stdout), signal.SIGKILL)
    assert "left processes running" in done.stderr
    assert ALL_CLEAR not in done.stderr


@pytest.mark.slow
def test_a_trace_inside_another_hides_nothing_from_it(working_cuda):
    report = cli("trace", "-m", "lazyaccel", "trace", "-c", CU_INIT).stderr
    assert (report.count("cuda was started"), ALL_CLEAR in report) == (2, False)


def test_what_our_own_probe_starts_is_not_the_programs(pocl):
    done = cli("trace", "-c", "import lazyaccel; print(lazyaccel.device_count('opencl'))")
    assert done.stdout == "1\n"
    assert done.stderr == f"{ALL_CLEAR} this process\n"


def test_the_report_survives_a_closed_stderr(working_cuda):
    done = cli("trace", "-c", f"import os; os.closerange(0, 256)\n{CU_INIT}")
    assert done.stderr.startswith("lazyaccel: cuda was started at <string>:3\n")


@pytest.mark.full
@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["captured", "xdist"])
def test_pytest(working_cuda, tmp_path, options):
    if options:
        needs.module("xdist")
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    (tmp_path / "test_it.py").write_text(f"def test_it():\n    {CU_INIT.replace(chr(10), '; ')}")
    # An editable install does not list its files, so pytest would not think to rewrite it.
    (tmp_path / "conftest.py").write_text(
        "import pytest\ndef pytest_configure():\n    pytest.register_assert_rewrite('lazyaccel')"
    )
    done = cli("trace", "-m", "pytest", *options, cwd=tmp_path)
    assert (done.returncode, "warning" in done.stdout) == (0, False), done.stdout + done.stderr
    process = r"in process \d+, " if options else ""
    assert re.match(rf"lazyaccel: {process}cuda was started at .*test_it.py:2\n", done.stderr)


@pytest.mark.full
def test_dask(working_cuda, script):
    needs.module("distributed")
    path = script.write("""
        from distributed import Client
        def work():
            return ctypes.CDLL("libcuda.so.1").cuInit(0)  # start
        if __name__ == "__main__":
            with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
                client.submit(work).result()
    """)
    report = cli("trace", path).stderr
    assert re.search(rf"in process \d+, cuda was started at {script.at('start')}\n", report)


@pytest.mark.full
@pytest.mark.wheels
def test_gunicorn_from_the_path(working_cuda, tmp_path):
    (command := tmp_path / "bin/gunicorn").parent.mkdir()
    command.write_text(f"#!{sys.executable}\nfrom gunicorn.app.wsgiapp import run\nrun()\n")
    command.chmod(0o755)
    (tmp_path / "app.py").write_text(f"{CU_INIT}application = print\n")
    (tmp_path / "gunicorn.conf.py").write_text(
        "import os\ndef post_worker_init(worker):\n    os.kill(worker.ppid, 15)\n"
    )
    env = {"PATH": f"{command.parent}:{os.environ['PATH']}", "HOME": tmp_path}
    done = cli("trace", "gunicorn", "--preload", "-b", "unix:socket", "app", cwd=tmp_path, env=env)
    assert done.returncode == 0
    assert f"lazyaccel: cuda was started at {tmp_path}/app.py:2\n" in done.stderr
    assert re.search(r"lazyaccel: forked at \S+/gunicorn/arbiter.py:\d+ after cuda", done.stderr)


@needs.linux
def test_the_program_dies_with_a_killed_trace():
    source = "import time; print(flush=True); time.sleep(600)"
    command = [sys.executable, "-m", "lazyaccel", "trace", "-c", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as traced:
        traced.stdout.readline()
        traced.kill()
        assert traced.communicate(timeout=60)[0] == b""


@needs.linux
def test_ctrl_c_arrives_once():
    source = """if True:
        import os, pty, sys
        program = (
            "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [2]); print('ready', flush=True); "
            "s.sigwaitinfo([2]); exit(4 if s.sigtimedwait([2], 0.5) else 3)"
        )
        pid, terminal = pty.fork()
        if not pid:
            os.execv(sys.executable, [sys.executable, "-m", "lazyaccel", "trace", "-c", program])
        os.read(terminal, 100)
        os.write(terminal, b"\\x03")
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    assert run("-c", source).stdout == "3\n"


@pytest.mark.parametrize(
    ("line", "first", "words"),
    [
        ("torch.cuda.is_available()", "lazyaccel.defer() answers that question", "`lazyaccel run`"),
        ("torch.cuda.init()", "lazyaccel.defer() is not known to cure", '"spawn"'),
    ],
)
def test_for_an_installed_package_it_says_first_whether_defer_helps(
    working_cuda, install, line, first, words
):
    site = install({**SMALL_TORCH, "site-packages/eager.py": f"import torch\n{line}"})
    source = f"import sys; sys.path.append({str(site / 'site-packages')!r}); import eager"
    advice = json.loads(cli("trace", "--json", "-c", source).stderr)["advice"]
    assert advice.startswith(first)
    assert words in advice
