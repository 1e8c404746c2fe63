"""What 0.1.0 wrote and promised still holds. It made released/, which must never change."""

import inspect
import json
import pickle
import shutil

import pytest

import lazyaccel
from lazyaccel import Device, Hazard, Inventory, Probe, Sign
from lazyaccel._tools.snapshots import take
from lazyaccel.testing import simulate
from support import needs
from support.released import lost
from support.running import TESTS, cli, shown

RELEASED = TESTS / "released"
VERSION_1 = RELEASED / "version-1.json"
PINNED = json.loads((RELEASED / "0.1.0.json").read_text())


def test_every_name_and_signature():
    for name, parameters in PINNED["names"].items():
        value = getattr(lazyaccel, name)
        if parameters is not None:
            now = [[p.name, p.kind.name] for p in inspect.signature(value).parameters.values()]
            positional = [each for each in parameters if each[1] != "KEYWORD_ONLY"]
            assert now[: len(positional)] == positional, name
            assert [each for each in parameters if each not in now] == [], name


@pytest.mark.parametrize("machine", PINNED["machines"])
def test_the_json_of_a_machine(machine, tmp_path):
    pinned = PINNED["machines"][machine]
    (path := tmp_path / "machine.json").write_text(json.dumps(pinned["snapshot"]))
    for command, expected in pinned["output"].items():
        now = json.loads(cli("--from", path, "--json", *command.split()).stdout)
        assert list(lost(expected, now)) == []


def test_pickled_records_and_errors():
    *records, error = pickle.loads(bytes.fromhex(PINNED["pickle"]))
    device = Device("cuda", 0, "gpu", "H100", "GPU-1", "0000:10:00.0", "sm_90", (9, 0), 80, 1)
    assert records == [
        device,
        Probe("cuda", "absent", "none", "580"),
        Hazard("cuda", "So.", True, None),
        Sign("started", "So."),
        Inventory("available", "", (device,), "580"),
    ]
    assert (type(error), error.args) == (lazyaccel.UnsafeForkError, ("no",))


@needs.posix
def test_the_plugin_of_its_manual(machine, install):
    site = install({"lazyaccel_plugins/acme.py": "", "torch_acme/__init__.py": ""})
    shutil.copy(RELEASED / "acme.py", site / "lazyaccel_plugins")
    for number in range(3):
        machine.write(f"dev/acme{number}")
    code = """
        import lazyaccel
        chosen = lazyaccel.current(package="torch")
        show([chosen, lazyaccel.worker_env(1), lazyaccel.is_fork_safe()])
    """
    found = shown(code, env={"ACME_VISIBLE_DEVICES": "1,2"})
    assert found == ["acme", {"ACME_VISIBLE_DEVICES": "2"}, True]


def test_version_1():
    with simulate(VERSION_1):
        (gpu,) = lazyaccel.devices("cuda")
        assert (gpu.arch, gpu.memory, gpu.numa_node) == ("sm_90", 80 << 30, 1)
        assert lazyaccel.current(package="torch") == "cuda"
        assert [device.kind for device in lazyaccel.devices("opencl")] == ["gpu"]
    assert json.loads(cli("--from", VERSION_1, "doctor", "--json").stdout)["findings"] == []


@pytest.mark.parametrize("machine", PINNED["machines"])
def test_a_snapshot_of_its_replay_opens_too(machine):
    with simulate(PINNED["machines"][machine]["snapshot"]):
        then, again = (lazyaccel.current(), lazyaccel.devices()), take()
    with simulate(json.loads(json.dumps(again))):
        assert (lazyaccel.current(), len(lazyaccel.devices())) == (then[0], len(then[1]))
