import os
import signal
import subprocess
import sys

import pytest

from support import needs
from support.launching import EXEC, MASK, restored_environ, torchrun  # noqa: F401
from support.machine import H100, gpu_address
from support.running import cli

PRINT_MASK = f"import os; print(os.environ.get({MASK!r}))"


@pytest.fixture(autouse=True)
def _eight_gpus(machine):
    machine.nvidia(8)


def python(code, *options, **keywords):
    return cli("exec", *options, "--", sys.executable, "-c", code, **keywords)


@pytest.mark.parametrize(
    ("options", "env", "mask"),
    [
        ((), torchrun(3), "3"),
        (("--per-worker", 2), torchrun(3), "6,7"),
        (("--share",), torchrun(9), "1"),
        (("--backend", "cuda"), torchrun(3), "3"),
        ((), {}, "None"),
    ],
)
def test_the_command_is_pinned_in_silence(options, env, mask):
    done = python(PRINT_MASK, *options, env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{mask}\n", "")


def test_a_command_that_pins_again_stays_as_it_is():
    done = python(f"import lazyaccel; lazyaccel.pin(); {PRINT_MASK}", env=torchrun(3))
    assert (done.stdout, done.stderr) == ("3\n", "")


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ((), torchrun(8), "no device is left for rank 8"),
        ((), torchrun("x"), "LOCAL_RANK='x'"),
        (("--per-worker", 0), {}, "1 or more"),
        (("--backend", "cdua"), {}, "unknown backend"),
    ],
)
def test_the_command_does_not_run_unpinned(options, env, message):
    done = python("print('ran')", *options, env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("arguments", [(), ("--",)])
def test_a_command_is_needed(arguments):
    done = cli("exec", *arguments)
    assert done.returncode == 2
    assert "needs a command" in done.stderr


@pytest.mark.parametrize("separator", [("--",), ()])
def test_arguments_and_exit_code_pass_untouched(separator):
    arguments = ["--", "--share", "-h", "--json", "$HOME; *", "", "a b"]
    code = "import sys; print(sys.argv[1:]); sys.exit(42)"
    done = cli("exec", *separator, sys.executable, "-c", code, *arguments)
    assert (done.returncode, done.stdout) == (42, f"{arguments}\n")


@needs.posix
@pytest.mark.parametrize(
    ("command", "code"),
    [("no-such\x1b[2J", 127), ("", 127), ("./plain/x", 127), ("./plain", 126), ("./", 126)],
)
def test_exit_codes_are_a_shells(tmp_path, command, code):
    (tmp_path / "plain").touch()
    done = cli("exec", "--", command, cwd=tmp_path, env={"PATH": os.defpath})
    assert done.returncode == code
    assert done.stderr.startswith(f"lazyaccel: cannot run {command!r}: ")


@needs.posix
def test_a_script_with_no_interpreter_line_is_not_given_to_a_shell(tmp_path):
    (tmp_path / "script").write_text("echo ran\n")
    (tmp_path / "script").chmod(0o755)
    done = cli("exec", "--", tmp_path / "script")
    assert (done.returncode, done.stdout) == (126, "")


@needs.posix
def test_the_command_takes_over_the_process_and_its_descriptors():
    reader, writer = os.pipe()  # MPICH's ranks reach their launcher through one
    code = f"import os; os.write({writer}, b'%d' % os.getpid()); os.kill(os.getpid(), 15)"
    with subprocess.Popen([*EXEC, "--", sys.executable, "-c", code], pass_fds=[writer]) as process:
        os.close(writer)
        with open(reader) as pipe:
            assert int(pipe.read()) == process.pid
    assert process.returncode == -signal.SIGTERM


@needs.linux
@pytest.mark.parametrize("ignored", [(), ("SIGINT", "SIGHUP", "SIGCHLD")])
def test_signals_are_left_as_they_were(environ, ignored):
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        for name in ignored:
            signal.signal(getattr(signal, name), signal.SIG_IGN)

    def state(*prefix):
        text = subprocess.check_output([*prefix, "cat", "/proc/self/status"], preexec_fn=prepare)
        return [line for line in text.splitlines() if line.startswith((b"SigBlk", b"SigIgn"))]

    environ.update(torchrun(1))
    assert state(*EXEC, "--") == state() != []


@needs.linux
@pytest.mark.parametrize("locale", [{}, {b"LC_CTYPE": b"C"}], ids=str)
def test_the_environment_gains_only_the_pin(environ, locale):
    kept = (b"PATH", b"PYTHONPATH", b"LD_LIBRARY_PATH", b"LAZYACCEL_ROOT")
    given = {name: value for name, value in os.environb.items() if name in kept}
    given.update({b"LOCAL_RANK": b"1", b"odd name": b"\xff=\n", **locale})
    output = subprocess.check_output([*EXEC, "--", "cat", "/proc/self/environ"], env=given)
    found = dict(entry.split(b"=", 1) for entry in output.split(b"\0")[:-1])
    assert found.pop(b"LAZYACCEL_PINNED")
    assert found == {**given, MASK.encode(): b"1"}


def test_no_runtime_is_started(stand_in_cuda, stand_in_calls):
    assert python(PRINT_MASK, "--bind-cpus", env=torchrun(1)).stdout == "1\n"
    assert "cuInit" not in stand_in_calls()


def test_a_runtime_started_with_every_python_is_no_obstacle(stand_in_cuda, stand_in_calls, install):
    install({"sitecustomize.py": "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"})
    done = python(PRINT_MASK, env=torchrun(1))
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert stand_in_calls().count("cuInit") >= 2


# --bind-cpus. GPUs 0 to 3 are on node 0, and the rest on node 1.


@pytest.fixture
def cpus(machine):
    """Two of this machine's real CPUs, each on a simulated node among CPUs that are not allowed."""
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Linux and two CPUs")
    pair = sorted(os.sched_getaffinity(0))[:2]
    for node, cpu in enumerate(pair):
        machine.write(f"sys/devices/system/node/node{node}/cpulist", f"{cpu},9000-9999\n")
    return pair


def affinity(allowed, *options, rank):
    done = python(
        "import os; print(*sorted(os.sched_getaffinity(0)))",
        *options,
        env=torchrun(rank),
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    assert done.returncode == 0, done.stderr
    return [int(cpu) for cpu in done.stdout.split()], done.stderr


def test_cpus_are_bound_to_the_devices_node(cpus):
    assert affinity(cpus, "--bind-cpus", rank=3) == (cpus[:1], "")
    assert affinity(cpus, "--bind-cpus", rank=4) == (cpus[1:], "")
    assert affinity(cpus, "--bind-cpus", "--per-worker", 3, rank=1) == (cpus, "")
    assert affinity(cpus, rank=4) == (cpus, "")


def test_binding_goes_by_its_own_devices_not_its_peers(cpus):
    assert affinity(cpus, "--bind-cpus", "--keep-peers", rank=4) == (cpus[1:], "")


def test_binding_never_leaves_the_allowed_cpus(cpus):
    bound, complaint = affinity(cpus[:1], "--bind-cpus", rank=4)
    assert bound == cpus[:1]
    assert "none of the CPUs allowed to this process is near the device" in complaint


def test_an_unknown_node_is_reported_only_where_there_are_several(machine, cpus):
    machine.write(f"sys/bus/pci/devices/{gpu_address(0)}/numa_node", "-1\n")
    assert "near the device are not known" in affinity(cpus, "--bind-cpus", rank=0)[1]
    nodes = machine.root / "sys/devices/system/node"
    (nodes / "node1").rename(nodes / "power")
    assert affinity(cpus, "--bind-cpus", rank=0) == (cpus, "")


def test_mixed_models_are_bound_in_the_drivers_order(machine, environ, cpus, stand_in_cuda):
    machine.edit_gpu(7, H100, "NVIDIA B200")
    environ["STAND_IN_CUDA_DEVICES"] = " ".join(map(gpu_address, [7, *range(7)]))
    assert affinity(cpus, "--bind-cpus", rank=0) == (cpus[1:], "")
