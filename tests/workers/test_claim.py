"""lazyaccel.claim() and `lazyaccel exec --claim`, between real processes."""

import collections
import contextlib
import os
import sys

import pytest

import lazyaccel
from lazyaccel.testing import simulate
from support import needs
from support.children import holdings, started, until
from support.launching import MASK, restored_environ  # noqa: F401
from support.machine import gpu_uuid
from support.running import cli, run, shown, unshared
from support.vendors import A770, intel

CLAIM = "import lazyaccel, sys; print(*(d.physical_index for d in lazyaccel.claim({})), flush=True)"


@pytest.fixture(autouse=True)
def claim_file(tmp_path, environ):
    environ["LAZYACCEL_CLAIM_FILE"] = str(tmp_path / "claims")


@pytest.fixture
def holder():
    """Starts a process that claims and stays. It has the numbers of its GPUs as `gpus`."""
    with contextlib.ExitStack() as stack:

        def start(arguments="", then=""):
            code = f"{CLAIM.format(arguments)}\n{then}\nsys.stdin.read()"
            process = stack.enter_context(started("-c", code))
            process.gpus = list(map(int, process.stdout.readline().split()))
            return process

        yield start


def end(process):
    process.kill()
    process.wait()


def claimed(arguments=""):
    done = run("-c", CLAIM.format(arguments))
    return done.stdout.split() or done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_each_process_gets_its_own_and_a_replacement_gets_the_one_that_fell_free(machine, holder):
    machine.nvidia(4)
    holders = [holder(), holder("2"), holder()]
    assert [each.gpus for each in holders] == [[0], [1, 2], [3]]
    assert "NoAcceleratorError: cannot claim 1 cuda device: device 0 is claimed," in claimed()
    end(holders[1])
    assert "device 0 is claimed, device 3 is claimed." in claimed("3")
    assert holder().gpus == [1]


def test_a_device_is_the_same_under_any_mask(machine, holder, environ):
    machine.nvidia(3)
    environ[MASK] = gpu_uuid(2)
    assert holder().gpus == [2]
    environ[MASK] = "2,1,0"
    assert claimed() == ["1"]


def test_it_pins_and_a_second_call_returns_the_same(machine, holder, environ):
    machine.nvidia(4)
    holder()
    code = """
        import lazyaccel
        before, first = lazyaccel.devices(), lazyaccel.claim(2)
        lazyaccel.pin()
        now = [(device.index, device.uuid) for device in lazyaccel.devices()]
        found = [first == before[1:3] == lazyaccel.claim(2) == lazyaccel.claim(), now]
        try:
            lazyaccel.claim(3)
        except lazyaccel.NoAcceleratorError as error:
            show([*found, "an earlier claim" in str(error)])
    """
    environ["LOCAL_RANK"] = "3"
    assert shown(code) == [True, [[0, gpu_uuid(1)], [1, gpu_uuid(2)]], True]


def test_threads_that_claim_together_get_the_same(machine):
    machine.nvidia(4)
    code = """
        import lazyaccel, concurrent.futures
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            show([each.index for (each,) in threads.map(lazyaccel.claim, [1] * 8)])
    """
    assert shown(code) == [0] * 8


@pytest.mark.slow
def test_sharing_takes_the_least_claimed(machine, holder):
    machine.nvidia(2)
    holders = [holder("share=True") for _ in range(5)]
    assert [each.gpus for each in holders] == [[0], [1], [0], [1], [0]]
    end(holders[0]), end(holders[3])  # That leaves GPU 0 two holders, after a gap.
    assert claimed("share=True") == ["1"]


@pytest.mark.slow
@needs.posix
def test_64_processes_at_once_get_an_even_share(machine):
    machine.nvidia(8)
    code = """
        import lazyaccel, multiprocessing
        context = multiprocessing.get_context("fork")
        barrier, results = context.Barrier(64), context.SimpleQueue()
        def work():
            barrier.wait(100), results.put(lazyaccel.claim(share=True)[0].index), barrier.wait(100)
        lazyaccel.devices(), lazyaccel.claim
        for _ in range(64):
            context.Process(target=work).start()
        show([results.get() for _ in range(64)])
    """
    assert collections.Counter(shown(code)) == dict.fromkeys(range(8), 8)


@pytest.mark.slow
def test_a_timeout_waits(machine, holder):
    machine.nvidia(1)
    first = holder()
    assert "cannot claim 1 cuda device in 0.2 s" in claimed("timeout=0.2")
    sleep = "lambda _, sleep=time.sleep: (print('waiting', flush=True), sleep(0.1))"
    code = f"import time, lazyaccel; lazyaccel.devices(); time.sleep = {sleep}\n"
    with started("-c", code + CLAIM.format("timeout=100")) as second:
        assert second.stdout.readline() == "waiting\n"
        end(first)
        assert second.stdout.read().split()[-1] == "0"


@needs.posix
@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize(
    "start",
    [
        "os.fork() or (exec(child), os._exit(0))",
        "subprocess.Popen([sys.executable, '-c', child], close_fds=False)",
    ],
    ids=["fork", "exec"],
)
def test_a_child_keeps_the_device_and_holds_it_only_if_it_asks(machine, holder, start, asks):
    machine.nvidia(2)
    holder()
    child = CLAIM.format("") if asks else CLAIM.replace("claim({})", "devices()")
    parent = holder(
        then=f"import os, subprocess; child = {child + '; sys.stdin.read()'!r}; {start}"
    )
    assert parent.stdout.readline() == "1\n"
    end(parent)  # The child lives until its input closes.
    assert "device 1 is claimed" in claimed() if asks else claimed() == ["1"]


ORPHAN = "pid = os.getpid(); os.fork() and os._exit(0)\nwhile os.getppid() == pid: pass\n"
CLOSE = "os.closerange(3, 1024)\n"
SURVIVED = {
    "closes descriptors": CLOSE,
    "closes the file": "open(os.environ.get('LAZYACCEL_CLAIM_FILE', '/dev/full')).close()",
    "forks once to daemonize": f"{ORPHAN}os.setsid(); {CLOSE}",
    "forks twice to daemonize": f"{CLOSE}{ORPHAN}os.setsid()\n{ORPHAN}{CLOSE}",
    "claimed between the forks": f"os.setsid()\n{ORPHAN}",
    "execs": "os.execlp('sh', 'sh', '-c', 'echo lost; read line')",
}


def claims_again(loss, arguments=""):
    """After the loss it waits for a line, and then prints what a second claim gives."""
    return (
        f"import os\n{loss}\nprint('lost', flush=True); sys.stdin.readline()\n"
        f"try: {CLAIM.format(arguments)}\nexcept Exception as error: print(error, flush=True)"
    )


def answer_of(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline().strip()


@needs.linux
@pytest.mark.parametrize("is_named", [True, False], ids=["a named file", "the usual file"])
@pytest.mark.parametrize("act", SURVIVED)
def test_a_claim_lasts_with_no_second_call(machine, holder, environ, act, is_named):
    machine.nvidia(2)
    if not is_named:
        del environ["LAZYACCEL_CLAIM_FILE"]
    job = holder(then=claims_again(SURVIVED[act]))
    assert (job.stdout.readline(), claimed()) == ("lost\n", ["1"])
    job.stdin.close(), job.stdout.read()
    until(lambda: claimed() == ["0"])


@needs.linux
def test_a_claim_of_several_devices_outlasts_exec(machine, holder):
    machine.nvidia(3)
    job = holder("2", then=claims_again(SURVIVED["execs"]))
    assert (job.stdout.readline(), claimed()) == ("lost\n", ["2"])


@needs.posix
def test_a_second_call_takes_back_a_claim_that_was_lost(machine, holder):
    machine.nvidia(2)
    job = holder(then=claims_again(ORPHAN))
    assert (job.stdout.readline(), answer_of(job)) == ("lost\n", "0")
    assert claimed() == ["1"]


@needs.posix
def test_a_daemon_that_comes_too_late_is_told(machine, holder):
    machine.nvidia(1)
    late = "print('lost', flush=True); input(); sys.stderr = sys.stdout; os.setsid()"
    job = holder(then=f"import os; {ORPHAN}{late}; sys.stdout.flush()")
    assert (job.stdout.readline(), holder().gpus) == ("lost\n", [0])
    assert "another process has claimed device 0" in answer_of(job)


@needs.posix
def test_a_process_is_not_in_its_own_way_once_its_variables_are_restored(machine, environ):
    machine.nvidia(2)
    first = lazyaccel.claim()
    del environ[MASK], environ["LAZYACCEL_CLAIMED"]
    assert lazyaccel.claim() == first


@needs.posix
@pytest.mark.parametrize(("arguments", "said"), [("", "earlier claim ended"), ("share=True", "0")])
def test_a_lost_device_that_a_stranger_has_taken_can_only_be_shared(
    machine, holder, arguments, said
):
    machine.nvidia(2)
    job = holder(arguments, then=claims_again(ORPHAN))
    assert job.stdout.readline() == "lost\n"
    stranger = holder()
    assert (stranger.gpus, said in answer_of(job)) == ([0], True)
    end(stranger)
    assert claimed() == (["1"] if arguments else ["0"])


def test_a_holder_is_not_put_out_by_those_who_share_its_device(machine, holder):
    machine.nvidia(1)
    job = holder(then=claims_again(""))
    assert (job.stdout.readline(), holder("share=True").gpus) == ("lost\n", [0])
    assert answer_of(job) == "0"


def test_calling_again_opens_no_more_descriptors(machine):
    machine.nvidia(1)
    lazyaccel.claim()
    before = holdings()["descriptors"]
    lazyaccel.claim()
    assert holdings()["descriptors"] == before


@needs.posix
def test_a_waiter_locks_nothing_so_stopping_it_holds_up_nobody(machine, holder, monkeypatch):
    machine.nvidia(1)
    holder()
    with pytest.raises(lazyaccel.NoAcceleratorError):
        lazyaccel.claim()  # It opens the file.
    monkeypatch.setattr("fcntl.lockf", None)
    with pytest.raises(lazyaccel.NoAcceleratorError, match="device 0 is claimed"):
        lazyaccel.claim(timeout=0.15)


@needs.posix
def test_a_low_limit_on_descriptors(machine):
    machine.nvidia(1)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32));"
    assert run("-c", limit + CLAIM.format("")).stdout == "0\n"


@needs.linux
def test_a_file_that_takes_no_locks_as_under_gvisor(machine, environ, tmp_path):
    machine.nvidia(2)
    code = f"""
        import errno, fcntl, lazyaccel, subprocess
        def lockf(file, *arguments, real=fcntl.lockf):
            if os.path.samestat(os.fstat(file), os.stat("/dev/full")):
                raise OSError(errno.ENOLCK, "No locks available")
            return real(file, *arguments)
        fcntl.lockf, os.environ["LAZYACCEL_CLAIM_FILE"] = lockf, "/dev/full"
        refusal = forked(lazyaccel.claim)
        del os.environ["LAZYACCEL_CLAIM_FILE"]
        others = dict(os.environ, LAZYACCEL_CLAIM_FILE={str(tmp_path / "lazyaccel-claims")!r})
        lazyaccel.claim()
        command = [sys.executable, "-c", {CLAIM.format("")!r}]
        show([refusal, int(subprocess.check_output(command, env=others))])
    """
    refusal, next_gpu = shown(code, env={"TMPDIR": tmp_path})
    assert refusal.startswith("LazyAccelError: cannot keep claims in '/dev/full': No locks")
    assert next_gpu == 1


def test_hosts_that_share_a_file_do_not_share_devices(machine, holder):
    intel(machine, A770)  # It has no UUID, and the same PCI address on each host.
    machine.write("proc/sys/kernel/random/boot_id", "one\n")
    assert (holder().gpus, holder().gpus) == ([0], [])
    machine.write("proc/sys/kernel/random/boot_id", "another\n")
    assert claimed() == ["0"]


def test_min_free_passes_over_a_full_device(machine, monkeypatch):
    machine.nvidia(3)
    monkeypatch.setattr("lazyaccel._workers.claims.free_memory", lambda _: (1000, None, 9000))
    with pytest.raises(lazyaccel.NoAcceleratorError) as raised:
        lazyaccel.claim(2, min_free=5e3, share=True)
    assert "device 0 has 1,000 bytes free, device 1 does not tell" in str(raised.value)
    assert [device.index for device in lazyaccel.claim(min_free=9000)] == [2]


def test_with_no_accelerator_it_does_nothing(environ):
    before = dict(environ)
    assert lazyaccel.claim() == lazyaccel.claim(backend="cuda") == lazyaccel.claim(backend="cpu")
    assert (lazyaccel.claim(), dict(environ)) == ((), before)


@pytest.mark.parametrize("backend", ["rocm", "xpu"])
def test_other_vendors_and_the_end_of_a_simulation(backend, holder, environ):
    with simulate(**{backend: 3}):
        holder()
        before = lazyaccel.devices()
        assert lazyaccel.claim() == lazyaccel.claim() == before[1:2]
        assert lazyaccel.device_count() == 1
    assert "LAZYACCEL_CLAIMED" not in environ


@pytest.mark.parametrize(
    "arguments",
    [
        *({"count": bad} for bad in (0, True, "1")),
        *({name: bad} for name in ("timeout", "min_free") for bad in (-1, "2", float("nan"))),
        {"backend": "cdua"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        lazyaccel.claim(**arguments)


def test_what_cannot_work_is_explained(machine, environ, tmp_path):
    machine.nvidia(2)
    with pytest.raises(lazyaccel.NoAcceleratorError, match="can see only 2"):
        lazyaccel.claim(3, timeout=1000)
    environ.update(LAZYACCEL_CLAIM_FILE=str(tmp_path / "no/folder"), LAZYACCEL_CLAIMED="[1]")
    with pytest.raises(lazyaccel.LazyAccelError, match="Set LAZYACCEL_CLAIM_FILE"):
        lazyaccel.claim()


@needs.linux
@pytest.mark.parametrize("has_full", [True, False])
def test_where_claims_are_kept(has_full, machine, environ, tmp_path):
    machine.nvidia(2)
    del environ["LAZYACCEL_CLAIM_FILE"]
    (tmp_path / "dev").mkdir()
    setup = f"cd {tmp_path} && touch dev/null {'dev/full' * has_full}"
    setup += " && mount --bind /dev/null dev/null && mount --rbind dev /dev"
    code = f"""
        import lazyaccel, subprocess
        others = dict(os.environ)
        lazyaccel.claim()
        show(int(subprocess.check_output([sys.executable, "-c", {CLAIM.format("")!r}], env=others)))
    """
    assert shown(code, under=unshared(setup), env={"TMPDIR": tmp_path}) == 1
    modes = [path.stat().st_mode & 0o777 for path in tmp_path.glob("lazyaccel-claims")]
    assert modes == ([] if has_full else [0o666])


@pytest.mark.slow
def test_exec_holds_the_claim_for_its_command(machine, holder):
    machine.nvidia(3)
    code = f"{CLAIM.format('')}; sys.stdin.read()"
    options = ["-m", "lazyaccel", "exec", "--claim", "--per-worker", 2, "--"]
    shell = ["sh", "-c", 'exec 3>&1 4>&1 5>&1; exec "$@"', "sh"] * (os.name == "posix")
    with started(*options, *shell, sys.executable, "-c", code) as command:
        assert command.stdout.readline() == "0 1\n"
        assert holder().gpus == [2]
        refused = cli("exec", "--claim", "--timeout", 0.1, "--", sys.executable, "-V")
        assert (refused.returncode, refused.stdout) == (2, "")
        assert "in 0.1 s: device 0 is claimed" in " ".join(refused.stderr.split())
        command.stdin.close(), command.wait()
    assert claimed() == ["0"]


def test_ctrl_c_ends_execs_wait_quietly(machine, holder):
    machine.nvidia(1)
    holder()
    code = """if True:
        import signal, sys, time, lazyaccel.cli
        lazyaccel.devices()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        time.sleep = lambda _: signal.raise_signal(signal.SIGINT)
        sys.exit(lazyaccel.cli.main(["exec", "--claim", "--timeout", "100", "--", "true"]))"""
    done = run("-c", code)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--timeout", "1"], "need --claim"),
        (["--claim", "--keep-peers"], "not for --claim"),
        (["--claim", "--min-free", "lots"], "is not a size"),
    ],
)
def test_exec_refuses_options_that_make_no_sense(options, words):
    done = cli("exec", *options, "--", sys.executable, "-V")
    assert (done.returncode, words in done.stderr) == (2, True)


# With NVIDIA's own libraries, on modelled GPUs.

REAL_GPUS = """
import ctypes, lazyaccel, os, uuid
def real_gpus():
    cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
    named = (cuda.cuDeviceGetUuid(raw, number) or raw.raw for number in range(count.value))
    return [f"GPU-{uuid.UUID(bytes=each)}" for each in named]
"""


@pytest.fixture
def modelled(on_gpu, environ):
    del environ["LAZYACCEL_ROOT"]
    return on_gpu


def test_the_runtime_sees_what_was_claimed_and_then_it_is_too_late(modelled):
    modelled("T4", "H100", "L4")
    code = """
        def claim():
            try:
                return [[each.uuid for each in lazyaccel.claim(2)], real_gpus()]
            except lazyaccel.AlreadyInitializedError as error:
                return str(error)
        show([forked(claim, 60), real_gpus(), claim()])
    """
    (ours, real), every, late = shown(REAL_GPUS, code)
    assert ours == real == every[:2]
    assert late.startswith("too late to claim a device")


@pytest.mark.slow
def test_min_free_asks_the_real_nvml(modelled):
    modelled("T4", "H100")
    command = ["--", sys.executable, "-c", CLAIM.format("")]
    done = cli("exec", "--claim", "--min-free", "40G", *command, env={MASK: "0,1"})
    assert done.stdout == "1\n", done.stderr
