"""`run`, and what it shares with `trace`: the program must not notice either."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import needs
from support.gpu_model import LIBRARIES
from support.running import HOME, cli, run
from support.watching import CU_INIT, SMALL_TORCH

both = pytest.mark.parametrize("command", ["run", "trace"])
PROGRAM = """
import atexit, multiprocessing, pickle, sys
def double(x):
    return 2 * x
if __name__ == "__main__":
    print(sys.argv, sys.path, globals().get('__file__'), __spec__ and __spec__.name, input())
    atexit.register(lambda: print(len(pickle.dumps(double))))
    if "spawn" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(double, (21,)))
    exec(sys.argv[1])
"""


def without_report(stderr):
    return [line for line in stderr.splitlines() if not line.startswith("lazyaccel: no runtime")]


@both
@pytest.mark.parametrize(
    "words",
    [
        ["app/__main__.py", "sys.exit(3)", "spawn", "--json", "-m", "--", "-h"],
        ["-m", "app", "sys.exit('words')", "--help"],
        ["app", "pass"],
        ["app/__main__.py", "raise ValueError('theirs')"],
        ["app/no_suffix", "raise KeyboardInterrupt"],
        ["-m", "app", "raise BrokenPipeError"],
        ["app", "import os; pickle.loads(pickle.dumps(os._exit))(4)"],
        ["-m", "missing"],
        ["-c", "import sys; print(sys.argv, sys.path); exit(5)", "-c", "a b"],
    ],
    ids=lambda words: " ".join(words)[:30],
)
def test_the_program_runs_unchanged(tmp_path, command, words):
    (tmp_path / "app").mkdir()
    for name in ("__main__.py", "no_suffix"):
        (tmp_path / "app" / name).write_text(PROGRAM)
    plain = run(*words, cwd=tmp_path, input="typed")
    done = cli(command, *words, cwd=tmp_path, input="typed")
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert without_report(done.stderr) == plain.stderr.splitlines()


@both
@needs.posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program(command, number):
    source = f"import signal as s; s.signal({int(number)}, lambda *_: exit(9)); print(flush=True)"
    words = [
        sys.executable,
        "-m",
        "lazyaccel",
        command,
        "-c",
        f"{source}\nimport time\nwhile 1: time.sleep(0.01)",
    ]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as program:
        program.stdout.readline()
        program.send_signal(number)
        assert program.wait(60) == 9


@both
def test_the_users_own_sitecustomize_still_runs(install, command):
    site = install({"sitecustomize.py": "print('theirs')"})
    done = cli(command, "-c", "import sitecustomize; print(sitecustomize.__file__)")
    assert done.stdout.splitlines()[-2:] == ["theirs", str(site / "sitecustomize.py")]
    assert without_report(done.stderr) == []


@both
@pytest.mark.parametrize("words", [["main.py"], ["-m", "main"]], ids=" ".join)
def test_the_users_random_and_signal_are_the_ones_imported(tmp_path, command, words):
    for name in ("random", "signal", "json"):
        (tmp_path / f"{name}.py").write_text(f"print('my {name}')")
    (tmp_path / "main.py").write_text("import random, signal, json")
    done = cli(command, *words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "my random\nmy signal\nmy json\n")
    assert without_report(done.stderr) == []


@both
@pytest.mark.parametrize(("words", "text"), [([], "needs a script"), (["no.py"], "'no.py'")])
def test_bad_usage(command, words, text):
    done = cli(command, *words)
    assert done.returncode == 2
    assert text in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(("command", "code"), [("run", 127), ("trace", 2)])
def test_a_command_that_is_missing(command, code):
    done = cli(command, "no-such-command")
    assert done.returncode == code
    assert done.stderr.startswith("lazyaccel: cannot run 'no-such-command'")


@both
@needs.linux
def test_it_works_in_a_folder_that_has_been_deleted(tmp_path, command):
    (gone := tmp_path / "gone").mkdir()
    under = ["sh", "-c", 'rmdir "$PWD" && exec "$@"', "sh"]
    done = cli(command, "env", sys.executable, "-", under=under, cwd=gone, input="print('ran')")
    assert (done.returncode, done.stdout, without_report(done.stderr)) == (0, "ran\n", [])


def test_run_loads_no_more_than_defer_does():
    source = "import sys; print(*sys.modules)"
    called = run("-c", f"import lazyaccel; lazyaccel.defer(); {source}").stdout.split()
    more = set(cli("run", "-c", source).stdout.split()) - set(called)
    assert more == {"lazyaccel._tools", "lazyaccel._tools.run", "lazyaccel._tools.run.startup"}


ASKS = "import lazyaccel, torch; print(torch.cuda.is_available(), lazyaccel.is_fork_safe())"


def test_a_command_and_its_python_children_are_deferred(install, working_cuda, tmp_path):
    install({**SMALL_TORCH, "asks.py": ASKS})
    (tmp_path / "sh").mkdir()  # A folder of the same name is no script.
    assert run("-m", "asks").stdout == "True False\n"
    done = cli("run", "sh", "-c", '"$0" -m asks; exit 6', sys.executable, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (6, "True True\n", "")


def test_the_fork_policy_applies_to_a_program_that_never_imports_lazyaccel(working_cuda):
    done = cli("run", "-c", f"{CU_INIT}import os; os.fork()", env={"LAZYACCEL_ON_FORK": "raise"})
    assert done.returncode == 1
    assert "UnsafeForkError" in done.stderr


def test_trace_can_run_under_the_cure(install, working_cuda):
    install(SMALL_TORCH)
    done = cli("trace", "--defer", "-c", ASKS)
    assert (done.stdout, without_report(done.stderr)) == ("True True\n", [])


@needs.linux
def test_a_python_that_has_no_lazyaccel(tmp_path):
    assert run("-m", "venv", "--without-pip", tmp_path / "other").returncode == 0
    source = "import sys; print('lazyaccel._defer' in sys.modules)"
    done = cli("run", tmp_path / "other/bin/python", "-c", source)
    assert (done.stdout, done.stderr) == ("True\n", "")


@needs.posix
def test_it_says_so_when_python_would_ignore_it(tmp_path):
    (script := tmp_path / "tool").write_text(f"#!{sys.executable} -sE\nprint('ran')")
    os.chmod(script, 0o755)
    done = cli("run", script)
    assert (done.stdout, "defer() will be off" in done.stderr) == ("ran\n", True)


@both
def test_a_programs_own_lazyaccel_is_the_one_that_it_imports(tmp_path, command):
    (tmp_path / "lazyaccel.py").write_text("__version__ = 'its own'")
    (tmp_path / "app.py").write_text("import lazyaccel; print(lazyaccel.__version__)")
    done = cli(command, tmp_path / "app.py")
    assert (done.stdout, without_report(done.stderr)) == ("its own\n", [])


def test_a_program_with_a_lazyaccel_of_its_own_is_cured_once(tmp_path, install, on_gpu):
    on_gpu("H100")
    install(SMALL_TORCH)
    shutil.copytree(HOME / "lazyaccel", tmp_path / "app/lazyaccel")
    (tmp_path / "app/main.py").write_text(
        "import os, torch\nfirst = torch.cuda.is_available()\nimport lazyaccel\nlazyaccel.defer()\n"
        "print(torch.cuda.is_available() == first, lazyaccel.is_fork_safe(), lazyaccel.__file__)"
    )
    done = cli("run", tmp_path / "app/main.py")
    assert (done.stdout, done.stderr) == (f"True True {tmp_path}/app/lazyaccel/__init__.py\n", "")


@pytest.mark.parametrize("version", ["2.7", "3.6"])
def test_an_old_python_runs_as_it_would(install, version):
    python = LIBRARIES / f"python-{version}/bin/python"
    if sys.platform != "linux" or not python.exists():
        pytest.skip(f"needs Python {version}, which .ci/run installs")
    done = cli("run", python, "-c", "print(1)")
    assert (done.stdout, done.stderr) == ("1\n", "")
    install({"sitecustomize.py": "print('theirs')"})
    done = cli("run", python, "-c", "print(1)")
    assert (done.stdout.split()[-2:], done.stderr) == (["theirs", "1"], "")
