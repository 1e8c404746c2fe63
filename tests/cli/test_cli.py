"""The report, `current` and `count`."""

import json

import pytest

import lazyaccel
from lazyaccel.testing import simulate
from support import needs
from support.machine import H100, gpu_uuid
from support.running import cli, run


@pytest.fixture
def two_gpus(machine, install):
    install({"torch/__init__.py": "", "torch/version.py": "cuda = '13.0'", "cuda.py": ""})
    return machine.nvidia(2)


def test_the_table_and_the_json_say_the_same(two_gpus):
    env = {"CUDA_VISIBLE_DEVICES": "1"}
    lines = [" ".join(line.split()) for line in cli(env=env).stdout.splitlines()]
    assert "cuda torch available CUDA_VISIBLE_DEVICES='1' applies" in lines
    assert lines[:5] == [
        *("current: cuda", "", "DEVICE PHYSICAL KIND NAME ARCH MEMORY PCI ADDRESS NUMA UUID"),
        f"cuda:masked 0 gpu {H100} sm_90 - 0000:10:00.0 0 {gpu_uuid(0)}",
        f"cuda:0 1 gpu {H100} sm_90 - 0000:11:00.0 1 {gpu_uuid(1)}",
    ]

    report = json.loads(cli("--json", env=env).stdout)
    (cuda,) = (entry for entry in report["backends"] if entry["backend"] == "cuda")
    assert (report["current"], cuda["state"], cuda["built_by"]) == ("cuda", "available", ["torch"])
    assert [(d["index"], d["uuid"]) for d in cuda["devices"]] == [
        (None, gpu_uuid(0)),
        (0, gpu_uuid(1)),
    ]


def test_absent_backends_share_one_line():
    with simulate(rocm=1, built={"torch": ["cuda"], "jax": ["cuda"]}):
        lines = cli().stdout.splitlines()
    assert lines[:2] == ["current: none", "Run `lazyaccel doctor` to see why."]
    assert [line.split()[0] for line in lines[2:] if line] == [
        *("DEVICE", "rocm:0", "BACKEND", "rocm", "absent:")
    ]
    assert lines[-1].startswith("absent: mtia, cuda (built by torch and jax), xpu, ")
    with simulate(built=[]):
        assert cli().stdout == f"current: none\n\nabsent: {', '.join(lazyaccel.backends())}\n"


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


def test_doctor_keeps_quiet_about_vendors_that_nothing_here_is_built_for(machine):
    machine.nvidia(1).write("dev/dxg")
    assert "WSL2 has no files" in cli().stdout
    findings = json.loads(cli("doctor", "--json").stdout)["findings"]
    assert not {"rocm", "xpu"} & {finding["backend"] for finding in findings}
