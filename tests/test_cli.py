"""The report, `current` and `count`."""

import json

import pytest

from support.machine import H100, gpu_uuid
from support.running import cli


@pytest.fixture
def two_gpus(machine, install):
    install({"torch/__init__.py": "", "torch/version.py": "cuda = '13.0'", "cuda.py": ""})
    return machine.nvidia(2)


def test_the_table_and_the_json_say_the_same(two_gpus):
    env = {"CUDA_VISIBLE_DEVICES": "1"}
    lines = [" ".join(line.split()) for line in cli(env=env).stdout.splitlines()]
    assert "cuda torch available CUDA_VISIBLE_DEVICES='1' applies" in lines
    assert f"cuda:0 gpu {H100} - - 0000:11:00.0 1 {gpu_uuid(1)}" in lines
    assert lines[-1] == "current: cuda"

    report = json.loads(cli("--json", env=env).stdout)
    (cuda,) = (entry for entry in report["backends"] if entry["backend"] == "cuda")
    assert (report["current"], cuda["state"], cuda["built_by"]) == ("cuda", "available", ["torch"])
    assert [(d["index"], d["uuid"]) for d in cuda["devices"]] == [
        (None, gpu_uuid(0)),
        (0, gpu_uuid(1)),
    ]


@pytest.mark.parametrize(
    ("arguments", "mask", "code", "output"),
    [
        ("current", "0,1", 0, "cuda"),
        ("current", "-1", 1, ""),
        ("current --package jax --json", "0,1", 1, '{"current":null}'),
        ("count", "0,1", 0, "2"),
        ("count", "-1", 0, "0"),
        ("--json count cuda", "1", 0, '{"count":1}'),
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
