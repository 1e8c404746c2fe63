"""lazyaccel.Pool, with real workers."""

import gc
import json
import multiprocessing
import operator
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import threading
import weakref
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import shared_memory

import pytest

import lazyaccel
from lazyaccel import LazyAccelError, Pool
from lazyaccel._workers import pool as pool_module
from support import children, needs
from support.children import IMPORTABLE, is_running, started, until
from support.running import HOME, program, run, shown

pytestmark = pytest.mark.slow

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
IMPORTS = "import os, sys, lazyaccel\nfrom lazyaccel import Pool\nfrom support import children\n"


class Gates:
    """Submits jobs that run until they are told to end, so that no test depends on timing."""

    def __init__(self, folder):
        self.folder, self.futures = folder, {}

    def submit(self, pool, name, memory=0):
        self.futures[name] = pool.submit_heavy(memory, children.hold, self.folder, name)
        return self.futures[name]

    def pid(self, name):
        until((self.folder / name).exists)
        return int((self.folder / name).read_text())

    def open(self, *names):
        for name in names or self.futures:
            (self.folder / f"{name}.go").touch()

    def running(self):
        return {name for name, future in self.futures.items() if future.running()}


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path)


@pytest.fixture
def make_pool(gates):
    pools = []
    yield lambda *arguments, **options: pools.append(Pool(*arguments, **options)) or pools[-1]
    gates.open()
    for pool in pools:
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def script(tmp_path):
    def write(code):
        (tmp_path / "script.py").write_text(IMPORTS + textwrap.dedent(code))
        return tmp_path / "script.py"

    return write


def in_a_fresh_python(code, **options):
    return shown(IMPORTS, code, env=IMPORTABLE, **options)


class Unloadable:
    def __reduce__(self):
        return children.fail, ()


class TwoPartError(Exception):
    """It can be pickled, but not unpickled."""

    def __init__(self, first, second):
        super().__init__(first + second)


def throw(kind, *arguments):
    raise kind(*arguments)


def throw_a_lock():
    raise ValueError("with a lock", threading.Lock())


# The Executor contract


def test_jobs_return_their_results(make_pool):
    pool = make_pool(2)
    assert isinstance(pool, futures.Executor)
    assert pool.submit(dict, fn=1, self=2, memory=3).result() == {"fn": 1, "self": 2, "memory": 3}
    assert pool.submit_heavy(1, dict, fn=1, memory=3).result() == {"fn": 1, "memory": 3}
    assert isinstance(pool.submit(KeyError, "returned, not raised").result(), KeyError)
    assert pool.submit(bytes.upper, b"ab" * (4 << 20)).result() == b"AB" * (4 << 20)


def test_workers_start_only_when_needed(make_pool):
    pool = make_pool(4)
    assert len({pool.submit(os.getpid).result() for _ in range(20)} - {os.getpid()}) == 1


def test_many_threads_may_submit(make_pool):
    pool = make_pool(3, memory_limit=10)

    def submit_many(memory):
        return sum(f.result() for f in [pool.submit_heavy(memory, abs, n) for n in range(100)])

    with futures.ThreadPoolExecutor(5) as threads:
        assert list(threads.map(submit_many, [0, 0, 3, 6, 10])) == [sum(range(100))] * 5


def test_map_keeps_the_order_with_any_chunksize(make_pool):
    pool = make_pool(2)
    for chunksize in (1, 7, 1000):
        results = pool.map(operator.mul, range(50), range(60), chunksize=chunksize)
        assert list(results) == [n * n for n in range(50)]
    assert list(pool.map(abs, [], chunksize=3)) == []
    with pytest.raises(ZeroDivisionError):
        list(pool.map(operator.truediv, [1, 1, 1], [1, 1, 0], chunksize=2))
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)


def test_a_chunk_is_one_job(make_pool):
    first, second, third = make_pool(1).map(list.copy, [[[]]] * 3, chunksize=2)
    assert first[0] is second[0]  # They came back in one pickle.
    assert first[0] is not third[0]


@pytest.mark.parametrize("chunksize", [1, 2])
def test_map_times_out(chunksize, make_pool, gates):
    results = make_pool(1).map(
        children.hold, [gates.folder], ["a"], timeout=0.1, chunksize=chunksize
    )
    with pytest.raises(futures.TimeoutError):
        next(results)
    gates.open("a")


def test_a_waiting_job_can_be_cancelled_and_a_running_one_cannot(make_pool, gates):
    pool = make_pool(1)
    running, waiting = gates.submit(pool, "running"), gates.submit(pool, "waiting")
    gates.pid("running")
    assert (running.cancel(), waiting.cancel()) == (False, True)
    gates.open()
    assert not futures.wait([running, waiting], timeout=30).not_done
    assert not (gates.folder / "waiting").exists()


@pytest.mark.parametrize("cancel", [False, True])
def test_shutdown_without_waiting(cancel, make_pool, gates):
    pool = make_pool(1)
    jobs = [gates.submit(pool, "running"), pool.submit(abs, -1), pool.submit_heavy(1, abs, -1)]
    worker = gates.pid("running")
    pool.shutdown(wait=False, cancel_futures=cancel)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    gates.open()
    assert not futures.wait(jobs, timeout=30).not_done
    assert [job.cancelled() for job in jobs] == [False, cancel, cancel]
    assert jobs[0].result() == "running"
    until(lambda: not is_running(worker))


def test_shutdown_waits_and_leaves_nothing_behind():
    code = """
        if os.name == "posix":  # As for ProcessPoolExecutor, it lasts as long as the program.
            __import__("multiprocessing.resource_tracker").resource_tracker.ensure_running()
        before = children.holdings()
        with Pool(2, memory_limit=1) as pool:
            jobs = [pool.submit(children.exit_3), *(pool.submit_heavy(1, abs, n) for n in range(9))]
        import multiprocessing
        method = multiprocessing.get_start_method(allow_none=True)
        show([all(job.done() for job in jobs), children.holdings() == before, method])
    """
    assert in_a_fresh_python(code) == [True, True, None]


def test_a_dropped_pool_finishes_its_jobs_and_ends():
    job = Pool(1).submit(os.getpid)
    gc.collect()
    worker = job.result()
    until(lambda: not is_running(worker))


def test_an_idle_pool_keeps_no_argument_or_result_alive(make_pool):
    argument = {1}
    job = make_pool(1).submit(set, argument)
    references = [weakref.ref(argument), weakref.ref(job.result())]
    del argument, job

    def are_freed():
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            gc.collect()  # Without it, what a sleeping thread made is freed only when that wakes.
        return not any(reference() for reference in references)

    until(are_freed)


def test_exit_without_shutdown_finishes_the_jobs_and_the_workers_exit_handlers(script):
    code = """
        import atexit
        def job(number):
            atexit.register(print, "worker's handler")
            print("job", number)
        if __name__ == "__main__":
            pool = Pool(1)
            atexit.register(print, "parent's handler")
            sys.modules["cloudpickle"] = None
            pool.submit(print, "job 1"), pool.submit(job, 2)  # It is pickled after the last line.
    """
    done = run("-W", "error", "-X", "dev", script(code), env=IMPORTABLE)
    assert done.stdout.splitlines() == ["job 1", "job 2", "worker's handler", "parent's handler"]
    assert (done.returncode, done.stderr) == (0, "")


def test_callbacks_may_submit_exit_and_shut_down(make_pool, gates):
    pool, later = make_pool(1), []
    first, second = gates.submit(pool, "first"), gates.submit(pool, "second")
    first.add_done_callback(lambda _: later.append(pool.submit(abs, -1)))
    first.add_done_callback(sys.exit)
    second.add_done_callback(lambda _: later.append(pool.shutdown()))
    gates.open()
    until(lambda: len(later) == 2)
    assert later[0].result(30) == 1


def test_every_worker_is_initialized_and_so_is_its_replacement(make_pool, tmp_path):
    pool = make_pool(1, initializer=os.chdir, initargs=[tmp_path])
    assert tmp_path.samefile(pool.submit(os.getcwd).result())
    assert pool.submit(children.exit_3).exception()
    assert tmp_path.samefile(pool.submit(os.getcwd).result())


def test_what_an_initializer_returns_is_ignored(make_pool):
    assert make_pool(1, initializer=threading.Lock).submit(abs, -1).result() == 1


def fail_when_told(folder):
    children.hold(folder, "initializer")
    children.fail()


def test_a_failing_initializer_breaks_the_pool(make_pool, gates):
    pool = make_pool(1, initializer=fail_when_told, initargs=[gates.folder])
    jobs = [pool.submit(abs, number) for number in range(5)]
    assert jobs.pop().cancel()
    gates.open("initializer")
    for job in jobs:
        assert isinstance(job.exception(30), BrokenProcessPool)
        assert "in fail_when_told" in str(job.exception().__cause__.__cause__)
    with pytest.raises(LazyAccelError, match="the initializer raised KeyError: 'no such device'"):
        pool.submit(abs, 1)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"max_workers": 0}, ValueError, "max_workers"),
        ({"max_workers": "2"}, ValueError, "max_workers"),
        ({"initializer": "setup"}, TypeError, "callable"),
        ({"memory_limit": 0}, ValueError, "memory_limit, in bytes"),
        ({"memory_limit": "8G"}, ValueError, "memory_limit, in bytes"),
        ({"memory_limit": float("nan")}, ValueError, "memory_limit, in bytes"),
        ({"backend": "cuda"}, ValueError, "pin=True"),
        ({"per_worker": 2}, ValueError, "pin=True"),
        ({"share": True}, ValueError, "pin=True"),
        ({"pin": True, "per_worker": 0}, ValueError, "per_worker"),
        ({"pin": True, "backend": "cdua"}, ValueError, "cuda"),
    ],
)
def test_bad_arguments_are_named(options, kind, words):
    with pytest.raises(kind, match=words):
        Pool(**options)


@needs.posix
@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("with pool: jobs[0].result()", id="inside with"),
        pytest.param("pool.shutdown()", id="in shutdown"),
        pytest.param("jobs[0].result()", id="with no shutdown"),
        pytest.param("pass", id="at exit"),
    ],
)
def test_ctrl_c_stops_the_jobs(ending, gates):
    code = f"""{IMPORTS}
pool = Pool(1)
jobs = [pool.submit(children.hold, sys.argv[1], name) for name in ("running", "waiting")]
{ending}
"""
    with started("-c", code, gates.folder) as parent:
        worker = gates.pid("running")
        parent.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in parent.communicate(timeout=30)[1]
    until(lambda: not is_running(worker))
    assert not (gates.folder / "waiting").exists()


def test_after_ctrl_c_no_future_is_left_hanging(make_pool, gates):
    pool = make_pool(1)
    running, waiting = gates.submit(pool, "running"), gates.submit(pool, "waiting")
    gates.pid("running")
    with pytest.raises(KeyboardInterrupt), pool:
        raise KeyboardInterrupt
    assert "Ctrl-C" in str(running.exception(0))
    assert waiting.cancelled()


@needs.posix
def test_a_fork_cannot_use_the_pool_and_does_not_harm_it():
    code = """
        with Pool(1) as pool:
            worker = pool.submit(os.getpid).result()
            refusal = forked(lambda: pool.shutdown() or pool.submit(abs, 1))
            if os.fork() == 0:
                sys.exit()
            os.wait()
            show([refusal, pool.submit(os.getpid).result() == worker])
    """
    refusal, unharmed = in_a_fresh_python(code)
    assert "make a new one" in refusal
    assert unharmed


# The main script


@pytest.mark.parametrize("arguments", [["script.py"], ["-m", "script"]])
def test_functions_and_classes_of_the_main_script_work(arguments, script, tmp_path):
    script("""
        class Box:
            pass
        def job(box):
            box.argv = sys.argv[1:]
            return box
        pool = Pool(1)
        if __name__ == "__main__":
            box = pool.submit(job, Box()).result()
            print(type(box) is Box, box.argv)
    """)
    done = run(*arguments, "x", cwd=tmp_path, env=IMPORTABLE)
    assert (done.stdout, done.stderr) == ("True ['x']\n", "")


def test_a_script_on_stdin_works():
    code = f"{IMPORTS}print(Pool(1).submit(abs, -1).result())"
    assert run("-", input=code, env=IMPORTABLE).stdout == "1\n"


def test_an_unguarded_main_script_gets_a_clear_error(script, tmp_path):
    code = """
        with open("runs", "a") as runs:
            runs.write("x")
            assert runs.tell() < 5  # so that this test is no fork bomb when it fails
        with Pool(1) as pool:
            list(pool.map(abs, range(10)))
    """
    done = run(script(code), cwd=tmp_path, env=IMPORTABLE)
    assert done.returncode == 1
    assert 'if __name__ == "__main__":' in done.stderr.splitlines()[-1]
    assert (tmp_path / "runs").read_text() == "xx"


def fill_block(name):
    block = shared_memory.SharedMemory(name)
    block.buf[0] = 7
    block.close()


@needs.posix
def test_shared_memory_outlives_the_workers_that_opened_it():
    code = """
        from multiprocessing import shared_memory
        from workers.test_pool import fill_block
        block = shared_memory.SharedMemory(create=True, size=1)
        with Pool(1) as pool:
            pool.submit(fill_block, block.name).result()
            tracker = "__import__('multiprocessing').resource_tracker._resource_tracker._pid"
            tracker = pool.submit(eval, tracker).result()
        show([block.buf[0], tracker])
        block.unlink()
    """
    assert in_a_fresh_python(code) == [7, None]


# Clean and pinned workers


def test_a_pocl_job_runs_from_a_parent_that_has_started_pocl(pocl, script):
    code = """
        def copy_on_the_device():
            was_clean = lazyaccel.is_fork_safe() and not lazyaccel.in_bad_fork()
            import numpy, pyopencl as cl
            context = cl.Context(cl.get_platforms()[0].get_devices())
            queue, result = cl.CommandQueue(context), numpy.zeros(3, numpy.uint8)
            buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 3)
            cl.enqueue_fill_buffer(queue, buffer, numpy.uint8(7), 0, 3)
            cl.enqueue_copy(queue, result, buffer)
            return was_clean, result.tolist()
        if __name__ == "__main__":
            lazyaccel.init("opencl")
            lazyaccel.on_unsafe_fork("raise")
            with Pool(1) as pool:
                print(lazyaccel.is_fork_safe(), *pool.submit(copy_on_the_device).result())
    """
    done = run(script(code), env=IMPORTABLE)
    assert done.stdout == "False True [7, 7, 7]\n", done.stderr


def test_workers_are_clean_after_the_real_libcuda_was_started(real_libcuda):
    code = """
        import ctypes
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        with Pool(1) as pool:
            show([lazyaccel.is_fork_safe(), pool.submit(lazyaccel.is_fork_safe).result()])
    """
    assert in_a_fresh_python(code) == [False, True]


def mask_while_held(folder, name):
    children.hold(folder, name)
    return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize(
    ("per_worker", "masks"), [(1, ["1", "3", "4", "5", "6"]), (2, ["1,3", "4,5"])]
)
def test_a_pinned_pool_has_a_worker_for_each_device(
    per_worker, masks, machine, make_pool, gates, monkeypatch
):
    machine.nvidia(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3,4,5,6")
    pool = make_pool(pin=True, per_worker=per_worker)
    jobs = [pool.submit(mask_while_held, gates.folder, mask) for mask in masks]
    extra = pool.submit(os.getpid)
    workers = [gates.pid(mask) for mask in masks]
    gates.open(*masks)
    assert sorted(job.result() for job in jobs) == masks
    assert extra.result() in workers
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1,3,4,5,6"


def test_with_share_the_workers_take_the_devices_in_turn(machine, make_pool, gates):
    machine.nvidia(2)
    pool = make_pool(4, pin=True, share=True)
    jobs = [pool.submit(mask_while_held, gates.folder, name) for name in "abcd"]
    assert len(set(map(gates.pid, "abcd"))) == 4
    gates.open(*"abcd")
    assert sorted(job.result() for job in jobs) == ["0", "0", "1", "1"]


def test_a_replacement_gets_the_dead_workers_device(machine, make_pool, gates, monkeypatch):
    machine.nvidia(3)
    pool = make_pool(pin=True, backend="cuda")
    jobs = [pool.submit(mask_while_held, gates.folder, name) for name in "abc"]
    _, victim, _ = map(gates.pid, "abc")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    os.kill(victim, KILL)
    replacement = pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result()
    gates.open("a", "c")
    assert sorted([jobs[0].result(), replacement, jobs[2].result()]) == ["0", "1", "2"]


def test_the_device_is_set_before_the_main_script_is_imported(machine, script):
    machine.nvidia(2)
    code = """
        AT_IMPORT = os.environ.get("CUDA_VISIBLE_DEVICES"), lazyaccel.device_count("cuda")
        pool = Pool(2, pin=True)
        def job():
            return AT_IMPORT
        if __name__ == "__main__":
            print(*job(), *pool.submit(job).result())
    """
    assert run(script(code), env=IMPORTABLE).stdout == "None 2 0 1\n"


def test_a_job_that_calls_pin_under_a_launcher_keeps_its_device(machine, make_pool, monkeypatch):
    machine.nvidia(4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    pool = make_pool(1, pin=True)
    pool.submit(lazyaccel.pin).result()
    assert pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == "0"


def test_more_pinned_workers_than_devices_is_refused(machine):
    machine.nvidia(2)
    with pytest.raises(LazyAccelError, match=r"cannot pin 3 workers.*enough for 2"):
        Pool(3, pin=True)
    with pytest.raises(LazyAccelError, match="each worker needs 3 devices"):
        Pool(pin=True, per_worker=3)


def test_with_no_accelerator_pinning_sets_nothing(machine, make_pool):
    assert make_pool(pin=True).submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() is None


# Output


def test_output_goes_where_the_parents_does_and_corrupts_nothing(script):
    code = """
        os.write(1, b"LZA1 at import")
        if __name__ == "__main__":
            with Pool(2, initializer=children.print_junk) as pool:
                assert [pool.submit(children.print_junk).result() for _ in range(3)] == [42] * 3
    """
    done = run(script(code), env=IMPORTABLE, errors="replace")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("at import") == 2
    assert done.stderr.count("LZA1") == 4
    assert done.stdout.count("junk from C") == (0 if sys.platform == "win32" else 4)


def test_a_jobs_output_survives_a_later_crash(make_pool, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    pool = make_pool(1)
    pool.submit(print, "kept")
    assert pool.submit(children.exit_3).exception()
    assert capfd.readouterr().out.strip() == "kept"


@needs.posix
def test_the_standard_streams_may_be_closed():
    code = """
        kept = os.dup(1)
        os.closerange(0, 3)
        with Pool(1) as pool:
            pool.submit(children.print_junk).exception()
            result = pool.submit(abs, -1).result()
        os.dup2(kept, 1)
        show(result)
    """
    assert in_a_fresh_python(code) == 1


# Failures


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        (children.exit_3, r"exit_3\(\) exited with code 3"),
        pytest.param(children.segfault, "was killed by SIGSEGV", marks=needs.posix),
        pytest.param(children.fork_and_exit_3, "exited with code 3", marks=needs.posix),
    ],
)
def test_a_crash_fails_only_its_own_job(crash, words, make_pool, gates):
    pool = make_pool(2)
    neighbour, crashed = gates.submit(pool, "neighbour"), pool.submit(crash)
    later = pool.map(abs, range(5))
    with pytest.raises(LazyAccelError, match=words):
        crashed.result()
    assert list(later) == [0, 1, 2, 3, 4]
    gates.open()
    assert neighbour.result() == "neighbour"


@needs.posix
def test_a_killed_worker_fails_its_job_and_gives_back_its_memory(make_pool, gates):
    pool = make_pool(2, memory_limit=10)
    killed, held_back = gates.submit(pool, "killed", 10), pool.submit_heavy(10, abs, -1)
    os.kill(gates.pid("killed"), KILL)
    with pytest.raises(LazyAccelError, match=r"killed by SIGKILL.*submit_heavy"):
        killed.result()
    assert held_back.result() == 1


@pytest.mark.parametrize("size", [1, 4 << 20])
def test_a_worker_killed_while_idle_fails_no_job(size, make_pool):
    pool = make_pool(1)
    os.kill(pool.submit(os.getpid).result(), KILL)
    assert pool.submit(len, bytes(size)).result() == size


def test_a_worker_killed_while_starting_fails_one_job(make_pool, gates):
    pool = make_pool(1, initializer=children.hold, initargs=[gates.folder, "initializer"])
    first, second = pool.submit(abs, -1), pool.submit(abs, -2)
    os.kill(gates.pid("initializer"), KILL)
    assert isinstance(first.exception(), LazyAccelError)
    (gates.folder / "initializer").unlink()
    gates.open("initializer")
    assert second.result() == 2


def test_a_worker_that_cannot_start_fails_the_job(make_pool, monkeypatch):
    monkeypatch.setattr("multiprocessing.spawn._python_exe", sys.executable + ".missing")
    with pytest.raises(LazyAccelError, match="could not start"):
        make_pool(1).submit(abs, 1).result()


def test_workers_die_with_a_killed_parent():
    code = f"""{IMPORTS}
busy, idle = Pool(1), Pool(1)
workers = [pool.submit(os.getpid).result() for pool in (busy, idle)]
children.until(busy.submit(children.hang_with_the_gil).running)
print(workers, flush=True)
sys.stdin.read()
"""
    with started("-c", code) as parent:
        workers = json.loads(parent.stdout.readline())
        parent.kill()
        until(lambda: not any(map(is_running, workers)))


def test_a_jobs_exception_arrives_with_its_traceback(make_pool):
    pool = make_pool(1)
    error = pool.submit(children.fail).exception()
    assert repr(error) == "KeyError('no such device')"
    assert 'in fail\n    raise KeyError("no such device")' in str(error.__cause__)
    for kind in (SystemExit, KeyboardInterrupt, EOFError):
        assert type(pool.submit(throw, kind).exception()) is kind


def test_what_cannot_be_pickled_fails_that_job_alone(make_pool):
    pool = make_pool(1)
    worker = pool.submit(os.getpid).result()
    for job, words in [
        (pool.submit(id, (each for each in ())), "generator"),  # Not even cloudpickle can.
        (pool.submit(id, threading.Lock()), "cannot pickle"),
        (pool.submit(threading.Lock), "cannot pickle"),
        (pool.submit(id, Unloadable()), "no such device"),
        (pool.submit(Unloadable), "no such device"),
        (pool.submit(throw_a_lock), "in throw_a_lock"),
        (pool.submit(throw, TwoPartError, "a", "b"), "TwoPartError: ab"),
    ]:
        assert words in str(job.exception())
    assert pool.submit(os.getpid).result() == worker


@needs.posix
def test_a_job_that_forks_answers_once(make_pool):
    pool = make_pool(1)
    assert pool.submit(children.fork_and_return).result() == "original"
    assert pool.submit(abs, -1).result() == 1


# Memory


def let_the_queue_settle(pool):
    """Jobs start oldest first, so whatever could start has started once this one has ended."""
    pool.submit(abs, 0).result(30)


def test_heavy_jobs_stay_within_the_limit_while_light_ones_pass(make_pool, gates):
    pool = make_pool(4, memory_limit=10)
    for name, memory in {"a": 6, "b": 4, "c": 5}.items():
        gates.submit(pool, name, memory)
    let_the_queue_settle(pool)
    assert gates.running() == {"a", "b"}
    gates.open("b")
    gates.futures["b"].result()
    let_the_queue_settle(pool)
    assert gates.running() == {"a"}
    gates.open("a")
    gates.pid("c")


def test_smaller_jobs_do_not_starve_a_heavy_one(make_pool, gates):
    pool = make_pool(3, memory_limit=10)
    for name, memory in {"first": 1, "large": 10, "small": 1}.items():
        gates.submit(pool, name, memory)
    let_the_queue_settle(pool)
    assert gates.running() == {"first"}
    gates.open("first")
    gates.pid("large")
    assert gates.running() == {"large"}


def test_neither_kind_of_job_starves_the_other_of_workers(make_pool, gates):
    pool, order = make_pool(1, memory_limit=10), []
    gates.submit(pool, "first")
    for number, memory in enumerate([0, 5, 5, 0, 0, 5, 0]):
        job = pool.submit_heavy(memory, abs, number)
        job.add_done_callback(lambda job: order.append(job.result()))
    gates.open()
    pool.shutdown()
    assert order == list(range(7))


def test_freed_memory_starts_every_job_that_fits(make_pool, gates):
    pool = make_pool(3, memory_limit=9)
    for name, memory in {"large": 9, "a": 3, "b": 3, "c": 3}.items():
        gates.submit(pool, name, memory)
    pool.shutdown(wait=False)
    gates.open("large")
    assert len(set(map(gates.pid, "abc"))) == 3


def test_a_cancelled_heavy_job_holds_nothing_back(make_pool, gates):
    pool = make_pool(2, memory_limit=10)
    gates.submit(pool, "first", 5)
    large, small = pool.submit_heavy(10, abs, -1), pool.submit_heavy(5, abs, -2)
    let_the_queue_settle(pool)
    assert large.cancel()
    assert small.result(30) == 2


class Cycle:
    def __init__(self):
        self.itself = self


def count_cycles_and_leave_one():
    gc.disable()
    count = sum(type(thing) is Cycle for thing in gc.get_objects())
    Cycle()
    return count


def test_a_heavy_jobs_garbage_is_freed_before_the_next_starts(make_pool):
    pool = make_pool(1)
    assert [pool.submit_heavy(1, count_cycles_and_leave_one).result() for _ in range(2)] == [0, 0]


def test_a_job_over_the_limit_is_refused(make_pool):
    pool = make_pool(1, memory_limit=4e9)
    with pytest.raises(LazyAccelError, match=r"5,000,000,000 bytes.*4,000,000,000") as refusal:
        pool.submit_heavy(5e9, abs, 1)
    assert isinstance(refusal.value, ValueError)
    for bad in (-1, -0.5, "5G", None, abs, float("inf")):
        with pytest.raises(ValueError, match="memory, in bytes"):
            pool.submit_heavy(bad, abs, 1)
    assert pool.submit_heavy(4e9, abs, -1).result() == 1


def test_the_default_limit_is_the_free_memory(monkeypatch):
    monkeypatch.setattr(pool_module, "available_memory", lambda: 123)
    with pytest.raises(LazyAccelError, match="memory_limit is 123"):
        Pool().submit_heavy(124, abs, 1)
    monkeypatch.setattr(pool_module, "available_memory", lambda: None)
    with pytest.raises(LazyAccelError, match="give Pool a memory_limit"):
        Pool().submit_heavy(1, abs, 1)


LARGE = 100 << 20


@needs.linux
@pytest.mark.parametrize("job", ["bytes.upper, b'x' * LARGE", "operator.mul, b'x', LARGE"])
def test_a_large_value_is_held_once_more_as_a_pickle_and_no_more(job):
    code = f"""
        import operator
        LARGE = {LARGE}
        def peak(pid):
            return int(open(f"/proc/{{pid}}/status").read().split("VmHWM:")[1].split()[0]) << 10
        with Pool(1) as pool:
            pids = ["self", pool.submit(os.getpid).result()]
            before = list(map(peak, pids))
            assert len(pool.submit({job}).result()) == LARGE
            show([round((peak(pid) - was) / LARGE) for pid, was in zip(pids, before)])
    """
    copies = 3 if "upper" in job else 2  # The argument, where it is large, is one more.
    moved = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))  # Its allocator copies to grow.
    parent, worker = in_a_fresh_python(code)
    assert parent == copies <= worker <= copies + moved


# Interrupts, late jobs and what a worker leaves


def test_ctrl_c_anywhere_in_map_leaves_the_pool_working():
    done = run(program("interrupted_pool"))
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 50


def test_after_ctrl_c_shutdown_does_not_wait_on_a_future_left_locked(make_pool, gates):
    pool = make_pool(1)
    running = gates.submit(pool, "running")
    worker = gates.pid("running")
    with running._condition, pytest.raises(KeyboardInterrupt), pool:  # as futures.wait() can
        raise KeyboardInterrupt
    assert not is_running(worker)


def send_my_pid(connection):
    connection.send(os.getpid())


def test_a_pipe_end_in_initargs_reaches_every_worker(make_pool, gates):
    ours, theirs = multiprocessing.Pipe()
    pool = make_pool(2, initializer=send_my_pid, initargs=[theirs])
    gates.submit(pool, "first"), gates.submit(pool, "second")
    assert {gates.pid("first"), gates.pid("second")} == {ours.recv(), ours.recv()}
    os.kill(gates.pid("first"), KILL)
    assert pool.submit(os.getpid).result() == ours.recv()
    theirs.close()
    pool.submit(children.exit_3)
    with pytest.raises(BrokenProcessPool, match="pickling the initializer or its arguments"):
        pool.submit(abs, 1).result()


def test_an_initializer_that_cannot_be_pickled_fails_the_first_submit(make_pool):
    with pytest.raises(TypeError, match="cannot pickle"):
        make_pool(1, initializer=id, initargs=[threading.Lock()]).submit(abs, 1)


@pytest.mark.full
def test_a_model_in_initargs_reaches_a_replacement(torch, script):
    code = """
        import torch
        def keep(*given):
            global model, ones
            model, ones = given
        def job():
            return model(ones).item()
        if __name__ == "__main__":
            keep(torch.nn.Linear(2, 1), torch.ones(2))
            with Pool(1, initializer=keep, initargs=[model, ones]) as pool:
                first, _, second = map(pool.submit, [job, children.exit_3, job])
            print(first.result() == second.result() == job())
    """
    done = run(script(code), env=IMPORTABLE)
    assert done.stdout == "True\n", done.stderr


@pytest.mark.parametrize("pool", ["early", "Pool(1)"])
def test_a_job_is_refused_once_the_main_thread_has_ended(pool):
    code = f"""
        import threading
        early = Pool(1)
        def late():
            threading.main_thread().join()
            try:
                {pool}.submit(abs, 1)
            except RuntimeError as error:
                show(str(error))
        threading.Thread(target=late).start()
    """
    assert "the main thread has ended" in in_a_fresh_python(code)


@needs.posix
def test_a_prompt_that_follows_a_script_is_a_prompt(script):
    typed = "sys.modules['cloudpickle'] = None\nclass Typed: ...\n\n"
    typed += "print(Pool(1).submit(Typed).exception())\n"
    assert "Install cloudpickle" in run("-i", script(""), input=typed, env=IMPORTABLE).stdout


@pytest.mark.wheels
@pytest.mark.full
def test_a_frozen_program_runs_its_scripts_functions(tmp_path):
    (tmp_path / "app.py").write_text(
        "import cloudpickle, lazyaccel\n"
        "def job(): return 7\n"
        "print(lazyaccel.Pool(1, preload=['json']).submit(job).result())"
    )
    options = ["--paths", HOME, "--exclude-module", "numpy"]
    done = run("-m", "PyInstaller", *options, "app.py", cwd=tmp_path, timeout=170)
    assert done.returncode == 0, done.stderr
    assert subprocess.check_output([tmp_path / "dist/app/app"], text=True) == "7\n"


def test_without_cloudpickle_a_function_of_the_prompt_gets_advice():
    code = """
        sys.modules["cloudpickle"] = None
        def job(): ...
        with Pool(1) as pool:
            show([str(pool.submit(job).exception()), pool.submit(abs, -1).result()])
    """
    advice, result = in_a_fresh_python(code)
    assert "cannot import job" in advice
    assert "Install cloudpickle" in advice
    assert result == 1
