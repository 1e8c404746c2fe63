"""Finding OpenCL drivers, checked against what the real loader then finds."""

import pytest

import lazyaccel
from support.running import shown

BOTH_COUNTS = """
import lazyaccel
ours = lazyaccel.device_count("opencl")
assert lazyaccel.is_fork_safe() and "pyopencl" not in sys.modules
import pyopencl
try:
    theirs = sum(len(platform.get_devices()) for platform in pyopencl.get_platforms())
except pyopencl.Error:
    theirs = 0
show([ours, theirs])
"""


def test_the_wheels_own_pocl(pocl):
    (device,) = lazyaccel.devices("opencl")
    assert (device.backend, device.index, device.kind) == ("opencl", 0, "cpu")
    assert device.name.startswith("pthread")
    assert device.memory > 0
    assert lazyaccel.is_built("opencl", "pyopencl")
    assert lazyaccel.current(among=["opencl"]) is None


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"OCL_ICD_VENDORS": "{folder}"}, 2),
        ({"OCL_ICD_VENDORS": "{folder}/one.icd"}, 1),
        ({"OCL_ICD_VENDORS": "one.icd", "OPENCL_VENDOR_PATH": "{folder}"}, 1),
        ({"OCL_ICD_VENDORS": "{library}"}, 1),
        ({"OCL_ICD_VENDORS": "{folder}/missing.icd"}, 0),
        ({"OCL_ICD_VENDORS": "", "OPENCL_VENDOR_PATH": "{folder}"}, 2),
        ({"OCL_ICD_VENDORS": "{empty}", "OPENCL_VENDOR_PATH": "{folder}"}, 1),
        ({"OCL_ICD_VENDORS": "{empty}", "OCL_ICD_FILENAMES": "{library}"}, 2),
    ],
    ids=str,
)
def test_the_loaders_variables(pocl, debian_pocl, tmp_path, variables, count):
    library = debian_pocl.read_text().strip()
    (tmp_path / "one.icd").write_text(f"{library}\n")
    places = {"folder": tmp_path, "library": library, "empty": pocl}
    env = {name: value.format(**places) for name, value in variables.items()}
    assert shown(BOTH_COUNTS, env=env) == [count, count]


def test_a_root_keeps_the_hosts_drivers_out(pocl, debian_pocl, machine, monkeypatch):
    monkeypatch.delenv("OCL_ICD_VENDORS")
    assert lazyaccel.device_count("opencl") == 1


def test_a_changed_variable_is_noticed(pocl, monkeypatch):
    assert lazyaccel.is_available("opencl")
    monkeypatch.setenv("OCL_ICD_VENDORS", "missing.icd")
    assert lazyaccel.probe("opencl").state == "absent"


def test_a_driver_without_pyopencl_is_unknown(machine):
    machine.write("etc/OpenCL/vendors/acme.icd", "libacme.so\n")
    probe = shown("sys.modules['pyopencl'] = None; import lazyaccel as a; show(a.probe('opencl'))")
    assert probe["state"] == "unknown"
    assert "libacme.so needs pyopencl" in probe["reason"]


def test_a_binding_that_crashes_is_broken(machine, install):
    machine.write("etc/OpenCL/vendors/acme.icd", "libacme.so\n")
    install({"pyopencl/__init__.py": "import os; os._exit(7)"})
    probe = lazyaccel.probe("opencl")
    assert (probe.state, probe.reason) == ("broken", "the OpenCL child exited with code 7")
