"""defer()'s rules, on a small package over NVIDIA's real driver."""

import pytest

from lazyaccel._defer._table import TABLE
from support import needs
from support.deferring import DEFER, DEFERRED, GPUS, small_torch, times_asked
from support.running import HOME, run, shown

__all__ = ["times_asked"]  # a fixture


def test_it_imports_no_framework():
    code = "import lazyaccel; lazyaccel.defer(); lazyaccel.current(); show('torch' in sys.modules)"
    assert shown(code) is False


def test_it_loads_no_module_that_a_script_could_replace():
    """A .pth file calls it before the script's folder is on the path."""
    code = f"""if True:
        import os, sys
        sys.path.append({str(HOME)!r})
        before = set(sys.modules)
        import lazyaccel
        lazyaccel.defer()
        for name in sys.modules.keys() - before:
            is_built_in = sys.modules[name].__spec__.origin in ("built-in", "frozen")
            is_built_in or name.startswith("lazyaccel") or print(name)
        print(len(sys.modules.keys() - before) < 15)"""
    assert run("-S", "-c", code).stdout == "True\n"


@pytest.mark.parametrize("name", ["gpus", "gpus:", "gpus.count", "a b:c", "gpus:count()", len])
def test_a_malformed_question_is_refused(name):
    code = f"import lazyaccel; lazyaccel.defer({'len' if name is len else repr(name)})"
    assert 'does not name a question: write "module:function"' in run("-c", code).stderr


def test_a_misspelt_question_is_pointed_out(install):
    install({"gpus.py": GPUS})
    done = run("-c", "import lazyaccel; lazyaccel.defer('gpus:cuont'); import gpus")
    assert (done.returncode, "defer() ignores 'gpus:cuont'" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    "beginning",
    [f"{DEFER}\nfrom gpus import *", f"from gpus import *\n{DEFER}", f"{DEFERRED}\n{DEFER}"],
    ids=["before", "after", "twice"],
)
def test_one_copy_answers_however_the_question_was_imported(times_asked, beginning):
    code = "from gpus import count\nshow([count(), count(), lazyaccel.is_fork_safe()])"
    assert (shown(beginning, code), times_asked()) == ([2, 2, True], 1)


def test_methods_and_mutable_answers(times_asked):
    code = """
        gpus.listed().clear()
        gpu = gpus.Gpu()
        found = [gpus.listed(), gpu.static(), gpu.bound(), gpus.Gpu.bound(), gpus.count([])]
        show([found, lazyaccel.is_fork_safe()])
    """
    assert shown(DEFERRED, code) == [[[0, 1], 2, 2, 2, 2], True]


def test_the_package_looks_as_it_did(install):
    install({"gpus.py": GPUS})
    code = """
        import inspect, pickle
        question = gpus.count
        show([
            question.__doc__, question.__module__, str(inspect.signature(question)),
            inspect.getsource(question), pickle.loads(pickle.dumps(question)) is question,
            type(gpus.__loader__).__name__, len(sys.meta_path),
        ])
    """
    assert shown(DEFERRED, code) == shown("import gpus", code)


def test_an_answer_is_kept_while_the_mask_is(times_asked):
    code = """
        found = [gpus.count()]
        for name, value in [("OTHER", "1"), ("CUDA_VISIBLE_DEVICES", "1")]:
            os.environ[name] = value
            found.append(gpus.count())
        lazyaccel.refresh()
        show([*found, gpus.count(), forked(gpus.count), lazyaccel.is_fork_safe()])
    """
    assert (shown(DEFERRED, code), times_asked()) == ([2, 2, 1, 1, 1, True], 3)


def test_a_warning_arrives_as_it_would_have(times_asked):
    code = "\ngpus.count(); gpus.count()"
    env = {"CUDA_VISIBLE_DEVICES": "-1"}
    plain = run("-c", f"import gpus{code}", env=env).stderr
    assert "cuInit gave 100" in plain
    assert run("-c", DEFERRED + code, env=env).stderr == plain


@pytest.mark.parametrize("call", ["bool(gpus.handle())", "gpus.crash(os.getpid())"])
def test_what_no_copy_can_answer_goes_to_the_package_and_is_blamed(times_asked, call):
    code = f"""
        def culprit():
            return {call}
        found, (hazard,) = culprit(), lazyaccel.fork_hazards()
        show([bool(found), hazard.origin[-1].name, gpus.count.__code__.co_name])
    """
    assert shown(DEFERRED, code) == [True, "culprit", "count"]


def test_after_somebodys_start_the_package_answers_and_nobody_is_blamed(times_asked):
    code = """
        import ctypes
        gpus.count()
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        poisoned = forked(gpus.count)
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"  # too late
        show([poisoned, gpus.count(), lazyaccel.fork_hazards()[0].origin])
    """
    assert shown(DEFERRED, code) == [0, 2, None]


def test_a_mask_that_only_c_can_see_is_followed(times_asked):
    code = """
        found = [gpus.count(), gpus.count()]
        for mask in ("1", "0,1", "1"):
            os.putenv("CUDA_VISIBLE_DEVICES", mask)
            found.append(gpus.count())
        os.unsetenv("CUDA_VISIBLE_DEVICES")
        show([*found, gpus.count(), lazyaccel.is_fork_safe()])
    """
    assert shown(DEFERRED, code) == [2, 2, 1, 2, 1, 2, True]


@pytest.mark.parametrize("moment", ["before defer", "before the question", "after it"])
def test_a_direct_call_finds_the_driver_started(times_asked, moment):
    look_up = "import ctypes; count = ctypes.CDLL('libcuda.so.1').cuDeviceGetCount"
    steps = [DEFERRED, "gpus.count()"]
    steps.insert(["before defer", "before the question", "after it"].index(moment), look_up)
    code = """
        number, is_safe = ctypes.c_int(), lazyaccel.is_fork_safe()
        show([is_safe, count(ctypes.byref(number)), number.value, "__call__" in vars(type(count))])
    """
    assert shown(*steps, code) == [True, 0, 2, False]


def test_a_no_from_a_copy_that_ran_short_is_not_believed(times_asked):
    code = """
        import lazyaccel, gpus, resource, warnings
        warnings.simplefilter("ignore")
        def count(spare, questions):
            lazyaccel.defer(*questions)
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            number = 257 - len(os.listdir("/proc/self/fd")) - spare
            held = [os.open(os.devnull, os.O_RDONLY) for _ in range(number)]
            try:
                return gpus.count()
            finally:
                list(map(os.close, held))
        least = next(n for n in range(1, 200) if forked(lambda: count(n, [])) == 2)
        show([forked(lambda: count(least + more, ["gpus:count"])) for more in range(6)])
    """
    assert shown(code) == [2] * 6


def test_on_init_runs_at_a_start_that_defer_sees(times_asked):
    code = """
        ran = []
        lazyaccel.on_init("cuda", lambda: ran.append(lazyaccel.is_initialized("cuda")))
        gpus.count()
        show([ran[:], forked(lambda: gpus.handle() and gpus.handle() and ran), ran])
    """
    assert shown(DEFERRED, code) == [[], [True], []]


def test_a_start_is_refused_for_as_long_as_its_preparation_fails(times_asked):
    code = """
        from lazyaccel._defer import starts
        starts.before.append(lambda: 1 / 0)
        found = [forked(lambda: [lazyaccel.ask(gpus.count), gpus.count()])]
        for _ in range(2):
            try:
                gpus.handle()
            except ZeroDivisionError:
                found.append(lazyaccel.is_fork_safe())
        show(found)
    """
    assert shown(DEFERRED, code) == [[2, 2], True, True]


def test_only_a_child_with_a_hazard_leaves_inherited_garbage_alone(times_asked):
    code = """
        import ctypes, gc, weakref
        class Garbage: pass
        def is_freed_in_a_child():
            gc.collect()
            garbage = Garbage()
            garbage.cycle, reference = garbage, weakref.ref(garbage)
            kept = [garbage]
            del garbage
            def collect():
                kept.clear(), gc.collect()
                return [reference() is None, gc.isenabled()]
            return forked(collect)
        clean = is_freed_in_a_child()
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        show([clean, is_freed_in_a_child(), gc.isenabled()])
    """
    assert shown(DEFERRED, code) == [[True, True], [False, True], True]


def test_a_mocked_file_system_never_hides_the_gpu(times_asked):
    code = """
        from unittest import mock
        with mock.patch("os.listdir", return_value=[]):
            during = gpus.count()
        show([during, gpus.count()])
    """
    assert shown(DEFERRED, code) == [2, 2]


def test_a_driver_that_was_loaded_by_its_path_is_asked(times_asked):
    code = """
        import subprocess
        folder = os.environ.pop("LD_LIBRARY_PATH").split(":")[0]
        program = f"import ctypes; ctypes.CDLL('{folder}/libcuda.so.1')\\n{os.environ['CODE']}"
        show(subprocess.check_output([sys.executable, "-c", program], text=True))
    """
    env = {"CODE": f"{DEFERRED}\nprint(gpus.count(), lazyaccel.is_fork_safe())"}
    assert shown(code, env=env) == "2 True\n"


def test_threads_share_one_copy(times_asked):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda _: gpus.count(), range(32)))
        show([found, lazyaccel.is_fork_safe()])
    """
    assert (shown(DEFERRED, code), times_asked()) == ([[2] * 32, True], 1)


def test_debugging_tells_of_each_copy_and_question(times_asked):
    text = run("-c", f"{DEFERRED}\ngpus.count(), gpus.handle()", env={"LAZYACCEL_DEBUG": 1}).stderr
    for words in ("exited with code 0", "gpus:count is deferred", "gpus:handle is let through"):
        assert words in text
    assert "cannot be pickled" in text


def test_an_import_hook_that_asks_the_others_is_no_harm(install):
    install({"torch.py": "works = True"})
    code = """
        class Hook:
            def find_spec(self, *arguments):
                others = (each.find_spec(*arguments) for each in sys.meta_path if each is not self)
                return next(filter(None, others), None)
        sys.meta_path.insert(0, Hook())
        import lazyaccel
        lazyaccel.defer()
        import torch
        show(torch.works)
    """
    assert shown(code) is True


@pytest.mark.parametrize("content", ["", "def __getattr__(name): raise KeyError(name)"])
def test_a_package_of_an_unknown_shape_is_still_imported(install, content):
    modules = [row.module for row in TABLE]
    parents = {".".join(m.split(".")[:n]) for m in modules for n in range(1, m.count(".") + 2)}
    guarded = content.replace(
        "raise KeyError", "raise (AttributeError if '__' in name else KeyError)"
    )
    install(
        {f"{each.replace('.', '/')}/__init__.py": guarded * (each in modules) for each in parents}
    )
    code = f"import lazyaccel; lazyaccel.defer()\nimport {', '.join(modules)}\nshow(True)"
    assert shown(code) is True


def test_a_mock_of_torch_stays_a_mock():
    code = """
        import lazyaccel
        from unittest.mock import MagicMock
        torch = MagicMock()
        sys.modules.update({"torch": torch, "torch._C": torch._C, "torch.cuda": torch.cuda})
        lazyaccel.defer()
        torch.cuda.device_count.return_value = 5
        show(torch.cuda.device_count())
    """
    assert shown(code) == 5


def test_the_manual_lists_the_table():
    manual = (HOME / "docs/defer.md").read_text(encoding="utf-8")
    for row in TABLE:
        for name in row.question_names():
            attribute = name.partition(":")[2]
            assert attribute.startswith("_") or f"`{attribute}`" in manual, name


@needs.linux
@pytest.mark.parametrize(
    "row",
    [row for row in TABLE if f"{row.module}:_lazy_init" in row.question_names()],
    ids=lambda row: row.module,
)
def test_each_of_torchs_device_modules(install, row):
    """Only the shape of the add-ons is tested: they need their vendors' drivers even to import."""
    install(small_torch(row.module, "_C", row.questions[0].name))
    code = f"""
        import lazyaccel
        lazyaccel.defer()
        import {row.module} as gpu
        found = [gpu.is_available(), gpu.current_device(), gpu.is_initialized(), gpu.native.own[:]]
        show([found, list(gpu.default_generators), gpu.is_initialized()])
    """
    assert shown(code) == [[True, 0, False, []], ["a generator"], True]
