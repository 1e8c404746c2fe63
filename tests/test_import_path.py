"""What `import lazyaccel; lazyaccel.current()` loads, and what a fork does."""

import copy
from pathlib import Path

import pytest

import lazyaccel
from lazyaccel._backends.catalogue import CATALOGUE
from lazyaccel.testing import simulate
from support import needs
from support.machine import gpu_uuid
from support.running import HOME, run
from support.specimens import MACHINES, NVML, torch_for

# Without site, so that nothing an installed .pth file imports can hide one of ours.
LOADED = """
import os, sys
sys.path.append(sys.argv[1])
before = set(sys.modules)
import lazyaccel
print(*sorted(set(sys.modules) - before))
assert lazyaccel.current() == "cuda"
print(*sorted(set(sys.modules) - before))
"""
ON_IMPORT = {"lazyaccel", "_host", "_host.forks", "_host.guest", "_backends", "_backends.catalogue"}


def names(line):
    return {name.removeprefix("lazyaccel.") for name in line.split()}


@needs.linux
@pytest.mark.parametrize("mask", [None, "3,1", gpu_uuid(5)[:12]])
def test_the_cold_path_imports_these_modules_and_no_others(machine, install, mask):
    env = {"CUDA_VISIBLE_DEVICES": mask} if mask else {}
    machine.nvidia(8)
    install(torch_for("sm_80", "sm_90"))
    done = run("-S", "-c", LOADED, Path(lazyaccel.__file__).parent.parent, env=env)
    on_import, on_asking = map(names, done.stdout.splitlines())
    assert on_import == ON_IMPORT
    assert on_asking - ON_IMPORT == {
        *("_records", "_backends.base", "_backends.cuda", "_backends.cuda._scan"),
        *(("_backends._masks", "_backends.cuda._mask") if mask else ()),
        *("_detect", "_backends.builds", "_backends.registry"),
        *("_host.cache", "_host.files", "_host.packages", "_host.pci"),
    }


def loaded_by_a_fork(before=""):
    code = LOADED.replace(
        'assert lazyaccel.current() == "cuda"', f"{before}\nos.fork() or os._exit(0)"
    )
    return names(run("-S", "-c", code, HOME).stdout.splitlines()[1]) - ON_IMPORT


@needs.linux
def test_a_bare_process_loads_nothing_to_fork():
    assert loaded_by_a_fork() == set()


@needs.linux
@pytest.mark.parametrize(
    ("before", "vendor"),
    [("sys.modules['torch_mlu'] = sys", "mlu"), ("os.environ['TPU_LIBRARY_PATH'] = 'x'", "tpu")],
)
def test_a_fork_loads_only_the_vendor_that_may_have_started(before, vendor):
    assert loaded_by_a_fork(before) & {f"_backends.{name}" for name in CATALOGUE} == {
        f"_backends.{vendor}"
    }


def test_the_fork_hook_can_tell_when_each_vendor_is_absent():
    """The tracker always asks a backend that declares neither, and a bare fork would not."""
    assert all(row.libraries or row.modules for row in CATALOGUE.values())


def test_a_name_that_is_a_module_can_be_the_first_one_used():
    assert run("-c", "import lazyaccel; print(lazyaccel.files.number('7'))").stdout.split() == ["7"]


def test_one_gpu_in_mig_mode_without_an_instance_for_us():
    """`current()` once stopped at the first GPU, and so disagreed with `is_available()`."""
    machine = copy.deepcopy(MACHINES["cuda"][1])
    machine["files"]["proc/driver/nvidia/capabilities/gpu1/mig/gi1/access"] = ""
    machine["answers"][NVML] = {
        "value": {"driver_version": None, "gpus": [], "unreachable": ["Insufficient Permissions"]}
    }
    with simulate(machine):
        assert (lazyaccel.current(among=["cuda"]), lazyaccel.is_available("cuda")) == (None, False)
