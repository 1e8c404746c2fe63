"""A snapshot that a release wrote keeps its answers. Never regenerate these files.

Answers are stored under the names of private functions, so moving one needs a migration.
"""

import json
from pathlib import Path

import lazyaccel
from lazyaccel.testing import simulate
from support.running import cli

VERSION_1 = Path(__file__).parent / "snapshots/version-1.json"


def test_version_1():
    with simulate(VERSION_1):
        (gpu,) = lazyaccel.devices("cuda")
        assert (gpu.arch, gpu.memory, gpu.numa_node) == ("sm_90", 80 << 30, 1)
        assert lazyaccel.current(package="torch") == "cuda"
        assert [device.kind for device in lazyaccel.devices("opencl")] == ["gpu"]
    assert json.loads(cli("--from", VERSION_1, "doctor", "--json").stdout)["findings"] == []
