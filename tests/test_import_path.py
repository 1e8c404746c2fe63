"""What `import lazyaccel; lazyaccel.current()` loads, and that its shortcut changes no answer."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lazyaccel
from lazyaccel.testing import simulate
from support import needs
from support.machine import gpu_address, gpu_uuid
from support.running import run

UUIDS = [gpu_uuid(0), gpu_uuid(1), gpu_uuid(1)[:9]]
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


@needs.linux
@pytest.mark.parametrize("mask", [None, "3,1", gpu_uuid(5)])
def test_the_cold_path_imports_these_modules_and_no_others(machine, install, mask):
    env = {"CUDA_VISIBLE_DEVICES": mask} if mask else {}
    machine.nvidia(8)
    install({"torch/__init__.py": "", "torch/version.py": "cuda = '13.0'"})
    done = run("-S", "-c", LOADED, Path(lazyaccel.__file__).parent.parent, env=env)
    on_import, on_asking = (line.split() for line in done.stdout.splitlines())
    assert on_import == ["lazyaccel", "lazyaccel._host"]
    assert [name.removeprefix("lazyaccel.") for name in on_asking] == [
        *("lazyaccel", "_backends", "_backends.cuda", "_builds", "_choice"),
        *("_host", "_host.files", "_host.packages", "_registry"),
    ]


@settings(max_examples=400, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck])
@given(
    gpus=st.lists(
        st.sampled_from(["fine", "fine", "denied", "no node", "excluded", "asleep", "empty"]),
        max_size=4,
    ),
    mask=st.none()
    | st.lists(st.sampled_from([*"0123", "-1", "x", "", *UUIDS]), max_size=3).map(",".join),
    control_denied=st.sampled_from([False, False, False, True]),
)
def test_current_agrees_with_the_full_scan(gpus, mask, control_denied):
    files = {"dev/nvidiactl": ""}
    denied = ["dev/nvidiactl"] if control_denied else []
    for minor, fate in enumerate(gpus):
        address = gpu_address(minor)
        excluded = "Yes" if fate == "excluded" else "No"
        information = f"Model: A\nGPU UUID: \t {gpu_uuid(minor)}\n"
        information += f"Device Minor: \t {minor}\nGPU Excluded:\t {excluded}\n"
        files[f"proc/driver/nvidia/gpus/{address}/information"] = information * (fate != "empty")
        status = "suspended" if fate == "asleep" else "active"
        files[f"sys/bus/pci/devices/{address}/power/runtime_status"] = status
        if fate != "no node":
            files[f"dev/nvidia{minor}"] = ""
        if fate == "denied":
            denied.append(f"dev/nvidia{minor}")
    env = {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    with simulate({"files": files, "links": {}, "denied": denied}, env=env):
        assert (lazyaccel.current(among=["cuda"]) == "cuda") == lazyaccel.is_available("cuda")
