"""The report, `current` and `count`."""

import json
import re
import textwrap

import pytest

import lazyaccel
from lazyaccel._tools.snapshots import take
from lazyaccel.testing import simulate
from support import needs
from support.machine import H100, gpu_uuid
from support.running import cli, run
from support.specimens import NVML


@pytest.fixture
def two_gpus(machine, install):
    install({"torch/__init__.py": "", "torch/version.py": "cuda = '13.0'", "cuda.py": ""})
    return machine.nvidia(2)


@pytest.mark.slow
def test_the_table_and_the_json_say_the_same(two_gpus):
    env = {"CUDA_VISIBLE_DEVICES": "1", "COLUMNS": 300}  # with room for any name of the host's CPU
    lines = [" ".join(line.split()) for line in cli(env=env).stdout.splitlines()]
    lines = [line for line in lines if not line.startswith("opencl")]  # The host's may show.
    assert lines[:8] == [
        *("current: cuda", "", "DEVICE PHYSICAL NAME ARCH FREE / MEMORY PCI ADDRESS NUMA UUID"),
        f"cuda:0 1 {H100} sm_90 - 0000:11:00.0 1 {gpu_uuid(1)}",
        "",
        "cuda: available: CUDA_VISIBLE_DEVICES='1' applies",
        f"not visible: 1 x {H100} (physical 0)",
        "driver 580.65.06",
    ]

    report = json.loads(cli("--json", env=env).stdout)
    (cuda,) = (entry for entry in report["backends"] if entry["backend"] == "cuda")
    assert (report["current"], cuda["state"], cuda["built_by"]) == ("cuda", "available", ["torch"])
    assert [(d["index"], d["uuid"]) for d in cuda["devices"]] == [
        (None, gpu_uuid(0)),
        (0, gpu_uuid(1)),
    ]


def test_eight_gpus_under_a_mask_fit_eighty_columns():
    with simulate(cuda=8, built={"torch": {"cuda": "13.0"}}, env={"CUDA_VISIBLE_DEVICES": "5,2"}):
        report = cli(env={"COLUMNS": 80}).stdout
    assert report.partition("absent:")[0] == textwrap.dedent("""\
        current: cuda

        DEVICE  PHYSICAL  NAME                   ARCH   FREE / MEMORY    PCI ADDRESS
        cuda:0  5         NVIDIA H100 80GB HBM3  sm_90  79.0 / 80.0 GiB  0000:15:00.0
        cuda:1  2         NVIDIA H100 80GB HBM3  sm_90  79.0 / 80.0 GiB  0000:12:00.0

        cuda:    available: CUDA_VISIBLE_DEVICES='5,2' applies
                 not visible: 6 x NVIDIA H100 80GB HBM3 (physical 0, 1, 3, 4, 6, 7)
                 driver 580.65.06, which runs cuda up to 13.0
        """)
    assert re.search(r"^torch +built for cuda 13.0$", report, re.MULTILINE)
    assert "doctor" not in report


@pytest.mark.slow
@pytest.mark.parametrize("columns", [60, 80])
def test_long_names_and_masks_fit_the_terminal(machine, install, columns):
    install({"torch/__init__.py": "", "torch/version.py": "cuda = None"})
    machine.nvidia(["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"] * 4)
    env = {"COLUMNS": columns, "CUDA_VISIBLE_DEVICES": ",".join(map(gpu_uuid, range(3)))}
    report, doctor = cli(env=env).stdout, cli("doctor", env=env).stdout
    assert ("Edition" in report, "fault (cuda)" in doctor) == (True, True)
    lines = [line for line in (report + doctor).splitlines() if not line.strip().startswith("`")]
    assert max(map(len, lines)) <= columns  # A command is never broken.


def test_it_points_to_doctor_only_when_something_is_amiss():
    with simulate(rocm=1, built={"torch": ["cuda"]}):
        assert cli().stdout.endswith("Found 1 fault. Run `lazyaccel doctor` to see what to do.\n")
    with simulate(built={"torch": []}):
        words = cli().stdout.split()
    assert " ".join(words) == (
        f"current: none absent: {', '.join(lazyaccel.backends())} "
        f"torch built for the CPU alone lazyaccel {lazyaccel.__version__} on linux"
    )


def test_a_gpu_that_nvml_has_lost_is_neither_listed_nor_counted():
    with simulate(cuda=4, built=["cuda"]):
        snapshot = take()
    snapshot["answers"][NVML]["value"]["gpus"].pop()
    with simulate(snapshot):
        report = cli().stdout
    assert len(re.findall(r"^cuda:\d", report, re.MULTILINE)) == 3
    assert "4 devices" not in report
    assert "lazyaccel doctor" in report


@pytest.mark.slow
def test_a_snapshot_carries_the_frameworks_versions(two_gpus, install):
    install({"torch-2.14.1.dist-info/RECORD": "torch/__init__.py,,", "cuda.py": ""})
    with simulate(take()):
        assert re.search(r"^torch 2.14.1 +built for cuda 13.0$", cli().stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "mask", "code", "output"),
    [
        ("current", "0,1", 0, "cuda"),
        ("current", "-1", 1, ""),
        ("current --package jax --json", "0,1", 1, '{"current":null}'),
        ("count", "0,1", 0, "2"),
        ("count", "-1", 0, "0"),
        ("--json count cuda", "1", 0, '{"count":1}'),
        ("count cpu", "0,1", 0, "1"),
        ("count gpu", "0", 2, ""),
    ],
)
def test_current_and_count(two_gpus, arguments, mask, code, output):
    done = cli(*arguments.split(), env={"CUDA_VISIBLE_DEVICES": mask})
    assert (done.returncode, "".join(done.stdout.split())) == (code, output)
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_devices_name_cannot_drive_the_terminal(machine):
    machine.nvidia(["\x1b[2Jé\u202e"])
    assert r"\x1b[2J\xe9\u202e" in cli(env={"PYTHONIOENCODING": "ascii"}).stdout


@needs.linux
def test_output_that_cannot_be_written_is_not_taken_for_a_no(machine):
    code = "import os, runpy; os.dup2(os.open('/dev/full', os.O_WRONLY), 1); runpy.run_module"
    done = run("-c", code + "('lazyaccel', run_name='__main__')", "count")
    assert (done.returncode, done.stderr) == (2, "lazyaccel: [Errno 28] No space left on device\n")


def test_doctor_does_not_pass_a_root_that_is_not_there(tmp_path):
    done = cli("doctor", env={"LAZYACCEL_ROOT": tmp_path / "typo"})
    assert done.returncode == 2
    assert "LAZYACCEL_ROOT" in done.stderr


@pytest.mark.slow
def test_doctor_keeps_quiet_about_vendors_that_nothing_here_is_built_for(machine):
    machine.nvidia(1).write("dev/dxg")
    assert "WSL2 has no files" in cli().stdout
    findings = json.loads(cli("doctor", "--json").stdout)["findings"]
    assert not {"rocm", "xpu"} & {finding["backend"] for finding in findings}
