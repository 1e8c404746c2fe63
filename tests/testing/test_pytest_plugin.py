import sys

import pytest

from support import gpu_model
from support.running import run

FAILING = "@pytest.mark.requires_accelerator{}\ndef test_theirs(): assert False\n"


@pytest.fixture
def run_pytest(tmp_path):
    """Run a project's suite, in which pytest finds the plugin by its entry point."""

    def run_on(source, *options, **env):
        (tmp_path / "test_theirs.py").write_text("import sys, pytest\n" + source)
        options = ["-q", "-rsE", "--strict-markers", *(options or ["-Werror", "-p", "lazyaccel"])]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "COLUMNS": 200, **env}
        done = run("-m", "pytest", *options, cwd=tmp_path, env=env)
        return done.stdout + done.stderr

    return run_on


def test_it_imports_nothing_until_it_is_used(run_pytest):
    assert "1 passed" in run_pytest("""
def test_loaded():
    assert [name for name in sys.modules if "lazyaccel" in name] == ["pytest_lazyaccel"]
""")


def test_it_can_be_turned_off(run_pytest, machine):
    test = FAILING.format("('cuda')")
    assert "1 error" in run_pytest(test, "-p", "no:lazyaccel", PYTEST_DISABLE_PLUGIN_AUTOLOAD="")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", "[pytest]\nmarkers =\n  requires_accelerator"),
        ("pyproject.toml", "[tool.pytest.ini_options]\nmarkers = ['requires_accelerator(n): x']"),
        (
            "conftest.py",
            "def pytest_configure(config):\n"
            "    config.addinivalue_line('markers', 'requires_accelerator: ours')",
        ),
    ],
    ids=["ini", "toml", "conftest"],
)
def test_it_stands_back_from_a_projects_own_marker(run_pytest, machine, tmp_path, file, text):
    (tmp_path / file).write_text(text)
    unloaded = "def test_unloaded(): assert 'lazyaccel' not in sys.modules"
    assert "1 failed, 1 passed" in run_pytest(FAILING.format("") + unloaded)


def test_it_stands_back_from_arguments_that_are_not_its_own(run_pytest, machine):
    theirs = ["('gpu')", "(2)", "(['cuda'])", "(min_memory=8)", "('cuda', 0)", "('cuda', 1, 2)"]
    tests = (FAILING.format(each).replace("theirs", f"{n}") for n, each in enumerate(theirs))
    assert f"{len(theirs)} failed in" in run_pytest("".join(tests))


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pytest 6 needs an older Python")
def test_pytest_6(run_pytest, machine):
    if not (folder := gpu_model.LIBRARIES / "pytest-6").is_dir():
        pytest.skip("needs pytest 6, which .ci/run installs")
    source = """
def test_simulated(simulate):
    import lazyaccel
    simulate(cuda=2)
    assert (pytest.__version__[0], lazyaccel.device_count("cuda")) == ("6", 2)
"""
    output = run_pytest(source + FAILING.format("('cuda')"), "-p", "lazyaccel", PYTHONPATH=folder)
    assert "1 passed, 1 skipped" in output


@pytest.mark.slow
def test_the_marker_skips_with_the_reason_and_starts_nothing(
    run_pytest, machine, stand_in_cuda, stand_in_calls
):
    machine.nvidia(2)
    output = run_pytest("""import lazyaccel
@pytest.mark.requires_accelerator("cuda", count=2)
def test_enough(): assert lazyaccel.is_fork_safe()
@pytest.mark.requires_accelerator
def test_any(): pass
@pytest.fixture(scope="module")
def on_the_device(): raise AssertionError
@pytest.mark.requires_accelerator("cuda", count=3)
def test_too_few(on_the_device): pass
@pytest.mark.requires_accelerator("rocm")
class TestBoth:
    @pytest.mark.requires_accelerator("cuda")
    def test_it(self): pass
""")
    assert "2 passed, 2 skipped in" in output
    assert "test_theirs.py:9: needs 3 cuda devices, found 2" in output
    assert "needs 1 rocm device, found 0: " in output
    assert stand_in_calls() == []


@pytest.mark.slow
def test_the_fixture_lasts_for_one_test(run_pytest, machine):
    assert "2 passed" in run_pytest("""import lazyaccel
def test_simulated(simulate):
    simulate(cuda=8, built=["cuda"])
    assert (lazyaccel.current(), lazyaccel.device_count()) == ("cuda", 8)
def test_afterwards():
    assert lazyaccel.device_count("cuda") == 0
""")
