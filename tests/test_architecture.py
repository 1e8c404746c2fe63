"""The architecture's rules, and what a maintainer checks before adopting the package."""

import ast
import graphlib
import importlib.metadata
import inspect
import pydoc
import re
import shutil
import sys
import typing
from importlib.util import resolve_name

import pytest

import lazyaccel
import lazyaccel.testing
from lazyaccel import _typed
from lazyaccel._backends import registry
from lazyaccel._backends.catalogue import CATALOGUE
from lazyaccel._child import Answer
from lazyaccel._host import files
from lazyaccel._tools.doctor import findings
from lazyaccel.testing import simulate
from support import needs
from support.running import HOME, cli, program, run
from support.specimens import MACHINES

FILES = {
    ".".join(path.relative_to(HOME).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (HOME / "lazyaccel").rglob("*.py")
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}
#: They name every layer, and only hand out what is there.
FACADE = ("lazyaccel", "lazyaccel._typed")
#: Above the core, from the lowest.
LAYERS = (("_defer",), ("_workers",), ("_tools",), ("cli", "testing", "_pyinstaller", "__main__"))


def at_run_time(node):
    yield node
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or isinstance(node, ast.JoinedStr):
        return  # An f-string is read whole, and a docstring not at all.
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from at_run_time(child)


def named_in(text, package):
    """The modules that a string may name. A part that is filled in stands for any public name."""
    text = text.replace("{__package__}", package).replace("{PACKAGE}", "lazyaccel")
    for word in re.findall(r"(?:[\w.]|{\w+})+", text):
        homes = ("lazyaccel.", f"{package}.") if word.startswith("_") else ("", package)
        for home in homes:
            pattern = re.sub(r"\\{\w+\\}", r"[a-z]\\w*", re.escape(home + word))
            if re.search(r"(^|\.)_[a-z]|\.[a-z]", re.sub(r"{\w+}", "", word)):
                yield from (module for module in FILES if re.fullmatch(pattern, module))


def imports(module, tree):
    """The modules of ours that it imports: at its top, late, or by a name in a string."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in at_run_time(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = resolve_name("." * node.level + (node.module or ""), package)
            found |= {
                f"{base}.{a.name}" if f"{base}.{a.name}" in FILES else base for a in node.names
            }
        elif isinstance(node, ast.JoinedStr | ast.Constant):
            found.update(named_in(ast.unparse(node), package))
    return found - {module}


IMPORTS = {module: imports(module, TREES[module]) for module in FILES if module not in FACADE}


def layer(module):
    folder = [*module.split("."), ""][1]
    return next((height for height, each in enumerate(LAYERS, 1) if folder in each), 0)


def is_tool(module):
    return layer(module) >= layer("lazyaccel._tools")


def upward(graph):
    return [(a, b) for a in graph for b in graph[a] if layer(b) > layer(a)]


def circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_no_imports_go_in_a_circle():
    assert circle(IMPORTS) == []


def test_no_import_points_up():
    assert upward(IMPORTS) == []


def test_only_tools_import_the_facade():
    assert [a for a in IMPORTS if IMPORTS[a] & set(FACADE) and not is_tool(a)] == []


@pytest.mark.parametrize(
    "line",
    [
        "from .._tools import verify",
        "def late(): from .._tools.verify import x",
        'load("_tools.verify")',
        'load(f"_tools.{name}")',
        'ask(f"{PACKAGE}._tools.verify:main")',
    ],
)
def test_a_bad_import_is_found_however_it_is_written(line):
    module = "lazyaccel._host.files"
    graph = IMPORTS | {module: imports(module, ast.parse(line))}
    assert (module, "lazyaccel._tools.verify") in upward(graph)
    assert module in circle(graph)


def test_no_query_or_fork_loads_a_tool(machine):
    code = """if True:
        import lazyaccel as a, sys
        for name in a.backends():
            a.probe(name), a.devices(name), a.current(among=[name]), a.device_type(name)
        a.fork_hazards(), a.safe_start_method(), a.worker_env(0)
        print(*sys.modules)"""
    machine.nvidia(2)
    loaded = run("-c", code).stdout.split()
    assert "lazyaccel._backends.cuda._nvml" in loaded
    assert list(filter(is_tool, loaded)) == []


def test_nobody_imports_a_tools_insides():
    inside = re.compile(r"(lazyaccel\._(?:tools|workers)\.\w+)\._")
    reaches = [
        (a, b)
        for a in IMPORTS
        for b in IMPORTS[a]
        if (tool := inside.match(b)) and not a.startswith(tool[1])
    ]
    assert reaches == []


def test_a_vendor_is_its_own_module_or_folder_and_one_row():
    vendors = {f"lazyaccel._backends.{name}" for name in CATALOGUE}
    assert {
        m for m in FILES if re.search(r"^BACKEND = ", FILES[m].read_text("utf-8"), re.M)
    } == vendors
    for module, imported in IMPORTS.items():
        if module == "lazyaccel._backends.registry":  # It loads whichever a row names.
            continue
        others = {".".join(each.split(".")[:3]) for each in imported} & vendors
        assert others <= {".".join(module.split(".")[:3])} or is_tool(module), module
        assert not others or module.startswith(
            ("lazyaccel._backends.", "lazyaccel._tools.vendors")
        ), module
    for name in ("mlu", "musa"):
        naming = {
            m
            for m in FILES
            if not is_tool(m) and re.search(rf"\b{name}\b", FILES[m].read_text("utf-8"))
        }
        assert naming == {"lazyaccel._backends.catalogue", f"lazyaccel._backends.{name}"}


def test_built_in_backends_have_no_hook_that_a_plugin_lacks():
    contract = {*vars(lazyaccel.Backend), *lazyaccel.Backend.__annotations__}
    contract = {name for name in contract if not name.startswith("__")}
    assert [name for name in contract if name.startswith("_")] == []
    assert set(vars(CATALOGUE["cuda"])) <= contract  # A row holds nothing more.
    manual = (HOME / "docs/plugins.md").read_text(encoding="utf-8")
    fields = [*contract, *lazyaccel.BackendTools.__annotations__]
    assert [name for name in fields if f"`{name}" not in manual] == []
    for module in (m for m in IMPORTS if not re.match(r"lazyaccel._(backends|tools.vendors)", m)):
        used = re.findall(r"(?:\bbackend|registry\.get\(\w+\))\.(\w+)", ast.unparse(TREES[module]))
        assert not set(used) - contract - {"backend"}, module  # A guard keeps the plugin there.
    assert all(isinstance(registry.get(n).tools(), lazyaccel.BackendTools) for n in CATALOGUE)


def test_only_the_file_reader_knows_of_recordings():
    knowing = {m for m in IMPORTS if not is_tool(m) and "lazyaccel._host.replay" in IMPORTS[m]}
    assert knowing == {"lazyaccel._host.files"}


def test_signs_read_the_real_machine_whatever_is_simulated():
    plugin = """if True:
        import lazyaccel
        class Acme(lazyaccel.Backend):
            name = "acme"
            def scan(self, details): ...
            def signs(self, process):
                print(lazyaccel.files.exists("/dev/acme0"))
        lazyaccel.register(Acme())
        from lazyaccel.testing import simulate
        with simulate({"files": {"dev/acme0": ""}}):
            print(lazyaccel.files.exists("/dev/acme0"))
            lazyaccel.fork_hazards()"""
    assert run("-c", plugin).stdout.split() == ["True", "False"]


def ask_everything():
    for name in lazyaccel.backends():
        lazyaccel.probe(name), lazyaccel.devices(name), lazyaccel.free_memory(name)
    lazyaccel.current(), lazyaccel.fork_hazards()


def calls_during(work):
    """Each call that lazyaccel makes: the calling module, and the function or its code."""
    calls = []

    def note(frame, event, native):
        caller = frame if event == "c_call" else frame.f_back
        module = caller.f_globals.get("__name__", "")
        if event in ("call", "c_call") and module.startswith("lazyaccel"):
            calls.append((module, native or frame.f_code))

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


SPECIMENS = pytest.mark.parametrize("name", MACHINES)


@SPECIMENS
def test_only_the_file_reader_and_the_cache_know_that_a_machine_is_simulated(name):
    with simulate(MACHINES[name][1]):
        calls = calls_during(ask_everything)
    knowing = {module for module, code in calls if code is files.root.__code__}
    assert knowing == {"lazyaccel._host.files", "lazyaccel._host.cache"}


def test_the_rest_of_the_core_has_no_way_to_find_out():
    ways = re.compile(r"\broot\(\)|ROOT_VARIABLE|'LAZYACCEL_ROOT'|\bReplay\b|location\(.*\) [!=]=")
    knowing = {m for m in IMPORTS if not layer(m) and ways.search(ast.unparse(TREES[m]))}
    assert knowing == {f"lazyaccel._host.{name}" for name in ("cache", "files", "replay")}


class Sentence(str):
    """Text for people, which notes who searches it."""

    readers = []

    def _read(method):
        def read(self, *arguments):
            reader = sys._getframe(1)
            if reader.f_globals["__name__"].startswith("lazyaccel"):
                self.readers.append(f"{reader.f_code.co_filename}:{reader.f_lineno}")
            return method(self, *arguments)

        return read

    __contains__, startswith, endswith, find, partition, split = map(
        _read, (str.__contains__, str.startswith, str.endswith, str.find, str.partition, str.split)
    )


@SPECIMENS
@pytest.mark.slow
def test_no_code_reads_meaning_out_of_a_sentence(name, monkeypatch):
    made = []

    def with_sentences(kind, *fields):
        def __init__(self, *args, original=kind.__init__, **kwargs):
            original(self, *args, **kwargs)
            made.append(self)
            texts = {field: Sentence(text) for field in fields if (text := vars(self)[field])}
            vars(self).update(texts)

        monkeypatch.setattr(kind, "__init__", __init__)

    lazyaccel.probe("cuda")  # This loads its kind of Inventory.
    for kind in (lazyaccel.Inventory, *lazyaccel.Inventory.__subclasses__(), lazyaccel.Probe):
        with_sentences(kind, "reason")
    with_sentences(lazyaccel.Finding, "problem", "advice")
    with_sentences(Answer, "failure")
    backend, machine = MACHINES[name]
    monkeypatch.setattr(Sentence, "readers", [])
    with simulate(machine, env=dict.fromkeys(registry.get(backend).masks[:1], "1-2")):
        ask_everything(), findings()
    assert (Sentence.readers, len(made) > 10) == ([], True)


def public():
    for package in (lazyaccel, lazyaccel.testing):
        yield from (getattr(package, name) for name in package.__all__)


@pytest.mark.parametrize("value", list(public()), ids=lambda value: value.__name__)
def test_a_public_name_has_a_docstring_and_hints_that_resolve(value):
    members = [member for name, member in vars(value).items() if not name.startswith("_")]
    for each in (value, *filter(inspect.isfunction, members)):
        assert inspect.getdoc(each) or each is not value
        hints = typing.get_type_hints(each)
        assert "return" in hints or not inspect.isfunction(each)


def test_help_shows_a_records_fields():
    assert "Device(backend: str, index: int | None = None," in re.sub(
        r"[\s|]{2,}", " ", pydoc.plain(pydoc.render_doc(lazyaccel.Device))
    ).replace("( ", "(").replace("int None", "int | None")


def test_checkers_see_the_same_names_as_programs():
    declared = {name: value for name, value in vars(_typed).items() if name[0].isalpha()}
    assert declared == {name: getattr(lazyaccel, name) for name in lazyaccel.__all__}


@pytest.mark.slow
def test_a_required_choice_is_typed_as_text(tmp_path):
    needs.module("mypy")
    code = "from lazyaccel import current as c; reveal_type(c(required=True)); reveal_type(c())"
    done = run(
        "-m",
        "mypy",
        "--config-file=",
        "--follow-imports=silent",
        f"--cache-dir={tmp_path}",
        "-c",
        code,
        cwd=HOME,
    )
    assert re.findall(r'type is "(.*)"', done.stdout.replace("builtins.", "")) == [
        "str",
        "str | None",
    ]


def test_the_version():
    assert cli("--version").stdout.split() == ["lazyaccel", lazyaccel.__version__]
    assert importlib.metadata.version("lazyaccel") == lazyaccel.__version__


@needs.linux
def test_a_vendored_copy_works_with_nothing_else_installed(tmp_path, machine, stand_in_cuda):
    shutil.copytree(HOME / "lazyaccel", tmp_path / "host/_accel")
    (tmp_path / "host/__init__.py").write_text("open('imports', 'a').write('x')")
    (tmp_path / "eager.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    machine.nvidia(1, version="535.1")
    done = run("-S", shutil.copy(program("vendored"), tmp_path), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
