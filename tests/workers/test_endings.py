"""Nothing is lost or left behind when a worker ends. The standard workers are the judges."""

import os
import signal
import textwrap

import pytest

from support import native, needs
from support.children import IMPORTABLE, is_running, started, until
from support.running import shown

pytestmark = [pytest.mark.slow, needs.linux]

POOLS = """
    import concurrent.futures, multiprocessing, os, lazyaccel
    from support import children
    def pools():
        yield concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        yield lazyaccel.Pool(1)
        yield lazyaccel.Pool(1, preload=["json"])
"""
# It has a thread. Its destructor waits for that thread if `waits` is set, and writes a file.
THREADED = """
    #include <fcntl.h>
    #include <pthread.h>
    #include <semaphore.h>
    #include <unistd.h>
    static sem_t stop, stopped;
    static int file = -1;
    int waits;
    static void *serve(void *none) { sem_wait(&stop); sem_post(&stopped); return none; }
    void start(void) {
        pthread_t thread;
        sem_init(&stop, 0, 0), sem_init(&stopped, 0, 0), pthread_create(&thread, 0, serve, 0);
    }
    void report(const char *path) { file = creat(path, 0600); }
    __attribute__((destructor)) static void end(void) {
        if (waits) sem_post(&stop), sem_wait(&stopped);
        if (file >= 0 && write(file, "result", 6) < 0) _exit(1);
    }
"""
HOLD = "__import__('support.children').children.hold"


def in_a_thread(name):
    """A job that leaves a thread running until the file `name.go` appears."""
    return f"__import__('threading').Timer(0, {HOLD}, ['.', {name!r}]).start()"


def test_shutdown_waits_for_a_worker_that_is_still_saving(tmp_path):
    code = f"""
        import subprocess, threading
        def with_no_patience(wait):  # Any limit is as good as passed.
            return lambda self, timeout=None: wait(self, timeout and 0)
        from lazyaccel._workers.template import Forked
        subprocess.Popen.wait = with_no_patience(subprocess.Popen.wait)
        Forked.wait = with_no_patience(Forked.wait)
        found = []
        for pool in pools():
            pool.submit(exec, {in_a_thread("saving")!r})
            pool.submit(exec, "import atexit; atexit.register(open, 'saved', 'w')").result()
            threading.Timer(0.2, open, ["saving.go", "w"]).start()
            pool.shutdown()
            found.append(os.path.exists("saved"))
            for name in os.listdir():
                os.remove(name)
        show(found)
    """
    assert shown(POOLS, code, env=IMPORTABLE, cwd=tmp_path) == [True] * 3


def test_ctrl_c_kills_a_worker_that_will_not_end(tmp_path):
    code = f"""
        import lazyaccel, os
        os.chdir({str(tmp_path)!r})
        with lazyaccel.Pool(1) as pool:
            pool.submit(exec, {in_a_thread("saving")!r}).result()
            print(pool.submit(os.getpid).result(), flush=True)
    """
    with started("-c", textwrap.dedent(code)) as parent:
        worker = int(parent.stdout.readline())
        parent.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in parent.communicate(timeout=30)[1]
    until(lambda: not is_running(worker))


def test_shutdown_notices_a_ctrl_c_that_did_not_interrupt_its_wait(tmp_path):
    code = f"""
        import _thread, lazyaccel, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = lazyaccel.Pool(1)
        pool.submit(exec, {in_a_thread("saving")!r}).result()
        try:
            threading.Timer(0.2, _thread.interrupt_main).start()
            pool.shutdown()
        except KeyboardInterrupt:
            show("interrupted")
    """
    assert shown(code, env=IMPORTABLE, cwd=tmp_path, timeout=30) == "interrupted"


def test_a_program_that_a_job_has_started_outlives_the_pool():
    code = """
        start = "__import__('subprocess').Popen(['sleep', '60'], stdout=-3, stderr=-3).pid"
        found = []
        for pool in pools():
            with pool:
                found.append(pool.submit(eval, start).result())
        show(found)
    """
    pids = shown(POOLS, code, env=IMPORTABLE)
    running = list(filter(is_running, pids))
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    assert running == pids


def test_what_a_killed_job_leaves_in_shared_memory_ends_with_the_program(tmp_path):
    code = """
        make = '''if True:
            import multiprocessing.shared_memory, os
            block = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
            lock = multiprocessing.get_context("spawn").Lock()
            print(block.name, "sem." + lock._semlock.name[1:], file=open("names", "a"), flush=True)
            os._exit(1)'''
        for pool in pools():
            with pool:
                assert pool.submit(exec, make).exception()
        show([f"/dev/shm/{name}" for name in open("names").read().split()])
    """
    paths = shown(POOLS, code, env=IMPORTABLE, cwd=tmp_path)
    assert len(paths) == 6
    until(lambda: not any(map(os.path.exists, paths)))


@pytest.mark.parametrize(
    ("argument", "setup", "is_held"),
    [
        ("preload", "", True),
        ("preload", "library.start()", False),
        ("import_once", "library.start()", True),
        pytest.param(
            "import_once",
            "library.start(); ctypes.c_int.in_dll(library, 'waits').value = 1",
            False,
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_native_library_finishes_its_file(argument, setup, is_held, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    path = native.library(tmp_path / "libwriter.so", THREADED)
    source = f"import ctypes, os\nlibrary, PID = ctypes.CDLL({str(path)!r}), os.getpid()\n{setup}"
    (site / "writer.py").write_text(source)
    code = f"""
        import multiprocessing, sys, warnings, lazyaccel
        sys.path.append({str(site)!r})
        job = "import os, writer; writer.library.report(b'out'); exit(writer.PID != os.getpid())"
        found, ours = [], lazyaccel.get_context({argument}=["writer"])
        with warnings.catch_warnings(record=True) as caught:
            for context in multiprocessing.get_context("spawn"), ours:
                worker = context.Process(target=exec, args=[job])
                worker.start(), worker.join()
                found.append([open("out").read(), worker.exitcode])
        show([found, ["native thread" in str(each.message) for each in caught]])
    """
    found, warnings = shown(code, cwd=tmp_path)
    assert found == [["result", 0], ["result", is_held]]
    assert warnings == ([] if is_held else [True])


@pytest.mark.wheels
def test_an_hdf5_file_is_whole_beside_numpy_and_torch(tmp_path):
    needs.module("h5py")
    code = """
        import warnings, h5py, lazyaccel
        warnings.simplefilter("error", RuntimeWarning)
        # It keeps a reference of its own, as C code would, so only HDF5's exit handler closes it.
        job = '''if True:
            import ctypes, h5py, numpy, torch
            file = h5py.File("out.h5", "w")
            file["ones"] = (numpy.ones((99, 99)) @ torch.ones(99).numpy())[:2]
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))'''
        context = lazyaccel.get_context(["numpy", "torch", "h5py"])
        worker = context.Process(target=exec, args=[job])
        worker.start(), worker.join()
        show([worker.exitcode, h5py.File("out.h5")["ones"][:].tolist()])
    """
    assert shown(code, cwd=tmp_path) == [0, [99, 99]]
