from importlib.metadata import entry_points

import pytest

from support.running import run

PLUGIN = "lazyaccel.testing.plugin"


@pytest.fixture
def run_pytest(tmp_path):
    def run_on(source):
        (tmp_path / "test_theirs.py").write_text("import sys, pytest, lazyaccel\n" + source)
        options = ["-q", "-rsE", "--strict-markers", "-Werror", "-p", PLUGIN]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "COLUMNS": 200}
        return run("-m", "pytest", *options, cwd=tmp_path, env=env).stdout

    return run_on


def test_pytest_finds_it():
    assert PLUGIN in {entry.value for entry in entry_points(group="pytest11")}


def test_it_does_nothing_until_it_is_used(run_pytest):
    assert "1 passed" in run_pytest("""
def test_loaded():
    loaded = {name.split(".")[1] for name in sys.modules if name.startswith("lazyaccel.")}
    assert loaded == {"_host", "testing"}
""")


def test_the_marker_skips_with_the_reason_and_starts_nothing(
    run_pytest, machine, stand_in_cuda, stand_in_calls
):
    machine.nvidia(2)
    output = run_pytest("""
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
@pytest.mark.requires_accelerator("cdua")
def test_typo(): pass
@pytest.mark.requires_accelerator("cuda", count=0)
def test_zero(): pass
""")
    assert "2 passed, 2 skipped, 2 errors" in output
    assert "test_theirs.py:9: needs 3 cuda devices, found 2" in output
    assert "needs 1 rocm device, found 0: " in output
    assert "unknown backend 'cdua'" in output
    assert "count must be a positive integer" in output
    assert stand_in_calls() == []


def test_the_fixture_lasts_for_one_test(run_pytest, machine):
    assert "2 passed" in run_pytest("""
def test_simulated(simulate):
    simulate(cuda=8, built=["cuda"])
    assert (lazyaccel.current(), lazyaccel.device_count()) == ("cuda", 8)
def test_afterwards():
    assert lazyaccel.device_count("cuda") == 0
""")
