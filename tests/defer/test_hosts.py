"""A question never harms its host. The judge is the same program without defer()."""

import ctypes
import gzip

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
        show([question(0), question(1), question(2), source.tell(), out.seek(0) or out.read()])
    """
    plain, deferred = both(definitions, code, cwd=tmp_path)
    assert (deferred, plain[2:]) == (plain, [[[7]], 5, "host\nquestion\n"])


def test_the_copy_does_not_keep_the_hosts_pipe_open(tmp_path):
    definitions = """
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.01)
        def question():
            os.mkdir("asked")
            wait_for("closed")
            return is_a_copy()
    """
    code = """
        reader, writer = os.pipe()
        def close():
            wait_for("asked")
            os.close(writer)
            os.read(reader, 1)
            os.mkdir("closed")
        threading.Thread(target=close).start()
        show(question())
    """
    assert shown(BEGINNING, definitions, DEFER, code, cwd=tmp_path) is True


def test_a_copy_that_needs_another_threads_lock_is_made_again(tmp_path):
    definitions = """
        lock = threading.Lock()
        def question():
            os.makedirs("asked", exist_ok=True)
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


def test_a_question_may_multiply_matrices():
    needs.module("numpy")
    definitions = """
        import numpy
        matrix = numpy.ones((400, 400))
        question = lambda: [(matrix @ matrix)[0, 0], is_a_copy()]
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
