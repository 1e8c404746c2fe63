"""doctor starts the runtime before it says "No fault", with the vendors' own libraries."""

import json

import pytest

from lazyaccel import Device, Inventory
from lazyaccel._backends.cuda import _nvml
from lazyaccel._tools.doctor import findings
from lazyaccel._tools.vendors.cuda import _advice
from lazyaccel.testing import simulate
from support import needs
from support.computer import Computer, Report
from support.machine import L4
from support.running import cli, run, shown

pytestmark = needs.linux
DOCTOR = """
from lazyaccel._tools.doctor import findings, summary
found = [each for each in findings() if each.code not in ("not-built", "no-details")]
show([found, summary(found)])
"""


def doctor(before="", **env):
    found, summary = shown(before, DOCTOR, env=env)
    return {each["code"]: each for each in found if each["is_fault"]}, summary


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "backend"), [("H100", "cuda"), ("MI210", "rocm")])
def test_a_runtime_that_starts_does_so_only_in_a_child(on_gpu, gpu, backend):
    on_gpu(gpu)
    code = f"""
        import lazyaccel
        from lazyaccel._tools.doctor import _examination, findings
        findings()
        show([_examination._checked({backend!r}), lazyaccel.is_initialized({backend!r})])"""
    checked, is_started = shown(code)
    assert ("that the runtime starts" in checked, is_started) == (True, False)


@pytest.mark.slow
def test_a_limit_on_address_space(on_gpu):
    on_gpu("H100")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (8 << 30, -1))"
    start = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    assert run("-c", f"{limit}; {start}").stdout == "2\n"
    (fault,) = doctor(limit)[0].values()
    assert "cuInit failed with error 2" in fault["problem"]
    assert "only 8 GiB of address space" in fault["advice"]


@pytest.mark.slow
def test_an_error_without_a_rule_is_reported_and_recorded(on_gpu, stand_in_cuda):
    on_gpu("H100")
    snapshot = json.loads(cli("snapshot", env={"STAND_IN_CUDA_RESULT": 777}).stdout)
    with simulate(snapshot):
        (fault,) = (each for each in findings() if each.code == "cannot-start")
        assert fault not in findings(tries=False)
    assert (fault.is_fault, "error 777" in fault.problem) == (True, True)


@pytest.mark.full
@pytest.mark.slow
def test_a_runtime_that_hangs(on_gpu, stand_in_cuda):
    on_gpu("H100")
    faults, _ = doctor(STAND_IN_CUDA_SECONDS=600, LAZYACCEL_TIMEOUT=4)
    assert "gave no answer in 4 s" in faults["cannot-start"]["problem"]


@pytest.mark.slow
def test_a_child_that_cannot_run_is_not_blamed_on_the_runtime(on_gpu):
    on_gpu("H100")
    faults, summary = doctor("sys.executable = '/bin/false'")
    assert (faults, "runtime starts" in summary) == ({}, False)


@pytest.mark.parametrize("recorded", [None, 7, {"error": 1, "advice": 2}, {"devices": "1"}])
def test_a_snapshot_without_an_outcome_claims_none(recorded):
    computer = Computer().with_gpus(L4)
    computer.snapshot["facts"]["trial:cuda"] = recorded
    report = Report(computer, "cuda")
    assert (report.faults, "runtime starts" in report.summary) == ([], False)


@pytest.mark.parametrize("state", ["broken", "denied", "no-driver"])
@pytest.mark.parametrize("trial", [{"devices": 1}, {"error": "no", "advice": "."}, None])
def test_a_runtime_that_starts_overrules_nvml(state, trial):
    computer = Computer().with_gpus(L4).answer(_nvml.ANSWER, {"error": "No", "state": state})
    computer.snapshot["facts"]["trial:cuda"] = trial
    report = Report(computer, "cuda")
    assert (len(report.faults), len(report.notes)) == (
        (0, 1) if trial == {"devices": 1} else (1, 0)
    )


@pytest.mark.parametrize(
    ("devices", "faults"),
    [("  1 nvidia-uvm\n", []), ("  1 mem\n235 nvidia-uvm\n", ["no-uvm"]), ("  1 mem\n", [])],
)
def test_a_uvm_node_of_another_major_number(machine, devices, faults):
    machine.nvidia(1).remove("dev/nvidia-uvm")
    machine.link("dev/nvidia-uvm", "/dev/null")  # whose major number is 1
    machine.write("proc/devices", f"Character devices:\n{devices}")
    assert [each.code for each in _advice._uvm_node()] == faults


def test_another_vendors_devices_need_no_libcuda(machine):
    from_torch = Inventory("available", "", (Device("cuda", name="MetaX C500"),))
    assert list(_advice.diagnose(from_torch, [])) == []
