"""A template holds installed packages, and each worker runs the program's own modules."""

import json
import textwrap

import pytest

from support import needs
from support.running import TESTS, run, shown

pytestmark = [pytest.mark.slow, needs.linux]

START = f"""
import multiprocessing, os, sys, warnings, lazyaccel
sys.path += [os.path.abspath("site-packages"), {str(TESTS / "programs")!r}]
from template_jobs import ask, evaluate
warnings.simplefilter("error")
spawn = multiprocessing.get_context("spawn")
# The installed modules of these tests that the template imported.
HELD = "sorted(n for n, m in sys.modules.items() if vars(m).get('BY', os.getpid()) != os.getpid())"
"""
NOTE = "import os\nBY = os.getpid()\n"


@pytest.fixture
def project(tmp_path):
    """Write a program's own files and its installed ones. It gives a way to run code there."""

    def write(own, installed=()):
        files = own | {
            f"site-packages/{path}": NOTE + text for path, text in dict(installed).items()
        }
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(textwrap.dedent(text))
        return lambda code, **options: shown(START, code, cwd=tmp_path, **options)

    return write


def test_a_template_holds_what_the_programs_modules_import(project):
    own = {
        "app/__init__.py": f"{NOTE}import first",
        "app/space/model.py": """
            from .. import helper
            from big import part, LAZY
            try:
                import absent
            except ImportError:
                pass
            try:
                import broken
            except OSError:
                pass
            if False:
                import never
            def later():
                import never
        """,
        "app/helper.py": f"{NOTE}import app.space.model, second",
    }
    lazy = "def __getattr__(name):\n if name != 'LAZY': raise AttributeError\n import third"
    installed = dict.fromkeys(["first.py", "second.py", "third.py", "never.py", "big/part.py"], "")
    installed |= {"big/__init__.py": lazy, "broken.py": "raise OSError"}
    code = """
        question = f"[{HELD}, 'app.helper' in sys.modules]"
        with lazyaccel.Pool(1, preload=["app.space.model"]) as pool:
            context = lazyaccel.get_context(["app.space.model"])
            show([ask(context, evaluate, question), pool.submit(evaluate, question).result()])
        assert "app" not in sys.modules
    """
    held = ["big", "big.part", "first", "second", "third"]
    assert project(own, installed)(code) == [[held, True]] * 2


def test_each_worker_runs_the_main_script_on_top_of_its_packages(project, tmp_path):
    script = """
        import package
        print("run", flush=True)
        if __name__ == "__main__":
            import guarded
            context = lazyaccel.get_context(["__main__"])
            print(ask(context, evaluate, HELD), ask(context, evaluate, HELD))
    """
    installed = {"package.py": "", "guarded.py": ""}
    project({"script.py": START + textwrap.dedent(script)}, installed)
    done = run("script.py", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("run\nrun\nrun\n['package'] ['package']\n", "")


def test_a_modules_state_is_each_workers_own_as_under_spawn(project):
    module = """
        import atexit, os, random, shutil, signal, tempfile, weakref
        file, folder, unseeded = open(__file__, "rb", 0), tempfile.mkdtemp(), random.Random()
        random.seed(0), signal.alarm(600), atexit.register(shutil.rmtree, folder)
        weakref.finalize(os, lambda: print(end="x", file=open("finalized", "a"), flush=True))
        def state():
            same = [file.read(9).decode(), os.path.isdir(folder), random.random()]
            return [*same, signal.alarm(0) > 0], unseeded.random()
    """
    code = """
        found, question = [], "__import__('stateful').state()"
        for context in spawn, lazyaccel.get_context(["stateful"]):
            same, draws = zip(*(ask(context, evaluate, question) for _ in "ab"))
            found.append([same, len(set(draws)), os.path.getsize("finalized")])
            os.remove("finalized")
        show(found)
    """
    spawned, ours = project({"stateful.py": module})(code)
    assert ours == spawned
    assert spawned[1:] == [2, 2]


def test_import_once_shares_a_modules_state(project):
    code = """
        context = lazyaccel.get_context(["counted"], import_once=["counted"])
        ask(context, evaluate, "0")
        context = __import__("pickle").loads(__import__("pickle").dumps(context))
        show([ask(context, evaluate, HELD), open("runs").read()])
    """
    module = f"{NOTE}with open('runs', 'a') as runs: runs.write('x')"
    assert project({"counted.py": module})(code) == [["counted"], "x"]


@pytest.mark.parametrize(
    "setting",
    [
        "os.environ['MODE'] = 'set'",
        "early.configure()",
        "os.chdir('site-packages')",
        "sys.path.insert(0, 'other')",
    ],
)
def test_a_package_is_not_imported_ahead_of_the_code_that_configures_it(setting, project):
    own = {
        "settings.py": f"import os, sys, early\n{setting}",
        "model.py": "import settings\ntry:\n import package\nexcept BaseException:\n pass",
        "other/package.py": "SAW = 'other'",
    }
    installed = {
        "early.py": "def configure(): os.environ['MODE'] = 'set'",
        "package.py": "SAW = [os.getenv('MODE'), os.getcwd()]",
    }
    code = """
        saw = "(__import__('model'), sys.modules['package'].SAW)[1]"
        question, found = f"[{saw}, {HELD}]", []
        for preload in ["model"], ["settings", "package"]:
            found.append(ask(lazyaccel.get_context(preload), evaluate, question))
        with lazyaccel.Pool(1, preload=["model"]) as pool:
            found.append(pool.submit(evaluate, question).result())
        show([ask(spawn, evaluate, saw), found])
    """
    spawned, ours = project(own, installed)(code)
    assert ours == [[spawned, ["early"]]] * 3


def test_a_variable_that_the_parent_has_changed_again_is_noticed(project):
    module = "import os\nos.environ['MODE'] = 'first'\nimport package"
    code = """
        import model
        context = lazyaccel.get_context(["model"])
        question = f"[sys.modules['package'].SAW, {HELD}]"
        before = ask(context, evaluate, question)
        os.environ["MODE"] = "second"
        show([before, ask(context, evaluate, question)])
    """
    found = project({"model.py": module}, {"package.py": "SAW = os.getenv('MODE')"})(code)
    assert found == [["first", ["package"]], ["first", []]]


def test_a_later_worker_that_configures_an_import_fails_aloud(project, tmp_path):
    module = "import os\nif os.path.exists('now'): os.environ['MODE'] = 'set'\nimport package"
    project({"model.py": module}, {"package.py": ""})
    code = (
        "context = lazyaccel.get_context(['model']); ask(context, abs, 1); open('now', 'w').close()"
    )
    done = run("-c", f"{START}{code}; ask(context, abs, 1)", cwd=tmp_path)
    assert "this worker's 'model' changes a variable" in done.stderr


@pytest.mark.parametrize(
    ("start", "notes", "is_the_program"),
    [
        ("-m app", {}, True),
        ("bin/app", {}, True),
        ("script.py", {"direct_url.json": "{}"}, True),
        ("script.py", {}, False),
        ("script.py", {"direct_url.json": "{}", "INSTALLER": "conda"}, False),
        ("script.py", {"direct_url.json": "{}", "WHEEL": "Root-Is-Purelib: false"}, False),
    ],
)
def test_a_program_that_is_installed_is_still_run_by_each_worker(
    start, notes, is_the_program, project, tmp_path
):
    script = START + textwrap.dedent("""
        if __name__ == "__main__":
            print(*ask(lazyaccel.get_context(["app"]), evaluate, HELD))
    """)
    record = "app/__init__.py,,\napp/__main__.py,,\n../bin/app,,\n"
    notes = {"RECORD": record, "WHEEL": "Root-Is-Purelib: true"} | notes
    files = {f"site-packages/app-1.dist-info/{name}": text for name, text in notes.items()}
    installed = {"app/__init__.py": "import package", "app/__main__.py": script, "package.py": ""}
    project(files | {"script.py": script, "bin/app": script}, installed)
    done = run(*start.split(), cwd=tmp_path / ("site-packages" if "-m" in start else ""))
    assert (done.stdout, done.stderr) == ("package\n" if is_the_program else "app package\n", "")


def test_a_package_sees_the_variables_folder_and_path_of_each_start(project):
    installed = {"package.py": "SAW = [os.getenv('MODE'), os.getcwd()]"}
    code = """
        contexts, found = (spawn, lazyaccel.get_context(["package"])), []
        changes = "0", "os.environ['MODE'] = '1'", "os.chdir('other')", "sys.path.insert(0, '.')"
        for change in changes:
            exec(change)
            found.append([ask(each, evaluate, "__import__('package').SAW") for each in contexts])
        assert ask(contexts[1], evaluate, HELD) == []  # It is now the program's own.
        show(found)
    """
    found = project({"other/package.py": f"{NOTE}SAW = 'other'"}, installed)(code)
    spawned, ours = zip(*found, strict=True)
    assert ours == spawned
    assert len(set(map(json.dumps, spawned))) == 4


def test_each_mask_has_a_template_that_is_kept(project, machine):
    machine.nvidia(2)
    code = """
        question = "(m := sys.modules['package']).MASK, m.BY, os.environ.get('LAZYACCEL_PINNED')"
        context, found = lazyaccel.get_context(["package"]), []
        for os.environ["CUDA_VISIBLE_DEVICES"] in "0101":
            found.append(ask(context, evaluate, question))
        del os.environ["CUDA_VISIBLE_DEVICES"]
        with multiprocessing.Manager() as manager:
            all_four = manager.Barrier(4)
            options = dict(pin=True, share=True, preload=["package"], initializer=all_four.wait)
            with lazyaccel.Pool(4, **options) as pool:
                pooled = sorted(pool.map(evaluate, [question] * 4))
        show([found, pooled])
    """
    found, pooled = project({}, {"package.py": "MASK = os.getenv('CUDA_VISIBLE_DEVICES')"})(code)
    for answers in (found, pooled):
        masks, templates, _ = zip(*sorted(answers), strict=True)
        assert masks == ("0", "0", "1", "1")
        assert templates[0] == templates[1] != templates[2] == templates[3]
    assert len({note for _, _, note in pooled}) == 4


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("own", "KeyError"),
        ("misspelt", "ModuleNotFound"),
        ("unparsed", "Syntax"),
        ("bad", "KeyError"),
    ],
)
def test_a_module_that_raises_is_named_once(name, words, project):
    code = f"""
        try:
            lazyaccel.get_context([{name!r}]).Pool(2)
        except lazyaccel.LazyAccelError as error:
            from_pool = lazyaccel.Pool(1, preload=[{name!r}]).submit(abs, 1).exception()
            show([str(error), str(from_pool)])
    """
    own = {"own.py": "raise KeyError", "unparsed.py": "def"}
    for error in project(own, {"bad.py": "raise KeyError"})(code):
        assert repr(name) in error
        assert words in error


@pytest.mark.wheels
def test_a_module_describes_its_own_workers_gpu(project, on_gpu):
    on_gpu("T4", "H100")
    code = """
        question = "(m := sys.modules['settings']).SEEN, m.seen(), m.marker.BY != os.getpid()"
        with multiprocessing.Manager() as manager:
            both = manager.Barrier(2)
            with lazyaccel.Pool(pin=True, preload=["settings"], initializer=both.wait) as pool:
                show(sorted(pool.map(evaluate, [question] * 2)))
    """
    module = """
        import torch, marker
        def seen():
            return torch.cuda.device_count(), torch.cuda.get_device_name()
        SEEN = seen()
    """
    first, second = project({"settings.py": module}, {"marker.py": ""})(code)
    assert first[0] != second[0]
    for believed, true, is_preloaded in (first, second):
        assert (believed, true[0], is_preloaded) == (true, 1, True)
