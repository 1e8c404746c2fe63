"""A question never harms its host. The judge is the same program without defer()."""

import ctypes
import gzip
import sysconfig

import pytest

from support import needs
from support.running import program, run, shown

pytestmark = needs.linux
BEGINNING = (
    "import lazyaccel, threading, time\nis_a_copy = lambda host=os.getpid(): os.getpid() != host"
)
DEFER = "lazyaccel.defer('__main__:question')"


def both(definitions, code, **options):
    """What the code shows without defer() and with it, where `question` is deferred."""
    return [shown(BEGINNING, definitions, each, code, **options) for each in ("", DEFER)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, 4, *(pytest.param(each, marks=pytest.mark.full) for each in range(5, 13))]
)
def test_a_busy_host_leaves_the_same_files_logs_and_output(seed, tmp_path):
    def traces(*words):
        (folder := tmp_path / "-".join(["run", *words])).mkdir()
        env = {"OPENBLAS_NUM_THREADS": 2, "LAZYACCEL_TIMEOUT": 100}
        done = run(program("busy_host"), seed, *words, cwd=folder, env=env)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        files["stdout.gz"] = gzip.decompress(files["stdout.gz"])
        return done.returncode, done.stdout, done.stderr, files

    (by_itself, *plain), (under_defer, *deferred) = traces(), traces("defer")
    assert deferred == plain
    assert plain[2]["first"].endswith(b"row 5\n[(300,)]True")
    assert (by_itself, under_defer) == (6, 0)


def test_a_native_object_of_another_thread_is_not_finalized(tmp_path):
    """The collector lists neither such an object, nor a dict that holds nothing else."""
    code = """
        import ctypes
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        make = signature(("PyCapsule_New", ctypes.pythonapi))
        local, ready = threading.local(), threading.Event()
        destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: os.mkdir("finalized"))
        def keep():
            local.handle = make(1, None, destructor)
            ready.set()
            time.sleep(600)
        threading.Thread(target=keep, daemon=True).start()
        ready.wait()
        show([lazyaccel.ask(is_a_copy), os.listdir()])
        os._exit(0)
    """
    assert shown(BEGINNING, code, cwd=tmp_path) == [True, []]


def test_a_question_that_uses_the_hosts_files_is_put_to_the_host(tmp_path):
    definitions = """
        import sqlite3, tempfile
        out, source = tempfile.TemporaryFile("a+"), open(os.__file__, "rb", buffering=0)
        database = sqlite3.connect(f"{os.getpid()}.db")
        database.executescript("create table numbers (number); insert into numbers values (7)")
        uses = [
            lambda: print("question", file=out, flush=True),
            lambda: source.read(5).hex(),
            lambda: database.execute("select * from numbers").fetchall(),
        ]
        question = lambda index: uses[index]()
    """
    code = """
        print("host", file=out)
        found = [forked(lambda: question(1)), forked(lambda: question(2)), question(0)]
        show([*found, source.tell(), out.seek(0) or out.read()])
    """
    plain, deferred = both(definitions, code, cwd=tmp_path)
    assert (deferred, plain[1:]) == (plain, [[[7]], None, 5, "host\nquestion\n"])


@pytest.mark.parametrize("threads", [0, 1], ids=["alone", "beside its driver's thread"])
def test_a_copy_that_needs_another_threads_lock_is_made_again(threads, tmp_path):
    definitions = f"""
        lock = threading.Lock()
        def question():
            os.makedirs("asked", exist_ok=True)
            for _ in range({threads}):
                threading.Thread(target=time.sleep, args=[600], daemon=True).start()
            with lock:
                return is_a_copy()
        def release():
            while not os.path.exists("asked"):
                time.sleep(0.01)
            lock.release()
    """
    code = "lock.acquire(); threading.Thread(target=release).start(); show(question())"
    assert shown(BEGINNING, definitions, DEFER, code, cwd=tmp_path) is True


def test_a_question_does_not_wait_for_a_full_stdout():
    code = """
        import select
        reader, writer = os.pipe()
        real, sys.stdout = sys.stdout, open(writer, "w")
        threading.Thread(target=print, args=["x" * 10**6], daemon=True).start()
        select.select([reader], [], [])
        print(json.dumps([question(), lazyaccel.ask(is_a_copy)]), file=real, flush=True)
        os._exit(0)
    """
    assert shown(BEGINNING, "question = lambda: is_a_copy()", DEFER, code) == [True, True]


def test_a_question_may_multiply_matrices_and_start_a_helper():
    """NVIDIA's driver may fork too, which runs OpenBLAS's fork handler."""
    needs.module("numpy")
    definitions = """
        import numpy, subprocess
        matrix = numpy.ones((400, 400))
        def question():
            subprocess.run(["true"], preexec_fn=int)
            return [(matrix @ matrix)[0, 0], is_a_copy()]
        question()
    """
    found = both(definitions, "show(question())", env={"OPENBLAS_NUM_THREADS": 2})
    assert found == [[400, False], [400, True]]


def test_a_native_exit_in_the_copy_does_none_of_the_hosts_exit_work(tmp_path):
    code = """
        import ctypes
        libc = ctypes.CDLL(None)
        os.mkdir(name := b"scratch")
        libc["__cxa_atexit"](libc.rmdir, name, None)
        try:
            lazyaccel.ask(libc.exit, 3)
        except lazyaccel.LazyAccelError as error:
            show([str(error)[-6:], os.listdir()])
        os._exit(0)
    """
    assert shown(BEGINNING, code, cwd=tmp_path) == ["code 3", ["scratch"]]


def test_the_hosts_own_reaper_never_meets_the_copy():
    code = """
        import signal
        signalled = []
        signal.signal(signal.SIGCHLD, lambda *_: signalled.append(1))
        show([question(), signalled])
    """
    assert shown(BEGINNING, "question = lambda: is_a_copy()", DEFER, code) == [True, []]


def test_on_an_unknown_processor_no_native_handler_runs_either():
    if not hasattr(ctypes.CDLL(None), "_Fork"):
        pytest.skip("needs glibc 2.34")
    code = """
        import ctypes
        from lazyaccel._defer import _copy
        _copy._SYS_CLONE, ran = {}, []
        hook = ctypes.CFUNCTYPE(None)(lambda: ran.append(1))
        ctypes.CDLL(None)["__register_atfork"](hook, None, None, None)
        show([question(), ran])
    """
    assert shown(BEGINNING, "question = lambda: is_a_copy()", DEFER, code) == [True, []]


def test_a_thread_that_is_stuck_in_an_import_does_not_hold_up_the_host():
    code = """
        question("loads what it needs")
        inside, asked = threading.Event(), threading.Event()
        class Finder:
            def find_spec(self, name, *rest):
                if name == "colorsys":
                    inside.set(), asked.wait()
        sys.meta_path.insert(0, Finder())
        threading.Thread(target=__import__, args=["colorsys"]).start()
        inside.wait()
        show(question(7))
        asked.set()
    """
    assert shown(BEGINNING, "question = lambda value: value", DEFER, code) == 7


@pytest.mark.wheels
def test_a_question_from_a_loguru_sink_and_beside_an_exporter(tmp_path):
    definitions = """
        from loguru import logger
        from opentelemetry.sdk.metrics import MeterProvider, export
        class Exporter(export.ConsoleMetricExporter):
            def export(self, *arguments, **options):
                os.makedirs(str(os.getpid()), exist_ok=True)
        provider = MeterProvider([export.PeriodicExportingMetricReader(Exporter(), 20)])
        provider.get_meter("shop").create_counter("orders").add(1)
        question = lambda: time.sleep(0.3) or is_a_copy()
    """
    code = """
        found = []
        logger.add(lambda message: found.append(question()))
        logger.info("step")
        provider.shutdown()
        show([found, os.listdir() == [str(os.getpid())]])
    """
    assert shown(BEGINNING, definitions, DEFER, code, cwd=tmp_path) == [[True], True]


def test_a_question_that_writes_to_shared_memory_is_put_to_the_host(tmp_path):
    """A copy would tell SQLite's shared index of rows that it could not write to the log."""
    definitions = """
        import multiprocessing, resource, sqlite3
        resource.setrlimit(resource.RLIMIT_CORE, resource.getrlimit(resource.RLIMIT_CORE)[1:] * 2)
        database = sqlite3.connect(f"{os.getpid()}.db", isolation_level=None)
        database.executescript("pragma journal_mode = wal; create table calls (number)")
        calls = multiprocessing.Value("i")
        def question():
            database.execute("insert into calls values (1)")
            with calls.get_lock():
                calls.value += 1
    """
    code = """
        question()
        rows = sqlite3.connect(f"{os.getpid()}.db").execute("select * from calls").fetchall()
        show([rows, calls.value, [name for name in os.listdir() if ".db" not in name]])
    """
    assert both(definitions, code, cwd=tmp_path) == [[[[1]], 1, []]] * 2


def test_a_question_that_went_astray_is_not_put_to_a_copy_again(tmp_path):
    definitions = """
        out = open("out", "wb", buffering=0)
        question = lambda: os.makedirs(str(os.getpid()), exist_ok=True) or out.write(b"x")
    """
    code = "show([question(), question(), question(), len(os.listdir())])"
    assert shown(BEGINNING, definitions, DEFER, code, cwd=tmp_path) == [1, 1, 1, 3]


def test_a_question_may_read_shared_memory():
    definitions = (
        "import mmap; shared = mmap.mmap(-1, 1); question = lambda: [shared[0], is_a_copy()]"
    )
    assert both(definitions, "shared[0] = 7; show(question())") == [[7, False], [7, True]]


@pytest.mark.parametrize(
    "use",
    [
        "near.sendall(b'?') or near.recv(1)[0]",
        "pool.submit(int, '33').result(timeout=0.2 if is_a_copy() else 60)",
    ],
    ids=["socket", "thread"],
)
def test_a_question_that_misses_its_hosts_help_is_put_to_the_host(use):
    definitions = f"""
        import socket
        from concurrent.futures import ThreadPoolExecutor
        (near, far), pool = socket.socketpair(), ThreadPoolExecutor(1)
        pool.submit(far.sendall, b"!").result()
        def question():
            try:
                return {use}
            except ConnectionError if "pool" in {use!r} else OSError:
                return 0
    """
    assert both(definitions, "show(question())") == [33, 33]


@pytest.mark.parametrize(
    ("take", "wait_for_its_end"),
    [
        ("other, held = os.openpty()", "select.select([other], [], [])"),
        ("held = lock(os.open('.', os.O_RDONLY))", "lock(os.open('.', os.O_RDONLY))"),
        ("held = lock(os.open('file', os.O_CREAT))", "lock(os.open('file', os.O_RDONLY))"),
        ("other, held = os.pipe()", "os.read(other, 1)"),
        ("other, held = map(socket.detach, socketpair())", "os.read(other, 1)"),
    ],
    ids=["terminal", "locked folder", "locked file", "pipe", "socket"],
)
def test_the_copy_keeps_nothing_of_the_hosts_open(take, wait_for_its_end, tmp_path):
    definitions = """
        import fcntl, select
        from socket import socket, socketpair
        lock = lambda number: fcntl.flock(number, fcntl.LOCK_EX) or number
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.01)
        def question():
            os.makedirs("asked", exist_ok=True)
            wait_for("closed")
            return is_a_copy()
    """
    code = f"""
        {take}
        def close():
            wait_for("asked")
            os.close(held)
            {wait_for_its_end}
            os.mkdir("closed")
        threading.Thread(target=close).start()
        show(question())
    """
    assert shown(BEGINNING, definitions, DEFER, code, cwd=tmp_path) is True


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="gc.freeze() writes to each object"
)
def test_the_copy_does_not_double_the_hosts_memory():
    definitions = """
        def question():
            sizes = dict(line.split()[:2] for line in open("/proc/self/smaps_rollup"))
            return int(sizes["Private_Dirty:"]) / int(sizes["Rss:"])
        rows = [[number] for number in range(500_000)]
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    """
    assert shown(BEGINNING, definitions, DEFER, "show(question())") < 0.3


@pytest.mark.wheels
@pytest.mark.parametrize(
    "patch",
    [
        "from gevent import monkey, spawn; monkey.patch_all()",
        "import eventlet; from eventlet import spawn; eventlet.monkey_patch()",
    ],
    ids=["gevent", "eventlet"],
)
def test_no_other_greenlet_runs_during_a_question(patch):
    definitions = f"{patch}\nran = []\nquestion = lambda: is_a_copy() and not time.sleep(0.2)"
    code = "spawn(ran.append, 1); show([question(), ran])"
    assert both(definitions, code) == [[False, []], [True, []]]
