"""`defer(clean_workers=True)` and `lazyaccel run --clean-workers`, on unedited programs."""

import json
import textwrap

import pytest

from support import needs
from support.running import cli, program, run, shown

pytestmark = [pytest.mark.slow, needs.linux]

START = """
import concurrent.futures, ctypes, multiprocessing, os, sys
def use_the_gpu(*_):
    return ctypes.CDLL("libcuda.so.1").cuInit(0)
"""


@pytest.fixture
def cured(tmp_path):
    def run_script(code, *flags):
        (tmp_path / "script.py").write_text(START + textwrap.dedent(code))
        return cli("run", *(flags or ["--clean-workers"]), "script.py", cwd=tmp_path)

    return run_script


def test_multiprocessing_is_imported_only_by_the_program():
    code = """
        import lazyaccel, sys
        lazyaccel.defer(clean_workers=True), lazyaccel.defer()
        found = ["multiprocessing" in sys.modules]
        lazyaccel.Pool  # Its import brings multiprocessing's.
        import multiprocessing
        found += [multiprocessing.get_start_method(allow_none=True)]
        show([*found, multiprocessing.get_context().Process.__name__])
    """
    assert shown(code) == [False, None, "CleanProcess"]


def test_every_kind_of_worker_can_use_the_gpu_after_its_parent(cured, working_cuda):
    code = """
        def report(queue, lock):
            with lock:
                queue.put(use_the_gpu())
        if __name__ == "__main__":
            found = []
            contexts = multiprocessing, multiprocessing.get_context("fork")
            made_early = [(each, each.Queue(), each.Lock()) for each in contexts]
            use_the_gpu()
            for context, queue, lock in made_early:
                context.Process(target=report, args=(queue, lock)).start()
                found.append(queue.get())
                with context.Pool(2) as pool:
                    found += pool.map(use_the_gpu, [0])
                with concurrent.futures.ProcessPoolExecutor(1, context.get_context()) as pool:
                    found.append(pool.submit(use_the_gpu).result())
            print(found)
    """
    forking = f"multiprocessing.set_start_method('fork')\n{textwrap.dedent(code)}"
    assert cured(forking, "--").stdout == "[3, 3, 3, 3, 3, 3]\n"
    for done in map(cured, (code, forking)):
        assert (done.stdout, done.stderr) == ("[0, 0, 0, 0, 0, 0]\n", "")


def test_a_fork_that_is_asked_for_is_real_while_it_is_safe(cured):
    code = """
        def inherited(_):
            return STATE
        STATE = {}
        STATE["pid"] = os.getpid()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(inherited, [0]) == [STATE], pool._ctx.get_start_method())
    """
    assert cured(code).stdout == "True fork\n"


def test_what_spawn_refuses_travels_by_value(cured):
    needs.module("cloudpickle")
    code = """
        model = None
        def load(value):
            global model
            model = value
        def predict(number):
            return model * number
        def main(offset):
            class Local:
                pass
            queue = multiprocessing.Queue()
            multiprocessing.Process(target=lambda: queue.put([Local(), offset])).start()
            made, value = queue.get()
            with multiprocessing.Pool(1, lambda: load(offset)) as pool:
                print(type(made) is Local, value, pool.map(predict, [2]), pool.map(guarded, [1]))
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                print(pool.submit(lambda: guarded(offset)).result())
        if __name__ == "__main__":
            step = 10
            def guarded(number):
                return number + step
            main(3)
    """
    done = cured(code)
    assert (done.stdout, done.stderr) == ("True 3 [6] [11]\n13\n", "")


def test_a_worker_has_the_globals_that_a_forked_one_would(cured):
    needs.module("cloudpickle")
    code = """
        scale, offset, options, state, unused = 1, 0, {"sign": 1}, {}, []
        class Shift:
            def __call__(self, number):
                return number + offset
        shift = Shift()
        def job(number):
            with total.get_lock():
                total.value += 1
            return shift(number * scale) * options["sign"] * state.get("factor", 1)
        def report():
            results.put(job(1))
        def start():
            state["factor"] = 2
        def main():
            global offset
            offset = 3
            options.update(sign=-1), unused.append(Unwelcome())
            with multiprocessing.Pool(2, start) as pool:
                print(pool.map(job, [1, 2]))
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                print(pool.submit(job, 2).result())
            multiprocessing.Process(target=lambda: report()).start()
            print(results.get(), total.value)
        class Unwelcome:
            def __reduce__(self):
                os._exit(1)
        if __name__ == "__main__":
            scale, total, results = 10, multiprocessing.Value("i"), multiprocessing.Queue()
            main()
    """
    forked = cured(f"multiprocessing.set_start_method('fork')\n{textwrap.dedent(code)}", "--")
    assert forked.stdout == "[-26, -46]\n-23\n-13 4\n"
    done = cured(code)
    assert (done.stdout, done.stderr) == (forked.stdout, "")


def test_a_global_that_cannot_be_sent_is_named_if_the_guard_set_it(cured):
    code = """
        import threading
        lock, log = threading.Lock(), None
        def job(_):
            with lock:
                return log
        if __name__ == "__main__":
            log = threading.Lock()
            with lock, multiprocessing.Pool(2) as pool:
                print(pool.map(job, [0]))
    """
    done = cured(code)
    assert (done.stdout, done.stderr.count("RuntimeWarning:")) == ("[None]\n", 1)
    assert "the script's 'log': cannot pickle" in done.stderr


@pytest.mark.parametrize(("ending", "runs"), [("", 1), ("if __name__ == '__main__': pass", 2)])
def test_a_missing_guard_gets_one_error_that_names_the_script(ending, runs, cured):
    done = cured(f"print('run', flush=True)\nmultiprocessing.Pool(4).map(abs, [1])\n{ending}")
    assert (done.returncode, done.stdout) == (1, "run\n" * runs)
    assert "script.py" in (last := done.stderr.splitlines()[-1])
    assert 'if __name__ == "__main__":' in last
    assert done.stderr.count("most recent call last") == runs  # The worker's is the cause.


def test_an_object_that_cannot_be_sent_is_named(cured):
    code = """
        import sqlite3, types
        class Records:
            def __init__(self):
                self.index = types.SimpleNamespace(database=sqlite3.connect(":memory:"))
        if __name__ == "__main__":
            multiprocessing.Pool(4, print, [Records()])
    """
    last = cured(code).stderr.splitlines()[-1]
    assert "cannot send Records.index.database, an object of type 'Connection'," in last


def test_one_template_holds_what_the_program_has_imported(cured, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "late.py").write_text("import os; BY = os.getpid()")
    (site / "busy.py").write_text(
        "import threading as t\nt.Thread(target=t.Event().wait, daemon=True).start()"
    )
    code = """
        sys.path.append("site-packages")
        def importer():
            return sys.modules["late"].BY, os.getpid(), "busy" in sys.modules
        if __name__ == "__main__":
            import busy, late
            found = []
            for epoch in range(2):
                with multiprocessing.Pool(1) as pool:
                    found.append(pool.apply(importer))
            (first, worker, has_busy), (second, _, _) = found
            print(worker != first == second != late.BY, has_busy)
    """
    done = cured(code)
    assert (done.stdout, done.stderr) == ("True False\n", "")


@pytest.mark.wheels
def test_a_program_that_has_trained_is_cured(on_gpu):
    needs.module("cloudpickle")
    on_gpu("H100")
    done = run("-m", "lazyaccel", "run", "--clean-workers", program("trained"), timeout=170)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "epochs": [[["cuda:0", "cuda:0"]] * 2] * 2,
        "pool": ["cuda:0"],
        "executor": "cuda:0",
        "steps": [6, 5],
    }


@pytest.mark.wheels
@pytest.mark.full
def test_datasets_map_is_cured(cured, working_cuda, monkeypatch):
    needs.module("datasets")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = """
        import datasets
        if __name__ == "__main__":
            use_the_gpu()
            rows = datasets.Dataset.from_dict({"x": [1, 2]})
            print(list(rows.map(lambda row: {"x": use_the_gpu()}, num_proc=2)["x"]))
    """
    done = cured(code)
    assert done.stdout == "[0, 0]\n", done.stderr


@pytest.mark.wheels
def test_the_multiprocess_package_spawns_and_checks_the_guard(cured, working_cuda):
    needs.module("multiprocess")
    code = """
        import multiprocess
        if __name__ == "__main__":
            use_the_gpu()
            for context in multiprocess, multiprocess.get_context("fork"):
                with context.Pool(1) as pool:
                    print(pool.apply(use_the_gpu))
    """
    assert cured(code).stdout == "0\n0\n"
    unguarded = cured(code.replace('__name__ == "__main__"', "True"))
    assert 'if __name__ == "__main__":' in unguarded.stderr.splitlines()[-1]
