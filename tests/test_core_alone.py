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
BEYOND_THE_CORE = ("_defer", "_workers", "_tools", "cli", "testing", "_pyinstaller")
#: The files that test the core without the help of `simulate`, the command line or a launcher.
CORE_TESTS = (
    *("backends/test_cuda_files.py", "backends/test_opencl.py"),
    *("detect/test_builds.py", "detect/test_choice.py"),
    *("fork/test_driver_log.py", "fork/test_init.py"),
    *("fork/test_fork_opencl.py", "fork/test_fork_rocm.py"),
    *("fork/test_fork_rules.py", "host/test_errors.py", "host/test_memory.py"),
)


def copy_without(folders, top):
    ignored = shutil.ignore_patterns(*folders, "__pycache__")
    shutil.copytree(HOME / "lazyaccel", top / "lazyaccel", ignore=ignored)
    return top


def test_the_manual_names_what_can_be_deleted():
    manual = (HOME / "docs/contributing/architecture.md").read_text(encoding="utf-8")
    assert [name for name in BEYOND_THE_CORE if f"`{name}" not in manual] == []


@pytest.mark.parametrize(
    ("kept", "highest", "first_gone"),
    [(0, "init", "defer"), (1, "defer", "Pool"), (2, "Pool", "watch")],
    ids=["core", "with _defer", "with _workers"],
)
def test_every_module_and_listed_name_loads(tmp_path, kept, highest, first_gone):
    code = """if True:
        import importlib, lazyaccel, pkgutil, pydoc
        for module in pkgutil.walk_packages(lazyaccel.__path__, "lazyaccel."):
            if module.name not in ("lazyaccel._typed", "lazyaccel.__main__"):
                importlib.import_module(module.name)
        from lazyaccel import *
        print(lazyaccel.__file__, *lazyaccel.__all__)
        pydoc.render_doc(lazyaccel)"""
    done = run("-c", code, cwd=copy_without(BEYOND_THE_CORE[kept:], tmp_path))
    assert done.stderr == ""
    path, *names = done.stdout.split()
    assert path.startswith(str(tmp_path))
    assert {"current", "devices", "is_fork_safe", highest} <= set(names)
    assert first_gone not in names


def test_simulate_needs_no_workers(tmp_path):
    code = """if True:
        import lazyaccel.testing
        with lazyaccel.testing.simulate(cuda=2), lazyaccel.testing.simulate_hazard("cuda"):
            print(lazyaccel.device_count(), lazyaccel.is_fork_safe(), hasattr(lazyaccel, "Pool"))"""
    assert run("-c", code, cwd=copy_without(["_workers"], tmp_path)).stdout == "2 False False\n"


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_cores_tests_pass(tmp_path):
    needs.module("mypy")  # So that it runs in only one of CI's Pythons.
    core = copy_without(BEYOND_THE_CORE, tmp_path)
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
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 160
