"""lazyaccel.get_context() and Pool(preload=...), with real templates."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import textwrap

import pytest

import lazyaccel
from support import needs
from support.children import is_running, started, until
from support.machine import gpu_uuid
from support.running import HOME, IS_ROOT, TESTS, program, run, shown

START = f"""
import os, sys, signal, warnings, multiprocessing, lazyaccel
sys.path += {[str(TESTS), str(TESTS / "programs")]!r}
from support import children
from template_jobs import ask, evaluate, loaded, start_cuda, template
context = lazyaccel.get_context(import_once=["template_jobs"])
"""
EAGER = "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)\n"


def outcome(code, **options):
    return shown(START, code, **options)


@pytest.fixture
def script(tmp_path):
    def write(code):
        (tmp_path / "script.py").write_text(START + textwrap.dedent(code))
        return tmp_path / "script.py"

    return write


@pytest.fixture
def gated(install):
    """A module whose import waits for the file `go`. `importer()` waits for the importer's pid."""
    source = """if True:
        import os, pathlib, time
        pathlib.Path("pid").write_text(str(os.getpid())), os.rename("pid", "importer")
        while not os.path.exists("go"):
            time.sleep(0.01)"""
    install({"gated.py": source})
    return """
        import threading
        def importer():
            children.until(lambda: os.path.exists("importer"))
            return int(open("importer").read())
    """


@pytest.mark.parametrize(
    ("preload", "kind"),
    [
        *((bad, TypeError) for bad in ("torch", None, [os], [b"os"])),
        *(([bad], ValueError) for bad in ("", ".torch", "src/model.py")),
    ],
)
def test_a_bad_preload_is_named(preload, kind):
    for make in (lazyaccel.get_context, lazyaccel.Pool):
        for argument in ("preload", "import_once"):
            with pytest.raises(kind, match=argument):
                make(**{argument: preload})


@pytest.mark.parametrize(("name", "value"), [("platform", "darwin"), ("frozen", True)])
def test_where_fork_cannot_be_trusted_it_is_spawn(name, value, monkeypatch):
    get_context = lazyaccel.get_context
    monkeypatch.setattr(sys, name, value, raising=False)
    assert get_context(["json"]) is multiprocessing.get_context("spawn")


@needs.not_linux
def test_on_windows_and_macos_it_is_spawn():
    assert lazyaccel.get_context(["json"]) is multiprocessing.get_context("spawn")


@pytest.mark.slow
def test_everything_that_takes_a_context_works(script):
    code = """
        from concurrent.futures import ProcessPoolExecutor
        class Doubler(context.Process):
            def run(self):
                with self.lock:
                    self.value.value *= 2
                self.queue.put(self.name)
                sys.exit(7)
        if __name__ == "__main__":
            worker = Doubler(name="doubler")
            worker.lock, worker.queue = context.Lock(), context.Queue()
            worker.value = context.Value("i", 21)
            worker.start()
            print(worker.queue.get(), worker.join() or worker.exitcode, worker.value.value)
            with context.Pool(2, maxtasksperchild=1) as pool:
                print(pool.map(abs, [-1, -2, -3]))
            with ProcessPoolExecutor(2, mp_context=context) as pool:
                print(pool.submit(ask, context, abs, -4).result())  # a worker's own worker
            with context.Manager() as manager:
                print(ask(context, len, manager.list("abcde")))
            with lazyaccel.Pool(1, import_once=["template_jobs"]) as pool:
                print(pool.submit(abs, -6).result())
    """
    done = run("-W", "error", "-X", "dev", script(code))
    assert (done.stdout, done.stderr) == ("doubler 7 42\n[1, 2, 3]\n4\n5\n6\n", "")


@pytest.mark.slow
def test_type_checkers_accept_it(tmp_path):
    needs.module("mypy")
    code = """if True:
        import concurrent.futures, lazyaccel
        context = lazyaccel.get_context(preload=["json"])
        context.Process(target=print).start()
        context.Pool(2).close()
        concurrent.futures.ProcessPoolExecutor(mp_context=context)"""
    options = ["--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    code += "\n        context.no_such_name"  # Its type is not Any.
    errors = run("-m", "mypy", *options, "-c", code, cwd=HOME).stdout.splitlines()[:-1]
    assert ["no_such_name" in error for error in errors] == [True]


@needs.linux
@pytest.mark.slow
class TestForked:
    def test_one_template_serves_all_and_the_standard_state_is_left_alone(self):
        code = """
            from concurrent.futures import ProcessPoolExecutor
            from multiprocessing import forkserver
            idle = children.holdings()["child"]
            again = lazyaccel.get_context(import_once=iter(["template_jobs"]))
            pids = {ask(context, template), ask(again, template)}
            with ProcessPoolExecutor(1, mp_context=context) as pool:
                pids.add(pool.submit(template).result())
            with context.Pool(1) as pool:
                pids.add(pool.apply(template))
            method = multiprocessing.get_start_method(allow_none=True)
            standard = forkserver._forkserver
            show([idle, len(pids - {None}), len(pids), method, standard._forkserver_pid])
            assert standard._preload_modules == ["__main__"]
            assert ask(multiprocessing.get_context("forkserver"), template) is None
        """
        assert outcome(code) == [False, 1, 1, None, None]

    def test_workers_of_a_poisoned_parent_can_start_the_real_driver(self, real_libcuda):
        code = """
            start_cuda()
            lazyaccel.on_unsafe_fork("raise")
            with lazyaccel.Pool(1, import_once=["template_jobs"]) as pool:
                found = [ask(context, start_cuda), pool.submit(start_cuda).result()]
            show([lazyaccel.is_fork_safe(), *found, ask(context, start_cuda)])
        """
        assert outcome(code) == [False, *[[True, 100]] * 3]

    def test_a_worker_takes_the_parents_state_at_its_start(self, install, tmp_path, machine):
        machine.nvidia(4)
        counting = "import lazyaccel, os; lazyaccel.device_count('cuda'); os.environ['SET'] = 'x'"
        install({"counting.py": counting})
        (tmp_path / "late.py").touch()
        code = """
            context = lazyaccel.get_context(import_once=["counting"])
            os.environ["GONE"] = "soon"
            ask(context, os.getpid)
            del os.environ["GONE"]
            os.environ["CUDA_VISIBLE_DEVICES"] = "2"
            os.chdir(os.environ["FOLDER"])
            sys.path.append(os.getcwd())
            os.sched_setaffinity(0, [cpu := max(os.sched_getaffinity(0))])
            show(ask(context, evaluate, f'''[
                lazyaccel.device_count("cuda"), os.getenv("GONE"), os.getenv("SET"), os.getcwd(),
                __import__("late").__name__, os.sched_getaffinity(0) == {{{cpu}}}]'''))
        """
        found = outcome(code, env={"FOLDER": tmp_path})
        assert found == [1, None, "x", str(tmp_path), "late", True]

    def test_a_worker_takes_the_umask_limits_and_priority_that_were_set_late(self, install):
        install({"limiting.py": "from resource import *\nsetrlimit(RLIMIT_MSGQUEUE, (7, 7))"})
        code = """
            import resource
            context = lazyaccel.get_context(import_once=["limiting"])
            ask(context, os.getpid)
            os.umask(0o057)
            resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))
            niceness = os.nice(1)
            show([
                ask(context, os.umask, 0), ask(context, os.nice, 0) == niceness,
                ask(context, resource.getrlimit, resource.RLIMIT_NOFILE),
                ask(context, resource.getrlimit, resource.RLIMIT_MSGQUEUE),
            ])
        """
        assert outcome(code) == [0o057, True, [300, 400], [7, 7]]

    def test_a_pin_or_a_simulation_made_late_holds(self, machine):
        machine.nvidia(4)
        code = """
            import lazyaccel.testing
            def seen():
                return [each.uuid for each in ask(context, lazyaccel.devices, "cuda")]
            found = [seen()]
            with lazyaccel.testing.simulate(cuda=2):
                found.append(len(seen()))
            lazyaccel.pin(3, backend="cuda")
            show([*found, seen()])
        """
        assert outcome(code) == [list(map(gpu_uuid, range(4))), 2, [gpu_uuid(3)]]

    def test_a_worker_can_import_what_a_spawned_one_could(self, install, tmp_path):
        extending = "import sys; sys.path.insert(0, 'ahead'); sys.path.append('behind')"
        install({"extending.py": extending})
        code = """
            sys.path.insert(0, os.path.abspath("generated"))
            context = lazyaccel.get_context(import_once=["extending"])
            ask(context, os.getpid)
            os.mkdir("generated"), open("generated/kernel.py", "w")
            question = "[__import__('kernel').__name__, sys.path[0], sys.path[-1]]"
            with lazyaccel.Pool(1, import_once=["extending"]) as pool:
                show([ask(context, evaluate, question), pool.submit(evaluate, question).result()])
        """
        assert outcome(code, cwd=tmp_path) == [["kernel", "ahead", "behind"]] * 2

    def test_a_worker_takes_the_parents_streams_at_its_start(self, install, tmp_path):
        install({"noisy.py": "import ctypes; print('Python'); ctypes.CDLL(None).puts(b'C')"})
        code = """
            context = lazyaccel.get_context(import_once=["noisy"])
            ask(context, print, "before")
            kept = os.dup(1)
            os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)
            ask(context, print, "after")
            os.close(1)
            ask(context, print, "nowhere")
            os.dup2(kept, 1)
            ask(context, os.write, 2, b"error")
        """
        done = run("-c", START + textwrap.dedent(code), cwd=tmp_path)
        assert (sorted(done.stdout.split()), done.stderr) == (["C", "Python", "before"], "error")
        assert (tmp_path / "log").read_text() == "after\n"

    def test_what_the_parent_has_printed_comes_first(self, monkeypatch):
        monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
        done = run("-c", START + "print('parent'); ask(context, print, 'worker')")
        assert done.stdout == "parent\nworker\n"

    def test_a_worker_reads_the_parents_input(self):
        code = """
            ask(context, os.getpid)
            reader, writer = os.pipe()
            os.dup2(reader, 0), os.write(writer, b"typed")
            show(ask(context, os.read, 0, 5).decode())
        """
        assert outcome(code) == "typed"

    def test_the_main_script_can_be_imported_once(self, script):
        code = """
            print(multiprocessing.current_process().name == "MainProcess")
            context = lazyaccel.get_context(import_once=["__main__"])
            def job():
                return sys.argv[1]
            if __name__ == "__main__":
                with lazyaccel.Pool(1, import_once=["__main__"]) as pool:
                    print(ask(context, job), ask(context, job), pool.submit(job).result())
        """
        done = run("-u", script(code), "x")
        assert (done.stdout, done.stderr) == ("True\nFalse\nFalse\nx x x\n", "")

    @pytest.mark.parametrize("preload", ["json", "__main__"])
    def test_a_worker_may_start_after_the_scripts_last_line(self, preload, script):
        code = f"""
            def job():
                return "found"
            def late():
                children.until(lambda: "__file__" not in globals())
                print(ask(lazyaccel.get_context([{preload!r}]), job))
            if __name__ == "__main__":
                __import__("threading").Thread(target=late).start()
        """
        done = run(script(code))
        assert (done.stdout, done.stderr) == ("found\n", "")

    def test_an_exit_handler_may_start_a_worker(self):
        early = "import atexit; atexit.register(lambda: show(ask(context, abs, -2)))"
        assert shown(early, START, "ask(context, abs, -1)") == 2

    @pytest.mark.parametrize("preload", ["json", "__main__"])
    def test_an_unguarded_script_gets_the_standard_advice(self, preload, script):
        done = run(script(f"ask(lazyaccel.get_context([{preload!r}]), abs, 1)"))
        assert done.returncode == 1
        assert "if __name__ == '__main__':" in done.stderr

    @pytest.mark.parametrize(
        ("source", "words"),
        [
            ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
            ("raise SystemExit(2)", "SystemExit: 2"),
            ("import os; os.kill(os.getpid(), 9)", "the process was killed by SIGKILL"),
        ],
    )
    def test_a_preload_that_fails_is_named(self, source, words, install):
        install({"broken.py": source})
        code = """
            from concurrent.futures.process import BrokenProcessPool
            try:
                ask(lazyaccel.get_context(import_once=["json", "broken"]), abs, 1)
            except lazyaccel.LazyAccelError as error:
                found = [str(error), str(error.__cause__)]
            error = lazyaccel.Pool(1, import_once=["broken"]).submit(abs, 1).exception()
            assert isinstance(error, BrokenProcessPool)
            show([*found, str(error)])
        """
        error, cause, from_pool = outcome(code)
        assert error == f"cannot preload 'broken': {words}"
        assert 'broken.py", line 1' in cause or "SIGKILL" in words
        assert from_pool.endswith(error)

    def test_a_module_that_starts_the_runtime_is_left_out(self, real_libcuda, install):
        install({"eager.py": EAGER, "its_user.py": "import eager", "innocent.py": ""})
        code = """
            names = ["eager", "innocent", "its_user"]
            context = lazyaccel.get_context(import_once=names)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = [ask(context, loaded, *names), ask(context, start_cuda)]
                found.append(ask(context, evaluate, "__import__('its_user').__name__"))
            show([found, [str(each.message) for each in caught]])
        """
        found, (warning,) = outcome(code)
        assert found == [["innocent"], [True, 100], "its_user"]
        assert "eager, its_user: cuda was started" in warning

    @pytest.mark.parametrize("policy", ["ignore", "raise"])
    def test_the_template_is_checked_at_every_fork(self, policy, working_cuda, install, tmp_path):
        late = f"""if True:
            import ctypes, os
            def start():
                if os.path.exists("go"):
                    ctypes.CDLL("libcuda.so.1").cuInit(0)
            os.register_at_fork(after_in_parent=start)
            __import__("lazyaccel").on_unsafe_fork({policy!r})"""
        install({"late.py": late})
        code = """
            context = lazyaccel.get_context(import_once=["late"])
            found = [ask(context, loaded, "late")]
            open("go", "w").close()
            with warnings.catch_warnings(record=True) as caught:
                found += [ask(context, start_cuda), ask(context, loaded, "late")]
            show([found, [str(each.message) for each in caught]])
        """
        found, (warning,) = outcome(code, cwd=tmp_path)
        assert found == [["late"], [True, 0], []]
        assert "late: cuda was started" in warning

    def test_an_interpreter_that_begins_spoilt_is_refused(self, working_cuda, install):
        install({"sitecustomize.py": EAGER})
        done = run("-c", START + "ask(context, abs, 1)")
        assert "before anything was preloaded, cuda was started" in done.stderr

    def test_a_killed_template_is_replaced_and_its_workers_end_as_they_would_have(self, tmp_path):
        code = """
            first = ask(context, template)
            endings = ["0", "sys.exit(4)", "os._exit(5)", "os.kill(os.getpid(), 9)", "1"]
            hold = "__import__('support.children').children.hold('.', '{}'), {}"
            workers = [
                context.Process(target=evaluate, args=[hold.format(*each)])
                for each in enumerate(endings)
            ]
            for number, worker in enumerate(workers):
                worker.start(), children.until(lambda: os.path.exists(str(number)))
            os.kill(first, signal.SIGKILL)
            children.until(lambda: not children.is_running(first))
            assert ask(context, template) not in (first, None)
            assert all(worker.is_alive() for worker in workers)
            workers[-1].terminate()
            for number in range(4):
                open(f"{number}.go", "w")
            show([worker.join() or worker.exitcode for worker in workers])
        """
        assert outcome(code, cwd=tmp_path) == [0, 4, 5, -signal.SIGKILL, -signal.SIGTERM]

    def test_a_pool_outlives_its_template_and_so_does_a_watch_on_the_parent(self):
        code = """
            with lazyaccel.Pool(1, import_once=["template_jobs"]) as pool:
                def parent():
                    return pool.submit(evaluate, "os.getppid()").result()
                first, before = pool.submit(template).result(), parent()
                os.kill(first, signal.SIGKILL)
                children.until(lambda: not children.is_running(first))
                found = [parent() == before == os.getpid()]
                found.append(str(pool.submit(children.exit_3).exception()))
                show([*found, pool.submit(template).result() not in (first, None)])
        """
        assert outcome(code) == [True, "the worker for exit_3() exited with code 3.", True]

    def test_a_template_keeps_nothing_in_the_temporary_folder(self, tmp_path):
        code = "ask(context, abs, -1); show(os.listdir(os.environ['TMPDIR']))"
        assert outcome(code, env={"TMPDIR": tmp_path}) == []

    def test_a_preloaded_modules_lock_is_not_leaked(self, install):
        install({"locking.py": "import lazyaccel; lock = lazyaccel.get_context().Lock()"})
        done = run("-c", START + "ask(lazyaccel.get_context(import_once=['locking']), abs, 1)")
        assert (done.returncode, done.stderr) == (0, "")

    @pytest.mark.parametrize("kind", ["TemporaryDirectory", "NamedTemporaryFile"])
    def test_a_preloaded_modules_temporary_file_lasts_as_long_as_its_template(self, kind, install):
        install({"scratch.py": f"import tempfile; kept = tempfile.{kind}()"})
        code = """
            question = "sys.modules['scratch'].kept.name"
            with lazyaccel.Pool(1, import_once=["scratch"]) as pool:
                own = pool.submit(evaluate, question).result()
            shared = ask(lazyaccel.get_context(import_once=["scratch"]), evaluate, question)
            show([os.path.exists(own), os.path.exists(shared), shared])
        """
        *existed, folder = outcome(code)
        assert [*existed, os.path.exists(folder)] == [False, True, False]

    def test_a_preloaded_module_may_leave_a_child(self, install):
        install({"untidy.py": "import subprocess; child = subprocess.Popen(['sleep', '600'])"})
        code = """
            context = lazyaccel.get_context(import_once=["template_jobs", "untidy"])
            first = ask(context, template)
            os.kill(child := ask(context, evaluate, "sys.modules['untidy'].child.pid"), 9)
            children.until(lambda: not os.path.exists(f"/proc/{child}"))
            show(ask(context, template) == first)
        """
        assert outcome(code, env={"PYTHONWARNINGS": "error"})

    def test_a_module_that_starts_a_thread_is_left_out(self, install):
        pool = "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1, 'io')"
        pool += "; pool.submit(int)"
        raw = "import _thread, time; _thread.start_new_thread(time.sleep, (600,))\n"
        raw += "while not _thread._count(): time.sleep(0.01)"
        install({"io_pool.py": pool, "raw.py": raw, "tidy.py": f"{pool}; pool.shutdown()"})
        code = """
            names = ["io_pool", "raw", "tidy"]
            context = lazyaccel.get_context(import_once=names)
            with warnings.catch_warnings(record=True) as caught:
                found = [ask(context, loaded, *names)]
            found.append(ask(context, evaluate, "__import__('io_pool').pool.submit(int).result()"))
            show([found, [str(each.message) for each in caught]])
        """
        found, (warning,) = outcome(code)
        assert found == [["tidy"], 0]
        assert "io_pool: it started a thread (io_0)" in warning
        assert "raw: it started a thread" in warning

    def test_what_is_written_at_exit_is_what_a_spawned_worker_writes(self, tmp_path):
        code = """
            import exit_work
            found = []
            for kind in ("spawn", "process", "pool"):
                os.mkdir(kind)
                if kind == "pool":
                    with lazyaccel.Pool(1, import_once=["exit_work"]) as pool:
                        pool.submit(exit_work.leave_unfinished, kind).result()
                else:
                    context = lazyaccel.get_context(import_once=["exit_work"])
                    chosen = multiprocessing.get_context(kind) if kind == "spawn" else context
                    ask(chosen, exit_work.leave_unfinished, kind)
                found.append({name: open(f"{kind}/{name}").read() for name in os.listdir(kind)})
            show(found)
        """
        spawned, *ours = outcome(code, cwd=tmp_path)
        assert spawned == dict.fromkeys(["atexit", "unclosed", "log", "del", "cycle", "c"], "x")
        assert ours == [spawned] * 2

    @pytest.mark.parametrize(
        "writing",
        [
            "out = open('out', 'w'); out.write('x')",
            "out = io.TextIOWrapper(open('out', 'wb', buffering=0)); out.write('x')",
            "out = sink(os.open('out', os.O_CREAT | os.O_WRONLY)); next(out)",
        ],
        ids=["file", "unbuffered", "generator"],
    )
    def test_what_a_preloaded_modules_global_holds_is_written(self, writing, install, tmp_path):
        source = f"""
            import io, os
            def sink(file, write=os.write):
                try:
                    yield
                finally:
                    write(file, b"x")
            def write():
                global out
                {writing}
        """
        install({"plain.py": textwrap.dedent(source)})
        code = (
            "import plain; ask(lazyaccel.get_context(import_once=['plain']), plain.write); show(0)"
        )
        outcome(code, cwd=tmp_path)
        assert (tmp_path / "out").read_text() == "x"

    @pytest.mark.parametrize(
        "flaw", ["threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "1 / 0"]
    )
    def test_a_template_that_never_forks_runs_the_exit_handlers(self, flaw, install, tmp_path):
        source = f"""if True:
            import atexit, os, threading, time
            atexit.register(time.sleep, 999)
            open("lock", "x").close(), atexit.register(os.unlink, "lock")
            {flaw}"""
        install({"locking.py": source})
        code = """
            try:
                show(ask(lazyaccel.get_context(import_once=["locking"]), abs, -1))
            except lazyaccel.LazyAccelError as error:
                show(str(error))
        """
        found = outcome(code, cwd=tmp_path, env={"PYTHONWARNINGS": "ignore"})
        assert "ZeroDivisionError" in found if flaw == "1 / 0" else found == 1
        assert not (tmp_path / "lock").exists()

    def test_no_worker_waits_for_a_preloaded_watchdog(self, install):
        install({"watched.py": "import faulthandler; faulthandler.dump_traceback_later(999)"})
        code = """
            context = lazyaccel.get_context(import_once=["watched"])
            worker = context.Process(target=sys.exit, args=[7])
            worker.start(), worker.join(30), show(worker.exitcode), worker.kill()
        """
        assert outcome(code) == 7

    def test_a_preloaded_modules_line_buffering_stays(self, install):
        install({"prompt.py": "import sys; sys.stdout.reconfigure(line_buffering=True)"})
        code = """
            job = "import os; print(7); os._exit(0)"
            worker = lazyaccel.get_context(import_once=["prompt"]).Process(target=exec, args=[job])
            worker.start(), worker.join()
        """
        assert outcome(code, env={"PYTHONUNBUFFERED": ""}) == 7

    def test_a_pool_preloads_with_the_folder_and_path_of_its_first_submit(self, tmp_path):
        (tmp_path / "first").mkdir()
        (tmp_path / "first/placed.py").write_text("import os; FOLDER = os.getcwd()")
        code = """
            with lazyaccel.Pool(1, import_once=["template_jobs", "placed"]) as pool:
                os.chdir("first"), sys.path.insert(0, os.getcwd())
                question = "sys.modules['placed'].FOLDER"
                first = pool.submit(evaluate, question)
                os.chdir(".."), sys.path.pop(0)
                pid = pool.submit(template).result()
                os.kill(pid, signal.SIGKILL)
                pool.submit(children.exit_3)
                show([first.result(), pool.submit(evaluate, question).result()])
        """
        assert outcome(code, cwd=tmp_path) == [str(tmp_path / "first")] * 2

    def test_new_workers_run_a_modules_new_code(self, install):
        site = install({"model/__init__.py": "from .part import VERSION"})
        code = """
            context = lazyaccel.get_context(import_once=["template_jobs", "model"])
            found, templates = [], []
            question = "sys.modules['model'].VERSION"
            for number in (1, 22):
                with open(os.environ["PART"], "w") as part:
                    part.write(f"VERSION = {number}")
                with lazyaccel.Pool(1, import_once=["template_jobs", "model"]) as pool:
                    found.append(pool.submit(evaluate, question).result())
                    found.append(ask(context, evaluate, question))
                    templates += [pool.submit(template).result(), ask(context, template)]
            show([found, list(map(children.is_running, templates))])
        """
        found, running = outcome(code, env={"PART": site / "model/part.py"})
        assert (found, running) == ([1, 1, 22, 22], [False, False, False, True])

    @pytest.mark.parametrize(("preload", "edited"), [("user", "space.part"), ("whole.part",) * 2])
    def test_new_workers_run_an_installed_modules_new_code(self, preload, edited, tmp_path):
        site = tmp_path / "site-packages"
        (site / "space").mkdir(parents=True), (site / "whole").mkdir()
        (site / "whole/__init__.py").touch(), (site / "user.py").write_text("import space.part")
        code = f"""
            sys.path.append(os.getcwd())
            context, found = lazyaccel.get_context([{preload!r}]), []
            for number in (1, 22):
                with open("{edited.replace(".", "/")}.py", "w") as part:
                    part.write(f"VERSION = {{number}}")
                found.append(ask(context, evaluate, "sys.modules[{edited!r}].VERSION"))
            show(found)
        """
        assert outcome(code, cwd=site) == [1, 22]

    def test_set_executable_is_followed(self):
        code = """
            context.set_executable(sys.executable)
            sys.executable, found = "/bin/false", [ask(context, abs, -1)]
            for preload in ([], ["json"]):
                with lazyaccel.Pool(1, preload=preload) as pool:
                    found.append(pool.submit(abs, -1).result())
            show(found)
        """
        assert outcome(code) == [1, 1, 1]

    def test_later_workers_keep_nothing_from_the_first_start(self):
        code = """
            state = '''[
                [line for line in open("/proc/self/status") if line[:6] in ("SigIgn", "SigBlk")],
                str(__import__("signal").getsignal(2)), os.getpgrp(),
                __import__("time").tzname, sys.flags.optimize,
            ]'''
            contexts = context, multiprocessing.get_context("spawn")
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            found = [[ask(each, evaluate, state) for each in contexts]]
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]), os.setpgid(0, 0)
            found.append([ask(each, evaluate, state) for each in contexts])
            os.environ.update(TZ="JST-9", PYTHONOPTIMIZE="1")
            found.append([ask(each, evaluate, state) for each in contexts])
            show(found)
        """
        ours, spawned = zip(*outcome(code), strict=True)
        assert ours == spawned
        assert spawned[0] != spawned[1] != spawned[2]

    @pytest.mark.skipif(not IS_ROOT, reason="needs root")
    def test_a_parent_that_drops_root_gets_no_more_of_roots_workers(self):
        code = """
            ask(context, os.getpid)
            os.setgid(54321)
            print(ask(context, os.getgid))
        """
        with started("-c", START + textwrap.dedent(code)) as parent:
            assert parent.stdout.read() == "54321\n"

    @pytest.mark.parametrize(
        "blow", ["os.killpg(0, signal.SIGINT)", "os.kill(importer(), signal.SIGKILL)"]
    )
    def test_one_signal_during_a_preload_breaks_nothing(self, blow, gated, tmp_path):
        code = f"""
            os.setpgid(0, 0), signal.signal(signal.SIGINT, lambda *_: None)
            def strike():
                importer(), {blow}, open("go", "w")
            threading.Thread(target=strike).start()
            found = [ask(lazyaccel.get_context(import_once=["gated"]), loaded, "gated")]
            os.remove("go"), os.remove("importer")
            with lazyaccel.Pool(1, import_once=["gated"]) as pool:
                job = pool.submit(loaded, "gated")
                strike()
                show([*found, job.result()])
        """
        assert shown(START, gated, code, cwd=tmp_path) == [["gated"]] * 2

    def test_a_signal_handler_may_raise_or_start_a_worker_during_a_preload(self, gated, tmp_path):
        code = """
            context, found = lazyaccel.get_context(import_once=["gated"]), []
            def give_up(*_):
                raise TimeoutError("the host's")
            def start_one(*_):
                open("go", "w"), found.append(ask(context, abs, -1))
            def alarm():
                importer(), os.remove("importer"), signal.pthread_kill(main, signal.SIGALRM)
            main = threading.get_ident()
            for handler in (give_up, start_one):
                signal.signal(signal.SIGALRM, handler), threading.Thread(target=alarm).start()
                try:
                    found.append(ask(context, abs, -2))
                except TimeoutError as error:
                    found.append(str(error))
            show(found)
        """
        assert shown(START, gated, code, cwd=tmp_path) == ["the host's", 1, 2]

    def test_ctrl_c_ends_a_pools_preload(self, gated, tmp_path):
        code = """
            try:
                with lazyaccel.Pool(1, import_once=["gated"]) as pool:
                    job, pid = pool.submit(abs, 1), importer()
                    raise KeyboardInterrupt
            except KeyboardInterrupt:
                children.until(lambda: not children.is_running(pid))
                show(str(job.exception(30)))
        """
        assert "stopped by Ctrl-C" in shown(START, gated, code, cwd=tmp_path)

    def test_the_hosts_own_fork_does_not_wait_for_a_worker_to_start(self, gated, install, tmp_path):
        hook = "import os; os.register_at_fork(before=lambda: __import__('gated'))"
        install({"slow_fork.py": hook})
        code = """
            with lazyaccel.Pool(1, import_once=["slow_fork"]) as pool:
                job = pool.submit(abs, -1)
                importer()
                is_free = lazyaccel._host.forks.no_fork.acquire(timeout=5)  # as a fork does
                is_free and lazyaccel._host.forks.no_fork.release()
                open("go", "w")
                show([is_free, job.result()])
        """
        assert shown(START, gated, code, cwd=tmp_path) == [True, 1]

    def test_a_worker_holds_few_of_our_modules_and_no_tool(self):
        code = """show(ask(context, evaluate, "[m for m in sys.modules if 'lazyaccel' in m]"))"""
        modules = outcome(code)
        assert len(modules) < 45
        assert [name for name in modules if name.startswith("lazyaccel._tools")] == []

    def test_a_template_that_can_never_fork_gives_a_clear_error(self, install):
        install({"doomed.py": "import os; os.register_at_fork(before=lambda: os._exit(1))"})
        done = run("-c", START + "ask(lazyaccel.get_context(import_once=['doomed']), abs, 1)")
        assert "its template ended 3 times in a row" in done.stderr

    def test_a_fork_that_fails_once_is_an_oserror_and_costs_no_template(self, install, tmp_path):
        source = """if True:
            import os
            def fork(real=os.fork):
                if os.path.exists("full"):
                    raise BlockingIOError(11, "no more processes")
                return real()
            os.fork = fork"""
        install({"limited.py": source})
        code = """
            context = lazyaccel.get_context(import_once=["template_jobs", "limited"])
            first = ask(context, template)
            open("full", "w").close()
            try:
                ask(context, abs, 1)
            except BlockingIOError:
                os.remove("full"), show(ask(context, template) == first)
        """
        assert outcome(code, cwd=tmp_path) is True

    def test_ctrl_c_during_a_preload_ends_the_template(self, install):
        slow = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
        site = install({"slow.py": slow})
        code = f"""
            sys.path.append({str(site)!r})
            try:
                ask(lazyaccel.get_context(import_once=["slow"]), abs, 1)
            except KeyboardInterrupt:
                print(ask(context, abs, -1), flush=True)
            sys.stdin.read()
        """
        with started("-c", START + textwrap.dedent(code)) as parent:
            template = int(parent.stdout.readline())
            parent.send_signal(signal.SIGINT)
            assert parent.stdout.readline() == "1\n"
            assert not is_running(template)

    def test_the_template_and_a_pools_workers_die_with_the_parent(self):
        code = """
            pool = lazyaccel.Pool(1, import_once=["template_jobs"])
            pids = [pool.submit(job).result() for job in (template, os.getpid)]
            pids.append(pool.submit(children.start_a_sleeper).result())
            children.until(pool.submit(children.hang_with_the_gil).running)
            print(pids, flush=True)
            sys.stdin.read()
        """
        with started("-c", START + textwrap.dedent(code)) as parent:
            pids = json.loads(parent.stdout.readline())
            parent.kill()
            until(lambda: not any(map(is_running, pids)))

    def test_signals_reach_a_worker_as_they_would_a_spawned_one(self):
        code = """
            first, codes = ask(context, template), []
            assert ask(context, os.getpgrp) == os.getpgrp()
            os.kill(first, signal.SIGINT)
            for stop in ("terminate", "kill"):
                worker = context.Process(target=children.hang)
                worker.start(), getattr(worker, stop)(), worker.join()
                codes.append(worker.exitcode)
            show([codes, ask(context, template) == first])
        """
        assert outcome(code) == [[-signal.SIGTERM, -signal.SIGKILL], True]

    def test_a_forked_parent_gets_a_template_of_its_own(self):
        code = """
            first = ask(context, template)
            theirs = forked(lambda: ask(context, template), seconds=60)
            show([type(theirs) is int, theirs != first, ask(context, template) == first])
        """
        assert outcome(code) == [True, True, True]

    def test_threads_may_start_workers_together_and_leave_nothing_behind(self):
        code = """
            from concurrent.futures import ThreadPoolExecutor
            def start(number):
                if number % 2:
                    return ask(context, template)
                with lazyaccel.Pool(1, import_once=["template_jobs"]) as pool:
                    assert pool.submit(template).result()
            def start_many():
                with ThreadPoolExecutor(4) as threads:
                    pids = set(threads.map(start, range(8))) - {None}
                __import__("gc").collect()
                return pids, children.holdings()
            first = start_many()
            show([len(first[0]), start_many() == first])
        """
        assert outcome(code) == [1, True]

    def test_each_pinned_worker_gets_its_device(self, machine, tmp_path):
        machine.nvidia(2)
        code = """
            hold = "__import__('support.children').children.hold('.', os.environ[{!r}])"
            with lazyaccel.Pool(pin=True, import_once=["template_jobs"]) as pool:
                jobs = [pool.submit(evaluate, hold.format("CUDA_VISIBLE_DEVICES")) for _ in "ab"]
                children.until(lambda: os.path.exists("0") and os.path.exists("1"))
                open("0.go", "w"), open("1.go", "w")
                count = pool.submit(lazyaccel.device_count, "cuda").result()
                assert pool.submit(template).result()
            show([sorted(job.result() for job in jobs), count])
        """
        assert outcome(code, cwd=tmp_path) == [["0", "1"], 1]

    def test_a_pools_worker_ends_as_a_fresh_one_does(self, install):
        install({"tidy.py": "import atexit; atexit.register(print, 'tidying')"})
        code = """
            with lazyaccel.Pool(1, import_once=["tidy"]) as pool:
                print(pool.submit(children.segfault).exception(), flush=True)
                pool.submit(evaluate, "__import__('atexit').register(print, 'handler') and 0")
        """
        done = run("-c", START + textwrap.dedent(code))
        assert done.stdout == "the worker for segfault() was killed by SIGSEGV.\nhandler\ntidying\n"

    def test_a_standard_pool_does_not_hang_on_a_function_of_the_prompt(self):
        code = """
            sys.modules["cloudpickle"] = None
            with context.Pool(1) as pool:
                try:
                    pool.map(lambda number: number, [1])
                except lazyaccel.LazyAccelError as error:
                    show(["Install cloudpickle" in str(error), pool.map(abs, [-1])])
        """
        assert outcome(code) == [True, [1]]

    def test_a_vendored_copy_works(self, tmp_path):
        shutil.copytree(HOME / "lazyaccel", tmp_path / "host/_accel")
        code = """if True:
            from host import _accel
            with _accel.get_context(["json"]).Pool(1) as a, _accel.Pool(1, preload=["json"]) as b:
                print(a.apply(abs, [-1]), b.submit(abs, -2).result())"""
        done = run("-S", "-c", code, cwd=tmp_path)
        assert (done.stdout, done.stderr) == ("1 2\n", "")

    def test_torch_works(self, torch):
        done = run(program("template_torch"))
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == {
            "parallel": [1, 1],
            "batches": [[0, 1], [2, 3], [4, 5]],
            "queued": [[3, 3], [2, 2]],
            "many tensors": 300,
            "distinct draws": 4,
            "pool": [-1],
        }

    @pytest.mark.full
    def test_a_module_that_computes_in_parallel_stays_in(self, torch, install):
        work = "def work(): return torch.ones(1 << 22).exp().sum().item() > 0"
        install({"busy.py": f"import torch; torch.set_num_threads(2)\n{work}\nwork()"})
        code = """
            warnings.simplefilter("error")
            context = lazyaccel.get_context(import_once=["busy"])
            show(ask(context, evaluate, "sys.modules['busy'].work()"))
        """
        assert outcome(code) is True

    @pytest.mark.wheels
    @pytest.mark.parametrize("real_libcuda", ["13.2.0"], indirect=True)
    def test_an_import_that_asks_torch_is_preloaded(self, real_libcuda, machine):
        code = """
            warnings.simplefilter("error")
            context = lazyaccel.get_context(["bitsandbytes"])
            show([ask(context, loaded, "bitsandbytes"), ask(context, start_cuda)])
        """
        assert outcome(code) == [["bitsandbytes"], [True, 100]]


@pytest.mark.gpu(computes=True)
def test_a_kernel_runs_in_a_worker_of_a_parent_that_uses_the_gpu(torch):
    code = """
        import torch
        kernel = "__import__('torch').arange(5, device='cuda').square().sum().item()"
        found = [evaluate(kernel), ask(lazyaccel.get_context(["torch"]), evaluate, kernel)]
        with lazyaccel.Pool(pin=True, preload=["torch"]) as pool:
            found.append(pool.submit(evaluate, kernel).result())
            found.append(pool.submit(evaluate, "sys.modules['torch'].cuda.device_count()").result())
        show(found)
    """
    assert outcome(code) == [30, 30, 30, 1]


@pytest.mark.wheels
def test_a_notebooks_functions_and_classes_reach_the_workers(tmp_path):
    cells = [
        """
        import lazyaccel, multiprocessing, sys
        sys.modules["cloudpickle"] = None
        class Box:
            pass
        OFFSET = 10
        def job(box):
            box.value += OFFSET
            return box
        box = Box(); box.value = 1
        pool = lazyaccel.Pool(1)
        pool.submit(job, box).result()
        """,
        """
        with lazyaccel.get_context().Pool(1) as standard:
            standard.map(job, [box])
        """,
        "lazyaccel.get_context().Process(target=job).start()",
        """
        del sys.modules["cloudpickle"]
        back = pool.submit(job, box).result()
        result = type(back) is Box, back.value
        """,
        """
        ours, theirs = multiprocessing.Pipe()
        with lazyaccel.Pool(2, preload=["json"], initializer=lambda: theirs.send(0)) as pool:
            result = list(pool.map(lambda number: number + OFFSET, range(3))), ours.recv()
        """,
        """
        worker = lazyaccel.get_context().Process(target=lambda: sys.exit(job(box).value))
        worker.start(), worker.join()
        result = worker.exitcode
        """,
        """
        with lazyaccel.get_context().Pool(1) as standard:
            result = standard.map(lambda box: job(box).value, [box])
        """,
    ]
    done = run(program("notebook"), *map(textwrap.dedent, cells), env={"HOME": tmp_path})
    assert done.returncode == 0, done.stderr
    results = list(map(json.loads, done.stdout.splitlines()))
    assert ["Install cloudpickle" in advice for advice in results[:3]] == [True] * 3
    assert results[3:] == ["(True, 11)", "([10, 11, 12], 0)", "11", "[11]"]
