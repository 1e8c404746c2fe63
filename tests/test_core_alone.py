"""Whoever vendors lazyaccel can delete everything but the core."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import needs
from support.gpu_model import LIBRARIES
from support.running import HOME, TESTS, run

pytestmark = needs.linux
BEYOND_THE_CORE = ("_tools", "_workers", "cli", "testing", "_pyinstaller")
#: The files that test the core without the help of `simulate`, the command line or a launcher.
CORE_TESTS = (
    *("backends/test_cuda_files.py", "backends/test_opencl.py"),
    *("detect/test_builds.py", "detect/test_choice.py"),
    *("fork/test_driver_log.py", "fork/test_init.py"),
    *("fork/test_fork_opencl.py", "fork/test_fork_rocm.py"),
)


@pytest.fixture
def core(tmp_path):
    ignored = shutil.ignore_patterns(*BEYOND_THE_CORE, "__pycache__")
    shutil.copytree(HOME / "lazyaccel", tmp_path / "lazyaccel", ignore=ignored)
    return tmp_path


def test_the_manual_names_what_can_be_deleted():
    manual = (HOME / "docs/architecture.md").read_text(encoding="utf-8")
    assert [name for name in BEYOND_THE_CORE if f"`{name}" not in manual] == []


def test_every_module_and_name_of_the_core_loads(core):
    code = """if True:
        import importlib, lazyaccel, pkgutil, pydoc
        for module in pkgutil.walk_packages(lazyaccel.__path__, "lazyaccel."):
            if module.name not in ("lazyaccel._typed", "lazyaccel.__main__"):
                importlib.import_module(module.name)
        print(lazyaccel.__file__, *(name for name in lazyaccel.__all__ if hasattr(lazyaccel, name)))
        pydoc.render_doc(lazyaccel)"""
    done = run("-c", code, cwd=core)
    assert done.stderr == ""
    path, *names = done.stdout.split()
    assert path.startswith(str(core))
    assert {"ask", "current", "defer", "devices", "init", "is_fork_safe"} <= set(names)
    assert "Pool" not in names


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_cores_tests_pass(core):
    needs.module("mypy")  # So that it runs in only one of CI's Pythons.
    for name in ("tests", "scripts", "docs"):
        shutil.copytree(HOME / name, core / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(HOME / "pyproject.toml", core)
    env = {"PYTHONPATH": str(core), "LAZYACCEL_TEST_CUDA_COMPAT": str(LIBRARIES)}
    files = [f"{TESTS.name}/{name}" for name in CORE_TESTS]
    command = ["-m", "pytest", "-q", "-m", "not slow", "--tb=short", *files]
    done = subprocess.run(
        [sys.executable, *command], env=os.environ | env, cwd=core, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout[-8000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 200
