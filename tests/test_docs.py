"""The manual's examples run, its links lead somewhere, and it leaves out no public name."""

import ast
import doctest
import inspect
import re
import sys

import pytest

import lazyaccel
from lazyaccel.testing import simulate
from support import needs
from support.running import HOME, cli, run

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in (HOME / "README.md", *sorted(HOME.glob("docs/**/*.md")))
}
MARKS = {"import bitsandbytes": pytest.mark.wheels, "from torch": pytest.mark.slow}
EXAMPLES = {
    f"{page.stem}-{number}": pytest.param(code, marks=[MARKS[s] for s in MARKS if s in code])
    for page, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```py(?:thon)?\n(.*?)^```", text, re.M | re.S))
}
MACHINES = {
    "cuda": {"cuda": 2, "built": ["cuda"]},
    "rocm": {"rocm": 2, "built": ["rocm"]},
    "no GPU": {"built": ["cuda"]},
}


@pytest.mark.parametrize("simulated", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs(tmp_path, code, simulated):
    if "from torch" in code:
        needs.module("torch")
    if "assert_import_clean" in code and sys.platform != "linux":
        pytest.skip("needs Linux")
    (script := tmp_path / "example.py").write_text(code, encoding="utf-8")
    command = ["-m", "pytest", script] if "def test_" in code else [script]
    with simulate(**simulated):
        done = run(*command, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_examples_pass_a_users_type_check(tmp_path):
    needs.module("mypy")
    for name, example in EXAMPLES.items():
        (tmp_path / f"{name.replace('-', '_')}.py").write_text(example.values[0], encoding="utf-8")
    (tmp_path / "wrong.py").write_text("import lazyaccel\nlazyaccel.builds(package=1)")
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\ncheck_untyped_defs = True\nignore_missing_imports = True\n"
        "[mypy-torch.*,numpy.*,pytest.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    lines = run("-m", "mypy", "--no-error-summary", ".", cwd=tmp_path).stdout.splitlines()
    assert [line.partition(": error")[0] for line in lines] == ["wrong.py:2"], "\n".join(lines)


def assert_shown(example, output):
    """The README's transcript has only lines of this output, in their order."""
    transcripts = re.findall(r"```console\n(.*?)```", PAGES[HOME / "README.md"], re.S)
    (transcript,) = (each for each in transcripts if example in each)
    shown = [line for line in transcript.splitlines() if not line.startswith(("$", "..."))]
    assert len(shown) > 3
    lines = iter(re.sub(r"\S*/site-packages", "...", output).replace(str(HOME), "...").splitlines())
    assert [line for line in shown if line not in lines] == []


def test_the_hang_in_the_readme(pocl):
    script = HOME / "examples/hang.py"
    traced = cli("trace", script, env={"LAZYACCEL_ON_FORK": "raise"})
    assert_shown("hang.py", run(script).stdout + traced.stderr)


@pytest.mark.wheels
@pytest.mark.timeout(400)
@pytest.mark.parametrize("real_libcuda", ["13.2.0"], indirect=True)
def test_the_cure_in_the_readme(real_libcuda):
    script = HOME / "examples/crash.py"
    steps = run(script), cli("check-import", "bitsandbytes"), cli("run", script)
    assert_shown("crash.py", "".join(step.stdout for step in steps))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8"))


def test_the_reference_has_every_public_name():
    reference = PAGES[HOME / "docs/api.md"]
    assert [name for name in lazyaccel.__all__ if not re.search(rf"`{name}\b", reference)] == []


PUBLIC = {
    name: value
    for module in (lazyaccel, lazyaccel.testing, lazyaccel.files)
    for name in module.__all__
    if inspect.isroutine(value := getattr(module, name))
} | {"Pool": lazyaccel.Pool, "submit_heavy": lazyaccel.Pool.submit_heavy}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_function_has_an_example(name):
    examples = doctest.DocTestParser().get_examples(PUBLIC[name].__doc__.partition("Example:")[2])
    tree = ast.parse("".join(example.source for example in examples))
    calls = [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert name in [call.rpartition(".")[2] for call in calls]


def test_the_queries_examples_show_their_real_results():
    names = "backends current device_count device_type devices dist_backend free_memory "
    names += "is_available is_built probe refresh simulate simulate_hazard"
    scope = {"lazyaccel": lazyaccel, **vars(lazyaccel.testing)}
    text = "\n\n".join(inspect.getdoc(PUBLIC[name]) for name in names.split())
    examples = doctest.DocTestParser().get_doctest(text, scope, "docstrings", None, 0)
    with simulate(cuda=2, built=["cuda"]):
        assert doctest.DocTestRunner(verbose=False).run(examples).failed == 0
